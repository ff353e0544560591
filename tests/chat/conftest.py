import pytest

from support.runs import plain
from support.scripted import write_tagged_llama


@pytest.fixture(scope="session")
def tagged(tmp_path_factory):
    return write_tagged_llama(tmp_path_factory.mktemp("tagged"))


@pytest.fixture(scope="session")
def llm(tagged):
    return plain(tagged)
