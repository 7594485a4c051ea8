"""The paged KV pool, and attention over it."""

from dataclasses import dataclass
from typing import Protocol

import torch

from emberline.model.torch.step import Step


@dataclass(frozen=True)
class KvShape:
    layers: int
    heads: int
    head_size: int

    @property
    def numbers_per_token(self) -> int:
        return 2 * self.layers * self.heads * self.head_size


@dataclass(frozen=True)
class Rules:
    """How one layer attends, beyond being causal."""

    scale: float
    window: int | None = None
    softcap: float | None = None


class Attend(Protocol):
    def __call__(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rules: Rules
    ) -> torch.Tensor:
        """All are `[rows, heads, head size]`, and so is the result.

        Every key is stored before any is read: a chunk may attend to what its neighbour is computing.
        """


class Pool(Protocol):
    def begin(self, step: Step) -> Attend:
        """Prepares what all layers of the step share."""
