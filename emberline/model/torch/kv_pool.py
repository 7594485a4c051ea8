"""Sorts a step's chunks into groups that plain attention can take in one call each."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from emberline.engine.runner import Chunk
from emberline.model.torch.step import Step

_MOST_GATHERED = 4096  # keys that a group copies out of the pool: bounds memory, and stays in a CPU's cache
_MOST_PADDING = 0.25


@dataclass(frozen=True)
class Group:
    """Chunks of one width that attend in a single call, each padded to the longest context."""

    rows: torch.Tensor  # [chunks, width]: their places in the packed row
    slots: torch.Tensor  # [chunks, context]: the pool slots of their keys
    mask: torch.Tensor  # [chunks, width, context]: zero where a token may look, else minus infinity


class Layout:
    def __init__(self, step: Step, block_tokens: int, device: torch.device, dtype: torch.dtype) -> None:
        self._block_tokens, self._device, self._dtype = block_tokens, device, dtype
        placed = zip(step.chunks, step.first_rows, strict=True)
        self._rows = {chunk: range(row, row + chunk.width) for chunk, row in placed}
        self._groups: dict[int | None, list[Group]] = {}
        self._positions = self._tensor(step.positions)
        self.slots = self._tensor(step.slots(block_tokens))

    def groups(self, window: int | None) -> list[Group]:
        """Built once a step for each sliding window, and shared by the layers that have it."""
        if window not in self._groups:
            self._groups[window] = [
                self._group(alike, window) for alike in _sort_into_groups(list(self._rows))
            ]
        return self._groups[window]

    def _group(self, chunks: list[Chunk], window: int | None) -> Group:
        rows = self._tensor([list(self._rows[chunk]) for chunk in chunks])
        queries = self._positions[rows]
        reach = window or chunks[0].end
        first_keys = (queries[:, :1] - reach + 1).clamp_min(0)
        context = min(chunks[0].end, reach + chunks[0].width - 1)
        keys = first_keys + torch.arange(context, device=self._device)
        distance = queries[:, :, None] - keys[:, None, :]
        hidden = (distance < 0) | (distance >= reach)
        mask = torch.zeros_like(hidden, dtype=self._dtype).masked_fill_(hidden, -torch.inf)
        # Padding repeats the last real key: a slot never written may hold NaN, which no mask hides.
        return Group(rows, self._slots_of(chunks, keys.minimum(queries[:, -1:])), mask)

    def _slots_of(self, chunks: list[Chunk], positions: torch.Tensor) -> torch.Tensor:
        tables = [chunk.sequence.blocks for chunk in chunks]
        longest = max(map(len, tables))
        blocks = self._tensor([table + [0] * (longest - len(table)) for table in tables])
        size = self._block_tokens
        return blocks.gather(1, positions // size) * size + positions % size

    def _tensor(self, values: list[int] | list[list[int]]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._device)


def _sort_into_groups(chunks: list[Chunk]) -> Iterator[list[Chunk]]:
    """Each group starts with its longest context."""
    group: list[Chunk] = []
    for chunk in sorted(chunks, key=lambda chunk: (chunk.width, -chunk.end)):
        if group and not _fits(chunk, group):
            yield group
            group = []
        group.append(chunk)
    yield group


def _fits(chunk: Chunk, group: list[Chunk]) -> bool:
    longest = group[0]
    return (
        chunk.width == longest.width
        and chunk.end >= longest.end * (1 - _MOST_PADDING)
        and (len(group) + 1) * longest.end <= _MOST_GATHERED
    )
