from typing import NamedTuple

import pytest

from support.blocks import write_toy


class Toy(NamedTuple):
    path: str
    model: object


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "toy"
    return Toy(str(folder), write_toy(folder))
