"""The paged KV pool in plain torch, for any device.

Attention sorts a step's chunks into groups of similar shape, copies each group's keys and values out of the
pool, and makes one call per group.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

from emberline.engine.limits import Limits
from emberline.engine.sequence import Chunk
from emberline.model.packed.step import Step
from emberline.model.spec.caches import KvShape
from emberline.model.torch.attention import Attend, AttentionConfig

_MOST_GATHERED = 4096  # keys copied out per group: this bounds memory, and fits in a CPU's cache
_MOST_PADDING = 0.25


class PlainPool:
    def __init__(self, shape: KvShape, limits: Limits, device: torch.device, dtype: torch.dtype) -> None:
        self._block_tokens = limits.block_tokens
        size = (shape.layers, 2, limits.tokens, shape.heads, shape.head_size)
        self._pool = torch.empty(size, device=device, dtype=dtype)
        if device.type == "cuda":  # cuDNN builds a plan per shape, and each step has a new shape
            torch.backends.cuda.enable_cudnn_sdp(False)

    def begin(self, step: Step) -> Attend:
        return partial(self._attend, Layout(step, self._block_tokens, self._pool.device, self._pool.dtype))

    def _attend(
        self,
        layout: "Layout",
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        rules: AttentionConfig,
    ) -> torch.Tensor:
        keys, values = self._pool[layer]
        keys.index_copy_(0, layout.slots, key)
        values.index_copy_(0, layout.slots, value)
        output = query.new_empty(query.shape)
        for group in layout.groups(rules.window, rules.is_bidirectional):
            gathered = _gather(query, group.rows), _gather(keys, group.slots), _gather(values, group.slots)
            output[group.rows] = _attend(*gathered, group.mask[:, None], rules).transpose(1, 2)
        return output


def _gather(source: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """`[chunks, heads, tokens, head size]`, from the rows of `source` that `index` names."""
    return source.index_select(0, index.flatten()).view(*index.shape, *source.shape[1:]).transpose(1, 2)


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor,
    rules: AttentionConfig,
) -> torch.Tensor:
    chunks, heads, width, size = query.shape
    kv_heads = key.shape[1]
    # Query heads that share a KV head are treated as extra rows of one head, so keys need no repeating.
    rows = query.reshape(chunks, kv_heads, -1, size)
    if width > 1:
        mask = mask.repeat(1, 1, heads // kv_heads, 1)
    if rules.softcap is None and rules.sinks is None:
        return scaled_dot_product_attention(rows, key, value, mask, scale=rules.scale).reshape(query.shape)
    scores = (rows @ key.mT).float() * rules.scale
    if rules.softcap is not None:
        scores = torch.tanh(scores / rules.softcap) * rules.softcap
    scores += mask
    total = scores.logsumexp(-1, keepdim=True)
    if rules.sinks is not None:
        total = total.logaddexp(rules.sinks.float().repeat_interleave(width).view(kv_heads, -1, 1))
    return ((scores - total).exp().to(value.dtype) @ value).reshape(query.shape)


@dataclass(frozen=True)
class Group:
    """Chunks of one width that attend in a single call, each padded to the longest context."""

    rows: torch.Tensor  # [chunks, width]: the indices of their rows in the step
    slots: torch.Tensor  # [chunks, context]: the pool slots of their keys
    mask: torch.Tensor  # [chunks, width, context]: 0 where a token may attend, else minus infinity


class Layout:
    def __init__(self, step: Step, block_tokens: int, device: torch.device, dtype: torch.dtype) -> None:
        self._block_tokens, self._device, self._dtype = block_tokens, device, dtype
        placed = zip(step.chunks, step.first_rows, strict=True)
        self._rows = {chunk: range(row, row + chunk.width) for chunk, row in placed}
        self._tables = dict(zip(step.chunks, step.tables(), strict=True))
        self._groups: dict[tuple[int | None, bool], list[Group]] = {}
        self._positions = self._tensor([at for chunk in step.chunks for at in range(chunk.start, chunk.end)])
        self._foresight = self._tensor(step.foresight().tolist())
        self.slots = self._tensor(step.slots(block_tokens).tolist())

    def groups(self, window: int | None, is_bidirectional: bool) -> list[Group]:
        """Built once per step for each kind of mask, and shared by the layers with that kind."""
        if (kind := (window, is_bidirectional)) not in self._groups:
            self._groups[kind] = [self._group(alike, *kind) for alike in _sort_into_groups(list(self._rows))]
        return self._groups[kind]

    def _group(self, chunks: list[Chunk], window: int | None, is_bidirectional: bool) -> Group:
        rows = self._tensor([list(self._rows[chunk]) for chunk in chunks])
        queries = self._positions[rows]
        reach = window or chunks[0].end
        first_keys = (queries[:, :1] - reach + 1).clamp_min(0)
        context = min(chunks[0].end, reach + chunks[0].width - 1)
        keys = first_keys + torch.arange(context, device=self._device)
        distance = queries[:, :, None] - keys[:, None, :]
        hidden = (distance < -self._foresight[rows][:, :, None] * is_bidirectional) | (distance >= reach)
        mask = torch.zeros_like(hidden, dtype=self._dtype).masked_fill_(hidden, -torch.inf)
        # Padding repeats the last real key, because an unwritten slot may hold NaN, which no mask hides.
        return Group(rows, self._slots_of(chunks, keys.minimum(queries[:, -1:])), mask)

    def _slots_of(self, chunks: list[Chunk], positions: torch.Tensor) -> torch.Tensor:
        blocks = self._tensor([self._tables[chunk].tolist() for chunk in chunks])
        size = self._block_tokens
        return blocks.gather(1, positions // size) * size + positions % size

    def _tensor(self, values: list[int] | list[list[int]]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._device)


def _sort_into_groups(chunks: list[Chunk]) -> Iterator[list[Chunk]]:
    """Yields groups of chunks with equal width and similar context length, the longest context first."""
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
