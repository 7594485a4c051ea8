"""Small files that stand for a great deal, each with the words of the limit that must stop it."""

import gzip
import io
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq

MB = 2**20
RATIO, ITEMS, LINE = "times its size", "for each of its bytes", "limit of 4 MiB"
HEADER = '<row><c t="str"><v>text</v></c></row>'
SHARED = '<row><c t="s"><v>0</v></c></row>'


def gzipped(start, piece, megabytes):
    return gzip.compress(start) + gzip.compress(piece * (4 * MB // len(piece))) * (megabytes // 4)


def zipped(parts, compression=zipfile.ZIP_DEFLATED):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", compression) as archive:
        for name, content in parts.items():
            archive.writestr(zipfile.ZipInfo(name), content, compression)
    return data.getvalue()


def book_parts(rows, strings="", sheets=1, prolog=""):
    def link(name, kind, target):
        return f'<Relationship Id="{name}" Type="{kind}" Target="{target}"/>'

    links = link("s", "worksheet", "s.xml") + link("t", "sharedStrings", "t.xml")
    listed = "".join(f'<sheet name="s{number}" id="s"/>' for number in range(sheets))
    return {
        "_rels/.rels": link("w", "officeDocument", "xl/workbook.xml"),
        "xl/_rels/workbook.xml.rels": f"<Relationships>{links}</Relationships>",
        "xl/workbook.xml": f"<workbook>{listed}</workbook>",
        "xl/s.xml": f"{prolog}<worksheet>{HEADER}{rows}</worksheet>",
        "xl/t.xml": f"<sst>{strings}</sst>",
    }


def book(*arguments, **options):
    return zipped(book_parts(*arguments, **options))


def string(size):
    return f"<si><t>{'a' * size}</t></si>"


def parquet(column):
    """With no Arrow schema stored, a reader expands a dictionary to plain strings."""
    data = io.BytesIO()
    pq.write_table(pa.table({"text": column}), data, compression="zstd", store_schema=False)
    return data.getvalue()


def dictionary(texts, indices):
    return parquet(pa.DictionaryArray.from_arrays(pa.array(indices, pa.int32()), texts))


def long_list(length):
    return parquet(pa.ListArray.from_arrays([0, length], pa.nulls(length, pa.int8())))


QUICK = {
    "long value.parquet": (lambda: dictionary(["a" * 5 * MB], [0] * 1000), LINE),
    "many sheets.xlsx": (lambda: book(SHARED, string(3 * MB), sheets=2000), RATIO),
}
SLOW = {
    "late long value.parquet": (lambda: dictionary(["a", "a" * 16 * MB], [0] * 200 + [1] * 999), "limit of"),
    "repeated value.parquet": (lambda: dictionary(["a" * MB], [0] * 100_000), RATIO),
    "long list.parquet": (lambda: long_list(100_000_000), "MiB of memory"),
    "packed again.parquet.gz": (lambda: gzipped(b"PAR1\x15", b"a", 8000), RATIO),
    "repeated string.xlsx": (lambda: book(SHARED * 10_000, string(MB)), RATIO),
    "unused strings.xlsx": (lambda: book("", string(2 * MB) * 200), RATIO),
    "wide row.xlsx": (lambda: book(f"<row>{'<c/>' * 5 * MB}</row>"), LINE),
    "empty rows.xlsx": (lambda: book("<row/>" * 20_000_000), ITEMS),
    "far cells.xlsx": (lambda: book('<row><c r="ZZZ1" t="str"><v> </v></c></row>' * 400_000), RATIO),
    "one line.txt.gz": (lambda: gzipped(b"", b"a", 8000), RATIO),
    "blank lines.csv.gz": (lambda: gzipped(b"text\na\n", b"\n", 8000), ITEMS),
    "blank lines.jsonl.gz": (lambda: gzipped(b"", b"\n", 8000), ITEMS),
    "empty cells.csv.gz": (lambda: gzipped(b"text,b\na,b\n", b"," * MB + b"\n", 8000), RATIO),
    "spaces.json.gz": (lambda: gzipped(b"[", b" ", 8000), RATIO),
}
