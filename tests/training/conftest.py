import functools

import pytest
import torch

from support.training import train


@pytest.fixture(autouse=True)
def own_thread_count():
    """The command sets torch's, for the whole process."""
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def trained(language, tmp_path_factory):
    """trained(method) gives the folder of a short, unbroken run."""

    def run(method):
        return train(language.path, tmp_path_factory.mktemp(method), method=method)

    return functools.cache(run)
