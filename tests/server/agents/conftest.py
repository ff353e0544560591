import pytest

from support.agents import TEMPLATE
from support.scripted import serve_scripted, write_tagged_llama


@pytest.fixture(scope="session")
def tagged(tmp_path_factory):
    return write_tagged_llama(tmp_path_factory.mktemp("tagged"))


@pytest.fixture(scope="session")
def _agent_server(tagged):
    options = {"api_key": ["one", "two"], "sse_keep_alive_interval": 0.05}
    with serve_scripted(
        tagged, served_model_name=["tiny"], chat_template=TEMPLATE, **options
    ) as endpoint:
        endpoint.http.headers["authorization"] = "Bearer one"
        add = endpoint.engine.add

        def add_and_record(request):
            endpoint.request = request
            add(request)

        endpoint.engine.add = add_and_record
        yield endpoint


@pytest.fixture
def served(_agent_server):
    """A scripted server with the keys `one` and `two`. `request` is the engine's latest."""
    _agent_server.script("Done.")
    yield _agent_server
    _agent_server.turnstile.allow()
