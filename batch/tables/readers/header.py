"""Finds a table's header among its first rows, skipping any title rows above it."""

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
    """`sample` is the first rows that are not blank. `wanted` is the columns that the prompt will use."""
    if header := find_wanted_header(sample, wanted):
        return header
    if len({raw.width for raw in sample}) == 1 and all(len(raw.filled) == 1 for raw in sample):
        return _header_of_one_column(sample)
    return _header_by_shape(sample)


def find_wanted_header(sample: Sequence[RawRow], wanted: Collection[str]) -> RawRow | None:
    """The row that names the most wanted columns. A tie goes to the first that is as wide as the table."""
    width = mode(raw.width for raw in sample) if sample else 0
    candidates = [
        raw
        for index, raw in enumerate(sample)
        if count_wanted(raw, wanted) and _could_follow_title(raw, sample[:index])
    ]
    return max(candidates, key=lambda it: (count_wanted(it, wanted), it.width >= width), default=None)


def count_wanted(raw: RawRow, wanted: Collection[str]) -> int:
    return len(set(map(column_key, wanted)).intersection(map(column_key, raw.cells)))


def could_be_name(cell: str) -> bool:
    return len(cell.split()) <= _MOST_WORDS_IN_A_NAME and not cell.endswith(_SENTENCE_ENDS)


def _could_follow_title(raw: RawRow, above: Sequence[RawRow]) -> bool:
    """Whether the rows above could be a title. If not, `raw` is data that only looks like a header."""
    if all(len(other.filled) < len(raw.filled) for other in above):
        return True
    if len(above) > _MOST_LINES_IN_A_TITLE or any(cell.isdigit() for cell in raw.filled):
        return False
    if raw.follows_gap:
        return True
    as_wide = sum(len(other.filled) >= len(raw.filled) for other in above)
    return as_wide == 1 or all(len(other.filled) == 1 for other in above)


def _header_by_shape(sample: Sequence[RawRow]) -> RawRow:
    width = mode(raw.width for raw in reversed(sample))
    first_full = next(index for index, raw in enumerate(sample) if raw.width >= width)
    # Narrower rows above the table are its title if an empty row separates them from it.
    start = max((index for index in range(first_full + 1) if sample[index].follows_gap), default=0)
    headers = (raw for raw in sample[start:] if len(raw.filled) > 1 or raw.width >= width > 1)
    return next(headers, sample[0])


def _header_of_one_column(sample: Sequence[RawRow]) -> RawRow:
    """With one column, widths tell nothing. Requires a name like "text", so as not to drop a first prompt."""
    first, top = sample[0], sample[: _MOST_LINES_IN_A_TITLE + 1]
    usual = median(_words(raw) for raw in sample[1:] or sample)
    if _words(first) > 1 and not first.filled[0].endswith(_SENTENCE_ENDS):
        below_gap = next((raw for raw in top[1:] if raw.follows_gap), None)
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


def _is_heading(raw: RawRow, usual_words: float) -> bool:
    cell = raw.filled[0]
    stands_out = could_be_name(cell) and _words(raw) <= max(1, usual_words / 2)
    return stands_out and bool(_USUAL_NAME.fullmatch(column_key(cell)))


def _words(raw: RawRow) -> int:
    return len(raw.filled[0].split())
