"""The upstream backend, against a server that misbehaves on request."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from email.utils import formatdate

import openai
import pytest

from emberline.protocol.errors import SetupError
from emberline.service import Service
from tests.support.batches import numbered, reply_text, rows, submit, wait
from tests.support.http_server import http_server
from tests.support.processes import SMOL, eventually, free_port
from tests.support.serving import client_for, joined, serving, settings_for, user
from tests.support.upstream import DONE, Exchange, Upstream, frame, refusal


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


def test_a_null_delta_is_an_empty_one(upstream, relay):
    last = frame("", "stop").replace(b'{"content": ""}', b"null")
    upstream.script = [lambda exchange: exchange.events([frame("Hi"), last, DONE])]
    choice = list(ask(relay(), stream=True))[-1].choices[0]
    assert (choice.delta.content, choice.finish_reason) == (None, "stop")


def test_a_stream_needs_no_label_and_no_blank_lines(upstream, relay):
    pieces = [piece.strip() + b"\n" for piece in (frame("Hi"), frame("!", "stop"), DONE)]
    upstream.script = [lambda exchange: exchange.stream(200, pieces, {"Content-Type": "text/plain"})]
    assert joined(list(ask(relay(), stream=True))) == ("Hi!", "stop")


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
        (200, b"{}", 500, "choices: Field required"),
        (200, {"choices": [{"message": {"content": 7}}]}, 500, "message.content: Input should be"),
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


def test_a_retry_after_holds_back_all_lines_but_not_for_a_day(upstream, relay, monkeypatch):
    monkeypatch.setattr("emberline.backends.relay._LONGEST_HOLD_SECONDS", 1, raising=False)
    upstream.script = [refusal(429, headers={"Retry-After": "86400"})]
    client = relay(wake_seconds=0)
    with pytest.raises(openai.RateLimitError):
        ask(client)
    assert wait(client, submit(client, numbered(2)), seconds=30).request_counts.completed == 2
    refused, first_line, _ = upstream.seen
    assert first_line.at >= refused.at + 1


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


def answer_but_for(upstream, faults):
    upstream.otherwise = lambda exchange: faults.get(exchange.seen.text, Exchange.echo)(exchange)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        *((refusal(status), f"answered {status}: Not now") for status in (403, 404, 500, 502)),
        (refusal(504), "ran out of time"),
        (refusal(200, b"{}"), "something other than a reply"),
    ],
)
def test_a_line_that_is_always_refused_fails_and_costs_its_neighbours_nothing(upstream, relay, fault, reason):
    answer_but_for(upstream, {"Say 1": fault, "Say 2": refusal(400)})
    client = relay()
    batch = wait(client, submit(client, numbered(12)), seconds=30)
    refused, rejected = rows(client, batch.error_file_id)
    assert (refused["custom_id"], refused["error"]["code"]) == ("id-1", "line_failed")
    assert reason in refused["error"]["message"]
    assert (rejected["response"]["status_code"], batch.request_counts.completed) == (400, 10)
    asked = Counter(seen.text for seen in upstream.seen)
    assert {text for text, count in asked.items() if count > 1} == {"Say 1", "Hi"}


def test_a_line_that_hangs_fails_even_if_blanks_keep_coming(upstream, relay):
    def blanks():
        while not upstream.gate.wait(0.1):
            yield b" "

    answer_but_for(upstream, {"Say 0": lambda exchange: exchange.events(blanks())})
    client = relay(upstream_timeout_seconds=1)
    batch = wait(client, submit(client, numbered(1)), seconds=60)
    [row] = rows(client, batch.error_file_id)
    assert "no reply in 1 s (EMBERLINE_UPSTREAM_TIMEOUT_SECONDS)" in row["error"]["message"]


@pytest.mark.parametrize("status", [429, 503])
def test_a_line_is_never_blamed_for_a_server_that_says_it_is_busy(upstream, relay, monkeypatch, status):
    monkeypatch.setattr("emberline.backends.relay._LONGEST_PAUSE", 0)
    answer_but_for(upstream, {"Say 0": refusal(status)})
    client = relay()
    batch = submit(client, numbered(1))
    eventually(lambda: len(upstream.seen) > 20)
    upstream.otherwise = Exchange.echo
    assert wait(client, batch).request_counts.completed == 1


@pytest.mark.parametrize("fault", [refusal(401), refusal(502), refusal(200, b"{}")])
def test_no_line_is_blamed_while_the_server_fails_on_everything(upstream, relay, caplog, fault):
    upstream.otherwise = fault
    client = relay(lease_seconds=2)
    batch = submit(client, numbered(1))
    eventually(lambda: "fails on every request" in caplog.text, seconds=30)
    upstream.otherwise = Exchange.echo
    assert wait(client, batch).request_counts.completed == 1


def test_an_outage_does_not_throw_away_the_calls_under_way(upstream, relay, caplog):
    answer_but_for(upstream, {"Say 0": Exchange.echo_at_the_gate, "Say 1": refusal(403), "Hi": refusal(403)})
    client = relay(lease_seconds=2)
    batch = submit(client, numbered(2))
    eventually(lambda: {"Say 0", "Hi"} <= {seen.text for seen in upstream.seen}, seconds=30)
    upstream.gate.set()
    eventually(lambda: "fails on every request" in caplog.text)
    upstream.otherwise = Exchange.echo
    assert wait(client, batch).request_counts.completed == 2
    assert [seen.text for seen in upstream.seen].count("Say 0") == 1


@pytest.mark.parametrize(
    ("given", "counted"), [("3.0", 3), ('"3"', 3), ("-1", 0), ("1e300", 0), ("[]", 0), ("null", 0)]
)
def test_an_odd_usage_is_made_whole_and_the_answer_is_kept(upstream, relay, given, counted):
    body = '{"choices": [{"message": {"content": "Cut \\ud83d"}}], "usage": {"prompt_tokens": GIVEN}}'
    upstream.otherwise = refusal(200, body.replace("GIVEN", given).encode())
    client = relay()
    batch = wait(client, submit(client, numbered(1)), seconds=30)
    [row] = rows(client, batch.output_file_id)
    assert (reply_text(row), batch.usage.input_tokens) == ("Cut \ufffd", counted)
    assert client.responses.create(model=SMOL, input="Hello").usage.total_tokens == counted
