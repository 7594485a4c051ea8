"""The batch pipeline alone: a model that answers at once, so that all the time is ours.

python -m benchmarks.pipeline LINES [--line-bytes N] [--seconds-per-line X]

It takes the usual EMBERLINE_STORE and EMBERLINE_QUEUE_URL, and otherwise a temporary folder.
"""

import asyncio
import json
import os
import resource
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import typer

from batch.batches import Batches
from batch.depot import Depot
from batch.files import Files, content_key
from batch.worker import off_loop
from batch.worker.polling import keep_sweeping, poll
from batch.worker.worker import Worker
from emberline.backends import Backend
from emberline.protocol.batches import Batch, BatchCreate
from emberline.protocol.chat_reply import ChatReply
from emberline.protocol.events import Delta, Events, Priority, Usage
from emberline.protocol.files import FileCreate
from emberline.service import Service
from emberline.settings import Settings

CHAT = "/v1/chat/completions"


class ScriptedBackend(Backend):
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    async def prepare(self, request: Any, priority: Priority) -> ChatReply:
        return ChatReply(request, self._events())

    async def _events(self) -> Events:
        await asyncio.sleep(self._seconds)
        yield Delta(0, "A short reply, of the kind that a classification gives.", "stop")
        yield Usage(50, 12)


def input_lines(count: int, size: int) -> Iterator[bytes]:
    for n in range(count):
        body = {"messages": [{"role": "user", "content": f"{n} ".ljust(size - 130, "x")}]}
        yield (
            json.dumps({"custom_id": f"id-{n}", "method": "POST", "url": CHAT, "body": body}).encode() + b"\n"
        )


def count_aws_calls(depot: Depot) -> Counter[str]:
    calls: Counter[str] = Counter()
    for client in {getattr(part, "client", None) for part in (depot.store, depot.jobs, depot.work)} - {None}:
        client.meta.events.register("after-call", lambda model, **_: calls.update([model.name]))
    return calls


async def work_until_ended(worker: Worker, batches: Batches, batch: Batch) -> tuple[Batch, float]:
    """Also returns when it ended, since the worker's last long poll takes a while longer."""
    working = asyncio.gather(poll(worker), keep_sweeping(worker.depot, worker.stopping))
    while not batch.has_ended:
        await asyncio.sleep(0.25)
        batch = await off_loop(batches.get, batch.id)
    ended = time.perf_counter()
    worker.stopping.set()
    await working
    return batch, ended


def main(lines: int, line_bytes: int = 300, seconds_per_line: float = 0) -> None:
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(store=os.environ.get("EMBERLINE_STORE", folder))
        user, depot = Depot.open(settings), Depot.open(settings)  # apart, to count the worker's calls alone
        file = Files(user).create(FileCreate(filename="in", purpose="batch"), input_lines(lines, line_bytes))
        calls, began = count_aws_calls(depot), time.perf_counter()
        batch = Batches(user).create(BatchCreate(input_file_id=file.id, endpoint=CHAT))
        worker = Worker(depot, Service(settings, ScriptedBackend(seconds_per_line)))
        batch, ended = asyncio.run(work_until_ended(worker, Batches(user), batch))
        with user.store.open(content_key(str(batch.output_file_id))) as rows:
            in_order = sum(json.loads(row)["custom_id"] == f"id-{n}" for n, row in enumerate(rows))
    if in_order != lines:
        raise SystemExit(f"Only {in_order} of {lines} lines came back in order.")
    figures = {
        "lines": lines,
        "input_mb": round(file.bytes / 1e6),
        "seconds": round(ended - began, 1),
        "lines_per_second": round(lines / (ended - began)),
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        "aws_calls": calls.total(),
        "by_name": calls,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    typer.run(main)
