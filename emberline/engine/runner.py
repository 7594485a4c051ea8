"""The seam between the engine and a model."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from emberline.engine.sequence import Sequence


@dataclass(frozen=True, slots=True)
class Chunk:
    """The tokens `start:end` of a sequence, to be computed in this step."""

    sequence: Sequence
    start: int
    end: int

    @property
    def catches_up(self) -> bool:
        return self.end == len(self.sequence.tokens)


class Draw(NamedTuple):
    token: int
    logprob: float  # the model's own, before temperature, penalties and bias


class Runner(Protocol):
    shares_prefixes: bool
    """Whether KV lies in the pool's blocks, where another sequence can read it."""

    def run(self, chunks: list[Chunk]) -> list[Draw]:
        """Compute the chunks, and draw a token for each one that catches up, in order.

        A chunk may read shared blocks that an earlier chunk of the same step writes.
        """

    def forget(self, sequence: Sequence) -> None:
        """Drop whatever is held for a sequence that ended or was preempted."""
