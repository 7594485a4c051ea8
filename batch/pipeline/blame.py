"""Finds the line or input file that crashes its worker, without failing others that ran at the same time.

Say one line of a shard crashes every worker that runs it. Each round (one try at a set of lines) that
finishes no line is a strike. After two strikes, the rounds run with nothing else on the worker and halve in
size until that line runs alone. After three strikes alone, `worker/rounds.py` gives it an error row. `Blame`
holds this state for a shard. `PlanningHistory` does so for planning, where the input file may be the cause.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from pydantic import BaseModel

from batch.pipeline.ledger import Ledger, Order
from batch.storage import Storage
from batch.storage.records import Record
from emberline.protocol.errors import Unavailable

STRIKES_BEFORE_NARROWING = 2  # not 1, because workers also die for unrelated reasons
STRIKES_ALONE = 3

_LONGEST_OUTAGE_SECONDS = 3600  # this long after a batch expires, outages count as strikes too, so it ends


class Blame(BaseModel, frozen=True):
    """A shard's strikes, as the next worker will find them if the current worker dies.

    A dead worker reports nothing, so each round is charged a strike before it runs.
    Any finished line clears the strikes.
    """

    strikes: int = 0  # rounds in a row that finished no line
    width: int | None = None  # how many lines a round runs in isolation, or None while all is well
    suspect: int | None = None  # the line that ran alone
    strikes_alone: int = 0

    @property
    def culprit(self) -> int | None:
        return self.suspect if self.strikes_alone >= STRIKES_ALONE else None

    def next_width(self, lines_in_flight: int) -> int | None:
        if self.strikes >= (1 if self.width else STRIKES_BEFORE_NARROWING):
            return max(1, min(self.width or lines_in_flight, lines_in_flight) // 2)
        return self.width

    def charged(self, width: int | None, lines: list[int]) -> "Blame":
        if width is None or len(lines) > 1:
            return Blame(strikes=self.strikes + 1, width=width)
        earlier = self.strikes_alone if self.suspect == lines[0] else 0
        return Blame(strikes=self.strikes + 1, width=width, suspect=lines[0], strikes_alone=earlier + 1)

    def cleared(self) -> "Blame":
        return Blame(width=self.width)

    def widened(self, full_width: int) -> "Blame":
        return Blame(width=self.width * 2 if self.width and self.width * 2 < full_width else None)


class _AttemptRecord(Record):
    claimed_until: float = 0
    alone: bool = False


@dataclass(frozen=True)
class PlanningHistory:
    """The attempts so far to plan a batch. While the batch has no manifest, each of them is a strike."""

    lease_left: float = 0  # seconds until the last lease expires; until then, a planner may still be running
    strikes: int = 0
    strikes_alone: int = 0

    @classmethod
    def read(cls, storage: Storage, ledger: Ledger) -> Self:
        keys = storage.store.keys(f"{ledger.work}attempts/")
        marks = [mark for key in keys if (mark := _AttemptRecord.find(storage.store, key))]
        claimed_until = max((mark.claimed_until for mark in marks), default=0)
        return cls(max(0, claimed_until - storage.clock()), len(marks), sum(mark.alone for mark in marks))

    @property
    def needs_worker_to_itself(self) -> bool:
        return self.strikes >= STRIKES_BEFORE_NARROWING

    @property
    def is_guilty(self) -> bool:
        return self.strikes_alone >= STRIKES_ALONE


class PlanningAttempt:
    """One attempt to plan a batch, and its lease."""

    def __init__(self, storage: Storage, ledger: Ledger, order: Order, earlier: PlanningHistory) -> None:
        self.id = secrets.token_hex(8)
        self._storage = storage
        self._order = order
        self._key = f"{ledger.work}attempts/{self.id}"
        self._alone = earlier.needs_worker_to_itself
        self._claimed_until = 0.0

    @contextmanager
    def charged(self) -> Iterator[None]:
        """Record a strike before planning starts. An outage takes it back, as the file is not at fault."""
        try:
            self.renew_lease()
            yield
        except Exception as error:
            overdue = self._order.is_overdue(self._storage.now() - _LONGEST_OUTAGE_SECONDS)
            if isinstance(error, Unavailable) and not overdue:
                self._storage.store.delete([self._key])
            else:
                self._lease_until(0)
            raise

    def renew_lease(self) -> None:
        now, lease = self._storage.clock(), self._storage.settings.lease_seconds
        if self._claimed_until < now + lease / 2:
            self._lease_until(now + lease)

    def _lease_until(self, until: float) -> None:
        self._claimed_until = until
        if not self._order.is_local:  # a local run dies from the user's Ctrl-C, which is not a strike
            _AttemptRecord(claimed_until=until, alone=self._alone).overwrite(self._storage.store, self._key)
