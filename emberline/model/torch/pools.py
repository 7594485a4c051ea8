"""All of a model's caches. It sends each layer to the pool that holds what the layer keeps."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from emberline.engine.limits import Limits
from emberline.model.packed.step import Step
from emberline.model.spec.caches import CacheLayout, Kv, KvShape, State, StateShape
from emberline.model.torch.attention import Attend, AttentionConfig, Pool
from emberline.model.torch.kv_pool import PlainPool
from emberline.model.torch.states import PlainStates, StateRows


class Pools:
    def __init__(
        self,
        layout: CacheLayout,
        limits: Limits,
        new_pool: Callable[[KvShape, Limits], Pool],
        new_states: Callable[[StateShape, int], PlainStates],
    ) -> None:
        self.layout = layout
        self.full = new_pool(layout.full, limits)
        in_window = replace(limits, blocks=limits.window_blocks)
        self.windowed = new_pool(layout.windowed, in_window) if layout.windowed else None
        self.states = new_states(layout.states, limits.states) if layout.states else None

    def begin(self, step: Step) -> "Caches":
        return Caches(
            self,
            self.full.begin(step),
            self.windowed.begin(step.in_window()) if self.windowed else None,
            self.states.begin(step) if self.states else None,
        )


def plain_pools(layout: CacheLayout, limits: Limits, device: torch.device, dtype: torch.dtype) -> Pools:
    where: dict[str, Any] = {"device": device, "dtype": dtype}
    return Pools(layout, limits, partial(PlainPool, **where), partial(PlainStates, **where))


@dataclass(frozen=True)
class Caches:
    """The pools, with the indices of one step. A layer is named by its index in the model."""

    pools: Pools
    full: Attend
    windowed: Attend | None
    rows: StateRows | None

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rules: AttentionConfig
    ) -> torch.Tensor:
        """A layer that shares another's KV is given that layer's key and value, and stores them again."""
        cache, index = self.pools.layout.places[layer]
        if self.windowed and isinstance(cache, Kv) and cache.window:
            if rules.window != cache.window:  # it would read blocks that are another sequence's by now
                raise ValueError(f"layer {layer} does not keep to the sliding window that its config states")
            return self.windowed(index, query, key, value, rules)
        return self.full(index, query, key, value, rules)

    def convolve(self, layer: int, values: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        states, rows, index = self._state_of(layer)
        return states.convolve(rows, index, values, weight)

    def delta_rule(self, layer: int, *inputs: torch.Tensor) -> torch.Tensor:
        states, rows, index = self._state_of(layer)
        return states.delta_rule(rows, index, *inputs)

    def _state_of(self, layer: int) -> tuple[PlainStates, StateRows, int]:
        cache, index = self.pools.layout.places[layer]
        if not (isinstance(cache, State) and self.pools.states and self.rows):
            raise ValueError(f"layer {layer} has a state that its config does not describe")
        return self.pools.states, self.rows, index
