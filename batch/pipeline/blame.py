"""Finding the line that kills its worker, without blaming its neighbours."""

from pydantic import BaseModel

STRIKES_BEFORE_NARROWING = 2  # workers also die for reasons of their own
STRIKES_ALONE = 3


class Blame(BaseModel, frozen=True):
    """What the next worker is to assume if nothing more is heard of this one.

    A round is charged before it runs, since a dead worker reports nothing, and cleared by progress.
    """

    strikes: int = 0  # rounds in a row that finished no line
    width: int | None = None  # lines at once, with the worker to themselves; None: all, in company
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
