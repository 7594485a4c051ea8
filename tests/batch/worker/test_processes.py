"""Batches on the real model, with the server and each worker in a process of its own."""

import random
import signal
import time
from contextlib import ExitStack

import pytest

from tests.support.batches import numbered, reply_text, rows, submit, wait
from tests.support.processes import SMOL, eventually, serve_process, worker_process
from tests.support.serving import client_for


def check_whole(client, batch, count):
    batch = wait(client, batch, seconds=900)
    output = rows(client, batch.output_file_id)
    assert (batch.status, batch.error_file_id) == ("completed", None)
    assert [row["custom_id"] for row in output] == [f"id-{n}" for n in range(count)]
    assert batch.request_counts.model_dump() == {"total": count, "completed": count, "failed": 0}
    usages = [row["response"]["body"]["usage"] for row in output]
    assert batch.usage.output_tokens == sum(usage["completion_tokens"] for usage in usages)
    assert batch.usage.input_tokens == sum(usage["prompt_tokens"] for usage in usages)
    return output


def done(client, batch):
    return client.batches.retrieve(batch.id).request_counts.completed


def test_two_hundred_lines_through_two_workers(storage_settings, tmp_path):
    logs = [tmp_path / f"worker-{n}.log" for n in range(2)]
    with serve_process(tmp_path, "--no-worker", **storage_settings) as (url, _), ExitStack() as stack:
        workers = [stack.enter_context(worker_process(log, **storage_settings)) for log in logs]
        eventually(lambda: all("Loaded" in log.read_text() for log in logs))
        client, lines = client_for(url), numbered(200, max_tokens=3, temperature=0)
        output = check_whole(client, submit(client, lines), 200)

        live = client.chat.completions.create(model=SMOL, **lines[123]["body"])
        assert reply_text(output[123]) == live.choices[0].message.content
        assert all("Finished shard" in log.read_text() for log in logs)
        for worker in workers:
            worker.terminate()
        assert [worker.wait(60) for worker in workers] == [0, 0]


def test_serve_alone_runs_a_batch_and_hands_it_on_at_sigterm(tmp_path):
    # With so long a lease, only a hand-off lets the second server go on.
    settings = {"lease_seconds": 3600, "max_running": 4}
    with serve_process(tmp_path, **settings) as (url, server):
        client = client_for(url)
        batch = submit(client, numbered(200, max_tokens=2))
        eventually(lambda: done(client, batch))
        server.terminate()
        assert server.wait(60) in (0, -signal.SIGTERM)
    with serve_process(tmp_path, until="health", lease_seconds=3600) as (url, _):
        assert 0 < done(client_for(url), batch) < 200
        check_whole(client_for(url), batch, 200)


@pytest.mark.slow
def test_three_workers_killed_at_random_lose_and_repeat_nothing(aws, tmp_path):
    rng, settings = random.Random(3), aws.settings | {"lease_seconds": 6, "max_running": 8}
    with serve_process(tmp_path, "--no-worker", **settings) as (url, _), ExitStack() as stack:

        def new_worker():
            log = tmp_path / f"worker-{rng.getrandbits(32)}.log"
            return stack.enter_context(worker_process(log, **settings)), log

        client, workers, kills = client_for(url), [new_worker() for _ in range(3)], 0
        batch = submit(client, numbered(300, max_tokens=16))
        while kills < 12 and done(client, batch) < 280:
            process, log = workers.pop(rng.randrange(3))
            eventually(lambda log=log: "Loaded" in log.read_text())
            time.sleep(rng.uniform(0.5, 6))
            process.kill()
            workers.append(new_worker())
            kills += 1
        print(f"{kills} kills")
        assert kills >= 4
        check_whole(client, batch, 300)
