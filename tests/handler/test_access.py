"""Keys, listening, and what the command says when it cannot start."""

import socket

import httpx2
import openai
import pytest

from batch.depot import Depot
from emberline.protocol.errors import SetupError
from emberline.service import Service
from handler.app import create_app
from handler.auth import check_listening
from tests.support.processes import emberline
from tests.support.scripted import EchoBackend
from tests.support.serving import client_for, serving, settings_for


def test_every_route_but_health_needs_the_key(tmp_path):
    settings = settings_for(store=str(tmp_path), api_key="sesame")
    paths = create_app(Service(settings), Depot.open(settings)).openapi()["paths"]
    with serving(settings, EchoBackend()) as url:
        statuses = {
            (method, path): httpx2.request(method, url + path).status_code
            for path in paths
            for method in paths[path]
        }
        assert len(statuses) > 10
        assert {path for (_, path), status in statuses.items() if status != 401} == {"/health", "/ready"}
        for key in ("sesam", "sesame2", "SESAME"):
            with pytest.raises(openai.AuthenticationError):
                client_for(url, api_key=key).models.list()
        assert httpx2.get(f"{url}/v1/models", headers={"authorization": b"Bearer \xe9"}).status_code == 401
        assert client_for(url, api_key="sesame").models.list().data


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.1"])
def test_listening_beyond_loopback_needs_a_key_or_consent(address):
    with pytest.raises(SetupError, match="EMBERLINE_API_KEY"):
        check_listening(settings_for(), address)
    check_listening(settings_for(api_key="k"), address)
    check_listening(settings_for(allow_anonymous=True), address)


@pytest.mark.parametrize(
    ("flags", "settings", "reason"),
    [
        (["--host", "0.0.0.0"], {"api_key": ""}, "no API key"),
        (["--port", "many"], {}, "--port (EMBERLINE_PORT)"),
        ([], {"dtype": "int3"}, "EMBERLINE_DTYPE"),
        ([], {"store": "s3://bucket"}, "EMBERLINE_QUEUE_URL"),
        (["--port", "0", "--model", "./nowhere"], {}, "'./nowhere' does not exist"),
    ],
)
def test_a_bad_start_gets_one_clear_line(tmp_path, flags, settings, reason):
    result = emberline("serve", *flags, cwd=tmp_path, **settings)
    assert result.returncode != 0
    assert reason in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_a_taken_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = emberline("serve", "--port", port, cwd=tmp_path, port=1)  # the flag outranks the variable
    assert (result.returncode, f"127.0.0.1:{port}" in result.stderr) == (2, True)
