"""Logs and request ids."""

import json
import logging
import sys

import httpx2
import pytest

from emberline import logs
from emberline.protocol.errors import ApiError, Unavailable
from tests.support.batches import line, submit, wait
from tests.support.running import CHAT, json_lines
from tests.support.scripted import EchoBackend
from tests.support.serving import client_for, error_of, serving, settings_for, user

SECRET, KEY = "my-private-words", "my-private-key"


@pytest.fixture
def configure(monkeypatch):
    """Logging as the commands set it up, put back afterwards."""
    monkeypatch.setattr(logging.root, "handlers", [])
    yield lambda **settings: logs.configure(settings_for(**settings))
    logging.captureWarnings(False)
    for package in ("emberline", "batch", "handler"):
        logging.getLogger(package).setLevel(logging.NOTSET)


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_leaves_one_line_under_the_id_of_its_reply(server, stream):
    request_id = server.chat(stream=stream).headers["x-request-id"]
    entry = server.logged(request_id=request_id)
    assert (entry["message"], entry["status"], entry["generated_tokens"]) == (f"POST {CHAT}", 200, 4)
    assert 0 <= entry["first_token_seconds"] <= entry["seconds"]
    assert server.log().count(request_id) == 1


def test_a_refusal_has_an_id_and_its_code_in_the_log(server):
    refusals = {
        "invalid_value": server.chat(n=0),
        "foreign_host": server.http.get("/v1/models", headers={"Host": "example.com"}),
        "nested_too_deep": server.http.post(CHAT, content="[" * 99),
    }
    for code, response in refusals.items():
        assert server.logged(request_id=response.headers["x-request-id"])["error"] == code


@pytest.mark.parametrize(("given", "is_kept"), [("proxy-1", True), ('a" b', False), ("a" * 129, False)])
def test_a_callers_id_is_kept_if_it_is_plain(server, given, is_kept):
    echoed = server.http.get("/v1/models", headers={"x-request-id": given}).headers["x-request-id"]
    assert (echoed == given, echoed.startswith("req_")) == (is_kept, not is_kept)


def test_a_batch_can_be_followed_by_its_id_and_no_line_quotes_a_request(server):
    client = client_for(server.url, api_key=KEY)
    batch = wait(client, submit(client, [line(SECRET, SECRET), line("bad", SECRET, n=SECRET)]))
    server.logged(batch_id=batch.id, message="POST /v1/batches")
    server.logged(batch_id=batch.id, shard=0)
    assert server.logged(batch_id=batch.id, status="completed")["failed"] == 1
    server.chat(messages=user(SECRET))
    server.chat(messages=user([{"type": SECRET}]))
    server.logged(request_id=server.http.get(f"/v1/models?key={KEY}").headers["x-request-id"])
    assert "private" not in server.log()
    assert all(json.loads(each) for each in server.log().splitlines())


@pytest.mark.parametrize("log_format", ["json", "text"])
def test_a_failure_is_logged_with_its_place_and_without_its_words(tmp_path, capsys, configure, log_format):
    async def fail(text):
        try:
            {}[text]
        except KeyError as error:
            raise ExceptionGroup(text, [ValueError(text), ApiError(text)]) from error

    configure(log_format=log_format, log_level="debug")
    settings = settings_for(store=str(tmp_path), api_key=KEY)
    with serving(settings, EchoBackend(fail)) as url:
        headers = {"Authorization": f"Bearer {KEY}"}
        whole, streamed = (
            httpx2.post(url + CHAT, headers=headers, json={"messages": user(SECRET), "stream": stream})
            for stream in (False, True)
        )
        client = client_for(url, api_key=KEY)
        assert wait(client, submit(client, [line("a", SECRET)])).request_counts.failed == 1
    log = capsys.readouterr().err
    assert error_of(whole, 500)["message"] in streamed.text
    assert all(each in log for each in (whole.headers["x-request-id"], "KeyError", "ValueError", "in fail"))
    assert "private" not in log


@pytest.mark.parametrize(
    ("error", "shown"),
    [
        (Unavailable(f"It is busy: {SECRET}", code="upstream_unavailable"), "It is busy"),
        (ApiError(SECRET, code="upstream_error"), "ApiError (upstream_error)"),
        (Unavailable("S3: Access Denied", code="aws_unavailable"), "S3: Access Denied"),
        (OSError("The disk is full"), "OSError: The disk is full"),
    ],
)
def test_only_words_that_cannot_be_a_users_are_kept(capsys, configure, error, shown):
    configure()
    logging.getLogger("batch").warning("%s", error)
    assert json_lines(capsys.readouterr().err)[0]["message"] == shown


def test_a_terminal_gets_text_that_a_caller_cannot_steer(capsys, configure, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    configure()
    with logs.fields(status=404):
        logging.getLogger("handler").info("GET %s", "/a\n\x1b[2J")
    assert capsys.readouterr().err[8:] == " INFO GET /a\\n\\x1b[2J status=404\n"
