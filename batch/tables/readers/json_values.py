"""Reads JSON that is not one object per line: an array, or indented objects one after another."""

import json
import re
from collections.abc import Iterator

from batch.tables.jsonl import parse_object, too_deep
from batch.tables.readers.input_file import InputFile
from batch.tables.readers.text import byte_length, read_pieces
from batch.tables.rows import MAX_LINE_BYTES, Fault, Row, Unreadable, line_too_long

_REFILL_CHARACTERS = 1024 * 1024
_SPACE = re.compile(r"[ \t\n]*")
# This decoder only finds where a value ends. `parse_object` validates it.
_scan = json.JSONDecoder(parse_int=str, strict=False).raw_decode


def read_array(source: InputFile) -> Iterator[Row | Fault]:
    cursor = _Cursor(source)
    cursor.expect("[", "an opening bracket")
    while cursor.peek() != "]":
        yield _read_item(cursor)
        if cursor.peek() != "]":
            cursor.expect(",", "a comma or the array's closing bracket")
    cursor.expect("]", "the array's closing bracket")
    cursor.expect("", "the end of the file after the array")


def read_objects(source: InputFile) -> Iterator[Row | Fault]:
    cursor = _Cursor(source)
    while cursor.peek():
        yield _read_item(cursor)


def _read_item(cursor: "_Cursor") -> Row | Fault:
    line, text = cursor.line, cursor.take_value()
    if byte_length(text) > MAX_LINE_BYTES:
        return line_too_long(line)
    return parse_object(f'{{"prompt":{text}}}' if text.startswith('"') else text, line)


class _Cursor:
    """A sliding buffer over the text. It reads far enough ahead to hold the longest value allowed."""

    def __init__(self, source: InputFile) -> None:
        self._pieces = read_pieces(source)
        self._text = ""
        self._at = 0
        self._has_more = True
        self.line = 1

    def peek(self) -> str:
        """Skips white space and returns the next character, or "" at the end of the file."""
        while True:
            self._refill()
            space = _SPACE.match(self._text, self._at)
            if not space or not space[0]:
                return self._text[self._at : self._at + 1]
            self._take(space.end())

    def expect(self, character: str, description: str) -> None:
        if self.peek() != character:
            raise _invalid(f"expected {description}", self.line)
        self._at += len(character)

    def take_value(self) -> str:
        try:
            return self._take(_scan(self._text, self._at)[1])
        except RecursionError:
            raise Unreadable.because(too_deep(self.line)) from None
        except json.JSONDecodeError as error:
            ran_out = error.msg.startswith("Unterminated") or error.pos - self._at > MAX_LINE_BYTES
            if ran_out and self._has_more:
                raise Unreadable.because(line_too_long(self.line)) from None
            line = self.line + self._text.count("\n", self._at, error.pos)
            raise _invalid(error.msg.removesuffix(" starting at"), line) from None

    def _take(self, end: int) -> str:
        taken, self._at = self._text[self._at : end], end
        self.line += taken.count("\n")
        return taken

    def _refill(self) -> None:
        while self._has_more and len(self._text) - self._at <= MAX_LINE_BYTES:
            self._text, self._at = self._text[self._at :] + self._read_more(), 0

    def _read_more(self) -> str:
        pieces, size = [], 0
        for _, piece in self._pieces:
            pieces.append(piece)
            size += len(piece)
            if size >= _REFILL_CHARACTERS:
                return "".join(pieces)
        self._has_more = False
        return "".join(pieces).rstrip("\n")


def _invalid(reason: str, line: int) -> Unreadable:
    return Unreadable("invalid_json_line", f"Line {line} is not valid JSON: {reason}.", line)
