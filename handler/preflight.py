"""Stops a start that would otherwise fail on every file and batch, and say so only in its log."""

from collections.abc import Callable

from batch.pipeline.ledger import OPEN
from batch.storage import Depot
from emberline.protocol.errors import SetupError, Unavailable

_ABSENT = ("NoSuchBucket", "QueueDoesNotExist", "AWS.SimpleQueueService.NonExistentQueue")


def check_store(depot: Depot) -> None:
    if depot.store.url.startswith("s3://") and _is_absent(lambda: next(depot.store.keys(OPEN), None)):
        raise SetupError(f"The bucket of {depot.store.url} does not exist. Create it, or correct --store.")


def check_depot(depot: Depot) -> Depot:
    check_store(depot)
    urls = {"--queue-url": depot.settings.queue_url, "--work-queue-url": depot.settings.work_queue_url}
    for (flag, url), queue in zip(urls.items(), (depot.jobs, depot.work), strict=True):
        if url and _is_absent(queue.depth):
            raise SetupError(f"The queue {url} does not exist. Create it, or correct {flag}.")
    return depot


def _is_absent(look: Callable[[], object]) -> bool:
    """Any other fault may pass, and live calls need neither the store nor the queue."""
    try:
        look()
    except Unavailable as error:
        response = getattr(error.__cause__, "response", None) or {}
        return response.get("Error", {}).get("Code") in _ABSENT
    return False
