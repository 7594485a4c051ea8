"""The seam between the engine and a model."""

from dataclasses import dataclass
from typing import Protocol

from emberline.engine.sequence import Draw, Sequence


@dataclass(frozen=True, slots=True)
class Chunk:
    """The tokens `start:end` of a sequence, to be computed in this step."""

    sequence: Sequence
    start: int
    end: int

    @property
    def width(self) -> int:
        return self.end - self.start

    @property
    def catches_up(self) -> bool:
        return self.end == len(self.sequence.tokens)

    @property
    def unscored(self) -> range:
        """Its positions whose logits are needed to score the prompt."""
        wanted = self.sequence.unscored
        return range(max(self.start, wanted.start), min(self.end, wanted.stop))


class OutOfMemory(Exception):
    """The step was too large for the memory that is left. A smaller one may fit."""


class Runner(Protocol):
    shares_prefixes: bool
    """Whether KV lies in the pool's blocks, where another sequence can read it."""

    def run(self, chunks: list[Chunk]) -> list[Draw]:
        """Compute the chunks, and draw a token for each one that catches up, in order.

        A chunk may read shared blocks that an earlier chunk of the same step writes.
        After `OutOfMemory` every sequence is forgotten, so a step may be left half done.
        """

    def forget(self, sequence: Sequence) -> None:
        """Drop whatever is held for a sequence that ended or was preempted."""
