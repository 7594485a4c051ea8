"""What no message will do: expiry, retention, and making up for lost messages."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice, takewhile

from batch.pipeline.advance import advance, launch
from batch.pipeline.dispatch import due_shards, send_shards
from batch.pipeline.ledger import OPEN, Ledger, Order
from batch.pipeline.shard_log import ShardLog
from batch.pipeline.status import read_progress
from batch.storage import Storage
from batch.storage.files import content_key
from batch.storage.messages import Advance
from batch.storage.queue import Queue
from batch.storage.records import Record
from batch.storage.retention import delete_expired
from emberline import logs

log = logging.getLogger(__name__)

_SPARE_MESSAGES = 4  # that a queue may hold beyond those it should, since its depth is only rough
_LONGEST_BACKOFF_SECONDS = 3600


class Watch(Record):
    """When the sweep last saw the batch move or nudged it. Overwritten: a lost update costs one resend."""

    at: int
    position: tuple[int, int, int]  # shards planned, shards sealed, lines done
    nudges: int = 0


def sweep(storage: Storage, deadline: float = math.inf) -> None:
    orders = [order for key in storage.store.keys(OPEN) if (order := Order.find(storage.store, key))]
    if orders:
        _tend(storage, orders[::-1], deadline)  # oldest first
    needed = {order.source.key for order in orders}
    needed |= {content_key(order.only_ids_in) for order in orders if order.only_ids_in}
    for _ in delete_expired(storage.store, storage.now(), needed.__contains__):
        if storage.clock() >= deadline:
            return


class _Awaited:
    """The messages that should be under way for a batch: its shards or, with none, one `Advance`."""

    def __init__(self, storage: Storage, ledger: Ledger) -> None:
        self._storage, self._ledger = storage, ledger
        manifest, progress = ledger.manifest(), read_progress(ledger)
        self._shards = due_shards(ledger, manifest, progress.unsealed(manifest.shards)) if manifest else []
        self.queue = storage.work if self._shards else storage.jobs
        self.count = len(self._shards) or 1
        self._key = f"{ledger.work}watch"
        position = (manifest.shards if manifest else 0, len(progress.sealed), progress.total.done)
        watch = Watch.find(storage.store, self._key)
        if watch is None or watch.position != position:
            watch = Watch(at=storage.now(), position=position)
            watch.overwrite(storage.store, self._key)
        self._watch = watch

    @property
    def is_long_stalled(self) -> bool:
        return self._storage.now() >= self._watch.at + _LONGEST_BACKOFF_SECONDS

    def resend_if_stalled(self, most: int) -> int:
        """Returns how many were sent."""
        storage, ledger, watch = self._storage, self._ledger, self._watch
        lease, now = storage.settings.lease_seconds, storage.now()
        if now < watch.at + min(lease * 2 ** (watch.nudges + 1), _LONGEST_BACKOFF_SECONDS):
            return 0
        if (passed := ledger.passed_over()) and now < passed.at + 2 * lease:
            return 0  # a worker has just seen its message
        Watch(at=now, position=watch.position, nudges=watch.nudges + 1).overwrite(storage.store, self._key)
        if not self._shards:
            storage.send(Advance(batch_id=ledger.batch_id))
            return 1
        idle = (
            each for each in self._shards if ShardLog(ledger, each).peek().claimed_until <= storage.clock()
        )
        send_shards(storage, ledger.batch_id, shards := list(islice(idle, most)))
        return len(shards)


def _tend(storage: Storage, orders: list[Order], deadline: float) -> None:
    """A long backlog is no loss: a queue gets only as many messages as it is short of, over all batches."""
    room: dict[Queue, int] = {
        queue: _SPARE_MESSAGES - queue.depth() for queue in (storage.jobs, storage.work)
    }
    awaited: dict[str, _Awaited] = {}
    for order in takewhile(lambda _: storage.clock() < deadline, orders):
        with _sparing_the_others(order.id):
            if messages := _survey(storage, order):
                awaited[order.id] = messages
                room[messages.queue] += messages.count
    # Users' own messages also count in a queue's depth, and could hide a loss for good.
    probed = next((messages for messages in awaited.values() if messages.is_long_stalled), None)
    for batch_id, messages in awaited.items():
        most = max(room[messages.queue], int(messages is probed))
        if most > 0 and storage.clock() < deadline:
            with _sparing_the_others(batch_id):
                room[messages.queue] -= messages.resend_if_stalled(most)


def _survey(storage: Storage, order: Order) -> _Awaited | None:
    ledger = Ledger(storage.store, order.id)
    if ledger.order() is None:
        launch(storage, order)
        return None
    verdict = ledger.verdict()
    if order.is_overdue(storage.now()) or (verdict and verdict.ending == "cancelled"):
        advance(storage, order.id)  # here and now: its message may be far back in a shared queue
        return None
    return _Awaited(storage, ledger)


@contextmanager
def _sparing_the_others(batch_id: str) -> Iterator[None]:
    with logs.fields(batch_id=batch_id):
        try:
            yield
        except Exception:
            log.exception("The sweep could not tend a batch")
