"""Expiry, retention, lost messages and limits, on a clock that the test moves."""

import json
from dataclasses import replace

import pytest

from batch.api.batches import Batches, new_order
from batch.api.inputs import find_source
from batch.client.progress import summary
from batch.pipeline.advance import launch
from batch.pipeline.sweep import sweep
from batch.storage import DAY
from batch.storage.files import Files
from batch.tables.requests import Recipe
from batch.tables.rows import MAX_DEPTH, MAX_LINE_BYTES
from emberline.protocol.batches import BatchCreate
from emberline.protocol.errors import Conflict, InvalidRequest, NotFound, Unavailable
from emberline.protocol.files import FileCreate
from tests.support.batches import CHAT, jsonl, line, numbered, parse_rows
from tests.support.memory import drain, memory_depot, status, submit
from tests.support.serving import settings_for


@pytest.fixture
def depot():
    return memory_depot()


def sweep_for(depot, minutes):
    for _ in range(minutes):
        depot.clock.now += 60
        sweep(depot)


@pytest.mark.parametrize("messages_handled", [0, 2])
def test_the_sweep_alone_ends_an_expired_batch(depot, messages_handled):
    batch = submit(depot, numbered(100))
    drain(depot, most=messages_handled)
    depot.clock.now += DAY
    sweep(depot)
    ended, finished = status(depot, batch), 64 if messages_handled else 0
    assert (ended.status, ended.request_counts.completed, ended.expired_at) == (
        "expired",
        finished,
        batch.expires_at,
    )
    never_run = parse_rows(b"".join(Batches(depot).results(batch.id)))[finished:]
    assert [row["error"]["code"] for row in never_run] == ["batch_expired"] * (100 - finished)


@pytest.mark.parametrize("messages_handled", [0, 1, 3, 5])
def test_the_sweep_makes_up_for_lost_messages(depot, messages_handled):
    batch = submit(depot, numbered(200))
    drain(depot, most=messages_handled)
    depot.jobs.messages, depot.work.messages = [], []
    assert not status(depot, batch).has_ended
    sweep_for(depot, minutes=3)
    drain(depot)
    assert status(depot, batch).request_counts.completed == 200


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize(("batches", "lines"), [(1, 5000), (100, 1)])
def test_a_long_backlog_is_not_flooded(batches, lines, planned):
    depot = memory_depot(shards_ahead=20)
    for _ in range(batches):
        submit(depot, numbered(lines))
    if planned:
        drain(depot, depot.jobs)
    waiting = depot.jobs.depth() + depot.work.depth()
    sweep_for(depot, minutes=30)
    assert waiting <= depot.jobs.depth() + depot.work.depth() <= waiting + 4


def test_messages_that_were_lost_from_a_backlog_are_sent_again(depot):
    batches = [submit(depot, numbered(1)) for _ in range(30)]
    drain(depot, depot.jobs)
    del depot.work.messages[10:20]
    for _ in range(2):
        sweep_for(depot, minutes=5)
        drain(depot)
    assert {status(depot, batch).status for batch in batches} == {"completed"}


def test_other_messages_hide_a_lost_one_for_an_hour_at_most(depot):
    batch = submit(depot, numbered(400))
    drain(depot, most=2)
    depot.work.messages.clear()
    depot.work.send(["a user's"] * 20)
    sweep_for(depot, minutes=62)
    assert depot.work.depth() == 21
    drain(depot)
    assert status(depot, batch).request_counts.completed == 400


def test_the_sweep_goes_on_after_a_worker_that_queues_no_next_shard(depot, monkeypatch):
    """Such is a worker of the first release, during an upgrade."""
    batch = submit(depot, numbered(400))
    with monkeypatch.context() as patch:
        patch.setattr("batch.worker.shards.send_next", lambda *_: None)
        drain(depot)
    sweep_for(depot, minutes=3)
    drain(depot)
    assert status(depot, batch).request_counts.completed == 400


def test_a_batch_of_one_shard_ends_with_no_sweep_though_joining_fails_once(depot, monkeypatch):
    def fail_once(*_):
        monkeypatch.undo()
        raise Unavailable("The store is down.")

    batch = submit(depot, numbered(5))
    monkeypatch.setattr(depot.store, "write_stream", fail_once)
    drain(depot)
    assert status(depot, batch).status == "completed"


def deep_schema(depth):
    return {"const": json.loads("[" * (depth - 1) + "]" * (depth - 1))}


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 210, 600])
def test_a_file_message_whose_schema_is_too_deep_is_set_aside(depot, depth):
    depot.store.write("inbox/a.txt", b"Hi")
    job = {"type": "file", "id": "a", "input": "inbox/a.txt", "json_schema": deep_schema(depth)}
    depot.jobs.send([json.dumps(job)])
    drain(depot)
    assert "levels deep" in json.loads(depot.store.read("outbox/_rejected/a.json"))["error"]["message"]
    assert list(Batches(depot).listing()) == []


def test_a_stored_batch_with_such_a_schema_ends(depot):
    """The first release took any depth."""
    depot.store.write("inbox/a.txt", b"Hi")
    source, recipe = find_source(depot, "inbox/a.txt", "input"), Recipe(json_schema=deep_schema(210))
    launch(depot, new_order(depot, "inbox/a.txt", source, recipe=recipe))
    drain(depot)
    assert [batch.has_ended for batch in Batches(depot).listing()] == [True]


def test_deleting_the_input_does_not_harm_its_open_batch(depot):
    batch = submit(depot, numbered(3))
    Files(depot).delete(batch.input_file_id)
    sweep_for(depot, minutes=30)
    drain(depot)
    assert status(depot, batch).request_counts.completed == 3
    sweep(depot)
    assert not any(batch.input_file_id in key for key in depot.store.objects)


def test_past_retention_nothing_is_left_and_a_late_message_does_nothing(depot):
    batch = submit(depot, numbered(40))
    drain(depot, depot.jobs)
    late = [message.body for message in depot.work.messages]
    drain(depot)
    depot.clock.now += 29 * DAY
    sweep(depot)
    assert len(parse_rows(b"".join(Batches(depot).results(batch.id)))) == 40
    assert not list(depot.store.keys("work/"))
    depot.clock.now += DAY
    sweep(depot)
    depot.work.send(late)
    drain(depot)
    assert (depot.store.objects, depot.work.depth()) == ({}, 0)
    with pytest.raises(NotFound):
        status(depot, batch)


def test_a_worker_for_another_model_leaves_the_shards_alone_and_the_status_says_so(depot):
    batch = submit(depot, numbered(100))
    drain(replace(depot, settings=settings_for(model="other/model")))
    waiting = status(depot, batch)
    assert (waiting.status, waiting.request_counts.completed) == ("in_progress", 0)
    assert f"a worker that serves {batch.model}. The last to see it serves other/model" in summary(waiting)
    depot.clock.now += 60
    drain(depot, most=1)
    assert "status_details" not in status(depot, batch).model_dump()
    drain(depot)
    assert status(depot, batch).request_counts.completed == 100


def test_a_first_try_that_stalls_while_its_retry_succeeds_starts_no_second_batch(depot, monkeypatch):
    file = Files(depot).create(FileCreate(filename="a", purpose="batch"), [jsonl(numbered(1))])
    request, read = BatchCreate(input_file_id=file.id, endpoint=CHAT), depot.store.read

    def stall(key):
        monkeypatch.undo()
        Batches(depot).create(request, retries=1)
        depot.clock.now += 300
        return read(key)

    monkeypatch.setattr(depot.store, "read", stall)
    batch = Batches(depot).create(request, retries=0)
    assert list(Batches(depot).listing()) == [batch]


def test_failed_lines_are_not_retried_on_another_model(depot):
    batch = submit(depot, [line("a", "x", n=0)])
    drain(depot)
    with pytest.raises(Conflict, match=batch.model):
        Batches(replace(depot, settings=settings_for(model="other/model"))).retry(batch.id)


def test_a_status_poll_reads_no_results(depot):
    batch = submit(depot, numbered(200))
    drain(depot, most=3)
    for key in [key for key in depot.store.keys("work/") if "/tally/" not in key]:
        del depot.store.objects[key]
    assert status(depot, batch).request_counts.completed == 128


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    ("lines", "code"),
    [
        (lambda: numbered(50), None),
        (lambda: numbered(51), "too_many_lines"),
        (lambda: [line("a", "x" * (MAX_LINE_BYTES - 200))], None),
        (lambda: [line("a", "x" * MAX_LINE_BYTES)], "line_too_long"),
        (lambda: [line("a", "x", extra=nested(MAX_DEPTH - 2))], None),
        (lambda: [line("a", "x", extra=nested(MAX_DEPTH - 1))], "nested_too_deep"),
        (lambda: [line("a" * 513, "x")], "invalid_value"),
    ],
)
def test_limits_hold_just_under_and_just_over(depot, monkeypatch, lines, code):
    monkeypatch.setattr("batch.pipeline.validation.MAX_LINES", 50)
    batch = submit(depot, lines())
    drain(depot)
    batch = status(depot, batch)
    assert (batch.errors.data[0].code if code else batch.status) == (code or "completed")


def test_too_large_a_file_is_not_kept(depot, monkeypatch):
    monkeypatch.setattr("batch.storage.files.MAX_FILE_BYTES", 100)
    with pytest.raises(InvalidRequest, match="limit of 100 bytes"):
        submit(depot, numbered(2))
    assert not list(depot.store.keys("contents/"))
