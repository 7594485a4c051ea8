"""Finds a table's header among its first records, skipping any title rows above it."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median, mode

from batch.tables.rows import Unreadable, column_key, list_names

_MOST_WORDS_IN_A_NAME = 3
_MOST_LINES_IN_A_TITLE = 4
_SENTENCE_ENDS = tuple(".?!。\uff1f\uff01")
_USUAL_NAME = re.compile(
    r"(.*[\W_])?(abstract|article|body|comment|content|description|document|e-?mail|feedback|input|instruction"
    r"|message|paragraph|passage|prompt|query|queries|question|request|review|sentence|task|text|title|tweet)s?"
)


@dataclass(frozen=True)
class RawRow:
    """The cells of one line of a table, before they have names."""

    line: int
    cells: list[str]
    follows_gap: bool = False

    @cached_property
    def filled(self) -> list[str]:
        return [cell for cell in map(str.strip, self.cells) if cell]

    @cached_property
    def width(self) -> int:
        """The number of cells up to and including the last one that is not blank."""
        return max((index for index, cell in enumerate(self.cells, 1) if cell.strip()), default=0)


def find_header(sample: Sequence[RawRow], wanted: Collection[str]) -> RawRow:
    """`sample` holds the first records that are not blank, and must have at least one."""
    if header := find_wanted_header(sample, wanted):
        return header
    if len({record.width for record in sample}) == 1 and all(len(record.filled) == 1 for record in sample):
        return _header_of_one_column(sample)
    return _header_by_shape(sample)


def find_wanted_header(sample: Sequence[RawRow], wanted: Collection[str]) -> RawRow | None:
    """The record that names the most wanted columns. A tie goes to the first that is as wide as the table."""
    width = mode(record.width for record in sample) if sample else 0
    candidates = [
        record
        for index, record in enumerate(sample)
        if count_wanted(record, wanted) and _could_follow_title(record, sample[:index])
    ]
    return max(candidates, key=lambda it: (count_wanted(it, wanted), it.width >= width), default=None)


def count_wanted(record: RawRow, wanted: Collection[str]) -> int:
    return len(set(map(column_key, wanted)).intersection(map(column_key, record.cells)))


def could_be_name(cell: str) -> bool:
    return len(cell.split()) <= _MOST_WORDS_IN_A_NAME and not cell.endswith(_SENTENCE_ENDS)


def _could_follow_title(record: RawRow, above: Sequence[RawRow]) -> bool:
    """Whether the rows above could be a title. If not, `record` is data that only looks like a header."""
    if all(len(other.filled) < len(record.filled) for other in above):
        return True
    if len(above) > _MOST_LINES_IN_A_TITLE or any(cell.isdigit() for cell in record.filled):
        return False
    if record.follows_gap:
        return True
    as_wide = sum(len(other.filled) >= len(record.filled) for other in above)
    return as_wide == 1 or all(len(other.filled) == 1 for other in above)


def _header_by_shape(sample: Sequence[RawRow]) -> RawRow:
    width = mode(record.width for record in reversed(sample))
    first_full = next(index for index, record in enumerate(sample) if record.width >= width)
    # Narrower records above the table are its title if an empty row separates them from it.
    start = max((index for index in range(first_full + 1) if sample[index].follows_gap), default=0)
    headers = (record for record in sample[start:] if len(record.filled) > 1 or record.width >= width > 1)
    return next(headers, sample[0])


def _header_of_one_column(sample: Sequence[RawRow]) -> RawRow:
    """With one column, widths tell nothing. Requires a name like "text", so as not to drop a first prompt."""
    first, top = sample[0], sample[: _MOST_LINES_IN_A_TITLE + 1]
    usual = median(_words(record) for record in sample[1:] or sample)
    if _words(first) > 1 and not first.filled[0].endswith(_SENTENCE_ENDS):
        below_gap = next((record for record in top[1:] if record.follows_gap), None)
        if below_gap and _is_heading(below_gap, usual):
            return below_gap
    has_rival = len(sample) > 1 and _is_heading(sample[1], usual)
    if _is_heading(first, usual) and not has_rival:
        return first
    raise Unreadable(
        "ambiguous_header",
        f"Line {first.line}, {list_names(first.filled)}, could be a header, a title or a prompt. Give the "
        'column the header "prompt", name it in a template, or save the prompts alone as .txt.',
        first.line,
    )


def _is_heading(record: RawRow, usual_words: float) -> bool:
    cell = record.filled[0]
    stands_out = could_be_name(cell) and _words(record) <= max(1, usual_words / 2)
    return stands_out and bool(_USUAL_NAME.fullmatch(column_key(cell)))


def _words(record: RawRow) -> int:
    return len(record.filled[0].split())
