"""Callers that stop reading or sending."""

import http.client
import json
import time
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.support.processes import eventually
from tests.support.running import CHAT, raw_chat, request_head, stand_in_server

# Each frame repeats the model's name, so that the kernel's buffers fill soon.
ENDLESS = {"stream": True, "ignore_eos": True, "model": "m" * 8000}
KEY = "a-key-that-is-long-enough-for-a-test"


@pytest.fixture(scope="module")
def hasty(tmp_path_factory):
    with stand_in_server(tmp_path_factory.mktemp("hasty"), stall_seconds=1) as server:
        yield server


def read_to_the_end(connection):
    data = b""
    with suppress(ConnectionResetError):
        while piece := connection.recv(2**20):
            data += piece
    return data


def test_a_stalled_reader_leaves_the_engine_and_loses_nothing_when_it_reads_on(server):
    tokens = 2000

    def is_set_aside():
        before = server.metrics()
        time.sleep(0.3)
        return all(
            (now["waiting_sequences"], now["kv_blocks_used"], now["generated_tokens_total"])
            == (2, 0, before["generated_tokens_total"])
            for now in (before, server.metrics())
        )

    with server.connect() as connection:
        connection.sendall(raw_chat(n=2, max_tokens=tokens, **ENDLESS))
        eventually(is_set_aside)  # had they run to their end, their tokens would all be in memory
        assert server.chat().is_success
        (response := http.client.HTTPResponse(connection)).begin()
        frames = [line.removeprefix(b"data: ") for line in response.read().split(b"\n") if b"data: {" in line]
    choices = [json.loads(frame)["choices"][0] for frame in frames]
    for index in (0, 1):
        text = "".join(choice["delta"].get("content", "") for choice in choices if choice["index"] == index)
        assert text == "0123456789" * (tokens // 10)


def test_a_reader_that_never_reads_on_is_dropped(hasty):
    with hasty.connect() as connection:
        connection.sendall(raw_chat(**ENDLESS))
        hasty.logged(message="Dropped a caller that read nothing for 1 s")
        hasty.wait_until_idle()
        assert b"[DONE]" not in read_to_the_end(connection)


def test_a_caller_that_waits_for_the_model_is_not_dropped(hasty):
    with hasty.connect() as connection:
        with hasty.while_there_is("hold"):
            connection.sendall(raw_chat())
            time.sleep(2)
        assert connection.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize(
    ("sent", "reply"),
    [
        (b"POST /v1/cha", b""),
        (request_head(CHAT, 99) + b"{", b"HTTP/1.1 408"),
        (request_head("/v1/files", 99, "multipart/form-data; boundary=cut") + b"--cut", b"HTTP/1.1 408"),
    ],
)
def test_a_sender_that_stalls_is_dropped(hasty, sent, reply):
    with hasty.connect() as connection:
        connection.sendall(sent)
        assert read_to_the_end(connection)[:12] == reply


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    with stand_in_server(tmp_path_factory.mktemp("keyed"), api_key=KEY) as server:
        yield server


@pytest.mark.parametrize(
    ("target", "key"), [("GET /health", ""), ("POST /ready", ""), ("GET /", ""), (f"POST {CHAT}", KEY)]
)
def test_bodies_that_are_never_finished_hold_little_memory(keyed, target, key):
    size, process = 40 * 2**20, psutil.Process(keyed.process.pid)
    head = (
        f"{target} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {key}\r\nContent-Length: {size + 1}\r\n\r\n"
    )
    before = process.memory_info().rss
    with ExitStack() as stack:
        for _ in range(8):
            stack.enter_context(keyed.connect()).sendall(head.encode() + b" " * size)
        assert keyed.chat().is_success
        assert process.memory_info().rss - before < size
