"""Parquet, a few rows at a time. Importing this loads pyarrow."""

import base64
import datetime
import math
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from batch.formats.columns import refuse_duplicates
from batch.formats.rows import MAX_LINE_BYTES, Row, Unreadable
from batch.formats.source import Source

_MOST_ROWS_AT_ONCE = 256
_PANDAS_INDEX = "__index_level_"


def read_parquet(source: Source) -> Iterator[Row]:
    """A row's `line` is its number. Values keep their type where JSON has it, and are text otherwise."""
    with source.open_seekable() as file:
        try:
            # Without these options pyarrow loads a whole row group, which can be the whole file.
            yield from _read_rows(pq.ParquetFile(file, pre_buffer=False, buffer_size=64 * 1024))
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            if isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise
            raise Unreadable("damaged_file", f"The Parquet file is cut short or damaged: {error}") from error


def _read_rows(file: Any) -> Iterator[Row]:
    names = [name for name in file.schema_arrow.names if not name.startswith(_PANDAS_INDEX)]
    refuse_duplicates(names, None)
    batches = file.iter_batches(_rows_at_once(file.metadata), use_threads=False)
    records = (record for batch in batches for record in _to_microseconds(batch).to_pylist())
    for line, record in enumerate(records, start=1):
        yield Row(line, {name.strip(): _plain(record[name]) for name in names})


def _rows_at_once(metadata: Any) -> int:
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    row_bytes = max((group.total_byte_size // (group.num_rows or 1) for group in groups), default=0)
    return max(1, min(_MOST_ROWS_AT_ONCE, MAX_LINE_BYTES // (row_bytes or 1)))


def _to_microseconds(batch: Any) -> Any:
    """Python's datetime cannot hold the nanoseconds that pandas writes."""
    for index, field in enumerate(batch.schema):
        if pa.types.is_timestamp(field.type) and field.type.unit == "ns":
            column = batch.column(index).cast(pa.timestamp("us", field.type.tz), safe=False)
            batch = batch.set_column(index, field.name, column)
    return batch


def _plain(value: Any) -> Any:
    match value:
        case str() | int() | None:
            return value
        case float():
            return value if math.isfinite(value) else None if math.isnan(value) else str(value)
        case dict():
            return {key: _plain(item) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
        case bytes():
            return _bytes_as_text(value)
        case datetime.date() | datetime.time():
            return value.isoformat()
        case _:
            return str(value)


def _bytes_as_text(value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return base64.b64encode(value).decode()
