"""What answers a request once the service has validated it."""

from abc import ABC, abstractmethod

from emberline.protocol.base import BackendRequest, Priority, Reply


class Backend(ABC):
    """The defaults suit a backend that has nothing to load."""

    @abstractmethod
    async def prepare(self, request: BackendRequest, priority: Priority) -> Reply:
        """Raise every error that the request itself can cause. `request.model` names the reply."""

    @property
    def is_ready(self) -> bool:
        return True

    def start(self) -> None:  # noqa: B027
        """Begin to get ready, without waiting. Calling it again does nothing."""

    async def wait_until_ready(self) -> None:  # noqa: B027
        """Start, if need be, and wait."""

    def close(self) -> None:  # noqa: B027
        """Stop whatever `start` began."""
