"""Ids that sort newest first, so that a listing of keys is already in the API's order."""

import hashlib
import re
import secrets

FILE, BATCH, UPLOAD, PART = "file-", "batch_", "upload_", "part_"

_END_OF_TIME = 16**14 - 1  # microseconds


def new_id(kind: str, at: float, *, derived_from: str | None = None) -> str:
    """With `derived_from` the id has no random part, so a worker that repeats the work gets the same id."""
    tail = digest(derived_from)[:18] if derived_from else secrets.token_hex(9)
    return f"{kind}{_END_OF_TIME - int(at * 1e6):014x}{tail}"


def id_pattern(kind: str) -> str:
    return f"^{kind}[0-9a-f]{{32}}$"


def is_id(kind: str, text: str) -> bool:
    """Whether `text` is a well-formed id. An id must pass this check before it is used in a key."""
    return re.fullmatch(id_pattern(kind), text) is not None


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()
