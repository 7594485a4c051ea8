"""Rows that describe a table's data without being data: units under the header, and totals at the foot."""

import re
from collections.abc import Sequence

from batch.tables.readers.header import Record
from batch.tables.rows import Fault

_NUMBER = re.compile(r"\W*\d[\d\W]*")
_TOTAL = re.compile(r"((grand |sub-? ?)?totals?|sum|average|summe|gesamt|totale?|totaal)\W*", re.IGNORECASE)
_FEWEST_ROWS_TO_COMPARE = 2


def check_first_row(record: Record, below: Sequence[Record]) -> Fault | None:
    """Units are words, and stand only over columns of numbers."""
    filled = [index for index, cell in enumerate(record.cells) if cell.strip()]
    if any(map(_NUMBER.fullmatch, record.filled)) or not all(_holds_numbers(at, below) for at in filled):
        return None
    return _not_data(record, "units")


def check_last_row(record: Record) -> Fault | None:
    label, *figures = record.filled
    if _TOTAL.fullmatch(label) and all(map(_NUMBER.fullmatch, figures)):
        return _not_data(record, "totals")
    return None


def _holds_numbers(column: int, records: Sequence[Record]) -> bool:
    cells = [cell for record in records for cell in record.cells[column : column + 1] if cell.strip()]
    return len(cells) >= _FEWEST_ROWS_TO_COMPARE and all(map(_NUMBER.fullmatch, cells))


def _not_data(record: Record, what: str) -> Fault:
    message = f"Line {record.line} looks like a row of {what}. Remove it or, if it is data, move it."
    return Fault("ambiguous_row", message, record.line)
