"""The chunks of one step, laid end to end in one row."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from emberline.engine.sequence import Chunk


class Step:
    def __init__(self, chunks: list[Chunk]) -> None:
        self.chunks = chunks
        self.first_rows = [0, *accumulate(chunk.width for chunk in chunks[:-1])]
        self.tokens = [token for chunk in chunks for token in chunk.sequence.tokens[chunk.start : chunk.end]]
        self.positions = [position for chunk in chunks for position in range(chunk.start, chunk.end)]
        placed = list(zip(chunks, self.first_rows, strict=True))
        drawing = [row + chunk.width - 1 for chunk, row in placed if chunk.catches_up]
        scoring = [row + position - chunk.start for chunk, row in placed for position in chunk.unscored]
        self.wanted_rows = drawing + scoring  # the only ones whose logits are computed

    def spans(self) -> NDArray[np.int32]:
        """`[chunks, 3]`: each one's first row, and the start and end of its positions."""
        spans = [
            (row, chunk.start, chunk.end) for chunk, row in zip(self.chunks, self.first_rows, strict=True)
        ]
        return np.array(spans, np.int32)

    def tables(self) -> NDArray[np.int32]:
        """`[chunks, most blocks]`: each one's blocks, padded with zeros."""
        tables = np.zeros(
            (len(self.chunks), max(len(chunk.sequence.blocks) for chunk in self.chunks)), np.int32
        )
        for table, chunk in zip(tables, self.chunks, strict=True):
            table[: len(chunk.sequence.blocks)] = chunk.sequence.blocks
        return tables

    def slots(self, block_tokens: int) -> list[int]:
        """For each row, where in the pool its key and value go."""
        return [
            chunk.sequence.blocks[position // block_tokens] * block_tokens + position % block_tokens
            for chunk in self.chunks
            for position in range(chunk.start, chunk.end)
        ]


@dataclass(frozen=True)
class AttentionConfig:
    """How one layer attends, beyond being causal."""

    scale: float
    window: int | None = None
    softcap: float | None = None


class Attend(Protocol):
    def __call__(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rules: AttentionConfig
    ) -> torch.Tensor:
        """All are `[rows, heads, head size]`, and so is the result.

        Every key is stored before any is read: a chunk may attend to what its neighbour is computing.
        """


class Pool(Protocol):
    def begin(self, step: Step) -> Attend:
        """Prepares what all layers of the step share."""
