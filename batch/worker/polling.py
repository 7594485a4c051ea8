"""The loops of a worker that runs as a process."""

import asyncio
import logging
import signal
from collections.abc import Awaitable

from batch.pipeline.sweep import sweep
from batch.queue import Delivery, Queue
from batch.storage import Depot
from batch.worker import T, off_loop
from batch.worker.worker import Worker
from emberline.service import Service
from emberline.settings import Settings

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 60
_PAUSE_AFTER_FAULT_SECONDS = 2


def work_until_signalled(settings: Settings) -> None:
    worker = Worker(Depot.open(settings), Service(settings))

    async def work() -> None:
        stop_on_signals(worker)
        await asyncio.gather(poll(worker), keep_sweeping(worker.depot, worker.stopping))

    asyncio.run(work())
    worker.service.backend.close()


def stop_on_signals(worker: Worker) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, worker.stopping.set)


async def poll(worker: Worker) -> None:
    """Take messages until `worker.stopping` is set, then hand on what is held."""
    depot = worker.depot
    async with asyncio.TaskGroup() as group:
        if depot.jobs is not depot.work:
            group.create_task(_poll(worker, depot.jobs, group))
        await unless_stopped(worker.service.backend.wait_until_ready(), worker.stopping)
        await _poll(worker, depot.work, group)


async def keep_sweeping(depot: Depot, stopping: asyncio.Event) -> None:
    while not stopping.is_set():
        try:
            await off_loop(sweep, depot)
        except Exception as error:
            log.warning("The sweep failed: %s", error)
        await unless_stopped(asyncio.sleep(min(_SWEEP_SECONDS, depot.settings.lease_seconds)), stopping)


async def _poll(worker: Worker, queue: Queue, group: asyncio.TaskGroup) -> None:
    while not worker.stopping.is_set():
        try:
            delivery = await off_loop(queue.receive, worker.depot.settings.lease_seconds)
            if delivery and worker.stopping.is_set():
                await off_loop(queue.hide, delivery.receipt, 0)
            elif delivery:
                has_room = asyncio.Event()
                group.create_task(_consume(worker, delivery, has_room))
                await has_room.wait()
        except Exception as error:
            log.warning("The queue could not be read: %s", error)
            await asyncio.sleep(_PAUSE_AFTER_FAULT_SECONDS)


async def _consume(worker: Worker, delivery: Delivery, has_room: asyncio.Event) -> None:
    try:
        if await worker.handle(delivery, on_room=has_room.set):
            await off_loop(delivery.queue.delete, delivery.receipt)
    except Exception as error:
        log.warning("A message could not be deleted, and will come again: %s", error)
    finally:
        has_room.set()


async def unless_stopped(waiting: Awaitable[T], stopping: asyncio.Event) -> T | None:
    task, stop = asyncio.ensure_future(waiting), asyncio.ensure_future(stopping.wait())
    try:
        await asyncio.wait([task, stop], return_when=asyncio.FIRST_COMPLETED)
        return task.result() if task.done() else None
    finally:
        task.cancel()
        stop.cancel()
