import pytest

from tests.support.processes import SMOL, serve_process
from tests.support.scripted import END, OTHER_END, ScriptedRunner, scripted_backend
from tests.support.serving import client_for, serving, settings_for, user

RUNNER = ScriptedRunner()


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """A real server around a runner that says what it is told."""
    store = str(tmp_path_factory.mktemp("store"))
    settings = settings_for(
        store=store, model_aliases="gpt-4o", max_running=4, max_waiting=1, default_top_p=0.5
    )
    model = {"end_tokens": {END, OTHER_END}, "defaults": {"temperature": 0.3, "top_p": 0.9}}
    with serving(settings, scripted_backend(settings, RUNNER, **model)) as url:
        yield url


@pytest.fixture
def runner():
    RUNNER.reset()
    return RUNNER


@pytest.fixture
def client(url, runner):
    return client_for(url)


@pytest.fixture
def chat(client):
    return lambda **fields: client.chat.completions.create(**{"model": SMOL, "messages": user("Hi")} | fields)


@pytest.fixture(scope="package")
def smol_url(tmp_path_factory):
    """`emberline serve` on SmolLM2."""
    with serve_process(tmp_path_factory.mktemp("server")) as (url, _):
        yield url
