"""How much a file may decode to. A small file can stand for any amount of data, and so of work."""

from batch.tables.rows import Unreadable

MAX_DECODED_BYTES = 4 * 2**30
ALWAYS_ALLOWED_BYTES = 256 * 2**20
MAX_EXPANSION = 1000  # times the file's size, through dictionaries and shared strings
BYTES_PER_ROW = 32 * 1024  # on top, since every row may repeat a long prompt that is stored once
MAX_INFLATION = 250  # the same for deflate, which stores a prompt that every row repeats in about 1/150
# A line, a row or an XML element takes time however short it is, so these items are counted too.
MAX_ITEMS_PER_BYTE, ALWAYS_ALLOWED_ITEMS = 10, 2_000_000

_ADVICE = "Split it, or save it as plain CSV or JSONL."


class Allowance:
    """Counts what one reading of a file decodes, and stops it at the limit.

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
