"""What the commands need from a deployment, reached directly or over HTTP."""

from collections.abc import Iterator
from typing import Protocol

from batch.api.batches import Batches
from batch.client.staging import Staged
from batch.pipeline.advance import advance
from batch.storage import Storage
from batch.storage.files import Files, content_key
from batch.storage.store import read_chunks
from emberline.model.spec.fingerprint import Fingerprinter, fingerprint_of
from emberline.protocol.batches import Batch, BatchCreate
from emberline.protocol.files import FileCreate
from emberline.protocol.models import Fingerprint


class Client(Protocol):
    """Calls with the same `key` start one batch between them."""

    def fingerprint(self) -> Fingerprint: ...
    def upload(self, staged: Staged) -> str: ...
    def download(self, file_id: str) -> Iterator[bytes]: ...
    def create(self, request: BatchCreate, key: str) -> Batch: ...
    def retry(self, batch_id: str, key: str) -> Batch: ...
    def get(self, batch_id: str) -> Batch: ...
    def listing(self) -> Iterator[Batch]: ...
    def cancel(self, batch_id: str) -> Batch: ...
    def results(self, batch_id: str) -> Iterator[bytes]: ...


class DirectClient(Batches):
    """Goes straight to the store and the queue."""

    def __init__(self, storage: Storage, *, expiring: bool = True) -> None:
        super().__init__(storage, expiring=expiring)
        self._files = Files(storage)
        self._fingerprinter = Fingerprinter(storage.settings)

    def fingerprint(self) -> Fingerprint:
        taken = self._fingerprinter.take()
        # Where the files are known, the name decides nothing: a copy of a folder is the same model.
        if "model_files" in taken.parts and not self._storage.settings.gpu_function:
            return taken
        return fingerprint_of(model_name=self._storage.settings.names.id) | taken

    def upload(self, staged: Staged) -> str:
        return self._files.create(FileCreate(filename=staged.name, purpose="batch"), staged.requests()).id

    def download(self, file_id: str) -> Iterator[bytes]:
        return read_chunks(self._storage.store, content_key(self._files.get(file_id).id))

    def cancel(self, batch_id: str) -> Batch:
        super().cancel(batch_id)
        advance(self._storage, batch_id)  # there may be no worker to do it
        return self.get(batch_id)
