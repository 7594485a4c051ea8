"""The paged KV pool that the Triton kernels read in place, and the tile sizes that they launch with."""

from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from triton import cdiv, next_power_of_2

from emberline.engine.limits import Limits
from emberline.model.packed.step import Step
from emberline.model.spec.caches import KvShape
from emberline.model.torch.attention import Attend, AttentionConfig
from emberline.model.torch.gpu import kernels
from emberline.model.torch.gpu.plan import Plan, pack
from emberline.model.torch.hardware import to_device

_SMALLEST_TILE = 16  # the smallest that tensor cores accept
_MOST_SPLITS = 32
_STORED_AT_ONCE = 1024


@dataclass(frozen=True)
class Card:
    capability: tuple[int, int]
    processors: int

    @classmethod
    @cache
    def of(cls, device: torch.device) -> "Card":
        if device.type != "cuda":
            return cls((8, 6), 1)  # the GPU that is assumed under Triton's interpreter
        properties = torch.cuda.get_device_properties(device)
        return cls((properties.major, properties.minor), properties.multi_processor_count)

    @property
    def has_tensor_cores(self) -> bool:
        """As far as Triton goes, which does not use a T4's."""
        return self.capability >= (8, 0)

    def tile(self, head_bytes: int, *, decoding: bool) -> tuple[int, int]:
        """The number of queries and of keys in a tile. Shared memory and registers limit both."""
        if not self.has_tensor_cores:
            return _SMALLEST_TILE, _SMALLEST_TILE
        keys = max(_SMALLEST_TILE, min(64, 16384 // head_bytes))
        return _SMALLEST_TILE if decoding else keys, keys

    def splits(self, programs: int) -> int:
        """How many parts to split each program's work into, so that a small batch fills the GPU."""
        return max(1, min(_MOST_SPLITS, 4 * self.processors // programs))


class TritonPool:
    def __init__(self, shape: KvShape, limits: Limits, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self._scratch_block = device, limits.blocks
        self._block_tokens, self._card = limits.block_tokens, Card.of(device)
        size = (shape.layers, 2, limits.tokens + limits.block_tokens, shape.heads, shape.head_size)
        self.layers = [tuple(layer) for layer in torch.empty(size, device=device, dtype=dtype)]

    def begin(self, step: Step) -> Attend:
        packed = to_device(self.pack(step), self.device)
        return self.following(Plan.over(packed, len(step.tokens), len(step.chunks)))

    def pack(self, step: Step | None, padding: int = 0) -> NDArray[np.int64]:
        return pack(step, self._block_tokens, padding, self._scratch_block)

    def following(self, plan: Plan) -> Attend:
        return partial(self._attend, plan)

    def _attend(
        self,
        plan: Plan,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        rules: AttentionConfig,
    ) -> torch.Tensor:
        self._store(plan, layer, _dense_rows(key), _dense_rows(value))
        return self._read(plan, layer, _dense_rows(query), rules)

    def _store(self, plan: Plan, layer: int, key: torch.Tensor, value: torch.Tensor) -> None:
        rows, heads, size = key.shape
        kernels.store[(cdiv(key.numel(), _STORED_AT_ONCE),)](
            *(key, key.stride(0), value, value.stride(0), *self.layers[layer], plan.slots, rows),
            WIDTH=heads * size,
            NUMBERS=_STORED_AT_ONCE,
        )

    def _read(self, plan: Plan, layer: int, query: torch.Tensor, rules: AttentionConfig) -> torch.Tensor:
        (rows, heads, size), (keys, values), chunks = query.shape, self.layers[layer], len(plan.chunks)
        kv_heads, padded_size = keys.shape[1], max(_SMALLEST_TILE, next_power_of_2(size))
        group = heads // kv_heads
        tile_queries, tile_keys = self._card.tile(padded_size * query.itemsize, decoding=rows == chunks)
        tile_queries = max(tile_queries, next_power_of_2(group))
        tiles = (rows - chunks) // (tile_queries // group) + chunks
        splits = self._card.splits(tiles * kv_heads)
        output = query.new_empty(query.shape)
        parts = query.new_empty((rows * heads * splits if splits > 1 else 1, size + 1), dtype=torch.float32)
        kernels.attend[tiles, kv_heads, splits](
            *(query, query.stride(0), keys, values, output, parts, plan.chunks, chunks, plan.tables),
            *(float(rules.scale), rules.window or 2**30),
            *(rules.sinks, plan.foresight if rules.is_bidirectional else None),
            SOFTCAP=rules.softcap or 0.0,
            GROUP=group,
            KV_HEADS=kv_heads,
            SIZE=size,
            PADDED_SIZE=padded_size,
            BLOCK_TOKENS=self._block_tokens,
            QUERIES=tile_queries,
            KEYS=tile_keys,
            num_stages=2,
        )
        if splits > 1:
            kernels.merge[(rows * heads,)](
                parts, output, splits, SIZE=size, PADDED_SIZE=padded_size, MOST_SPLITS=_MOST_SPLITS
            )
        return output


def _dense_rows(heads: torch.Tensor) -> torch.Tensor:
    """The kernels accept any stride between rows, but each row must be contiguous."""
    return heads if heads.stride()[1:] == (heads.shape[2], 1) else heads.contiguous()
