import csv

import pyarrow.parquet as pq
import pytest

from batch.tables.writers import check_writable, write_table
from tests.batch.tables.samples import RECORDS, TABLE, outline

SUFFIXES = [".csv", ".tsv", ".jsonl", ".parquet"]
FORMULAS = ["=1+1", "+A1", "-1+1", "@SUM(A1)", "\tx", "\rx", "  =1", "\n=1", "＝1", "-5\n=1", "- a list"]
HARMLESS = ["-5", "+1.5", "-1,234.50", "-1e-3", "-5%", "007", "a=b", ""]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_what_is_written_reads_back(tmp_path, suffix):
    path = tmp_path / f"out{suffix}"
    write_table(path, TABLE[0], iter(RECORDS))
    assert outline(path.read_bytes(), path.name) == RECORDS


@pytest.mark.parametrize(("suffix", "delimiter"), [(".csv", ","), (".tsv", "\t")])
def test_no_cell_or_header_becomes_a_formula(tmp_path, suffix, delimiter):
    path = tmp_path / f"out{suffix}"
    write_table(path, ["=a"], [{"=a": cell} for cell in [*FORMULAS, *HARMLESS, -5, None]])
    with path.open(encoding="utf-8", newline="") as file:
        cells = [cell for [cell] in csv.reader(file, delimiter=delimiter)]
    assert cells == ["\ufeff'=a", *(f"'{cell}" for cell in FORMULAS), *HARMLESS, "-5", ""]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_jsonl_and_parquet_keep_text_exactly(tmp_path, suffix):
    path, rows = tmp_path / f"out{suffix}", [{"a": cell} for cell in FORMULAS]
    write_table(path, ["a"], rows)
    assert outline(path.read_bytes(), path.name) == rows


def test_a_parquet_column_keeps_its_type_unless_it_is_mixed(tmp_path):
    path = tmp_path / "out.parquet"
    rows = [{"n": 2**60, "x": 1, "mixed": 1, "huge": 2**70}, {"n": 2, "x": 1.5, "mixed": ["a"], "late": True}]
    write_table(path, ["n", "x", "mixed", "huge", "late"], rows)
    assert pq.read_table(path).to_pydict() == {
        "n": [2**60, 2],
        "x": [1.0, 1.5],
        "mixed": ["1", '["a"]'],
        "huge": [str(2**70), None],
        "late": [None, True],
    }


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path, suffix):
    def rows():
        yield {"a": 1}
        raise KeyboardInterrupt

    path = tmp_path / f"out{suffix}"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_table(path, ["a"], rows())
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old")]


@pytest.mark.parametrize(
    ("name", "reason"),
    [("out.xlsx", "must end in"), ("no/out.csv", "does not exist"), ("in.csv", "is a folder")],
)
def test_a_path_that_cannot_be_written_is_refused_beforehand(tmp_path, name, reason):
    (tmp_path / "in.csv").mkdir()
    with pytest.raises(ValueError, match=reason):
        check_writable(tmp_path / name)
