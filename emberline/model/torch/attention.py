"""The interface between a network in torch and a KV pool."""

from dataclasses import dataclass
from typing import Protocol

import torch

from emberline.model.packed.step import Step


@dataclass(frozen=True)
class AttentionConfig:
    """The settings of one layer's attention."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: torch.Tensor | None = None  # for each head, the score of a key whose value is zero
    is_bidirectional: bool = False  # within an image; text is always causal


class Attend(Protocol):
    def __call__(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rules: AttentionConfig
    ) -> torch.Tensor:
        """Query, key, value and the result are all `[rows, heads, head size]`.

        All keys are stored before any is read: a chunk may attend to a prefix computed in the same step.
        """


class Pool(Protocol):
    def begin(self, step: Step) -> Attend:
        """Prepares the indices that all layers of the step share, and returns their attention function."""
