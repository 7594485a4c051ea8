"""Drops connections on which nothing moves, which uvicorn would keep for ever."""

import asyncio
import logging
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

log = logging.getLogger(__name__)


class WatchedConnection(H11Protocol):
    """A timer runs only until the first request, and while the kernel takes no more of a reply."""

    patience: float
    _timer: asyncio.TimerHandle

    @classmethod
    def lasting(cls, seconds: float) -> type["WatchedConnection"]:
        return type(cls.__name__, (cls,), {"patience": seconds})

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # else the last bytes of a reply could wait unwatched
        self._timer = self.loop.call_later(self.patience, self._drop_if_silent)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_reader()

    def resume_writing(self) -> None:
        self._timer.cancel()
        super().resume_writing()

    def _drop_if_silent(self) -> None:
        if self.cycle is None:
            self.transport.close()

    def _watch_reader(self) -> None:
        self._timer.cancel()
        unsent = self.transport.get_write_buffer_size()
        self._timer = self.loop.call_later(self.patience, self._drop_if_stalled, unsent)

    def _drop_if_stalled(self, unsent_before: int) -> None:
        if self.transport.get_write_buffer_size() < unsent_before:
            self._watch_reader()
        else:
            log.warning("Dropped a caller that read nothing for %g s", self.patience)
            self.transport.abort()
