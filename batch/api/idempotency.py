"""One batch for one wish, however often it is voiced."""

from batch.pipeline.ledger import Order
from batch.storage import Storage
from batch.storage.ids import BATCH, digest, new_id
from emberline.protocol.errors import Conflict

_RETRY_SECONDS = 1800  # the SDK's three tries, of ten minutes each at most
_OVERTAKEN_SECONDS = 60


def claim_name(storage: Storage, order: Order, *name: str) -> Order:
    """The order that has this name: ours, unless another came first."""
    return _if_same(_claim(storage, order, _key(name)), order.fingerprint, name)


def named_order(storage: Storage, fingerprint: str, *name: str) -> Order | None:
    order = Order.find(storage.store, _key(name))
    return _if_same(order, fingerprint, name) if order else None


def claim_call(storage: Storage, order: Order, arrived: int, *, is_retry: bool) -> Order:
    """For SDK calls, which have no name, and say only whether they are a retry.

    Equal requests are numbered. A retry joins the latest. A first try starts the next, unless the latest
    still lacks its first try: then its own retry has overtaken it. What counts is when a call `arrived`,
    however long the store has held it up since.
    """
    prefix = f"identities/{order.fingerprint}/"
    window = _RETRY_SECONDS if is_retry else _OVERTAKEN_SECONDS
    number = max((int(key.removeprefix(prefix)[:8]) for key in storage.store.keys(prefix)), default=0)
    latest = Order.find(storage.store, f"{prefix}{number:08d}")
    if latest and arrived > latest.created_at + window:
        latest = None
    while not (latest and (is_retry or _is_first_try_of(storage, order, latest))):
        number += 1
        # A fresh id each time: the last number may hold our order, yet belong to another first try.
        fresh = order.model_copy(update={"id": new_id(BATCH, storage.clock())})
        latest = _claim(storage, fresh, f"{prefix}{number:08d}")
    return latest


def _key(name: tuple[str, ...]) -> str:
    return f"identities/{digest(*name)}"


def _if_same(order: Order, fingerprint: str | None, name: tuple[str, ...]) -> Order:
    if order.fingerprint != fingerprint:
        raise Conflict(f"{name[-1]!r} was already used for a different request.", code="id_reused")
    return order


def _claim(storage: Storage, order: Order, key: str) -> Order:
    return order.model_copy(update={"identity": key}).commit(storage.store, key)


def _is_first_try_of(storage: Storage, order: Order, latest: Order) -> bool:
    return order.commit(storage.store, f"{latest.identity}.first").id == order.id
