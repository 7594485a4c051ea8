"""The /v1/batches routes: create, list, get, cancel, retry and results."""

from typing import Annotated

from fastapi import APIRouter, Header, Query, Response
from fastapi.responses import StreamingResponse

from batch.api.batches import Batches
from batch.storage import Storage, ids
from emberline import logs
from emberline.protocol.batches import Batch, BatchCreate
from emberline.protocol.files import Page

Key = Annotated[str | None, Header(alias="Idempotency-Key")]
Retries = Annotated[int | None, Header(alias="x-stainless-retry-count")]


def batch_routes(storage: Storage) -> APIRouter:
    router, batches = APIRouter(prefix="/v1/batches"), Batches(storage)

    @router.post("")
    def create_batch(body: BatchCreate, key: Key = None, retries: Retries = None) -> Batch:
        return _noted(batches.create(body, key, retries))

    @router.get("")
    def list_batches(
        after: Annotated[str | None, Query(pattern=ids.id_pattern(ids.BATCH))] = None,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
    ) -> Page[Batch]:
        return Page[Batch].of(batches.listing(after), limit)

    @router.get("/{batch_id}")
    def get_batch(batch_id: str) -> Batch:
        return batches.get(batch_id)

    @router.post("/{batch_id}/cancel")
    def cancel_batch(batch_id: str) -> Batch:
        return batches.cancel(batch_id)

    @router.post("/{batch_id}/retry")
    def retry_batch(batch_id: str, key: Key = None, retries: Retries = None) -> Batch:
        return batches.retry(batch_id, key, retries)

    @router.get("/{batch_id}/results")
    def batch_results(batch_id: str) -> Response:
        return StreamingResponse(batches.results(batch_id), media_type="application/x-ndjson")

    return router


def _noted(batch: Batch) -> Batch:
    logs.note(batch_id=batch.id)
    return batch
