"""Each limit, at it, just over it and far over it, in a server whose memory and CPU time are capped."""

import asyncio
import itertools
import json
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack

import httpx2
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batch.storage.files import MAX_FILE_BYTES
from batch.tables.rows import MAX_DEPTH
from emberline.backends.admission import Admission
from emberline.backends.builtin.engine_client import CHARACTERS_PER_TOKEN, MAX_TEXT_CHARACTERS
from emberline.protocol.base import MAX_INPUTS, Priority
from emberline.protocol.chat import MAX_MESSAGES, ChatReply, ChatRequest
from emberline.protocol.errors import InvalidRequest, Overloaded
from emberline.protocol.generation import (
    MAX_CHOICES,
    MAX_SCHEMA_CHARACTERS,
    MAX_STOP_CHARACTERS,
    MAX_STOPS,
    MAX_TOOLS,
)
from handler.http import body_limits
from handler.http.body_limits import MAX_FORM_BYTES, MAX_VALUES
from tests.handler.http.conftest import SEATS
from tests.support.processes import ROOT, eventually
from tests.support.running import CHAT, raw_chat, request_head, stand_in_server
from tests.support.scripted import EchoBackend
from tests.support.serving import error_of, serving, settings_for, user
from tests.support.stand_in import CONTEXT

MB = 2**20
BODY_BYTES = 50 * MB
COMPLETIONS = "/v1/completions"
JSON = {"Content-Type": "application/json"}
FORM = {"Content-Type": "multipart/form-data; boundary=cut"}


def chat(**fields):
    return CHAT, json.dumps({"messages": user("Hi"), "max_tokens": 1} | fields)


def complete(prompt):
    return COMPLETIONS, json.dumps({"prompt": prompt, "max_tokens": 1})


def with_unknown_field(text):
    return COMPLETIONS, f'{{"prompt":"Hi","unknown":{text}}}'


def of_bytes(size):
    padding = size - len(with_unknown_field('""')[1])
    return with_unknown_field(f'"{"a" * padding}"')


def with_schema(size):
    schema = {"type": "integer", "title": ""}
    schema["title"] = "a" * (size - len(json.dumps(schema)))
    return chat(response_format={"type": "json_schema", "json_schema": {"schema": schema}})


def with_tools(count):
    return chat(tools=[{"type": "function", "function": {"name": f"f{n}"}} for n in range(count)])


def spaces(size):
    """The text that makes the fewest tokens."""
    return " " * size


def in_prompts(size, each=500_000):
    return complete([spaces(min(each, size - start)) for start in range(0, size, each)])


LIMITS = {
    "body": (of_bytes, BODY_BYTES, 4 * BODY_BYTES, "request_too_large"),
    "depth": (
        lambda n: with_unknown_field("[" * (n - 1) + "]" * (n - 1)),
        MAX_DEPTH,
        10**7,
        "nested_too_deep",
    ),
    "values": (lambda n: with_unknown_field(f"[{'0,' * (n - 3)}0]"), MAX_VALUES, 10**7, "request_too_large"),
    "messages": (lambda n: chat(messages=user("a") * n), MAX_MESSAGES, 10**5, "messages"),
    "n": (lambda n: chat(n=n), MAX_CHOICES, 10**30, "n"),
    "stops": (lambda n: chat(stop=["x"] * n), MAX_STOPS, 400_000, "stop"),
    "stop length": (lambda n: chat(stop="x" * n), MAX_STOP_CHARACTERS, 10**7, "stop[0]"),
    "schema": (with_schema, MAX_SCHEMA_CHARACTERS, 10**7, "response_format.json_schema.schema"),
    "tools": (with_tools, MAX_TOOLS, 10**5, "tools"),
    "inputs": (lambda n: complete(["a"] * n), MAX_INPUTS, 400_000, "prompt"),
    "tokens": (lambda n: complete([5] * n), CONTEXT - 1, 400_000, "context_length_exceeded"),
    "text": (
        lambda n: complete(spaces(n)),
        CHARACTERS_PER_TOKEN * CONTEXT,
        40 * MB,
        "context_length_exceeded",
    ),
    "all text": (in_prompts, MAX_TEXT_CHARACTERS, 40 * MB, "request_too_large"),
}


def post(server, path, body):
    return server.http.post(path, content=body, headers=JSON)


@pytest.mark.parametrize("name", LIMITS)
def test_a_request_at_a_limit_is_answered_and_one_over_it_is_told_why_not(server, name):
    make, most, far_over, cause = LIMITS[name]
    assert post(server, *make(most)).status_code == 200
    for size in (most + 1, far_over):
        error = error_of(post(server, *make(size)), 413 if cause == "request_too_large" else 400)
        assert cause in (error["code"], error["param"])


def test_the_manual_states_each_limit():
    manual = (ROOT / "docs/operations.md").read_text()
    stated = [most for name, (_, most, *_) in LIMITS.items() if name not in ("body", "tokens", "text")]
    assert [most for most in (*stated, CHARACTERS_PER_TOKEN) if f" {most:,}" not in manual] == []


@pytest.mark.parametrize(
    "fields",
    [
        lambda text: {"messages": user(text)},
        lambda text: {"messages": [{"role": "assistant", "function_call": {"name": "f", "arguments": text}}]},
    ],
)
def test_a_huge_text_is_refused_before_it_is_tokenized(server, fields):
    error = error_of(server.chat(**fields("a b " * 10 * MB)), 400)
    assert (error["code"], "characters" in error["message"]) == ("context_length_exceeded", True)


def test_the_largest_image_gets_as_far_as_the_model(server):
    url = "data:image/png;base64," + "A" * (20 * MB * 4 // 3)
    response = server.chat(messages=user([{"type": "image_url", "image_url": {"url": url}}]))
    assert "reads only text" in error_of(response, 400)["message"]


def test_a_body_that_states_no_length_is_cut_off_too(server):
    response = server.http.post(CHAT, content=itertools.repeat(b" " * MB, 200), headers=JSON)
    assert error_of(response, 413)["code"] == "request_too_large"


@pytest.mark.parametrize(
    ("path", "length"), [("/v1/files", MAX_FORM_BYTES + 1), ("/v1/files", 10**18), (CHAT, BODY_BYTES + 1)]
)
def test_a_stated_length_is_refused_before_a_byte_is_read(server, path, length):
    with server.connect() as connection:
        connection.sendall(request_head(path, length, FORM["Content-Type"]))
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_call_that_is_refused_for_its_length_has_no_effect(server):
    upload = {"bytes": 1, "filename": "a", "mime_type": "text/plain", "purpose": "batch"}
    path = f"/v1/uploads/{server.http.post('/v1/uploads', json=upload).json()['id']}"
    with server.connect() as connection:
        connection.sendall(request_head(f"{path}/cancel", BODY_BYTES + 1, JSON["Content-Type"]))
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert server.http.post(f"{path}/parts", files={"data": b"a"}).is_success


def form(size):
    yield b'--cut\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
    yield b'--cut\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    yield from itertools.repeat(b"a" * MB, size // MB)
    yield b"a" * (size % MB) + b"\r\n--cut--\r\n"


@pytest.mark.parametrize("size", [BODY_BYTES + MB, pytest.param(MAX_FILE_BYTES, marks=pytest.mark.slow)])
def test_a_file_may_be_larger_than_any_other_body(server, size):
    assert server.http.post("/v1/files", content=form(size), headers=FORM).json()["bytes"] == size


def test_a_file_that_states_no_length_is_cut_off_too(tmp_path, monkeypatch):
    monkeypatch.setattr(body_limits, "MAX_FORM_BYTES", 2 * MB)
    with serving(settings_for(store=str(tmp_path)), EchoBackend()) as url:
        response = httpx2.post(f"{url}/v1/files", content=form(8 * MB), headers=FORM)
        assert error_of(response, 413)["code"] == "request_too_large"
        assert httpx2.get(f"{url}/v1/files").json()["data"] == []


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_FSIZE"), reason="needs Linux's prlimit")
@pytest.mark.parametrize("size", [MB // 2, 3 * MB], ids=["in the store", "while it arrives"])
def test_a_failed_write_is_the_servers_fault_and_leaves_nothing(server, size):
    upload = {"bytes": size, "filename": "a", "mime_type": "text/plain", "purpose": "batch"}
    parts = f"/v1/uploads/{server.http.post('/v1/uploads', json=upload).json()['id']}/parts"
    process, before = psutil.Process(server.process.pid), server.http.get("/v1/files").json()
    limits = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (MB // 4, limits[1]))
    try:
        responses = [
            server.http.post("/v1/files", content=form(size), headers=FORM),
            server.http.post(parts, files={"data": b"a" * size}),
            post(server, *of_bytes(3 * MB)),
        ]
    finally:
        process.rlimit(psutil.RLIMIT_FSIZE, limits)
    for error in (error_of(response, 503) for response in responses):
        assert (error["code"], "File too large" in error["message"]) == ("storage_failed", True)
    assert server.http.get("/v1/files").json() == before


@pytest.mark.parametrize(
    "part",
    [f'name="purpose"\r\n\r\n{"a" * 20_000}', f'name="{"a" * 2 * MB}"\r\n\r\n'],
    ids=["value", "header"],
)
def test_only_the_file_in_a_form_may_be_large(server, part):
    body = f"--cut\r\nContent-Disposition: form-data; {part}\r\n--cut--\r\n"
    assert error_of(server.http.post("/v1/files", content=body, headers=FORM), 400)["param"] is None


def test_a_form_holds_few_files(server):
    response = server.http.post("/v1/files", files=[("file", ("a", b"a"))] * 900, data={"purpose": "batch"})
    assert "Too many files" in error_of(response, 400)["message"]


def test_another_encoding_cannot_hide_its_depth(server):
    _, body = with_unknown_field("[" * 100 + "]" * 100)
    assert "UTF-8" in error_of(post(server, COMPLETIONS, body.encode("utf-16")), 400)["message"]


@given(st.lists(st.text('[]{}"\\,é\0', max_size=9), min_size=MAX_DEPTH, max_size=MAX_DEPTH), st.booleans())
def test_nothing_inside_a_string_counts_as_depth(texts, as_ascii):
    value = "[" * 99
    for level, text in enumerate(texts):
        value = [text, value] if level % 2 else {text: value}
    body_limits._check_json(json.dumps(value, ensure_ascii=as_ascii).encode())
    with pytest.raises(InvalidRequest, match="nested"):
        body_limits._check_json(json.dumps([value], ensure_ascii=as_ascii).encode())


@pytest.mark.parametrize(("n", "accepted"), [(1, SEATS), (4, 2)])
def test_a_burst_of_streams_cannot_slip_past_the_waiting_line(server, n, accepted):
    with ExitStack() as stack, server.while_there_is("hold"):
        connections = [stack.enter_context(server.connect()) for _ in range(20 * SEATS)]
        for connection in connections:
            connection.sendall(raw_chat(stream=True, n=n))
        statuses = [connection.recv(12)[-3:] for connection in connections]
        assert (statuses.count(b"200"), set(statuses)) == (accepted, {b"200", b"429"})
        eventually(
            lambda: (now := server.metrics())["running_sequences"] + now["waiting_sequences"] == n * accepted
        )


def test_a_reply_holds_its_place_before_it_is_read_and_frees_it_if_it_never_is():
    async def prepare():
        return ChatReply(ChatRequest.minimal(), None)

    with asyncio.Runner() as runner:
        admit = Admission(1).admit
        unread = runner.run(admit(Priority.LIVE, 1, prepare))
        with pytest.raises(Overloaded):
            runner.run(admit(Priority.LIVE, 1, prepare))
        runner.run(admit(Priority.BATCH, 1, prepare))
        del unread
        runner.run(admit(Priority.LIVE, 1, prepare))


def test_the_waiting_line_holds_while_the_model_loads(tmp_path):
    (tmp_path / "unloaded").touch()
    with (
        stand_in_server(tmp_path, "health", max_running=1, max_waiting=1) as server,
        ThreadPoolExecutor(5) as pool,
    ):
        replies = as_completed([pool.submit(server.chat) for _ in range(5)], timeout=120)
        refused = [next(replies).result().status_code for _ in range(3)]
        (tmp_path / "unloaded").unlink()
        assert (refused, [reply.result().status_code for reply in replies]) == ([429] * 3, [200] * 2)
