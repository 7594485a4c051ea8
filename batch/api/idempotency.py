"""Makes sure that a repeated API call, queue message or S3 event starts only one batch.

The first to arrive writes its order to a write-once key, and every repeat uses the order that it finds there.
"""

from batch.pipeline.ledger import Order
from batch.storage import Storage
from batch.storage.ids import BATCH, digest, new_id
from emberline.protocol.errors import Conflict

_RETRY_SECONDS = 1800  # the OpenAI SDK makes three tries, of at most ten minutes each
_OVERTAKEN_SECONDS = 60  # how long after its own retry a first try may still arrive


def order_for_name(storage: Storage, order: Order, *name: str) -> Order:
    """Store `order` under a name, such as an idempotency key. If an earlier order has it, return that one."""
    return _check_fingerprint(_commit_order(storage, order, _key(name)), order.fingerprint, name)


def named_order(storage: Storage, fingerprint: str, *name: str) -> Order | None:
    order = Order.find(storage.store, _key(name))
    return _check_fingerprint(order, fingerprint, name) if order else None


def order_for_sdk_call(storage: Storage, order: Order, arrived: int, *, is_retry: bool) -> Order:
    """Return the order for an SDK call, which has no idempotency key and says only whether it is a retry.

    Calling `create` twice with the same body must start two batches, but a call and its retry only one. So
    identical requests are numbered: a first try takes the next number, and a retry reuses the latest order.
    If a retry arrives before its own first try, it makes the order, and that first try then adopts it.
    Time limits use the time that the call `arrived`, so that a slow store does not change the outcome.
    """
    prefix = f"identities/{order.fingerprint}/"
    window = _RETRY_SECONDS if is_retry else _OVERTAKEN_SECONDS
    number = max((int(key.removeprefix(prefix)[:8]) for key in storage.store.keys(prefix)), default=0)
    latest = Order.find(storage.store, f"{prefix}{number:08d}")
    if latest and arrived > latest.created_at + window:
        latest = None
    while not (latest and (is_retry or _try_to_be_first(storage, order, latest))):
        number += 1
        # Use a new id each time: another first try may have taken the order that we stored on the last pass.
        fresh = order.model_copy(update={"id": new_id(BATCH, storage.clock())})
        latest = _commit_order(storage, fresh, f"{prefix}{number:08d}")
    return latest


def _key(name: tuple[str, ...]) -> str:
    return f"identities/{digest(*name)}"


def _check_fingerprint(order: Order, fingerprint: str | None, name: tuple[str, ...]) -> Order:
    if order.fingerprint != fingerprint:
        message = f"{name[-1]!r} was already used for a different request. Use a new id or idempotency key."
        raise Conflict(message, code="id_reused")
    return order


def _commit_order(storage: Storage, order: Order, key: str) -> Order:
    return order.model_copy(update={"identity": key}).commit(storage.store, key)


def _try_to_be_first(storage: Storage, order: Order, latest: Order) -> bool:
    return order.commit(storage.store, f"{latest.identity}.first").id == order.id
