"""Takes a batch as far as it can go without a model. Safe to repeat, and to run twice at once."""

import logging

from batch.pipeline.assemble import assemble, refuse, wrap_up
from batch.pipeline.dispatch import send_first
from batch.pipeline.ledger import Ledger, Manifest, Order
from batch.pipeline.plan import plan
from batch.pipeline.shard_log import ShardLog
from batch.pipeline.tally import read_progress
from batch.storage import Depot
from batch.storage.messages import Advance
from emberline import logs
from emberline.protocol.batches import Batch

log = logging.getLogger(__name__)


def launch(depot: Depot, order: Order) -> None:
    ledger = Ledger(depot.store, order.id)
    if ledger.ended():
        return
    if not order.is_local:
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
    if manifest and (final := _finish(depot, ledger, order, manifest)):
        ended = ledger.commit_end(final)
        with logs.fields(batch_id=batch_id, status=ended.status, **ended.request_counts.model_dump()):
            log.info("A batch has ended")
        wrap_up(depot, ledger, order, ended)


def _finish(depot: Depot, ledger: Ledger, order: Order, manifest: Manifest) -> Batch | None:
    if manifest.errors:
        return refuse(depot, order, manifest, ledger.decide("completed", depot.clock()))
    unsealed = read_progress(ledger).unsealed(manifest.shards)
    if not unsealed:
        verdict = ledger.decide("completed", depot.clock())
    elif order.is_overdue(depot.now()):
        verdict = ledger.decide("expired", depot.clock())
    elif decided := ledger.verdict():
        verdict = decided
    else:
        send_first(depot, ledger, manifest, unsealed)
        return None
    for shard in unsealed:
        shard_log = ShardLog(ledger, shard)
        shard_log.close(verdict.ending)
        shard_log.seal(ledger.lines(manifest, shard))
    return assemble(depot, order, manifest, verdict, read_progress(ledger))
