"""Opens an input file, unpacks gzip, and limits how much a reader may decode (`DecodeBudget`).

A damaged file raises `Unreadable`. Errors of the stream itself, such as a dropped connection, pass through.
"""

import gzip
import io
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import PurePosixPath
from typing import IO, Any, BinaryIO

from batch.tables.rows import Unreadable

MAX_DECODED_BYTES = 4 * 2**30
ALWAYS_ALLOWED_BYTES = 256 * 2**20
MAX_EXPANSION = 1000  # times the file's size, through dictionaries and shared strings
BYTES_PER_ROW = 32 * 1024  # extra budget per row, as every row may repeat a long prompt that is stored once
MAX_INFLATION = 250  # times the file's size, through deflate, which shrinks a repeated prompt about 150-fold
# A line, a row or an XML element takes time however short it is, so their number is limited too.
MAX_ITEMS_PER_BYTE, ALWAYS_ALLOWED_ITEMS = 10, 2_000_000

_ADVICE = "Split it, or save it as plain CSV or JSONL."

_HEAD_BYTES = 4096
_COPY_BYTES = 2**20


class DecodeBudget:
    """Counts the bytes and items decoded in one pass over a file, and raises `Unreadable` past the limit.

    `stored` is the size of the file, or for a gzip stream the part of it that has been read so far.
    """

    def __init__(self, stored: int = MAX_DECODED_BYTES, times: int = MAX_EXPANSION) -> None:
        self.stored = stored
        self._times = times
        self._bytes = self._items = self._rows = 0

    @property
    def most_bytes(self) -> int:
        by_size = max(ALWAYS_ALLOWED_BYTES, self._times * self.stored)
        return min(MAX_DECODED_BYTES, by_size + BYTES_PER_ROW * self._rows)

    def count_row(self) -> None:
        self._rows += 1

    def spend(self, size: int, items: int = 0) -> None:
        self._bytes += size
        self._items += items
        if self._bytes > ALWAYS_ALLOWED_BYTES:
            self._check_bytes()
        if self._items > ALWAYS_ALLOWED_ITEMS and self._items > MAX_ITEMS_PER_BYTE * self.stored:
            limit = f"{MAX_ITEMS_PER_BYTE} lines or XML elements for each of its bytes"
            raise _too_large(f"{limit}, or {ALWAYS_ALLOWED_ITEMS:,} if that is more. {_ADVICE}")

    def _check_bytes(self) -> None:
        if self._bytes <= self.most_bytes:
            return
        if self.most_bytes == MAX_DECODED_BYTES:
            raise _too_large(f"{MAX_DECODED_BYTES >> 30} GiB. Split it.")
        limit = f"{self._times:,} times its size, or {ALWAYS_ALLOWED_BYTES >> 20} MiB if that is more"
        raise _too_large(f"{limit}. {_ADVICE}")


def _too_large(limit: str) -> Unreadable:
    return Unreadable("file_too_large", f"The file expands past the limit of {limit}")


class InputFile:
    """A named file that can be read from its start any number of times."""

    def __init__(self, open_file: Callable[[], BinaryIO], name: str) -> None:
        self._open_file = open_file
        self.suffix = PurePosixPath(name.lower().removesuffix(".gz").removesuffix(".gzip")).suffix

    @cached_property
    def head(self) -> bytes:
        if not self._is_gzip:
            return self._stored_head
        with self.open() as (stream, _):
            return stream.read(_HEAD_BYTES)

    @contextmanager
    def open(self) -> Iterator[tuple[BinaryIO, DecodeBudget]]:
        """Yields the stream and its decode budget. The reader must call `spend` for all that it decodes."""
        with self._open_file() as stream:
            if self._is_gzip:
                budget = DecodeBudget(stored=0, times=MAX_INFLATION)
                yield io.BufferedReader(_Gunzipped(stream, budget)), budget
            else:
                yield stream, DecodeBudget()

    @contextmanager
    def open_seekable(self) -> Iterator[tuple[IO[bytes], DecodeBudget]]:
        """Yields a local file, copied if necessary, so that a parser's errors are about the content."""
        with self.open() as (stream, unpacking), ExitStack() as stack:
            file: IO[bytes] = stream
            if not (isinstance(getattr(stream, "raw", None), io.FileIO) and stream.seekable()):
                file = stack.enter_context(tempfile.TemporaryFile())
                while chunk := stream.read(_COPY_BYTES):
                    unpacking.spend(len(chunk))
                    file.write(chunk)
            size = file.seek(0, io.SEEK_END)
            file.seek(0)
            yield file, DecodeBudget(stored=min(size, unpacking.stored))

    @cached_property
    def _stored_head(self) -> bytes:
        with self._open_file() as stream:
            return stream.read(_HEAD_BYTES)

    @property
    def _is_gzip(self) -> bool:
        return self._stored_head.startswith(b"\x1f\x8b")


class _Gunzipped(io.RawIOBase):
    def __init__(self, stream: BinaryIO, budget: DecodeBudget) -> None:
        self._packed = _Watched(stream, budget)
        self._unpacked = gzip.GzipFile(fileobj=self._packed, mode="rb")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return self._unpacked.readinto1(buffer)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            if self._packed.has_failed:
                raise
            raise Unreadable("damaged_file", f"The gzip file is cut short or damaged: {error}.") from error


class _Watched(io.RawIOBase):
    """Records whether the stream failed, as a dropped connection can raise the same error as a cut file."""

    def __init__(self, stream: BinaryIO, budget: DecodeBudget) -> None:
        self._stream = stream
        self._budget = budget
        self.has_failed = False

    def read(self, size: int = -1) -> bytes:
        try:
            data = self._stream.read(size)
        except Exception:
            self.has_failed = True
            raise
        self._budget.stored += len(data)
        return data
