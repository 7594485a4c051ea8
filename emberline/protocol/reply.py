"""A request that was accepted."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping
from typing import Any

Json = dict[str, Any]
Chunks = AsyncGenerator[Json, None]


class Reply(ABC):
    """Read it once: by `chunks` if the request asked for a stream, else by `whole`.

    Closing the chunks, or cancelling `whole`, stops the work.
    """

    headers: Mapping[str, str] = {}

    @abstractmethod
    def chunks(self) -> Chunks: ...

    @abstractmethod
    async def whole(self) -> Json: ...
