"""The request and reply types of the Files and Uploads APIs, and `Page` for paginated lists."""

from collections.abc import Iterator
from itertools import islice
from typing import Generic, Literal, Self, TypeVar

from pydantic import BaseModel, Field

from emberline.protocol.base import RequestModel, Text

Purpose = Literal["batch", "batch_output"]


class Listed(BaseModel):
    id: str


Item = TypeVar("Item", bound=Listed)


class Page(BaseModel, Generic[Item]):
    object: Literal["list"] = "list"
    data: list[Item]
    first_id: str | None
    last_id: str | None
    has_more: bool

    @classmethod
    def of(cls, items: Iterator[Item], limit: int) -> Self:
        data = list(islice(items, limit))
        first, last = (data[0].id, data[-1].id) if data else (None, None)
        return cls(data=data, first_id=first, last_id=last, has_more=next(items, None) is not None)


class ExpiresAfter(RequestModel):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(ge=3600, le=30 * 86400)


class FileCreate(RequestModel):
    filename: Text = Field(max_length=1024)
    purpose: Literal["batch"]
    expires_after: ExpiresAfter | None = None


class FileObject(Listed):
    object: Literal["file"] = "file"
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: Purpose
    status: Literal["processed"] = "processed"


class FileDeleted(BaseModel):
    id: str
    object: Literal["file"] = "file"
    deleted: bool = True


class UploadCreate(FileCreate):
    bytes: int = Field(ge=0)


class UploadComplete(RequestModel):
    part_ids: list[Text] = Field([], max_length=10_000)
    md5: Text | None = None


class Upload(BaseModel):
    id: str
    object: Literal["upload"] = "upload"
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: Purpose
    status: Literal["pending", "completed", "cancelled"]
    file: FileObject | None = None
    upload_url: str | None = None  # our extension: one PUT to this URL can replace all the parts


class UploadPart(BaseModel):
    id: str
    object: Literal["upload.part"] = "upload.part"
    created_at: int
    upload_id: str
