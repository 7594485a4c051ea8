"""Writes Parquet from rows whose types are not known beforehand. Importing this loads pyarrow."""

import json
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from batch.tables.jsonl import dump_line
from batch.tables.rows import cell_text

_ROW_GROUP_BYTES = 4 * 1024 * 1024
_LARGEST_EXACT_FLOAT = 2**53
_TYPES = {
    frozenset({"bool"}): pa.bool_(),
    frozenset({"int"}): pa.int64(),
    frozenset({"long"}): pa.int64(),
    frozenset({"int", "long"}): pa.int64(),
    frozenset({"float"}): pa.float64(),
    frozenset({"int", "float"}): pa.float64(),
}


def write_parquet(file: BinaryIO, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """A column of only numbers or only booleans keeps its type. Any other is written as text."""
    kinds: list[set[str]] = [set() for _ in columns]
    # The last row can change a column's type, so rows are buffered on disk until all have been seen.
    with tempfile.TemporaryFile() as waiting:
        for row in rows:
            values = [row.get(column) for column in columns]
            waiting.write(dump_line(values))
            for seen, value in zip(kinds, values, strict=True):
                if value is not None:
                    seen.add(_kind(value))
        waiting.seek(0)
        types = [_TYPES.get(frozenset(seen), pa.string()) for seen in kinds]
        schema = pa.schema(zip(columns, types, strict=True))
        with pq.ParquetWriter(file, schema) as writer:
            while lines := waiting.readlines(_ROW_GROUP_BYTES):
                writer.write_batch(_batch(lines, schema))


def _kind(value: Any) -> str:
    if isinstance(value, int) and abs(value) > _LARGEST_EXACT_FLOAT:
        return "long" if value.bit_length() < 64 else "str"
    return type(value).__name__


def _batch(lines: list[bytes], schema: Any) -> Any:
    columns = zip(*map(json.loads, lines), strict=True)
    return pa.record_batch(list(map(_array, columns, schema.types)), schema=schema)


def _array(values: Sequence[Any], arrow_type: Any) -> Any:
    if arrow_type == pa.string():
        values = [None if value is None else cell_text(value) for value in values]
    return pa.array(values, arrow_type)
