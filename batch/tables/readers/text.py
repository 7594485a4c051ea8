"""Reads text as numbered lines, detecting UTF-8, UTF-16, UTF-32 or Windows-1252 and any line ending."""

import codecs
import io
import re
from collections.abc import Iterator

from batch.tables.readers.input_file import InputFile
from batch.tables.rows import MAX_LINE_BYTES, Fault, Unreadable, line_too_long

NumberedLine = tuple[int, str]

_PIECE_CHARACTERS = 64 * 1024
_SAVE_AS_UTF8 = "Save the file as UTF-8."
# UTF-32's little-endian BOM starts with UTF-16's, so it must be checked first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_COMMON_IN_UTF8 = re.compile("[\xa0-\xff\u2010-\u2027€\ufeff\U0001f300-\U0001faff]")
# Nearly any bytes decode as Windows-1252, so other code pages are detected by the garbled text they give.
_NOT_WESTERN = re.compile(
    r"""
      \ufffd                                               # a byte that Windows-1252 leaves unused
    | [À-ÿ]{4} | ([^\x00-\x7f\xa0])(?!\1)[^\x00-\x7f\xa0]{4}  # words in another script
    | [a-z][ŽŠŸ\u201aƒ\u02c6] | [a-z][„‡³¹¿][a-z]           # accents from a Mac, DOS or Central Europe
    """,
    re.VERBOSE,
)


def read_lines(source: InputFile) -> Iterator[NumberedLine | Fault]:
    """Yields every line, blank ones too, each ending in a line feed."""
    parts: list[str] = []
    size = 0
    for line, piece in read_pieces(source):
        size += byte_length(piece)
        fits = size <= MAX_LINE_BYTES + len("\n")
        if fits:
            parts.append(piece)
        if piece.endswith("\n"):
            yield (line, "".join(parts)) if fits else line_too_long(line)
            parts, size = [], 0


def read_pieces(source: InputFile) -> Iterator[NumberedLine]:
    """Like `read_lines`, but yields a long line in several pieces and does not limit its length."""
    line, piece = 1, "\n"
    encoding = _EncodingCheck()
    for raw in _read_raw_pieces(source):
        if "\0" in raw:
            message = f"Line {line} holds a NUL byte: the file is not text, or mixes encodings."
            raise Unreadable("invalid_encoding", f"{message} {_SAVE_AS_UTF8}", line)
        text = raw if raw.isascii() else encoding.settle(raw, line)
        # Concatenated files have a BOM in the middle, and DOS programs end a file with Ctrl-Z.
        if piece.endswith("\n"):
            text = text.lstrip("\ufeff\x1a")
        piece = text
        yield line, piece
        line += piece.endswith("\n")
    if not piece.endswith("\n"):
        yield line, "\n"


def byte_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def _read_raw_pieces(source: InputFile) -> Iterator[str]:
    """Bytes that are not UTF-8 come through as surrogates, for `_EncodingCheck` to examine."""
    wide = _wide_encoding(source.head)
    errors = "strict" if wide else "surrogateescape"
    with source.open() as (stream, budget), io.TextIOWrapper(stream, wide or "utf-8", errors) as text:
        try:
            while piece := text.readline(_PIECE_CHARACTERS):
                budget.spend(byte_length(piece), items=1)
                yield piece
        except UnicodeDecodeError as error:
            message = f"The file starts as {error.encoding.upper()} but is cut short or changes encoding."
            raise Unreadable("invalid_encoding", f"{message} {_SAVE_AS_UTF8}") from error


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a BOM, UTF-16 is recognised by the zero byte in each ASCII character.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 16, 4 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


class _EncodingCheck:
    """The first line that is not ASCII decides between UTF-8 and Windows-1252; the others must agree."""

    def __init__(self) -> None:
        self._first_line: dict[str, int] = {}

    def settle(self, raw: str, line: int) -> str:
        is_legacy = _UNDECODED.search(raw)
        if not is_legacy or _COMMON_IN_UTF8.search(raw):
            self._note("UTF-8", line)
        if not is_legacy:
            return raw
        self._note("other", line)
        text = raw.encode(errors="surrogateescape").decode("cp1252", errors="replace")
        if _NOT_WESTERN.search(text):
            message = f"Line {line} is in an encoding that is not UTF-8, UTF-16 or Windows-1252."
            raise Unreadable("invalid_encoding", f"{message} {_SAVE_AS_UTF8}", line)
        return text

    def _note(self, encoding: str, line: int) -> None:
        self._first_line.setdefault(encoding, line)
        if len(self._first_line) > 1:
            utf8, other = self._first_line["UTF-8"], self._first_line["other"]
            message = (
                f"The file mixes encodings: line {utf8} has UTF-8, and line {other} has bytes that are not."
            )
            raise Unreadable("invalid_encoding", f"{message} {_SAVE_AS_UTF8}", line)
