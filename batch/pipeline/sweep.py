"""What no message will do: expiry, retention, and making up for lost messages."""

import logging
import math
from itertools import islice

from batch.depot import Depot
from batch.disposal import delete_what_is_due
from batch.files import content_key
from batch.messages import Advance
from batch.pipeline.advance import advance, launch, send_shards
from batch.pipeline.ledger import OPEN, Ledger, Order
from batch.pipeline.shard_log import ShardLog
from batch.pipeline.tally import read_progress
from batch.record import Record
from emberline import logs

log = logging.getLogger(__name__)

_PROBES = 4  # shards resent when a backlog might explain the silence
_LONGEST_BACKOFF_SECONDS = 3600


class Watch(Record):
    """When the sweep last saw the batch move or nudged it. Overwritten: a lost update costs one resend."""

    at: int
    position: tuple[int, int, int]  # shards planned, shards sealed, lines done
    nudges: int = 0


def sweep(depot: Depot, deadline: float = math.inf) -> None:
    orders = [order for key in depot.store.keys(OPEN) if (order := Order.find(depot.store, key))]
    for order in reversed(orders):  # oldest first
        if depot.clock() >= deadline:
            return
        with logs.fields(batch_id=order.id):
            try:
                _tend(depot, order)
            except Exception:
                log.exception("The sweep could not tend a batch")
    needed = {order.source.key for order in orders}
    needed |= {content_key(order.only_ids_in) for order in orders if order.only_ids_in}
    for _ in delete_what_is_due(depot.store, depot.now(), needed.__contains__):
        if depot.clock() >= deadline:
            return


def _tend(depot: Depot, order: Order) -> None:
    ledger = Ledger(depot.store, order.id)
    if ledger.order() is None:
        launch(depot, order)
        return
    verdict = ledger.verdict()
    if order.is_overdue(depot.now()) or (verdict and verdict.ending == "cancelled"):
        advance(depot, order.id)  # here and now: its message may be far back in a shared queue
        return
    manifest, progress = ledger.manifest(), read_progress(ledger)
    shards = manifest.shards if manifest else 0
    if not _has_stalled(depot, ledger, (shards, len(progress.sealed), progress.total.done)):
        return
    if unsealed := progress.unsealed(shards):
        _resend(depot, ledger, unsealed)
    else:
        depot.send(Advance(batch_id=order.id))


def _has_stalled(depot: Depot, ledger: Ledger, position: tuple[int, int, int]) -> bool:
    key, now = f"{ledger.work}watch", depot.now()
    watch = Watch.find(depot.store, key)
    if watch is None or watch.position != position:
        Watch(at=now, position=position).overwrite(depot.store, key)
        return False
    if now < watch.at + min(depot.settings.lease_seconds * 2 ** (watch.nudges + 1), _LONGEST_BACKOFF_SECONDS):
        return False
    Watch(at=now, position=position, nudges=watch.nudges + 1).overwrite(depot.store, key)
    return True


def _resend(depot: Depot, ledger: Ledger, unsealed: list[int]) -> None:
    """A long backlog is no loss: only shards in excess of the queue's depth are surely missing."""
    count = max(_PROBES, len(unsealed) - depot.work.depth())
    idle = (shard for shard in unsealed if ShardLog(ledger, shard).peek().claimed_until <= depot.clock())
    send_shards(depot, ledger.batch_id, list(islice(idle, count)))
