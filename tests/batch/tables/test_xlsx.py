import datetime
import io
import zipfile

import openpyxl
import pytest

from batch.tables.readers.xlsx_numbers import show_number
from tests.batch.tables.samples import RECORDS, as_xlsx, outline, read, read_rows, workbook


def one_cell(write, **options):
    def fill(book, sheet):
        sheet.write("A1", "text")
        write(book, sheet)

    return outline(workbook(fill, **options), "a.xlsx", ["text"])


@pytest.mark.parametrize(
    ("stored", "number_format", "shown"),
    [
        ("7", "General", "7"),
        ("7.0", "@", "7"),
        ("0.30000000000000004", "General", "0.3"),
        ("1.23456789012E+11", "General", "123456789012"),
        ("7", "000", "007"),
        ("5551234", "000\\-0000", "555-1234"),
        ("2.675", "0.00", "2.68"),
        ("0.15", "0%", "15%"),
        ("-1234.5", '"$"#,##0.00', "-$1,234.50"),
        ("-5", "0_);[Red](0)", "(5)"),
        ("5", "#,##0.00\\ [$€-407]", "5.00 €"),
        ("0.5", "# ?/?", "0.5"),
        ("45385", "dd/mm/yyyy", "03/04/2024"),
        ("45385", "[$-409]mmmm\\ d\\,\\ yyyy;@", "April 3, 2024"),
        ("45385.5625", "yyyy-mm-dd h:mm AM/PM", "2024-04-03 1:30 PM"),
        ("0.0010475", "mm:ss.0", "01:30.5"),
        ("1.5", "[h]:mm", "36:00"),
        ("99999999", "yyyy-mm-dd", "99999999"),
    ],
)
def test_a_number_reads_as_the_sheet_shows_it(stored, number_format, shown):
    assert show_number(stored, number_format) == shown


@pytest.mark.parametrize("from_1904", [False, True])
@pytest.mark.parametrize(("number_format", "shown"), [(14, "2024-04-03"), ("d.m.yy", "3.4.24")])
def test_a_date_follows_its_format_or_is_iso_when_that_is_left_to_the_locale(number_format, shown, from_1904):
    def write(book, sheet):
        sheet.write("A2", datetime.date(2024, 4, 3), book.add_format({"num_format": number_format}))

    assert one_cell(write, date_1904=from_1904) == [{"text": shown}]


@pytest.mark.parametrize(
    ("write", "shown"),
    [
        (lambda _, sheet: sheet.write("A2", True), "TRUE"),
        (lambda _, sheet: sheet.write("A2", "a\r\nb _x000D_"), "a\nb _x000D_"),
        (lambda _, sheet: sheet.write_formula("A2", "=1+1", value=2), "2"),
        (lambda _, sheet: sheet.write_formula("A2", '="a"&"b"', value="ab"), "ab"),
        (lambda book, sheet: sheet.write_rich_string("A2", "a ", book.add_format({"bold": 1}), "b"), "a b"),
    ],
)
def test_other_kinds_of_cell(write, shown):
    assert one_cell(write) == [{"text": shown}]


def test_text_stored_in_the_sheet_itself_is_read():
    assert outline(as_xlsx(constant_memory=True), "a.xlsx") == RECORDS


def test_a_workbook_on_disk_is_read(tmp_path):
    path = tmp_path / "a.xlsx"
    path.write_bytes(as_xlsx())
    assert [row.fields for row in read_rows(lambda: path.open("rb"), path.name)] == RECORDS


def test_a_formula_that_was_never_calculated_is_refused():
    book, data = openpyxl.Workbook(), io.BytesIO()
    book.active["A1"], book.active["A2"] = "text", "=1+1"
    book.save(data)
    assert outline(data.getvalue(), "a.xlsx") == [("formula_without_value", 2)]
    assert one_cell(lambda _, sheet: sheet.write_formula("A2", "=1+1")) == [("formula_without_value", 2)]


def test_several_sheets_with_data_are_refused_by_name():
    def fill(book, sheet):
        sheet.write("A1", "text")
        book.add_worksheet("Notes").write("A1", "note")

    [fault] = read(workbook(fill), "a.xlsx")
    assert fault.code == "several_sheets"
    assert '"Data", "Notes"' in fault.message


@pytest.mark.parametrize(
    ("name", "row", "is_passed_over"),
    [
        ("Read me", ["Exported", "today"], True),
        ("Labels", ["good"], True),
        ("June", ["id", "Text", "day"], False),
        ("Sheet2", ["2", "more of the table"], False),
    ],
)
def test_a_sheet_is_passed_over_only_if_it_cannot_be_part_of_the_table(name, row, is_passed_over):
    def fill(book, _):
        book.add_worksheet(name).write_row("A1", row)
        sheet = book.add_worksheet("May")
        sheet.write_row("A1", ["id", "text"])
        sheet.write_row("A2", ["1", "Hello"])

    expected = {"id": "1", "text": "Hello"} if is_passed_over else ("several_sheets", None)
    assert outline(workbook(fill), "a.xlsx", ["text"]) == [expected]


def test_empty_and_hidden_sheets_are_passed_over():
    def fill(book, _):
        book.add_worksheet().write_column("A1", ["text", "shown"])
        hidden = book.add_worksheet()
        hidden.write_column("A1", ["text", "hidden"])
        hidden.hide()

    assert outline(workbook(fill), "a.xlsx") == [{"text": "shown"}]


def test_an_empty_workbook_and_a_plain_zip_are_refused():
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("a.csv", "text\nHello\n")
    assert outline(data.getvalue(), "a.zip") == [("unsupported_format", None)]
    assert outline(as_xlsx([]), "a.xlsx") == [("empty_file", None)]
