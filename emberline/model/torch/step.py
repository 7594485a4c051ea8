"""The input of one forward pass, and the interface between a network and its KV pool."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from emberline.engine.sequence import Chunk


class Step:
    """The scheduled chunks, concatenated without padding. Each token is one row."""

    def __init__(self, chunks: list[Chunk]) -> None:
        self.chunks = chunks
        self.first_rows = [0, *accumulate(chunk.width for chunk in chunks[:-1])]
        self.tokens = [token for chunk in chunks for token in chunk.sequence.tokens[chunk.start : chunk.end]]
        self.positions = [position for chunk in chunks for position in range(chunk.start, chunk.end)]
        placed = list(zip(chunks, self.first_rows, strict=True))
        drawing = [row + chunk.width - 1 for chunk, row in placed if chunk.catches_up]
        scoring = [row + position - chunk.start for chunk, row in placed for position in chunk.unscored]
        self.wanted_rows = drawing + scoring  # logits are computed only for these rows

    def spans(self) -> NDArray[np.int32]:
        """`[chunks, 3]`: each chunk's first row, start position and end position."""
        spans = [
            (row, chunk.start, chunk.end) for chunk, row in zip(self.chunks, self.first_rows, strict=True)
        ]
        return np.array(spans, np.int32)

    def tables(self) -> NDArray[np.int32]:
        """`[chunks, most blocks]`: each chunk's block table, padded with zeros."""
        tables = np.zeros(
            (len(self.chunks), max(len(chunk.sequence.blocks) for chunk in self.chunks)), np.int32
        )
        for table, chunk in zip(tables, self.chunks, strict=True):
            table[: len(chunk.sequence.blocks)] = chunk.sequence.blocks
        return tables

    def slots(self, block_tokens: int) -> list[int]:
        """For each row, the slot of the KV pool that its key and value are written to."""
        return [
            chunk.sequence.blocks[position // block_tokens] * block_tokens + position % block_tokens
            for chunk in self.chunks
            for position in range(chunk.start, chunk.end)
        ]


@dataclass(frozen=True)
class AttentionConfig:
    """The settings of one layer's attention, which is always causal."""

    scale: float
    window: int | None = None
    softcap: float | None = None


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
