"""The input of one forward pass, and the interface between a network and a KV pool."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray

from emberline.engine.sequence import Chunk, Images


class Shown(NamedTuple):
    """The rows of a step that stand for images, and what replaces their embeddings."""

    rows: torch.Tensor
    features: torch.Tensor

    def put_into(self, embeddings: torch.Tensor) -> torch.Tensor:
        return embeddings.index_copy(-2, self.rows.to(embeddings.device), self.features.to(embeddings))


class Step:
    """The scheduled chunks, concatenated without padding. Each token is one row."""

    def __init__(self, chunks: list[Chunk]) -> None:
        self.chunks = chunks
        self.blocks = [chunk.sequence.blocks for chunk in chunks]
        self.first_rows: list[int] = []
        self.tokens: list[int] = []
        self.positions: list[int] = []
        # The chunks that are not yet past their last image, each with its first row.
        self.looking: list[tuple[Chunk, int, Images]] = []
        drawing: list[int] = []
        scoring: list[int] = []
        for chunk in chunks:
            sequence, start, end, drafts = chunk
            row, shift = len(self.tokens), 0
            if images := sequence.images:
                shift = images.shift
                self.looking += [(chunk, row, images)] * (start < images.spans[-1].stop)
            self.first_rows.append(row)
            self.tokens += chunk.tokens
            self.positions += range(start + shift, end + shift)
            if chunk.catches_up:
                drawing += range(len(self.tokens) - 1 - len(drafts), len(self.tokens))
            if sequence.prompt_scores is not None:
                scoring += [row + position - start for position in chunk.unscored]
        self.wanted_rows = drawing + scoring  # logits are computed only for these rows

    def row_by_row(self) -> Self:
        """An equal step, with a chunk for each row: all keys are stored before any is read."""
        if len(self.chunks) == len(self.tokens):
            return self
        step = copy.copy(self)
        step.chunks = [
            Chunk(each.sequence, at, at + 1) for each in self.chunks for at in range(each.start, each.end)
        ]
        step.blocks = [chunk.sequence.blocks for chunk in step.chunks]
        step.first_rows = list(range(len(step.chunks)))
        return step

    def in_window(self) -> Self:
        """The same step, with the block tables of the window pool."""
        step = copy.copy(self)
        step.blocks = [chunk.sequence.window_blocks for chunk in self.chunks]
        return step

    def spans(self) -> NDArray[np.int32]:
        """`[chunks, 3]`: each chunk's first row, start position and end position."""
        spans = [
            (row, chunk.start, chunk.end) for chunk, row in zip(self.chunks, self.first_rows, strict=True)
        ]
        return np.array(spans, np.int32)

    def tables(self) -> NDArray[np.int32]:
        """`[chunks, most blocks]`: each chunk's block table, padded with zeros."""
        tables = np.zeros((len(self.blocks), max(map(len, self.blocks))), np.int32)
        for table, blocks in zip(tables, self.blocks, strict=True):
            table[: len(blocks)] = blocks
        return tables

    def slots(self, block_tokens: int) -> list[int]:
        """For each row, the slot of the KV pool that its key and value are written to."""
        return [
            blocks[position // block_tokens] * block_tokens + position % block_tokens
            for chunk, blocks in zip(self.chunks, self.blocks, strict=True)
            for position in range(chunk.start, chunk.end)
        ]

    def foresight(self) -> NDArray[np.int32]:
        """For each row, how many later tokens belong to its image. A bidirectional layer sees them."""
        foresight = np.zeros(len(self.tokens), np.int32)
        for rows, images, _ in self._image_rows():
            if images.is_bidirectional:
                foresight[rows] = range(len(rows))[::-1]
        return foresight

    def shown(self) -> Shown | None:
        """Encodes any image that the step is the first to reach."""
        parts = [
            (rows, images.load()[first : first + len(rows)]) for rows, images, first in self._image_rows()
        ]
        if not parts:
            return None
        rows, features = zip(*parts, strict=True)
        return Shown(torch.tensor(list(chain(*rows))), torch.cat(features))

    def _image_rows(self) -> Iterator[tuple[range, Images, int]]:
        """Each run of image rows, with its images and the index of its first feature."""
        for chunk, row, images in self.looking:
            for span, first in zip(images.spans, accumulate(map(len, images.spans), initial=0), strict=False):
                start, end = max(span.start, chunk.start), min(span.stop, chunk.end)
                if start < end:
                    rows = range(row + start - chunk.start, row + end - chunk.start)
                    yield rows, images, first + start - span.start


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
