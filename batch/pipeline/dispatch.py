"""Queues a batch's shards a few at a time, so that open batches take turns.

Whoever takes a shard queues the one `ahead` places on. A batch thus keeps that many waiting, however many
workers there are, and a batch that comes later waits for those alone.
"""

from batch.pipeline.ledger import Ledger, Manifest
from batch.storage import Storage
from batch.storage.messages import Advance, RunShard
from batch.storage.records import Record


def send_first(storage: Storage, ledger: Ledger, manifest: Manifest, unsealed: list[int]) -> None:
    first = [shard for shard in unsealed if manifest.ahead is None or shard < manifest.ahead]
    _send_once(storage, ledger, first, _mark(ledger))


def send_next(storage: Storage, ledger: Ledger, manifest: Manifest, taken: int) -> None:
    if manifest.ahead and (shard := taken + manifest.ahead) < manifest.shards:
        _send_once(storage, ledger, [shard], _mark(ledger, shard))


def due_shards(ledger: Ledger, manifest: Manifest, unsealed: list[int]) -> list[int]:
    """Those that should be queued or running. A worker of the first release seals a shard and queues none."""
    if manifest.ahead is None:
        return unsealed
    marks, waiting = set(ledger.store.keys(_mark(ledger))), set(unsealed)
    return [each for each in unsealed if each - manifest.ahead not in waiting or _mark(ledger, each) in marks]


def send_shards(storage: Storage, batch_id: str, shards: list[int]) -> None:
    storage.send(*(RunShard(batch_id=batch_id, shard=shard) for shard in shards))


def dispatch_again(storage: Storage, batch_id: str) -> None:
    """For a local run, whose messages were all lost with their queue."""
    storage.store.delete([_mark(Ledger(storage.store, batch_id))])
    if not storage.jobs.depth():  # a new batch has its message, and two at once could queue its shards twice
        storage.send(Advance(batch_id=batch_id))


def _send_once(storage: Storage, ledger: Ledger, shards: list[int], mark: str) -> None:
    """Without the mark, one repeated message would repeat all that follow it."""
    if not storage.store.stat(mark):
        send_shards(storage, ledger.batch_id, shards)
        Record().overwrite(storage.store, mark)


def _mark(ledger: Ledger, shard: int | None = None) -> str:
    return f"{ledger.work}dispatched" + ("" if shard is None else f"-{shard:06d}")
