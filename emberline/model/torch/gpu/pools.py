"""The pools that the Triton kernels work on, and the fixed buffers through which CUDA graphs read a step."""

from functools import partial
from typing import Any

import torch
from triton import cdiv, next_power_of_2

from emberline.engine.limits import Limits
from emberline.model.packed.step import Step
from emberline.model.spec.caches import CacheLayout
from emberline.model.torch.gpu import kernels
from emberline.model.torch.gpu.kv_pool import TritonPool
from emberline.model.torch.gpu.plan import Plan, most_numbers
from emberline.model.torch.hardware import to_device
from emberline.model.torch.pools import Caches, Pools
from emberline.model.torch.states import PlainStates, StateRows

_COLUMNS = 32  # of a state's matrix, for each program: they stay in its registers


class TritonStates(PlainStates):
    def delta_rule(self, rows: StateRows, layer: int, *inputs: torch.Tensor) -> torch.Tensor:
        query, key, value, decay, rate = (each.contiguous() for each in inputs)
        (_, key_heads, key_size), (_, heads, value_size) = key.shape, value.shape
        output = torch.empty_like(value)
        kernels.delta_rule[len(rows.chunks), heads, cdiv(value_size, _COLUMNS)](
            *(self.matrices[layer], rows.chunks, query, key, value, decay, rate, output),
            KEY_HEADS=key_heads,
            HEADS=heads,
            KEY_SIZE=key_size,
            PADDED_KEY_SIZE=next_power_of_2(key_size),
            VALUE_SIZE=value_size,
            COLUMNS=_COLUMNS,
        )
        return output


class TritonPools(Pools):
    full: TritonPool
    windowed: TritonPool | None

    def __init__(self, layout: CacheLayout, limits: Limits, device: torch.device, dtype: torch.dtype) -> None:
        where: dict[str, Any] = {"device": device, "dtype": dtype}
        super().__init__(layout, limits, partial(TritonPool, **where), partial(TritonStates, **where))


class DecodeBuffers:
    """The indices of a decode step, always at the same addresses."""

    def __init__(self, pools: TritonPools, most_chunks: int, blocks_each: int) -> None:
        self._pools, self.device = pools, pools.full.device
        self._full, self._windowed, self._states = (
            torch.zeros(size, dtype=torch.long, device=self.device)
            for size in (*[most_numbers(most_chunks, blocks_each)] * 2, 4 * most_chunks)
        )

    def load(self, step: Step | None, padding: int) -> None:
        pools = self._pools
        packs = [(self._full, pools.full.pack(step, padding))]
        if pools.windowed:
            packs.append((self._windowed, pools.windowed.pack(step and step.in_window(), padding)))
        if pools.states:
            packs.append((self._states, pools.states.pack(step, padding)))
        for buffer, packed in packs:
            buffer[: len(packed)].copy_(to_device(packed, self.device))

    def views(self, size: int) -> tuple[Plan, Caches]:
        """Launches depend only on `size`, so the buffers' values may change."""
        pools, plan = self._pools, Plan.over(self._full, size, size)
        return plan, Caches(
            pools,
            pools.full.following(plan),
            pools.windowed.following(Plan.over(self._windowed, size, size)) if pools.windowed else None,
            pools.states.rows([1] * size, self._states) if pools.states else None,
        )
