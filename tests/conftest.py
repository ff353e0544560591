import functools
import os
import signal

import pytest
import torch

# Triton reads this when it is first imported, which transformers may do.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from forerun.backends import selection
from forerun.backends.torch import backend as torch_backend
from forerun.engine import memory
from support.backends import ISAS, BackendUnderTest
from support.heads import Language, fit
from support.interpreter import add_bfloat16
from support.models import load_oracle, write_llama


def pytest_configure(config):
    config.pluginmanager.import_plugin("support.upstream_skips")


@pytest.fixture(scope="session", autouse=True)
def own_weight_cache(tmp_path_factory):
    """Keeps tests, and the processes that they start, out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FORERUN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def heeded_interrupts():
    """A shell's background job ignores Ctrl-C, and the processes of a test would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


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
        patch.setattr(selection, "_has_cuda", lambda: False)
        if torch.cuda.is_available():  # where KV takes memory at once, and tests run side by side
            patch.setattr(memory, "_MOST_DEFAULT_BLOCKS", 1024)
        yield


@pytest.fixture
def no_falling_back(caplog):
    """Or a test of the kernels would pass on the plain path."""
    yield
    assert not [r.message for r in caplog.get_records("call") if "their check" in r.message]


@pytest.fixture
def kernels(monkeypatch, no_falling_back):
    """Has the torch backend use Triton even on a CPU, in its interpreter."""
    pytest.importorskip("triton", reason="Triton exists only for Linux")
    monkeypatch.setattr(torch_backend, "_has_kernels", lambda device: True)
    if not torch.cuda.is_available():  # the interpreter takes a tenth of a second for a row
        monkeypatch.setattr("forerun.backends.torch.kernels.checks._ROWS", 3)
        monkeypatch.setattr("forerun.backends.torch.kernels.checks._ROW_COUNTS", (2, 1))
        add_bfloat16(monkeypatch)


@pytest.fixture(params=["native", pytest.param("torch", marks=pytest.mark.gpu)])
def backend(request, monkeypatch, no_falling_back):
    """Decides `backend="auto"` for the test and the fixtures after it. torch takes any GPU."""
    monkeypatch.setattr(selection, "_has_cuda", lambda: request.param == "torch")
    threads = torch.get_num_threads()
    yield BackendUnderTest(request.param)
    torch.set_num_threads(threads)  # the option `threads` sets it for the whole process


# AMX has only a matrix kernel of its own, whose tests choose their sets themselves.
@pytest.fixture(params=[name for name in ISAS if name != "emulated-amx"])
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
