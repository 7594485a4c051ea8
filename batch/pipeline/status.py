"""A batch as the API shows it. Nothing here reads results."""

from batch.pipeline.ledger import Ledger, Manifest, Order, Verdict
from batch.pipeline.tally import Tally, read_progress
from emberline.protocol.batches import Batch, BatchUsage, RequestCounts


def current_status(ledger: Ledger, order: Order) -> Batch:
    if ended := ledger.ended():
        return ended
    manifest = ledger.manifest()
    tally = read_progress(ledger).total if manifest else Tally()
    batch = describe(order, manifest, ledger.verdict(), tally)
    passed = ledger.passed_over() if batch.status == "in_progress" else None
    if passed and passed.lines_done == tally.done:
        batch.status_details = (
            f"It waits for a worker that serves {batch.model}. The last to see it serves {passed.served}."
        )
    return batch


def describe(order: Order, manifest: Manifest | None, verdict: Verdict | None, tally: Tally) -> Batch:
    """The batch up to the moment at which it ends."""
    batch = Batch(
        id=order.id,
        endpoint=(manifest or order).endpoint,
        model=order.names.id,
        input_file_id=order.input_file_id,
        status="validating",
        metadata=order.metadata,
        created_at=order.created_at,
        expires_at=order.expires_at,
    )
    if manifest and not manifest.errors:
        batch.status, batch.in_progress_at = "in_progress", manifest.at
        batch.request_counts = RequestCounts(
            total=manifest.lines, completed=tally.completed, failed=tally.failed
        )
        batch.usage = _usage(tally)
    if verdict and verdict.ending == "cancelled":
        batch.status, batch.cancelling_at = "cancelling", int(verdict.at)
    elif verdict and not (manifest and manifest.errors):
        batch.status, batch.finalizing_at = "finalizing", int(verdict.at)
    return batch


def _usage(tally: Tally) -> BatchUsage:
    return BatchUsage(
        input_tokens=tally.input_tokens,
        input_tokens_details={"cached_tokens": tally.cached_tokens},
        output_tokens=tally.output_tokens,
        output_tokens_details={"reasoning_tokens": 0},
        total_tokens=tally.input_tokens + tally.output_tokens,
    )
