"""The Batch API's logic: create, retry, get, list and cancel batches, and read their results."""

from collections.abc import Iterator
from typing import Any

from batch.api.files import Files
from batch.api.idempotency import order_for_name, order_for_sdk_call
from batch.api.inputs import find_input
from batch.pipeline.advance import launch
from batch.pipeline.ledger import ORDERS, InputLocation, Ledger, Order
from batch.pipeline.shard_log import ShardLog
from batch.pipeline.status import current_status, read_progress
from batch.storage import DAY, Storage, ids
from batch.storage.files import content_key
from batch.storage.messages import Advance
from batch.storage.store import read_chunks
from emberline.protocol.batches import Batch, BatchCreate
from emberline.protocol.errors import Conflict, InvalidRequest, NotFound
from emberline.service import ENDPOINTS


def new_order(storage: Storage, input_file_id: str, source: InputLocation, **details: Any) -> Order:
    now = storage.now()
    defaults = {"endpoint": "/v1/chat/completions", "expires_at": now + DAY}
    return Order(
        id=ids.new_id(ids.BATCH, storage.clock()),
        created_at=now,
        names=storage.settings.names,
        input_file_id=input_file_id,
        source=source,
        **defaults | details,
    )


def check_endpoint(endpoint: str, param: str) -> None:
    if endpoint not in ENDPOINTS:
        message = f"Batches can call {', '.join(ENDPOINTS)}, and not {endpoint!r}."
        raise InvalidRequest(message, param=param, code="invalid_url")


class Batches:
    """In `create` and `retry`, `key` is the caller's idempotency key and `retries` the SDK's retry count."""

    def __init__(self, storage: Storage, *, expiring: bool = True) -> None:
        self._storage = storage
        self._lifetime = {} if expiring else {"expires_at": None}

    def create(self, request: BatchCreate, key: str | None = None, retries: int | None = None) -> Batch:
        arrived = self._storage.now()
        check_endpoint(request.endpoint, "endpoint")
        source = find_input(self._storage, request.input_file_id, "input_file_id")
        order = new_order(
            self._storage,
            request.input_file_id,
            source,
            endpoint=request.endpoint,
            metadata=request.metadata,
            output_seconds=request.output_expires_after.seconds if request.output_expires_after else None,
            fingerprint=ids.digest(request.model_dump_json(), source.etag),
            **self._lifetime,
        )
        return self._start(order, key, retries, arrived)

    def retry(self, batch_id: str, key: str | None = None, retries: int | None = None) -> Batch:
        """Start a new batch that runs only the failed lines of a batch that has ended."""
        arrived = self._storage.now()
        earlier, batch = self._order(batch_id), self.get(batch_id)
        if not batch.error_file_id:
            reason = "has no failed lines" if batch.has_ended else "has not ended yet"
            raise Conflict(f"The batch {reason}, so there is nothing to retry.", code="nothing_to_retry")
        if (served := self._storage.settings.names.id) != batch.model:
            message = f"The batch ran on {batch.model}, so {served} cannot answer the rest of it."
            raise Conflict(f"{message} Retry it with the original model.", code="model_not_found")
        Files(self._storage).get(batch.error_file_id, "error_file_id")
        if not earlier.source.store(self._storage).stat(earlier.source.key):
            message = "The batch's input no longer exists. Submit the failed lines as a new batch."
            raise NotFound(message, param="input_file_id", code="file_not_found")
        order = new_order(
            self._storage,
            earlier.input_file_id,
            earlier.source,
            **earlier.model_dump(include={"endpoint", "recipe", "metadata", "output_seconds"}),
            only_ids_in=batch.error_file_id,
            fingerprint=ids.digest("retry", batch_id),
            **self._lifetime,
        )
        return self._start(order, key, retries, arrived)

    def get(self, batch_id: str) -> Batch:
        return self._status(self._order(batch_id))

    def listing(self, after: str | None = None) -> Iterator[Batch]:
        store = self._storage.store
        orders = (Order.find(store, key) for key in store.keys(ORDERS, ORDERS + after if after else ""))
        return (self._status(order) for order in orders if order)

    def cancel(self, batch_id: str) -> Batch:
        order = self._order(batch_id)
        ledger = Ledger(self._storage.store, batch_id)
        if not ledger.ended() and ledger.decide("cancelled", self._storage.clock()).ending == "cancelled":
            self._storage.send(Advance(batch_id=batch_id))
        batch = self._status(order)
        if batch.status not in ("cancelling", "cancelled"):
            raise Conflict(f"A batch that is {batch.status} cannot be cancelled.", code="batch_ended")
        return batch

    def results(self, batch_id: str) -> Iterator[bytes]:
        """The result rows of all lines that have finished so far, whether they succeeded or failed."""
        batch = self.get(batch_id)
        if not batch.has_ended:
            return _results_so_far(Ledger(self._storage.store, batch_id))
        files = [
            Files(self._storage).get(each) for each in (batch.output_file_id, batch.error_file_id) if each
        ]
        return read_chunks(self._storage.store, *(content_key(file.id) for file in files))

    def _start(self, order: Order, key: str | None, retries: int | None, arrived: int) -> Batch:
        if key:
            order = order_for_name(self._storage, order, "key", key)
        elif retries is not None:
            order = order_for_sdk_call(self._storage, order, arrived, is_retry=retries > 0)
        launch(self._storage, order)
        return self._status(order)

    def _order(self, batch_id: str) -> Order:
        order = Ledger(self._storage.store, batch_id).order() if ids.is_id(ids.BATCH, batch_id) else None
        if order is None:
            raise NotFound(f"There is no batch {batch_id!r}.", param="batch_id", code="batch_not_found")
        return order

    def _status(self, order: Order) -> Batch:
        return current_status(Ledger(self._storage.store, order.id), order)


def _results_so_far(ledger: Ledger) -> Iterator[bytes]:
    if manifest := ledger.manifest():
        for shard in sorted(read_progress(ledger).tallies):
            log = ShardLog(ledger, shard)
            log.catch_up()
            results = [result for _, result in sorted(log.results.items())]
            yield b"".join(log.rows(ledger.lines(manifest, shard), results))
