"""The Uploads API, for files too large for one request.

Each part is an ordinary object, because a part that fits in a Lambda request is too small for S3 multipart.
"""

import hashlib
from collections.abc import Iterable, Iterator

from batch.api.files import Files
from batch.storage import Storage, ids
from batch.storage.files import check_size, put_file
from batch.storage.records import Record
from batch.storage.retention import schedule_deletion
from batch.storage.store import read_chunks
from emberline.protocol.errors import Conflict, InvalidRequest, NotFound
from emberline.protocol.files import Upload, UploadComplete, UploadCreate, UploadPart

_LIFE_SECONDS = 3600
_DIRECT = "direct"  # the name of the part that a client PUTs to `upload_url`


class UploadRecord(Record):
    request: UploadCreate
    created_at: int


class UploadEnd(Record):
    """How an upload ended. It is written once, so of racing cancel and complete calls only one wins."""

    parts: list[str] | None  # None: cancelled
    at: float


class Uploads:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._store = storage.store

    def create(self, request: UploadCreate) -> Upload:
        check_size(request.bytes, "bytes")
        upload_id = ids.new_id(ids.UPLOAD, self._storage.clock())
        record = UploadRecord(request=request, created_at=self._storage.now())
        schedule_deletion(self._store, _key(upload_id, ""), at=record.created_at + 2 * _LIFE_SECONDS)
        record.commit(self._store, _key(upload_id, "upload"))
        link = self._store.upload_url(_key(upload_id, _DIRECT))
        return _describe(upload_id, record).model_copy(update={"upload_url": link})

    def add_part(self, upload_id: str, chunks: Iterable[bytes]) -> UploadPart:
        self._get(upload_id)
        if UploadEnd.find(self._store, _key(upload_id, "end")):
            raise Conflict("This upload has ended, and takes no more parts.", code="upload_ended")
        part_id = ids.new_id(ids.PART, self._storage.clock())
        self._store.write_stream(_key(upload_id, part_id), chunks)
        return UploadPart(id=part_id, created_at=self._storage.now(), upload_id=upload_id)

    def complete(self, upload_id: str, request: UploadComplete) -> Upload:
        record = self._get(upload_id)
        parts = request.part_ids or [_DIRECT]
        keys = self._check_parts(upload_id, parts, record.request.bytes)
        if request.md5 and request.md5.lower() != _md5(read_chunks(self._store, *keys)):
            raise InvalidRequest("The parts do not have the checksum that 'md5' gives.", param="md5")
        end = self._end(upload_id, parts)
        files = Files(self._storage)
        file = files.describe(ids.new_id(ids.FILE, end.at, derived_from=upload_id), record.request)
        file = put_file(self._storage, file, read_chunks(self._store, *keys))
        return _describe(upload_id, record).model_copy(update={"status": "completed", "file": file})

    def cancel(self, upload_id: str) -> Upload:
        record = self._get(upload_id)
        self._end(upload_id, None)
        return _describe(upload_id, record).model_copy(update={"status": "cancelled"})

    def _get(self, upload_id: str) -> UploadRecord:
        known = ids.is_id(ids.UPLOAD, upload_id)
        record = UploadRecord.find(self._store, _key(upload_id, "upload")) if known else None
        if record is None or self._storage.now() > record.created_at + _LIFE_SECONDS:
            message = f"There is no upload {upload_id!r}. Uploads expire after an hour."
            raise NotFound(message, param="upload_id", code="upload_not_found")
        return record

    def _end(self, upload_id: str, parts: list[str] | None) -> UploadEnd:
        end = UploadEnd(parts=parts, at=self._storage.clock()).commit(self._store, _key(upload_id, "end"))
        if end.parts != parts:
            how = "cancelled" if end.parts is None else "completed"
            raise Conflict(f"This upload was already {how}.", code="upload_ended")
        return end

    def _check_parts(self, upload_id: str, parts: list[str], promised: int) -> list[str]:
        size = 0
        for part in parts:
            known = part == _DIRECT or ids.is_id(ids.PART, part)
            stat = self._store.stat(_key(upload_id, part)) if known else None
            if stat is None:
                what = "Nothing was uploaded" if part == _DIRECT else f"This upload has no part {part!r}"
                raise InvalidRequest(f"{what}.", param="part_ids")
            size += stat.size
        if size != promised:
            message = f"The parts hold {size} bytes, not the {promised} in 'bytes'. List every part once."
            raise InvalidRequest(message, param="part_ids")
        return [_key(upload_id, part) for part in parts]


def _key(upload_id: str, name: str) -> str:
    return f"uploads/{upload_id}/{name}"


def _describe(upload_id: str, record: UploadRecord) -> Upload:
    return Upload(
        id=upload_id,
        bytes=record.request.bytes,
        created_at=record.created_at,
        expires_at=record.created_at + _LIFE_SECONDS,
        filename=record.request.filename,
        purpose="batch",
        status="pending",
    )


def _md5(chunks: Iterator[bytes]) -> str:
    checksum = hashlib.md5(usedforsecurity=False)
    for chunk in chunks:
        checksum.update(chunk)
    return checksum.hexdigest()
