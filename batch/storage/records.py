"""Typed, versioned JSON in the store."""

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
        # pydantic writes deeper JSON than it parses, and the first release stored schemas of any depth.
        return None if data is None else cls.model_validate(json.loads(data))

    @classmethod
    def get(cls, store: Store, key: str) -> Self:
        if (record := cls.find(store, key)) is None:
            raise Missing(key)
        return record

    def commit(self, store: Store, key: str) -> Self:
        """Write once, and return whichever record won. Only its content can tell whose it is."""
        return self if store.create(key, self._bytes()) else self.get(store, key)

    def overwrite(self, store: Store, key: str) -> None:
        store.write(key, self._bytes())

    def _bytes(self) -> bytes:
        return self.model_dump_json().encode()
