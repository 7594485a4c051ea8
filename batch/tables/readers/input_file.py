"""A file's bytes, with gzip taken off, and with the file's faults kept apart from the stream's errors."""

import gzip
import io
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import PurePosixPath
from typing import IO, Any, BinaryIO

from batch.formats.allowance import MAX_INFLATION, Allowance
from batch.tables.rows import Unreadable

_HEAD_BYTES = 4096
_COPY_BYTES = 2**20


class Source:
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
    def open(self) -> Iterator[tuple[BinaryIO, Allowance]]:
        """The reader must spend the allowance on whatever it decodes."""
        with self._open_file() as stream:
            if self._is_gzip:
                allowance = Allowance(stored=0, times=MAX_INFLATION)
                yield io.BufferedReader(_Gunzipped(stream, allowance)), allowance
            else:
                yield stream, Allowance()

    @contextmanager
    def open_seekable(self) -> Iterator[tuple[IO[bytes], Allowance]]:
        """Gives a local file, so that whatever a parser then raises is about the content."""
        with self.open() as (stream, unpacking), ExitStack() as stack:
            file: IO[bytes] = stream
            if not (isinstance(getattr(stream, "raw", None), io.FileIO) and stream.seekable()):
                file = stack.enter_context(tempfile.TemporaryFile())
                while chunk := stream.read(_COPY_BYTES):
                    unpacking.spend(len(chunk))
                    file.write(chunk)
            size = file.seek(0, io.SEEK_END)
            file.seek(0)
            yield file, Allowance(stored=min(size, unpacking.stored))

    @cached_property
    def _stored_head(self) -> bytes:
        with self._open_file() as stream:
            return stream.read(_HEAD_BYTES)

    @property
    def _is_gzip(self) -> bool:
        return self._stored_head.startswith(b"\x1f\x8b")


class _Gunzipped(io.RawIOBase):
    def __init__(self, stream: BinaryIO, allowance: Allowance) -> None:
        self._packed = _Watched(stream, allowance)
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
    """Notes a stream's own failure, since a dropped connection can raise what a truncated file does."""

    def __init__(self, stream: BinaryIO, allowance: Allowance) -> None:
        self._stream = stream
        self._allowance = allowance
        self.has_failed = False

    def read(self, size: int = -1) -> bytes:
        try:
            data = self._stream.read(size)
        except Exception:
            self.has_failed = True
            raise
        self._allowance.stored += len(data)
        return data
