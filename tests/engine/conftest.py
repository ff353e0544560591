import pytest

from support.hybrid import register_hybrid, write_hybrid


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """A target with recurrent states, a window and two pools of pages."""
    with pytest.MonkeyPatch.context() as patch:
        register_hybrid(patch)
        yield write_hybrid(tmp_path_factory.mktemp("hybrid"))


@pytest.fixture(scope="module")
def near_hybrid(tmp_path_factory, hybrid):
    """That target with noise on its weights: some drafts are accepted and some are not."""
    return write_hybrid(tmp_path_factory.mktemp("near_hybrid"), noise=0.008)
