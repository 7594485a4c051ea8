"""Lets the same command find the batch that it began before."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from batch.commands.client import Client
from batch.commands.staging import Staged
from batch.record import Record
from batch.store.folder import FolderStore
from emberline.protocol.batches import Batch, BatchCreate
from emberline.protocol.errors import NotFound, SetupError


class Bookmark(Record):
    file_id: str
    batch_id: str | None = None


@contextmanager
def exclusive(folder: Path, identity: str) -> Iterator[None]:
    """The kernel drops the lock however its holder dies, so a rerun need not wait for any lease."""
    path = folder / "runs" / f"{identity}.lock"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError("The same batch is being run by another process.") from None
        yield


def resume_or_start(client: Client, staged: Staged, folder: Path, identity: str) -> Batch:
    store, key = FolderStore(folder), f"runs/{identity}"

    def batch_of(bookmark: Bookmark) -> Batch:
        if bookmark.batch_id:
            return client.get(bookmark.batch_id)
        batch = start(client, staged, bookmark.file_id)
        Bookmark(file_id=bookmark.file_id, batch_id=batch.id).overwrite(store, key)
        return batch

    with suppress(NotFound):  # past retention
        if (earlier := Bookmark.find(store, key)) and _is_of_use(client, batch := batch_of(earlier)):
            return batch
    fresh = Bookmark(file_id=client.upload(staged))
    fresh.overwrite(store, key)
    return batch_of(fresh)


def start(client: Client, staged: Staged, file_id: str) -> Batch:
    return client.create(BatchCreate(input_file_id=file_id, endpoint=staged.endpoint), key=file_id)


def _is_of_use(client: Client, batch: Batch) -> bool:
    for file_id in filter(None, [batch.output_file_id, batch.error_file_id]):
        next(client.download(file_id))  # raises NotFound once it is deleted
    return batch.status not in ("failed", "expired", "cancelling", "cancelled")
