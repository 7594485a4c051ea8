"""Deals with one delivery, whether a poll or Lambda brought it."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from batch.api.queue_jobs import set_aside, start_drop, start_job
from batch.pipeline.advance import advance
from batch.pipeline.attempts import Attempts
from batch.pipeline.ledger import Ledger
from batch.queue import Delivery
from batch.storage import Depot
from batch.storage.messages import Advance, Drop, FileJob, Message, RequestJob, RunShard, parse_message
from batch.worker import off_loop
from batch.worker.lanes import Lanes
from batch.worker.shards import ShardRunner
from emberline import logs
from emberline.protocol.errors import InvalidRequest, Unavailable
from emberline.service import Service

log = logging.getLogger(__name__)

_JOBS_AT_ONCE = 2
_RETRY_SECONDS = 5


class Worker:
    """A `sole` worker knows that all others are dead: it ignores their claims."""

    def __init__(self, depot: Depot, service: Service, *, sole: bool = False) -> None:
        self.depot = depot
        self.service = service
        self.stopping = asyncio.Event()
        # A little more than the engine runs, so that it stays full while the next shard is fetched.
        self._lanes = Lanes(math.ceil(depot.settings.max_running * 1.25))
        self._shards = ShardRunner(depot, service, self._lanes, self.stopping, sole=sole)
        self._job_seats = asyncio.Semaphore(_JOBS_AT_ONCE)

    async def handle(
        self, delivery: Delivery, deadline: float = math.inf, on_room: Callable[[], None] = lambda: None
    ) -> bool:
        """True if the message may be deleted. `on_room` is called once the worker could take another."""
        keep_hidden = asyncio.create_task(self._keep_hidden(delivery))
        again_in: float | None = min(_RETRY_SECONDS, self.depot.settings.lease_seconds)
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
        await self._hide(delivery, self.depot.settings.lease_seconds)

    async def _act(self, body: str, deadline: float, on_room: Callable[[], None]) -> float | None:
        try:
            message = parse_message(body)
            if isinstance(message, Advance | RunShard):
                logs.note(batch_id=message.batch_id)
            if isinstance(message, RunShard):
                logs.note(shard=message.shard)
                return await self._shards.handle(message, deadline, on_room)
            attempts = await off_loop(self._attempts_to_plan, message)
            if attempts.claim_left:
                return attempts.claim_left
            async with self._alone() if attempts.needs_worker_to_itself else self._job_seats:
                on_room()
                await off_loop(self._do_job, message)
        except InvalidRequest as error:
            key = await off_loop(set_aside, self.depot, body, error)
            log.warning("Set a message aside as %s: %s", key, error.code)
        return None

    def _attempts_to_plan(self, message: Message) -> Attempts:
        if isinstance(message, Advance):
            ledger = Ledger(self.depot.store, message.batch_id)
            if not ledger.manifest():
                return Attempts.read(self.depot, ledger)
        return Attempts()

    @asynccontextmanager
    async def _alone(self) -> AsyncIterator[None]:
        """So that no line and no other file can be the killer."""
        async with self._lanes.turn, AsyncExitStack() as seats:
            await self._lanes.wait_until_empty()
            for _ in range(_JOBS_AT_ONCE):
                await seats.enter_async_context(self._job_seats)
            yield

    def _do_job(self, message: Advance | RequestJob | FileJob | list[Drop]) -> None:
        if isinstance(message, Advance):
            advance(self.depot, message.batch_id)
        elif isinstance(message, list):
            for drop in message:
                start_drop(self.depot, drop)
        else:
            start_job(self.depot, message)

    async def _keep_hidden(self, delivery: Delivery) -> None:
        lease = self.depot.settings.lease_seconds
        while True:
            await asyncio.sleep(lease * 0.6)
            await self._hide(delivery, lease)

    async def _hide(self, delivery: Delivery, seconds: int) -> None:
        try:
            await off_loop(delivery.queue.hide, delivery.receipt, seconds)
        except Exception as error:  # it only costs a repeat, or a longer wait
            log.warning("A message could not be hidden: %s", error)
