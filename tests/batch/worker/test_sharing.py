"""Open batches take turns, and a lone one fills every worker."""

import asyncio
from collections import Counter
from dataclasses import replace

import pytest

from batch.api.batches import Batches
from batch.storage import Depot
from batch.storage.messages import parse_message
from batch.worker import off_loop
from batch.worker.worker import Worker, poll
from emberline.protocol.errors import Unavailable
from emberline.service import Service
from tests.support.batches import line, numbered
from tests.support.memory import drain, memory_depot, status, submit
from tests.support.scripted import EchoBackend
from tests.support.serving import settings_for

FIVE = [line(f"id-{n}", "urgent") for n in range(5)]


@pytest.mark.parametrize("one_queue", [False, True])
def test_five_rows_behind_20_000_end_before_3_000_more_have_run(one_queue):
    depot = memory_depot()
    depot = replace(depot, work=depot.jobs) if one_queue else depot
    long = submit(depot, numbered(20_000))
    drain(depot, most=28)  # by now the shards are as large as they get
    short, before = submit(depot, FIVE), status(depot, long).request_counts.completed
    while not status(depot, short).has_ended:
        drain(depot, most=1)
    assert status(depot, short).request_counts.completed == 5
    assert status(depot, long).request_counts.completed - before < 3000


@pytest.mark.slow
@pytest.mark.parametrize("where", ["folder", "aws"])
def test_the_same_holds_for_a_real_worker_and_a_model_that_answers_at_once(where, tmp_path, request):
    place = {"store": str(tmp_path)} if where == "folder" else request.getfixturevalue("aws").settings
    depot, run = Depot.open(settings_for(**place)), Counter()
    submit(depot, numbered(20_000))

    async def count(text):
        run[text == "urgent"] += 1

    async def lines_run_meanwhile():
        worker = Worker(depot, Service(depot.settings, EchoBackend(count)))
        working = asyncio.create_task(poll(worker))
        while run[False] < 8000:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        short = await off_loop(submit, depot, FIVE)
        before = run[False]
        while not (await off_loop(status, depot, short)).has_ended:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        meanwhile = run[False] - before
        worker.stopping.set()
        await working
        return meanwhile

    print(meanwhile := asyncio.run(lines_run_meanwhile()))
    assert (run[True], meanwhile < 3000) == (5, True), meanwhile


@pytest.mark.parametrize("ahead", [1, 3])
def test_a_lone_batch_fills_every_worker_and_keeps_few_shards_waiting(ahead):
    depot, busy = memory_depot(shards_ahead=ahead), set()
    submit(depot, numbered(2000))
    drain(depot, depot.jobs)

    async def fill(count):
        for number in range(count):
            started = asyncio.Event()

            async def hang(text, number=number, started=started):
                busy.add(number)
                started.set()
                await asyncio.Future()

            worker = Worker(depot, Service(depot.settings, EchoBackend(hang)))
            held.append(asyncio.create_task(worker.handle(depot.work.receive(60))))
            await started.wait()

    held = []
    asyncio.run(fill(12))
    assert (len(busy), depot.work.depth()) == (12, 12 + ahead)


def test_a_repeated_message_does_not_repeat_those_that_follow():
    depot, seen = memory_depot(), Counter()
    batch = submit(depot, numbered(400))
    drain(depot, depot.jobs)
    depot.work.send([depot.work.messages[0].body] * 3)
    while depot.work.messages:
        seen[parse_message(depot.work.messages[0].body).shard] += 1
        drain(depot, depot.work, most=1)
    drain(depot)
    assert seen == {0: 4} | dict.fromkeys(range(1, 7), 1)
    assert Batches(depot).get(batch.id).request_counts.completed == 400


def test_an_outage_does_not_queue_a_whole_batch():
    depot, is_down = memory_depot(), True
    batch = submit(depot, numbered(1000))
    drain(depot, depot.jobs)

    async def fail_while_down(text):
        if is_down:
            raise Unavailable("The upstream is down.")

    async def take_all(worker):
        while delivery := depot.work.receive(60):
            if await worker.handle(delivery):
                depot.work.delete(delivery.receipt)

    async def outage_and_recovery():
        nonlocal is_down
        worker = Worker(depot, Service(depot.settings, EchoBackend(fail_while_down)))
        await take_all(worker)
        queued, is_down = depot.work.depth(), False
        depot.clock.now += 10
        await take_all(worker)
        return queued

    assert asyncio.run(outage_and_recovery()) == 2
    drain(depot)
    assert status(depot, batch).request_counts.completed == 1000
