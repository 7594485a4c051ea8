"""Turns the rows of a CSV file or a sheet into rows keyed by the header's column names.

It reports a fault for a row that does not fit the header, or that looks like units or totals.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, filterfalse, pairwise

from batch.tables.readers.header import RawRow, find_header
from batch.tables.rows import MAX_LINE_BYTES, Fault, Row, refuse_duplicates

_SAMPLE_ROWS = 50

_NUMBER = re.compile(r"\W*\d[\d\W]*")
_TOTAL = re.compile(r"((grand |sub-? ?)?totals?|sum|average|summe|gesamt|totale?|totaal)\W*", re.IGNORECASE)
_FEWEST_ROWS_TO_COMPARE = 2


def read_table(
    raw_rows: Iterator[RawRow | Fault], wanted: Collection[str], *, may_be_short: bool
) -> Iterator[Row | Fault]:
    """Set `may_be_short` for xlsx sheets, which omit the empty cells at the end of a row."""
    start = take_start(raw_rows)
    sample = filled_rows(start)
    if not sample:
        yield from (item for item in chain(start, raw_rows) if isinstance(item, Fault))
        return
    header = find_header(sample, wanted)
    position = start.index(header)
    # The line that could not be read may have been the real header.
    if fault := next((item for item in start[:position] if isinstance(item, Fault)), None):
        yield fault
        return
    table = _Table(header, sample[sample.index(header) + 1 :], may_be_short)
    yield from table.rows(chain(start[position + 1 :], raw_rows))


def take_start(raw_rows: Iterator[RawRow | Fault]) -> list[RawRow | Fault]:
    """Takes the first rows: enough to detect the table's layout, but few enough to hold in memory."""
    start: list[RawRow | Fault] = []
    size = 0
    for item in raw_rows:
        start.append(item)
        if isinstance(item, RawRow):
            size += len(item.cells) + sum(map(len, item.cells))
        if len(start) == _SAMPLE_ROWS or size > MAX_LINE_BYTES:
            break
    return start


def filled_rows(items: Iterable[RawRow | Fault]) -> list[RawRow]:
    return [item for item in items if isinstance(item, RawRow) and item.filled]


class _Table:
    def __init__(self, header: RawRow, sample: Sequence[RawRow], may_be_short: bool) -> None:
        self._header = header
        self._width = header.width
        self._may_be_short = may_be_short
        self._sample = sample
        self._names = _name_columns(header, sample)
        refuse_duplicates(self._names.values(), header.line)
        self._unnamed = [index for index in range(self._width) if index not in self._names]
        # An extra delimiter is harmless if every row has it. On just one row, it means that a cell was split.
        sampled = {len(raw.cells) for raw in sample}
        self._lengths = {self._width, len(header.cells)}
        if len(sampled) == 1 and len(sample) > 1 and min(sampled) > self._width:
            self._lengths |= sampled

    def rows(self, raw_rows: Iterable[RawRow | Fault]) -> Iterator[Row | Fault]:
        items = filterfalse(self._repeats_header, raw_rows)
        for item, following in pairwise(chain(items, [None])):
            if isinstance(item, RawRow):
                row = self._read(item)
                yield (
                    row
                    if isinstance(row, Fault)
                    else self._check_units_and_totals(item, following is None) or row
                )
            elif item:
                yield item

    def _repeats_header(self, item: RawRow | Fault) -> bool:
        """Concatenated files repeat their header, and the repeats are not data."""
        return self._width > 1 and isinstance(item, RawRow) and item.cells == self._header.cells

    def _check_units_and_totals(self, raw: RawRow, is_last: bool) -> Fault | None:
        if len(self._names) == 1 or not self._sample:
            return None
        if raw is self._sample[0]:
            return check_first_row(raw, self._sample[1:])
        return check_last_row(raw) if is_last else None

    def _read(self, raw: RawRow) -> Row | Fault:
        cells = raw.cells
        if self._may_be_short:
            cells = cells + [""] * (self._width - len(cells))
        elif len(cells) not in self._lengths:
            advice = "Quote any cell that holds the delimiter or a line break, and remove any footer."
            return self._ragged(raw, f"has {len(cells)} cell(s) for the {self._width} columns", advice)
        for index in chain(self._unnamed, range(self._width, len(cells))):
            if cells[index].strip():
                what = f"has a value in column {index + 1}, which is not one of the columns"
                return self._ragged(raw, what, "Give the column a name or remove the value.")
        return Row(raw.line, {name: cells[index] for index, name in self._names.items()})

    def _ragged(self, raw: RawRow, what: str, advice: str) -> Fault:
        message = f"Line {raw.line} {what} named on line {self._header.line}. {advice}"
        return Fault("ragged_row", message, raw.line)


def _name_columns(header: RawRow, sample: Sequence[RawRow]) -> dict[int, str]:
    """An unnamed column, such as pandas' index, becomes "column N" if it has data, or else is dropped."""
    used = {index for raw in sample for index, cell in enumerate(raw.cells) if cell.strip()}
    return {
        index: cell.strip() or f"column {index + 1}"
        for index, cell in enumerate(header.cells[: header.width])
        if cell.strip() or index in used
    }


def check_first_row(raw: RawRow, below: Sequence[RawRow]) -> Fault | None:
    """Detects a row of units, such as "kg": it has no numbers, and each cell is above a numeric column."""
    filled = [index for index, cell in enumerate(raw.cells) if cell.strip()]
    if any(map(_NUMBER.fullmatch, raw.filled)) or not all(_holds_numbers(at, below) for at in filled):
        return None
    return _not_data(raw, "units")


def check_last_row(raw: RawRow) -> Fault | None:
    label, *figures = raw.filled
    if _TOTAL.fullmatch(label) and all(map(_NUMBER.fullmatch, figures)):
        return _not_data(raw, "totals")
    return None


def _holds_numbers(column: int, raw_rows: Sequence[RawRow]) -> bool:
    cells = [cell for raw in raw_rows for cell in raw.cells[column : column + 1] if cell.strip()]
    return len(cells) >= _FEWEST_ROWS_TO_COMPARE and all(map(_NUMBER.fullmatch, cells))


def _not_data(raw: RawRow, what: str) -> Fault:
    message = f"Line {raw.line} looks like a row of {what}. Remove it or, if it is data, move it."
    return Fault("ambiguous_row", message, raw.line)
