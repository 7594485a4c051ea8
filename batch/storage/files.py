"""The Files API's logic. The pipeline also uses it, to write a batch's output and error files."""

from collections.abc import Iterable, Iterator
from typing import Literal

from batch.storage import Storage, ids
from batch.storage.records import Record
from batch.storage.retention import schedule_deletion
from emberline.protocol.errors import InvalidRequest, NotFound
from emberline.protocol.files import FileCreate, FileObject

MAX_FILE_BYTES = 2 * 2**30
_GRACE_SECONDS = 600  # deletion waits this long, since a batch that is being created may need the file


class FileRecord(Record):
    file: FileObject


def content_key(file_id: str) -> str:
    return f"contents/{file_id}"


def check_size(size: int, param: str) -> None:
    if size > MAX_FILE_BYTES:
        message = f"The file is over the limit of {MAX_FILE_BYTES:,} bytes. Split it."
        raise InvalidRequest(message, param=param, code="file_too_large")


class Files:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._store = storage.store

    def create(self, request: FileCreate, chunks: Iterable[bytes]) -> FileObject:
        return self.put(self.describe(ids.new_id(ids.FILE, self._storage.clock()), request), _limited(chunks))

    def describe(self, file_id: str, request: FileCreate) -> FileObject:
        now = self._storage.now()
        life = request.expires_after.seconds if request.expires_after else self._storage.retention_seconds
        return FileObject(
            id=file_id,
            bytes=0,
            created_at=now,
            expires_at=now + life,
            filename=request.filename,
            purpose="batch",
        )

    def put(self, file: FileObject, chunks: Iterable[bytes]) -> FileObject:
        """Store the content, then the record with the measured size. Skips a file that is already stored."""
        if stored := FileRecord.find(self._store, _record_key(file.id)):
            return stored.file
        keys = _record_key(file.id), content_key(file.id)
        schedule_deletion(self._store, *keys, at=max(file.expires_at, self._storage.now() + _GRACE_SECONDS))
        sizes: list[int] = []
        self._store.write_stream(content_key(file.id), _measured(chunks, sizes))
        record = FileRecord(file=file.model_copy(update={"bytes": sum(sizes)}))
        return record.commit(self._store, _record_key(file.id)).file

    def get(self, file_id: str, param: str = "id") -> FileObject:
        file = self._find(file_id) if ids.is_id(ids.FILE, file_id) else None
        if file is None:
            raise NotFound(f"There is no file {file_id!r}.", param=param, code="file_not_found")
        return file

    def listing(
        self, after: str | None = None, order: Literal["asc", "desc"] = "desc"
    ) -> Iterator[FileObject]:
        start = _record_key(after) if after else ""
        if order == "desc":
            keys: Iterable[str] = self._store.keys("files/", start)
        else:
            keys = reversed([key for key in self._store.keys("files/") if not start or key < start])
        return filter(None, (self._find(key.removeprefix("files/")) for key in keys))

    def delete(self, file_id: str) -> None:
        """The API stops showing the file at once. The sweep deletes its bytes when no open batch needs it."""
        self.get(file_id)
        schedule_deletion(self._store, content_key(file_id), at=self._storage.now() + _GRACE_SECONDS)
        self._store.delete([_record_key(file_id)])

    def _find(self, file_id: str) -> FileObject | None:
        record = FileRecord.find(self._store, _record_key(file_id))
        return record.file if record and self._storage.now() < record.file.expires_at else None


def _record_key(file_id: str) -> str:
    return f"files/{file_id}"


def _measured(chunks: Iterable[bytes], sizes: list[int]) -> Iterator[bytes]:
    for chunk in chunks:
        sizes.append(len(chunk))
        yield chunk


def _limited(chunks: Iterable[bytes]) -> Iterator[bytes]:
    size = 0
    for chunk in chunks:
        size += len(chunk)
        check_size(size, "file")
        yield chunk
