"""Finding the file that kills its planner. As with lines, an attempt is charged before it runs."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from batch.pipeline.blame import STRIKES_ALONE, STRIKES_BEFORE_NARROWING
from batch.pipeline.ledger import Ledger, Order
from batch.storage import Depot
from batch.storage.records import Record
from emberline.protocol.errors import Unavailable

_LONGEST_OUTAGE_SECONDS = 3600  # past its expiry, after which a batch must end whoever is at fault


class _Mark(Record):
    claimed_until: float = 0
    alone: bool = False


@dataclass(frozen=True)
class Attempts:
    """Those so far at a batch that has no manifest."""

    claim_left: float = 0  # seconds for which one may still be under way
    strikes: int = 0
    strikes_alone: int = 0

    @classmethod
    def read(cls, depot: Depot, ledger: Ledger) -> Self:
        keys = depot.store.keys(f"{ledger.work}attempts/")
        marks = [mark for key in keys if (mark := _Mark.find(depot.store, key))]
        claimed_until = max((mark.claimed_until for mark in marks), default=0)
        return cls(max(0, claimed_until - depot.clock()), len(marks), sum(mark.alone for mark in marks))

    @property
    def needs_worker_to_itself(self) -> bool:
        return self.strikes >= STRIKES_BEFORE_NARROWING

    @property
    def is_guilty(self) -> bool:
        return self.strikes_alone >= STRIKES_ALONE


class Attempt:
    def __init__(self, depot: Depot, ledger: Ledger, order: Order, earlier: Attempts) -> None:
        self.id = secrets.token_hex(8)
        self._depot = depot
        self._order = order
        self._key = f"{ledger.work}attempts/{self.id}"
        self._alone = earlier.needs_worker_to_itself
        self._claimed_until = 0.0

    @contextmanager
    def charged(self) -> Iterator[None]:
        try:
            self.keep_claim()
            yield
        except Exception as error:
            overdue = self._order.is_overdue(self._depot.now() - _LONGEST_OUTAGE_SECONDS)
            if isinstance(error, Unavailable) and not overdue:
                self._depot.store.delete([self._key])
            else:
                self._claim(0)
            raise

    def keep_claim(self) -> None:
        now, lease = self._depot.clock(), self._depot.settings.lease_seconds
        if self._claimed_until < now + lease / 2:
            self._claim(now + lease)

    def _claim(self, until: float) -> None:
        self._claimed_until = until
        if not self._order.is_local:  # where a death is the user's Ctrl-C
            _Mark(claimed_until=until, alone=self._alone).overwrite(self._depot.store, self._key)
