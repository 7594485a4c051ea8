"""Counts a sequence's tokens for the penalties, reading each token only once."""

from array import array
from typing import Self


class Tally:
    """The distinct tokens of a growing list from `start` on, and how often each occurs."""

    def __init__(self, growing: list[int], start: int) -> None:
        self.tokens, self.counts = array("i"), array("i")
        self._growing, self._read = growing, start
        self._places: dict[int, int] = {}

    def update(self) -> Self:
        for token in self._growing[self._read :]:
            place = self._places.setdefault(token, len(self.tokens))
            if place == len(self.tokens):
                self.tokens.append(token)
                self.counts.append(0)
            self.counts[place] += 1
        self._read = len(self._growing)
        return self
