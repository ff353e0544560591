import pytest

from support.adapters import write_adapter

EVERYTHING = r".*(embed_tokens|lm_head|_proj)"


@pytest.fixture(scope="session")
def adapters(tmp_path_factory, tiny_oracle):
    """Two adapters of `tiny`, as (folder, oracle), which differ in rank and in their layers."""
    first, second = tmp_path_factory.mktemp("first"), tmp_path_factory.mktemp("second")
    return (
        (first, write_adapter(first, tiny_oracle, target_modules=EVERYTHING)),
        (second, write_adapter(second, tiny_oracle, 1, r=20, target_modules=["v_proj", "up_proj"])),
    )
