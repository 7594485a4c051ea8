"""How columns are named, matched and shown."""

import json
import unicodedata
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any

from batch.tables.rows import Unreadable

_MOST_LISTED = 30
_LONGEST_NAME = 200


def column_key(name: str) -> str:
    """What is left of a name when case, spacing and Unicode form are set aside."""
    return _fold(name) if len(name) <= _LONGEST_NAME else name


@lru_cache(maxsize=4096)
def _fold(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def find_column(columns: Collection[str], name: str) -> str | None:
    if name in columns:
        return name
    key = column_key(name)
    return next((column for column in columns if column_key(column) == key), None)


def find_columns(columns: Collection[str], names: Collection[str]) -> dict[str, str | None]:
    """`find_column` for many names, without a search of all the columns for each."""
    if all(name in columns for name in names):
        return {name: name for name in names}
    by_key = {column_key(column): column for column in reversed(list(columns))}
    return {name: name if name in columns else by_key.get(column_key(name)) for name in names}


def refuse_duplicates(names: Iterable[str], line: int | None) -> None:
    seen = set()
    for name in names:
        if column_key(name) in seen:
            header = f"The header on line {line}" if line else "The file"
            message = f"{header} has two columns named {list_names([name])}. Rename one."
            raise Unreadable("duplicate_column", message, line)
        seen.add(column_key(name))


def list_names(names: Collection[str]) -> str:
    listed = ", ".join(f'"{name[:60]}"' for name in list(names)[:_MOST_LISTED]) or "none"
    return f"{listed} and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else listed


def cell_text(value: Any) -> str:
    """Text stays as it is, a missing value is empty, and anything else is written as JSON."""
    if isinstance(value, str):
        return value
    return "" if value is None else json.dumps(value, ensure_ascii=False)
