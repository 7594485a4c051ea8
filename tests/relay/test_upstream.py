"""The upstream backend, against a server that misbehaves on request."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from email.utils import formatdate

import openai
import pytest

from emberline.protocol.errors import SetupError
from emberline.service import Service
from tests.relay.upstream import DONE, Exchange, Upstream, frame, refusal
from tests.support.batches import numbered, reply_text, rows, submit, wait
from tests.support.http_server import http_server
from tests.support.processes import SMOL, eventually, free_port
from tests.support.serving import client_for, joined, serving, settings_for, user


@pytest.fixture
def upstream():
    upstream = Upstream()
    with http_server(Exchange, upstream) as upstream.url:
        yield upstream


@pytest.fixture
def relay(upstream, tmp_path):
    with ExitStack() as stack:

        def start(**settings):
            settings = settings_for(**{"upstream_url": upstream.url, "store": str(tmp_path)} | settings)
            return client_for(stack.enter_context(serving(settings, None)))

        yield start
        upstream.gate.set()


def ask(client, text="Hello", **options):
    return client.chat.completions.create(model=SMOL, messages=user(text), **options)


@pytest.mark.parametrize(("base", "path"), [("", "/v1"), ("/v1/", "/v1"), ("/openai/v2", "/openai/v2")])
def test_each_side_sees_its_own_key_and_model_name(upstream, relay, base, path):
    client = relay(upstream_url=upstream.url + base, upstream_api_key="theirs\n", upstream_model="big")
    reply = ask(client, seed=7)
    assert (reply.model, reply.choices[0].message.content) == (SMOL, "Hello")
    [seen] = upstream.seen
    assert (seen.path, seen.headers["Authorization"]) == (f"{path}/chat/completions", "Bearer theirs")
    assert seen.body == {"model": "big", "messages": user("Hello"), "seed": 7}


@pytest.mark.parametrize(
    "setting", [{"upstream_api_key": "one\ntwo"}, {"upstream_url": "http://127.0.0.1:port"}]
)
def test_a_setting_that_cannot_work_stops_the_start(setting):
    with pytest.raises(SetupError, match=next(iter(setting)).upper()):
        Service(settings_for(**{"upstream_url": "http://127.0.0.1:9"} | setting))


def test_a_stream_survives_comments_line_separators_and_cuts_between_any_bytes(upstream, relay):
    data = b": ping\n\ndata:\n\n" + frame("é\u2028") + frame("🙂", "stop") + DONE
    upstream.script = [lambda exchange: exchange.events(bytes([byte]) for byte in data)]
    chunks = list(ask(relay(), stream=True))
    assert (joined(chunks), {chunk.model for chunk in chunks}) == (("é\u2028🙂", "stop"), {SMOL})


@pytest.mark.parametrize(
    ("ending", "reason"),
    [
        (b"", "ended early"),
        (b'data: {"error": {"message": "Out of memory."}}\n\n' + DONE, "Out of memory"),
        (b"data: <html>\n\n" + DONE, "something other than a reply"),
    ],
)
def test_a_stream_that_goes_wrong_is_an_error(upstream, relay, ending, reason):
    upstream.script = [lambda exchange: exchange.events([frame("Hi"), ending])]
    with pytest.raises(openai.APIError, match=reason):
        list(ask(relay(), stream=True))


@pytest.mark.parametrize(
    ("theirs", "body", "ours", "reason"),
    [
        (400, {"error": {"message": "Too long.", "code": 400}}, 400, "Too long"),
        (422, {"object": "error", "message": "Too odd."}, 400, "Too odd"),
        (401, None, 503, "answered 401"),
        (500, b"<html>", 500, "answered 500: <html>"),
        (504, None, 504, "ran out of time"),
        (200, b"<html>", 500, "something other than a reply"),
    ],
)
def test_a_refusal_blames_the_right_side_and_is_not_tried_again(upstream, relay, theirs, body, ours, reason):
    upstream.script = [refusal(theirs, body)]
    with pytest.raises(openai.APIStatusError, match=reason) as caught:
        ask(relay())
    assert (caught.value.status_code, len(upstream.seen)) == (ours, 1)


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_waited_out(upstream, relay, as_date):
    client, moment = relay(), int(time.time()) + 2
    upstream.script = [
        refusal(429, headers={"Retry-After": formatdate(moment, usegmt=True) if as_date else "1"})
    ]
    ask(client)
    first, second = upstream.seen
    assert second.at >= (moment if as_date else first.at + 1) - 0.01


@pytest.mark.parametrize("value", ["soon", "-1", "9" * 400], ids=["word", "negative", "huge"])
def test_a_senseless_retry_after_is_ignored(upstream, relay, value):
    upstream.script = [refusal(503, headers={"Retry-After": value})]
    assert ask(relay()).choices


@pytest.mark.parametrize("status", [429, 503])
def test_a_wait_too_long_for_a_live_call_is_passed_on(upstream, relay, status):
    upstream.script = [refusal(status, headers={"Retry-After": "600"})]
    with pytest.raises(openai.APIStatusError, match="Not now") as caught:
        ask(relay())
    assert (caught.value.status_code, caught.value.response.headers["Retry-After"]) == (status, "600")


def test_a_batch_sends_nothing_during_a_long_retry_after(upstream, relay, caplog):
    upstream.script = [refusal(429, headers={"Retry-After": "600"})]
    client = relay(max_running=1, lease_seconds=2)
    batch = submit(client, numbered(2))
    eventually(lambda: caplog.text.count("will be tried again") >= 2 or len(upstream.seen) > 1)
    assert len(upstream.seen) == 1
    assert client.batches.retrieve(batch.id).request_counts.failed == 0


def test_a_server_that_is_down_is_a_503(relay):
    client = relay(upstream_url=f"http://127.0.0.1:{free_port()}", wake_seconds=0)
    with pytest.raises(openai.InternalServerError, match="cannot be reached") as caught:
        ask(client)
    assert (caught.value.status_code, caught.value.response.headers["Retry-After"]) == (503, "1")


def test_live_calls_run_wait_and_are_refused_by_the_limits(upstream, relay):
    upstream.otherwise = Exchange.echo_at_the_gate
    client = relay(max_running=2, max_waiting=1)
    with ThreadPoolExecutor(5) as pool:
        calls = [pool.submit(ask, client) for _ in range(5)]
        eventually(lambda: sum(call.done() for call in calls) == 2 and len(upstream.seen) >= 2)
        assert len(upstream.seen) == 2
        upstream.gate.set()
    assert sorted(getattr(call.exception(), "status_code", 200) for call in calls) == [
        200,
        200,
        200,
        429,
        429,
    ]


def test_a_batch_leaves_seats_for_live_calls(upstream, relay):
    upstream.otherwise = Exchange.echo_at_the_gate
    client = relay(max_running=4)
    batch = submit(client, numbered(10))
    eventually(lambda: len(upstream.seen) >= 3)
    upstream.script = [Exchange.echo]
    assert ask(client).choices[0].message.content == "Hello"
    assert len(upstream.seen) == 4
    upstream.gate.set()
    output = rows(client, wait(client, batch).output_file_id)
    assert [reply_text(row) for row in output] == [f"Say {n}" for n in range(10)]


@pytest.mark.parametrize("stream", [True, False])
def test_a_caller_who_leaves_hangs_up_upstream_and_frees_the_seat(upstream, relay, stream):
    upstream.script = [Exchange.go_on_until_hung_up]
    client = relay(max_running=1)
    if stream:
        with ask(client, stream=True) as chunks:
            next(chunks)
    else:
        with pytest.raises(openai.APITimeoutError):
            ask(client, timeout=1.5)
    assert upstream.hung_up.wait(60)
    assert ask(client).choices


def test_cancelling_a_batch_hangs_up_upstream(upstream, relay):
    upstream.otherwise = Exchange.go_on_until_hung_up
    client = relay(lease_seconds=2)
    batch = submit(client, numbered(1))
    eventually(lambda: upstream.seen)
    client.batches.cancel(batch.id)
    assert upstream.hung_up.wait(60)
    assert wait(client, batch).status == "cancelled"


def test_only_the_lines_that_the_server_cannot_answer_become_errors(upstream, relay):
    faults = {"Say 1": refusal(400), "Say 2": refusal(500), "Say 3": refusal(504)}
    upstream.otherwise = lambda exchange: faults.get(exchange.seen.text, Exchange.echo)(exchange)
    client = relay()
    batch = wait(client, submit(client, numbered(5)))
    assert [row["custom_id"] for row in rows(client, batch.output_file_id)] == ["id-0", "id-4"]
    assert [row["custom_id"] for row in rows(client, batch.error_file_id)] == ["id-1", "id-2", "id-3"]


def test_no_line_is_blamed_while_the_server_fails_on_everything(upstream, relay, caplog):
    upstream.otherwise = refusal(500)
    client = relay(lease_seconds=2)
    batch = submit(client, numbered(1))
    eventually(lambda: "fails on every request" in caplog.text)
    upstream.otherwise = Exchange.echo
    assert wait(client, batch).request_counts.completed == 1
