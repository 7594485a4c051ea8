import pytest

from tests.support.running import stand_in_server

SEATS = 6


@pytest.fixture(scope="package")
def shared_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operations")
    with stand_in_server(folder, max_running=4, max_waiting=SEATS - 4) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """Whatever a test did to it, it must hold nothing afterwards, and still answer."""
    yield shared_server
    shared_server.wait_until_idle()
    assert shared_server.chat().json()["choices"][0]["message"]["content"] == "012"
