"""Reads a user's file once, into the batch's input and a copy of its rows."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from batch.formats.jsonl import dump_line
from batch.formats.prompts import Recipe, read_requests
from batch.formats.rows import MAX_LINE_BYTES, Fault, Row, line_too_long
from batch.pipeline.checks import MAX_ERRORS, check_lines, find_endpoint
from batch.store import chunks_of
from emberline.protocol.errors import InvalidRequest
from emberline.protocol.models import ModelNames

CHAT = "/v1/chat/completions"


@dataclass
class Staged:
    """A snapshot, so that editing the file during a long run cannot shift the rows of the output."""

    name: str
    request_file: IO[bytes]
    row_file: IO[bytes]
    endpoint: str = CHAT
    columns: dict[str, None] = field(default_factory=dict)
    is_openai: bool = True  # every row already was a batch line

    def requests(self) -> Iterator[bytes]:
        self.request_file.seek(0)
        return chunks_of(self.request_file)

    @property
    def size(self) -> int:
        return self.request_file.seek(0, os.SEEK_END)

    def checksum(self) -> str:
        checksum = hashlib.sha256()
        for chunk in self.requests():
            checksum.update(chunk)
        return checksum.hexdigest()

    def rows(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each row's `custom_id` and its fields, in order."""
        self.row_file.seek(0)
        return map(json.loads, self.row_file)


@contextmanager
def stage(path: Path, recipe: Recipe, names: ModelNames, model: str | None = None) -> Iterator[Staged]:
    """Refuses a bad file here, where its faults still carry the user's own line numbers."""
    with TemporaryFile() as requests, TemporaryFile() as rows:  # nameless, so that no kill leaves them behind
        staged = Staged(f"{path.stem}.jsonl", requests, rows)
        copied = _copy(read_requests(lambda: path.open("rb"), path.name, recipe), staged, model)
        staged.endpoint, copied = find_endpoint(copied, CHAT)
        checked = check_lines(copied, staged.endpoint, names)
        if faults := list(islice((item for item in checked if isinstance(item, Fault)), MAX_ERRORS)):
            raise InvalidRequest("\n  ".join([f"{path} was refused:", *(fault.message for fault in faults)]))
        yield staged


def _copy(
    items: Iterator[tuple[Row, Row] | Fault], staged: Staged, model: str | None
) -> Iterator[Row | Fault]:
    for item in items:
        if isinstance(item, Fault):
            yield item
            continue
        row, request = item
        if model and isinstance(body := request.fields.get("body"), dict):
            request = Row(request.line, request.fields | {"body": {"model": model} | body})
        line = dump_line(request.fields)
        staged.request_file.write(line)
        staged.row_file.write(dump_line([request.fields.get("custom_id"), row.fields]))
        staged.columns |= dict.fromkeys(row.fields)
        staged.is_openai &= row.fields.keys() == request.fields.keys()
        yield request if len(line) <= MAX_LINE_BYTES else line_too_long(request.line)
