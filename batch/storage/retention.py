"""Retention: whatever is stored is first given a date on which the sweep deletes it."""

from collections.abc import Callable, Iterator
from itertools import takewhile

from batch.storage.ids import digest
from batch.storage.records import Record
from batch.storage.store import Store


class Deletion(Record):
    prefixes: list[str]  # deleted in this order


def schedule_deletion(store: Store, *prefixes: str, at: int) -> None:
    Deletion(prefixes=list(prefixes)).overwrite(store, f"due/{at:012d}-{digest(*prefixes)[:24]}")


def delete_expired(store: Store, now: int, is_needed: Callable[[str], bool]) -> Iterator[None]:
    """Yields after each disposal, so that the caller can stop in time."""
    for key in takewhile(lambda key: key < f"due/{now + 1:012d}", store.keys("due/")):
        deletion = Deletion.find(store, key)
        if deletion and not any(map(is_needed, deletion.prefixes)):
            for prefix in deletion.prefixes:
                store.delete(store.keys(prefix))
            store.delete([key])
        yield
