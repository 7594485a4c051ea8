"""Deals with one delivery, whether a poll or Lambda brought it."""

import asyncio
import logging
import math
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from batch.api.queue_jobs import reject_message, start_inbox_batch, start_job
from batch.pipeline.advance import advance
from batch.pipeline.blame import Attempts
from batch.pipeline.ledger import Ledger
from batch.pipeline.sweep import sweep
from batch.storage import Storage
from batch.storage.messages import Advance, FileJob, InboxEvent, Message, RequestJob, RunShard, parse_message
from batch.storage.queue import Delivery, Queue
from batch.worker import T, in_thread
from batch.worker.rounds import Slots
from batch.worker.shards import ShardRunner
from emberline import logs
from emberline.protocol.errors import InvalidRequest, Unavailable
from emberline.service import Service
from emberline.settings import Settings

log = logging.getLogger(__name__)

_JOBS_AT_ONCE = 2
_RETRY_SECONDS = 5

_SWEEP_SECONDS = 60
_PAUSE_AFTER_FAULT_SECONDS = 2


class Worker:
    """A `sole` worker knows that all others are dead: it ignores their claims."""

    def __init__(self, storage: Storage, service: Service, *, sole: bool = False) -> None:
        self.storage = storage
        self.service = service
        self.stopping = asyncio.Event()
        # A little more than the engine runs, so that it stays full while the next shard is fetched.
        self._slots = Slots(math.ceil(storage.settings.max_running * 1.25))
        self._shards = ShardRunner(storage, service, self._slots, self.stopping, sole=sole)
        self._job_slots = asyncio.Semaphore(_JOBS_AT_ONCE)

    async def handle(
        self, delivery: Delivery, deadline: float = math.inf, on_room: Callable[[], None] = lambda: None
    ) -> bool:
        """True if the message may be deleted. `on_room` is called once the worker could take another."""
        keep_hidden = asyncio.create_task(self._keep_hidden(delivery))
        again_in: float | None = min(_RETRY_SECONDS, self.storage.settings.lease_seconds)
        with logs.fields():  # which `_act` fills in
            try:
                again_in = await self._act(delivery.body, deadline, on_room)
            except* Unavailable as outage:
                log.warning("A message will be tried again: %s", outage.exceptions[0])
            except* Exception:
                log.exception("A message failed, and will be tried again")
            finally:
                keep_hidden.cancel()
        if again_in is not None:
            await self._hide(delivery, math.ceil(again_in))
        return again_in is None

    async def postpone(self, delivery: Delivery) -> None:
        await self._hide(delivery, self.storage.settings.lease_seconds)

    async def _act(self, body: str, deadline: float, on_room: Callable[[], None]) -> float | None:
        try:
            message = parse_message(body)
            if isinstance(message, Advance | RunShard):
                logs.note(batch_id=message.batch_id)
            if isinstance(message, RunShard):
                logs.note(shard=message.shard)
                return await self._shards.handle(message, deadline, on_room)
            attempts = await in_thread(self._attempts_to_plan, message)
            if attempts.lease_left:
                return attempts.lease_left
            async with self._alone() if attempts.needs_worker_to_itself else self._job_slots:
                on_room()
                await in_thread(self._do_job, message)
        except InvalidRequest as error:
            key = await in_thread(reject_message, self.storage, body, error)
            log.warning("Set a message aside as %s: %s", key, error.code)
        return None

    def _attempts_to_plan(self, message: Message) -> Attempts:
        if isinstance(message, Advance):
            ledger = Ledger(self.storage.store, message.batch_id)
            if not ledger.manifest():
                return Attempts.read(self.storage, ledger)
        return Attempts()

    @asynccontextmanager
    async def _alone(self) -> AsyncIterator[None]:
        """So that no line and no other file can be the killer."""
        async with self._slots.turn, AsyncExitStack() as slots:
            await self._slots.wait_until_empty()
            for _ in range(_JOBS_AT_ONCE):
                await slots.enter_async_context(self._job_slots)
            yield

    def _do_job(self, message: Advance | RequestJob | FileJob | list[InboxEvent]) -> None:
        if isinstance(message, Advance):
            advance(self.storage, message.batch_id)
        elif isinstance(message, list):
            for event in message:
                start_inbox_batch(self.storage, event)
        else:
            start_job(self.storage, message)

    async def _keep_hidden(self, delivery: Delivery) -> None:
        lease = self.storage.settings.lease_seconds
        while True:
            await asyncio.sleep(lease * 0.6)
            await self._hide(delivery, lease)

    async def _hide(self, delivery: Delivery, seconds: int) -> None:
        try:
            await in_thread(delivery.queue.hide, delivery.receipt, seconds)
        except Exception as error:  # it only costs a repeat, or a longer wait
            log.warning("A message could not be hidden: %s", error)


def work_until_signalled(settings: Settings) -> None:
    worker = Worker(Storage.open(settings), Service(settings))

    async def work() -> None:
        stop_on_signals(worker)
        await asyncio.gather(poll(worker), keep_sweeping(worker.storage, worker.stopping))

    asyncio.run(work())
    worker.service.backend.close()


def stop_on_signals(worker: Worker) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, worker.stopping.set)


async def poll(worker: Worker) -> None:
    """Take messages until `worker.stopping` is set, then hand on what is held."""
    storage = worker.storage
    async with asyncio.TaskGroup() as group:
        if storage.jobs is not storage.work:
            group.create_task(_poll(worker, storage.jobs, group))
        await unless_stopped(worker.service.backend.wait_until_ready(), worker.stopping)
        await _poll(worker, storage.work, group)


async def keep_sweeping(storage: Storage, stopping: asyncio.Event) -> None:
    while not stopping.is_set():
        try:
            await in_thread(sweep, storage)
        except Exception as error:
            log.warning("The sweep failed: %s", error)
        await unless_stopped(asyncio.sleep(min(_SWEEP_SECONDS, storage.settings.lease_seconds)), stopping)


async def _poll(worker: Worker, queue: Queue, group: asyncio.TaskGroup) -> None:
    while not worker.stopping.is_set():
        try:
            delivery = await in_thread(queue.receive, worker.storage.settings.lease_seconds)
            if delivery and worker.stopping.is_set():
                await in_thread(queue.hide, delivery.receipt, 0)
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
            await in_thread(delivery.queue.delete, delivery.receipt)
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
