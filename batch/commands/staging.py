"""Reads a user's file once, into the batch's input and a copy of its rows."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from batch.formats.jsonl import dump_line
from batch.formats.prompts import Recipe, read_requests
from batch.formats.rows import MAX_LINE_BYTES, Fault, Row, line_too_long
from batch.pipeline.checks import MAX_ERRORS, check_lines
from emberline.protocol.errors import InvalidRequest
from emberline.protocol.models import ModelNames

CHAT = "/v1/chat/completions"


@dataclass
class Staged:
    """A snapshot, so that editing the file during a long run cannot shift the rows of the output."""

    name: str
    folder: Path
    endpoint: str = CHAT
    columns: dict[str, None] = field(default_factory=dict)
    is_openai: bool = True  # every row already was a batch line

    @property
    def requests(self) -> Path:
        return self.folder / "requests.jsonl"

    def checksum(self) -> str:
        with self.requests.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    def rows(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each row's `custom_id` and its fields, in order."""
        with (self.folder / "rows.jsonl").open("rb") as stream:
            yield from map(json.loads, stream)


def stage(path: Path, folder: Path, recipe: Recipe, names: ModelNames, model: str | None = None) -> Staged:
    """Refuses a bad file here, where its faults still carry the user's own line numbers."""
    staged = Staged(f"{path.stem}.jsonl", folder)
    with staged.requests.open("wb") as requests, (folder / "rows.jsonl").open("wb") as rows:
        copied = _copy(
            read_requests(lambda: path.open("rb"), path.name, recipe), staged, model, requests, rows
        )
        checked = check_lines(copied, staged.endpoint, names)
        faults = list(islice((item for item in checked if isinstance(item, Fault)), MAX_ERRORS))
    if faults:
        raise InvalidRequest("\n  ".join([f"{path} was refused:", *(fault.message for fault in faults)]))
    return staged


def _copy(
    items: Iterator[tuple[Row, Row] | Fault],
    staged: Staged,
    model: str | None,
    requests: BinaryIO,
    rows: BinaryIO,
) -> Iterator[Row | Fault]:
    for item in items:
        if isinstance(item, Fault):
            yield item
            continue
        row, request = item
        if model and isinstance(body := request.fields.get("body"), dict):
            request = Row(request.line, request.fields | {"body": {"model": model} | body})
        line = dump_line(request.fields)
        requests.write(line)
        rows.write(dump_line([request.fields.get("custom_id"), row.fields]))
        staged.columns |= dict.fromkeys(row.fields)
        staged.is_openai &= row.fields.keys() == request.fields.keys()
        yield request if len(line) <= MAX_LINE_BYTES else line_too_long(request.line)
