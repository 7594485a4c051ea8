"""`Record`, the base class of the typed, versioned JSON objects in the store."""

import json
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

from batch.storage.store import Missing, Store


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)

    version: Literal[1] = 1

    @classmethod
    def find(cls, store: Store, key: str) -> Self | None:
        data = store.read(key)
        # Use `json`: release 0.1.0 stored schemas of any depth, and pydantic's parser limits nesting.
        return None if data is None else cls.model_validate(json.loads(data))

    @classmethod
    def get(cls, store: Store, key: str) -> Self:
        if (record := cls.find(store, key)) is None:
            raise Missing(key)
        return record

    def commit(self, store: Store, key: str) -> Self:
        """Write unless the key exists, and return the stored record. Only its content shows who wrote it."""
        return self if store.create(key, self._bytes()) else self.get(store, key)

    def overwrite(self, store: Store, key: str) -> None:
        store.write(key, self._bytes())

    def _bytes(self) -> bytes:
        return self.model_dump_json().encode()
