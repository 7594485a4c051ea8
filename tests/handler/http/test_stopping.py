"""SIGTERM, and an engine that fails."""

from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from tests.support.processes import answers, eventually
from tests.support.running import stand_in_server


def test_sigterm_refuses_new_calls_and_finishes_those_under_way(tmp_path):
    with stand_in_server(tmp_path) as server, ThreadPoolExecutor() as pool:
        with server.while_there_is("hold"):
            whole, streamed = (pool.submit(server.chat, stream=stream) for stream in (False, True))
            eventually(lambda: (now := server.metrics())["running_sequences"] + now["waiting_sequences"] == 2)
            server.process.terminate()
            eventually(lambda: not answers(f"{server.url}/health"))
            assert server.process.poll() is None
        assert whole.result().json()["choices"][0]["message"]["content"] == "012"
        assert streamed.result().text.endswith("data: [DONE]\n\n")
        assert server.process.wait(60) == 0


def test_a_call_that_outlasts_the_drain_breaks_off_and_does_not_look_finished(tmp_path):
    with stand_in_server(tmp_path, drain_seconds=0) as server, ThreadPoolExecutor() as pool:
        with server.while_there_is("hold"):
            streamed = pool.submit(server.chat, stream=True)
            eventually(lambda: server.metrics()["running_sequences"])
            server.process.terminate()
            with pytest.raises(httpx2.TransportError):
                streamed.result()
        assert server.process.wait(60) == 0


def test_sigterm_does_not_wait_for_the_model_to_load(tmp_path):
    (tmp_path / "unloaded").touch()
    with stand_in_server(tmp_path, "health") as server:
        server.process.terminate()
        assert server.process.wait(60) == 0


def test_an_engine_that_cannot_go_on_ends_the_process_and_says_why(tmp_path):
    with stand_in_server(tmp_path) as server, server.while_there_is("broken"), ThreadPoolExecutor() as pool:
        pool.submit(server.chat)
        assert server.process.wait(60) == 1
        assert "the device fell over" in server.logged(level="CRITICAL")["message"]
