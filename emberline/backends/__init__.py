"""What answers a request once the service has validated it."""

from typing import Protocol

from emberline.protocol.chat import ChatRequest
from emberline.protocol.events import Events, Priority


class Backend(Protocol):
    @property
    def is_ready(self) -> bool: ...

    def start(self) -> None:
        """Begin to get ready, without waiting. Calling it again does nothing."""

    async def wait_until_ready(self) -> None:
        """Start, if need be, and wait."""

    async def prepare(self, request: ChatRequest, priority: Priority) -> Events:
        """Raise every error that the request itself can cause, then give its events.

        Work begins with the first read of the events, and stops when they are closed.
        """

    def close(self) -> None: ...
