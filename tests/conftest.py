import functools

import pytest
import torch

from forerun import _native
from forerun.backends import choice
from support.backends import BackendUnderTest
from support.heads import Language, fit
from support.models import load_oracle, write_llama


@pytest.fixture(scope="session", autouse=True)
def own_weight_cache(tmp_path_factory):
    """Keeps tests, and the processes that they start, out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FORERUN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The target of most tests."""
    return write_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_oracle(tiny):
    return load_oracle(tiny)


@pytest.fixture(scope="session")
def bad(tmp_path_factory):
    """Unrelated weights with the same tokens: nearly every draft is rolled back."""
    return write_llama(tmp_path_factory.mktemp("bad"), seed=1, num_hidden_layers=1)


@pytest.fixture(scope="session")
def near(tmp_path_factory, tiny):
    """The target with noise on its weights: some drafts are accepted and some are not."""
    folder = write_llama(tmp_path_factory.mktemp("near"))
    model = load_oracle(tiny)
    torch.manual_seed(2)
    for parameter in model.parameters():
        parameter.data += 0.012 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session", autouse=True)
def native_by_default():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choice, "_has_cuda", lambda: False)
        yield


@pytest.fixture(params=["native", "torch"])
def backend(request, monkeypatch):
    """Decides `backend="auto"` for the test and the fixtures after it. torch takes any GPU."""
    monkeypatch.setattr(choice, "_has_cuda", lambda: request.param == "torch")
    return BackendUnderTest(request.param)


@pytest.fixture(params=_native.supported_isas())
def isa(request, monkeypatch):
    monkeypatch.setenv("FORERUN_ISA", request.param)
    return request.param


@pytest.fixture(scope="session")
def language(tmp_path_factory):
    """The target for draft heads that have to be right."""
    return Language(tmp_path_factory.mktemp("language"))


@pytest.fixture(scope="session")
def fitted(language):
    """fitted(kind, **mistakes) gives heads that were trained on `language`."""
    return functools.cache(lambda kind, **mistakes: fit(kind, language, **mistakes))
