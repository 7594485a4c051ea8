"""Takes a batch as far as it can go without a model. Safe to repeat, and to run twice at once."""

import logging

from batch.depot import Depot
from batch.messages import Advance, RunShard
from batch.pipeline.assemble import assemble, refuse, wrap_up
from batch.pipeline.ledger import Ledger, Manifest, Order
from batch.pipeline.plan import plan
from batch.pipeline.shard_log import ShardLog
from batch.pipeline.tally import read_progress
from batch.record import Record
from emberline import logs
from emberline.protocol.batches import Batch

log = logging.getLogger(__name__)


def launch(depot: Depot, order: Order) -> None:
    ledger = Ledger(depot.store, order.id)
    if ledger.ended():
        return
    if order.expires_at is not None:
        order.overwrite(depot.store, ledger.open_key)  # first: from here on, the sweep sees it through
    order.overwrite(depot.store, ledger.order_key)
    depot.send(Advance(batch_id=order.id))


def advance(depot: Depot, batch_id: str) -> None:
    ledger = Ledger(depot.store, batch_id)
    order = ledger.order()
    if order is None:
        return
    if ended := ledger.ended():
        if depot.store.stat(ledger.open_key):
            wrap_up(depot, ledger, order, ended)
        return
    manifest = ledger.manifest() or plan(depot, ledger, order)
    final = refuse(depot, order, manifest) if manifest.errors else _finish(depot, ledger, order, manifest)
    if final:
        ended = ledger.commit_end(final)
        with logs.fields(batch_id=batch_id, status=ended.status, **ended.request_counts.model_dump()):
            log.info("A batch has ended")
        wrap_up(depot, ledger, order, ended)


def dispatch_again(depot: Depot, batch_id: str) -> None:
    """For a batch whose messages were all lost with their queue."""
    depot.store.delete([_dispatched_key(Ledger(depot.store, batch_id))])
    depot.send(Advance(batch_id=batch_id))


def send_shards(depot: Depot, batch_id: str, shards: list[int]) -> None:
    depot.send(*(RunShard(batch_id=batch_id, shard=shard) for shard in shards))


def _finish(depot: Depot, ledger: Ledger, order: Order, manifest: Manifest) -> Batch | None:
    unsealed = read_progress(ledger).unsealed(manifest.shards)
    if not unsealed:
        verdict = ledger.decide("completed", depot.clock())
    elif order.is_overdue(depot.now()):
        verdict = ledger.decide("expired", depot.clock())
    elif decided := ledger.verdict():
        verdict = decided
    else:
        _dispatch_once(depot, ledger, unsealed)
        return None
    for shard in unsealed:
        shard_log = ShardLog(ledger, shard)
        shard_log.close(verdict.ending)
        shard_log.seal(ledger.lines(manifest, shard))
    return assemble(depot, order, manifest, verdict, read_progress(ledger))


def _dispatch_once(depot: Depot, ledger: Ledger, shards: list[int]) -> None:
    key = _dispatched_key(ledger)
    if not depot.store.stat(key):
        send_shards(depot, ledger.batch_id, shards)
        Record().overwrite(depot.store, key)


def _dispatched_key(ledger: Ledger) -> str:
    return f"{ledger.work}dispatched"
