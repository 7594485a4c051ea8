"""Lets the same command find the batch that it began before, unless another model would now answer it."""

import fcntl
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from batch.client.client import Client
from batch.storage.folder import FolderStore
from batch.storage.records import Record
from emberline.model.spec.fingerprint import fingerprint_of
from emberline.protocol.batches import Batch
from emberline.protocol.errors import ApiError, Conflict, InvalidRequest, NotFound, SetupError
from emberline.protocol.models import Fingerprint


class Bookmark(Record):
    """Saved before its batch is created, so that a kill cannot start a second one."""

    file_id: str  # the input, which is also the idempotency key; a retry has only a key
    batch_id: str | None = None
    fingerprint: Fingerprint | None = None  # the first release kept none


class Run:
    """A command's batch, bookmarked under the hash of the `command` and under that of its `content`.

    The first finds out what has changed since the command's last use. The second, which only a model loaded
    by this process has, finds the batch again when the same model comes back, or lies in another folder.
    """

    def __init__(
        self, client: Client, fingerprint: Fingerprint, home: Path, command: str, content: str | None = None
    ) -> None:
        self._client, self._fingerprint, self._home = client, fingerprint, home
        self._store = FolderStore(home)
        self._keys = [f"runs/{name}" for name in (content, command) if name]
        self._keeps_other_models = content is not None

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """The kernel drops a lock however its holder dies, so a rerun need not wait for any lease."""
        (self._home / "runs").mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            for key in self._keys:
                lock = stack.enter_context((self._home / f"{key}.lock").open("w"))
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise SetupError("The same batch is being run by another process.") from None
            yield

    @property
    def was_begun(self) -> bool:
        return self._earlier() is not None

    def _earlier(self) -> Bookmark | None:
        return next(filter(None, (Bookmark.find(self._store, key) for key in self._keys)), None)

    def resume_or_start(
        self, new_key: Callable[[], str], create: Callable[[str], Batch], *, fresh: bool = False
    ) -> Batch:
        """`create` starts one batch for each key, however often it is called."""
        batch = None
        if earlier := self._earlier():
            try:
                batch = self._client.get(earlier.batch_id) if earlier.batch_id else create(earlier.file_id)
                if not (reason := self._why_not_resume(earlier, batch, fresh)):
                    if earlier.fingerprint:  # an upstream that sleeps today tells less than it did
                        self._fingerprint = earlier.fingerprint | self._fingerprint
                    self._save(earlier.file_id, batch.id)
                    return batch
            except NotFound:
                reason = "the earlier batch or its files are gone"
            print(f"Starting anew: {reason}.", file=sys.stderr)
        self._save(key := new_key())
        try:
            started = create(key)
        except InvalidRequest:  # as for a mistyped model, which must not cost the earlier batch
            if earlier:
                self._write(earlier)
            raise
        if earlier and batch:
            self._abandon(earlier, batch)
        self._save(key, started.id)
        return started

    def check_unchanged(self, batch: Batch) -> None:
        """A server goes on with its batches after a restart, on whatever model it has then."""
        now = self._client.fingerprint()
        changes = now.changes_since(self._fingerprint)
        # With blank hashes, neither of two models takes the batch for its own.
        self._fingerprint |= now | Fingerprint(parts=dict.fromkeys(changes, ""))
        self._save(batch.input_file_id, batch.id)
        if changes:
            raise ApiError(
                f"While {batch.id} ran, {_changed(changes)}, so it may mix the answers of two models. "
                "Nothing was written. The same command starts anew."
            )

    def _changes(self, earlier: Bookmark, batch: Batch) -> list[str]:
        return self._fingerprint.changes_since(earlier.fingerprint or fingerprint_of(model_name=batch.model))

    def _abandon(self, earlier: Bookmark, batch: Batch) -> None:
        if not (batch.has_ended or (self._keeps_other_models and self._changes(earlier, batch))):
            with suppress(Conflict):  # it has just ended
                self._client.cancel(batch.id)

    def _why_not_resume(self, earlier: Bookmark, batch: Batch, fresh: bool) -> str | None:
        if (changes := self._changes(earlier, batch)) or fresh:
            return f"since {batch.id}, {_changed(changes)}" if changes else f"--fresh replaces {batch.id}"
        if batch.status in ("failed", "expired", "cancelling", "cancelled"):
            return f"{batch.id} has the status {batch.status}"
        for file_id in filter(None, [batch.output_file_id, batch.error_file_id]):
            next(self._client.download(file_id))  # raises NotFound once it is deleted
        if not earlier.fingerprint:
            print(
                f"An older Emberline began {batch.id}, and kept only its model's name. "
                "If the model has changed since, run it again with --fresh.",
                file=sys.stderr,
            )
        return None

    def _save(self, file_id: str, batch_id: str | None = None) -> None:
        self._write(Bookmark(file_id=file_id, batch_id=batch_id, fingerprint=self._fingerprint))

    def _write(self, bookmark: Bookmark) -> None:
        for key in self._keys:
            bookmark.overwrite(self._store, key)


def _changed(parts: list[str]) -> str:
    names = (part.replace("upstream.", "upstream's ").replace("_", " ") for part in parts)
    return f"the {' and the '.join(names)} changed"
