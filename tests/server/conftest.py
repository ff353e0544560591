import pytest

from support.runs import plain
from support.servers import serve_process

# With no interval, a stream is cut at every step.
_COMMON = ("--served-model-name", "tiny", "alias", "--max-model-len=256", "--min-chunk-interval=0")


@pytest.fixture(scope="session")
def server(tiny, near):
    """Some of its drafts are accepted and some are not."""
    drafter = ("--speculative-model", near, "--num-speculative-tokens", 4)
    with serve_process(tiny, *_COMMON, *drafter, "--task", "embed") as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def plain_server(tiny):
    with serve_process(tiny, *_COMMON, "--num-speculative-tokens", 0) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def automatic_server(tiny, near):
    with serve_process(tiny, *_COMMON, "--speculative-model", near) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def client(server):
    return server.client()


@pytest.fixture(scope="session")
def offline(tiny):
    """The same model without a server, and without speculation."""
    return plain(tiny, max_model_len=256)
