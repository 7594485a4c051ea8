"""Where messages wait: SQS, or a SQLite file that behaves like it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Delivery:
    queue: "Queue"
    body: str
    receipt: str


class Queue(Protocol):
    """Delivers at least once, in no promised order."""

    def send(self, bodies: Iterable[str]) -> None: ...

    def receive(self, hide_seconds: int) -> Delivery | None:
        """Wait a little for a message. Unless it is deleted, it comes again after `hide_seconds`."""

    def hide(self, receipt: str, seconds: int) -> None:
        """Set when a received message comes again, counted from now."""

    def delete(self, receipt: str) -> None: ...

    def depth(self) -> int:
        """Roughly how many messages there are, hidden ones included."""
