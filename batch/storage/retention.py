"""Retention: whatever is stored is first given a date on which the sweep deletes it."""

from collections.abc import Callable, Iterator
from itertools import takewhile

from batch.storage.ids import digest
from batch.storage.records import Record
from batch.storage.store import Store


class Disposal(Record):
    prefixes: list[str]  # deleted in this order


def dispose_of(store: Store, *prefixes: str, at: int) -> None:
    Disposal(prefixes=list(prefixes)).overwrite(store, f"due/{at:012d}-{digest(*prefixes)[:24]}")


def delete_what_is_due(store: Store, now: int, is_needed: Callable[[str], bool]) -> Iterator[None]:
    """Yields after each disposal, so that the caller can stop in time."""
    for key in takewhile(lambda key: key < f"due/{now + 1:012d}", store.keys("due/")):
        disposal = Disposal.find(store, key)
        if disposal and not any(map(is_needed, disposal.prefixes)):
            for prefix in disposal.prefixes:
                store.delete(store.keys(prefix))
            store.delete([key])
        yield
