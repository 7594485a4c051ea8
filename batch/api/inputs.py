"""Which object a batch reads, and which objects it may."""

from typing import BinaryIO

from pydantic import BaseModel

from batch.storage import Depot, open_store
from batch.storage.files import Files, check_size, content_key
from batch.storage.store import Store, is_safe_key
from emberline.protocol.errors import Forbidden, NotFound

INBOX = "inbox/"


class Source(BaseModel, frozen=True):
    key: str
    name: str  # tells the format
    root: str | None = None  # an allow-listed place, or else the store itself
    etag: str | None = None  # pins the version of an object that its owner can still replace

    def store(self, depot: Depot) -> Store:
        return open_store(self.root) if self.root else depot.store

    def open(self, depot: Depot) -> BinaryIO:
        return self.store(depot).open(self.key, self.etag)


def find_source(depot: Depot, name: str, param: str) -> Source:
    """`name` is a file id, an `s3://` URL or a key under `inbox/`."""
    if not name.startswith(("s3://", INBOX)):
        file = Files(depot).get(name, param)
        return Source(key=content_key(file.id), name=file.filename)
    source = _allowed(depot, name)
    if source is None or not is_safe_key(source.key):
        message = f"{name!r} is outside the store's inbox and EMBERLINE_INPUT_PREFIXES."
        raise Forbidden(message, param=param, code="input_not_allowed")
    stat = source.store(depot).stat(source.key)
    if stat is None:
        raise NotFound(f"There is no object {name!r}.", param=param, code="file_not_found")
    check_size(stat.size, param)
    return source.model_copy(update={"etag": stat.etag})


def _allowed(depot: Depot, name: str) -> Source | None:
    if (key := name.removeprefix(f"{depot.store.url}/")).startswith(INBOX):
        return Source(key=key, name=key)
    root = next((prefix for prefix in depot.settings.input_prefixes if name.startswith(prefix)), None)
    return Source(root=root, key=name.removeprefix(root), name=name) if root else None
