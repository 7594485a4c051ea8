"""Finds a workbook's data sheet and reads its cells as they are displayed. Importing this loads openpyxl."""

import errno
import re
import struct
import zlib
from collections.abc import Collection, Iterator
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple, cast
from xml.etree.ElementTree import Element
from xml.parsers.expat import ExpatError
from zipfile import BadZipFile, ZipFile

from openpyxl.utils.cell import column_index_from_string, get_column_letter

from batch.tables.readers.grid import filled_rows, read_table, take_start
from batch.tables.readers.header import RawRow, find_wanted_header
from batch.tables.readers.input_file import InputFile
from batch.tables.readers.text import byte_length
from batch.tables.readers.xlsx_archive import (
    MAX_LIST_BYTES,
    SharedStrings,
    Workbook,
    list_too_long,
    rich_text,
    unescape,
)
from batch.tables.readers.xlsx_numbers import show_number
from batch.tables.rows import MAX_LINE_BYTES, Fault, Row, Unreadable, line_too_long, list_names

_BLANK_CELL_BYTES = 4
_NOTES = re.compile(r"read ?me|about|info|notes?|cover|instructions|legend", re.IGNORECASE)
_DAMAGE = (
    ArithmeticError,
    BadZipFile,
    EOFError,
    ExpatError,
    LookupError,
    OSError,
    RuntimeError,
    ValueError,
    struct.error,
    zlib.error,
)


def read_xlsx(source: InputFile, wanted: Collection[str]) -> Iterator[Row | Fault]:
    with source.open_seekable() as (file, budget), TemporaryFile() as texts, TemporaryFile() as offsets:
        try:
            with ZipFile(cast(IO[bytes], _ShortReads(file))) as archive:
                _refuse_other_archives(archive)
                book = Workbook(archive, SharedStrings(texts, offsets), budget)
                if sheet := _sheet_with_data(book, wanted):
                    yield from read_table(_read_raw_rows(book, sheet), wanted, may_be_short=True)
        except _DAMAGE as error:
            # A damaged file can cause a seek to a negative offset (EINVAL).
            # Other OS errors, such as a full disk, are not the file's fault.
            if getattr(error, "errno", None) not in (None, errno.EINVAL):
                raise
            raise Unreadable("damaged_file", f"The xlsx file is cut short or damaged: {error}") from error


class _ShortReads:
    """Limits the size of a read, since zipfile reads the whole directory at once and keeps every entry."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def read(self, size: int = -1) -> bytes:
        if size > MAX_LIST_BYTES:
            raise list_too_long("parts")
        return self._file.read(size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


def _refuse_other_archives(archive: ZipFile) -> None:
    if not any(name.startswith("xl/") and name.endswith("workbook.xml") for name in archive.namelist()):
        message = "The file is a zip archive but not an xlsx workbook. Unpack it, or save it as xlsx or CSV."
        raise Unreadable("unsupported_format", message)


class _Outline(NamedTuple):
    """A summary of a sheet's first rows. Keeping the rows themselves for every sheet could exhaust memory."""

    header_width: int | None  # None if no row names a wanted column
    widths: set[int]


def _sheet_with_data(book: Workbook, wanted: Collection[str]) -> str | None:
    outlines = {
        name: outline for name, part in book.sheets.items() if (outline := _outline(book, part, wanted))
    }
    names = _without_side_sheets(outlines)
    if len(names) > 1:
        message = f"Several sheets hold data: {list_names(names)}. Hide or remove all but one."
        raise Unreadable("several_sheets", message)
    return book.sheets[names[0]] if names else None


def _outline(book: Workbook, sheet: str, wanted: Collection[str]) -> _Outline | None:
    if not (start := take_start(_read_raw_rows(book, sheet))):
        return None
    sample = filled_rows(start)
    header = find_wanted_header(sample, wanted)
    return _Outline(header.width if header else None, {raw.width for raw in sample})


def _without_side_sheets(outlines: dict[str, _Outline]) -> list[str]:
    """Drops sheets of notes and look-up tables, which are recognised by having no wanted column.

    A sheet as wide as the table is kept, unless it is named like notes, since it may continue the table.
    """
    widths = {outline.header_width for outline in outlines.values() if outline.header_width}
    return [
        name
        for name, outline in outlines.items()
        if outline.header_width
        or not widths
        or (_may_continue(outline, widths) and not _NOTES.fullmatch(name))
    ]


def _may_continue(outline: _Outline, widths: set[int]) -> bool:
    return not outline.widths or not outline.widths.isdisjoint(widths)


def _read_raw_rows(book: Workbook, sheet: str) -> Iterator[RawRow | Fault]:
    line = last_filled = width = 0
    for row in book.elements(sheet, "row"):
        line = int(row.get("r", line + 1))
        cells = _read_cells(book, row, line)
        if isinstance(cells, Fault):
            yield cells
            continue
        # A sheet stores no blank cells, but each row is padded to the table's width, so charge for that.
        width = max(width, len(cells))
        book.budget.spend(_BLANK_CELL_BYTES * width if cells else 0)
        if "".join(cells).strip():
            book.budget.count_row()
            yield RawRow(line, cells, follows_gap=line > last_filled + 1)
            last_filled = line


def _read_cells(book: Workbook, row: Element, line: int) -> list[str] | Fault:
    cells: list[str] = []
    column = size = 0
    for cell in row.findall("c"):
        letters = cell.get("r", "").rstrip("0123456789")
        column = column_index_from_string(letters) if letters else column + 1
        if _is_uncalculated(book, cell):
            return _uncalculated(column, line)
        if text := _show(book, cell):
            cells += [""] * (column - len(cells))
            cells[column - 1] = text
            size += (length := byte_length(text))
            book.budget.spend(length)  # any number of cells can point to one shared string
        if size > MAX_LINE_BYTES:
            return line_too_long(line)
    return cells


def _is_uncalculated(book: Workbook, cell: Element) -> bool:
    """Libraries that write a formula store no value, or a 0 and a request to calculate on opening."""
    if cell.find("f") is None:
        return False
    stored = cell.findtext("v")
    if stored == "":
        return cell.get("t") != "str"
    return stored is None or (stored == "0" and book.awaits_calculation)


def _uncalculated(column: int, line: int) -> Fault:
    message = (
        f"Cell {get_column_letter(column)}{line} is a formula with no stored value. "
        "Open the file in a spreadsheet program and save it again."
    )
    return Fault("formula_without_value", message, line)


def _show(book: Workbook, cell: Element) -> str:
    kind, stored = cell.get("t", "n"), cell.findtext("v")
    if kind == "inlineStr":
        return "".join(map(rich_text, cell.findall("is")))
    if not stored:
        return ""
    match kind:
        case "s":
            return book.strings[int(stored)]
        case "b":
            return "TRUE" if stored == "1" else "FALSE"
        case "n":
            return show_number(stored, book.number_formats.get(cell.get("s", "0"), "General"), book.from_1904)
        case _:
            return unescape(stored)
