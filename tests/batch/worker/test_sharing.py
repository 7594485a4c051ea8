"""Open batches take turns, and a lone one fills every worker."""

import asyncio
from collections import Counter
from dataclasses import replace

import pytest

from batch.api.batches import Batches
from batch.storage import Storage
from batch.storage.messages import parse_message
from batch.worker import in_thread
from batch.worker.worker import Worker
from emberline.protocol.errors import Unavailable
from emberline.service import Service
from tests.support.batches import line, numbered
from tests.support.memory import drain, memory_storage, status, submit
from tests.support.scripted import EchoBackend
from tests.support.serving import settings_for

FIVE = [line(f"id-{n}", "urgent") for n in range(5)]


@pytest.mark.parametrize("one_queue", [False, True])
def test_five_rows_behind_20_000_end_before_3_000_more_have_run(one_queue):
    storage = memory_storage()
    storage = replace(storage, work=storage.jobs) if one_queue else storage
    long = submit(storage, numbered(20_000))
    drain(storage, most=28)  # by now the shards are as large as they get
    short, before = submit(storage, FIVE), status(storage, long).request_counts.completed
    while not status(storage, short).has_ended:
        drain(storage, most=1)
    assert status(storage, short).request_counts.completed == 5
    assert status(storage, long).request_counts.completed - before < 3000


@pytest.mark.slow
@pytest.mark.parametrize("where", ["folder", "aws"])
def test_the_same_holds_for_a_real_worker_and_a_model_that_answers_at_once(where, tmp_path, request):
    place = {"store": str(tmp_path)} if where == "folder" else request.getfixturevalue("aws").settings
    storage, run = Storage.open(settings_for(**place)), Counter()
    submit(storage, numbered(20_000))

    async def count(text):
        run[text == "urgent"] += 1

    async def lines_run_meanwhile():
        worker = Worker(storage, Service(storage.settings, EchoBackend(count)), stopping := asyncio.Event())
        working = asyncio.create_task(worker.poll())
        while run[False] < 8000:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        short = await in_thread(submit, storage, FIVE)
        before = run[False]
        while not (await in_thread(status, storage, short)).has_ended:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        meanwhile = run[False] - before
        stopping.set()
        await working
        return meanwhile

    print(meanwhile := asyncio.run(lines_run_meanwhile()))
    assert (run[True], meanwhile < 3000) == (5, True), meanwhile


@pytest.mark.parametrize("ahead", [1, 3])
def test_a_lone_batch_fills_every_worker_and_keeps_few_shards_waiting(ahead):
    storage, busy = memory_storage(shards_ahead=ahead), set()
    submit(storage, numbered(2000))
    drain(storage, storage.jobs)

    async def fill(count):
        for number in range(count):
            started = asyncio.Event()

            async def hang(text, number=number, started=started):
                busy.add(number)
                started.set()
                await asyncio.Future()

            worker = Worker(storage, Service(storage.settings, EchoBackend(hang)), asyncio.Event())
            held.append(asyncio.create_task(worker.handle(storage.work.receive(60))))
            await started.wait()

    held = []
    asyncio.run(fill(12))
    assert (len(busy), storage.work.depth()) == (12, 12 + ahead)


def test_a_repeated_message_does_not_repeat_those_that_follow():
    storage, seen = memory_storage(), Counter()
    batch = submit(storage, numbered(400))
    drain(storage, storage.jobs)
    storage.work.send([storage.work.messages[0].body] * 3)
    while storage.work.messages:
        seen[parse_message(storage.work.messages[0].body).shard] += 1
        drain(storage, storage.work, most=1)
    drain(storage)
    assert seen == {0: 4} | dict.fromkeys(range(1, 7), 1)
    assert Batches(storage).get(batch.id).request_counts.completed == 400


def test_an_outage_does_not_queue_a_whole_batch():
    storage, is_down = memory_storage(), True
    batch = submit(storage, numbered(1000))
    drain(storage, storage.jobs)

    async def fail_while_down(text):
        if is_down:
            raise Unavailable("The upstream is down.")

    async def take_all(worker):
        while delivery := storage.work.receive(60):
            if await worker.handle(delivery):
                storage.work.delete(delivery.receipt)

    async def outage_and_recovery():
        nonlocal is_down
        worker = Worker(storage, Service(storage.settings, EchoBackend(fail_while_down)), asyncio.Event())
        await take_all(worker)
        queued, is_down = storage.work.depth(), False
        storage.clock.now += 10
        await take_all(worker)
        return queued

    assert asyncio.run(outage_and_recovery()) == 2
    drain(storage)
    assert status(storage, batch).request_counts.completed == 1000
