"""The input of one forward pass."""

import copy
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from emberline.engine.sequence import Chunk, Images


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

    def shown(self) -> tuple[list[int], list[Any]]:
        """The rows that stand for images, and their features in pieces. It encodes an image at first need."""
        runs = list(self._image_rows())
        features = [images.load()[first : first + len(rows)] for rows, images, first in runs]
        return [row for rows, _, _ in runs for row in rows], features

    def _image_rows(self) -> Iterator[tuple[range, Images, int]]:
        """Each run of image rows, with its images and the index of its first feature."""
        for chunk, row, images in self.looking:
            for span, first in zip(images.spans, accumulate(map(len, images.spans), initial=0), strict=False):
                start, end = max(span.start, chunk.start), min(span.stop, chunk.end)
                if start < end:
                    rows = range(row + start - chunk.start, row + end - chunk.start)
                    yield rows, images, first + start - span.start
