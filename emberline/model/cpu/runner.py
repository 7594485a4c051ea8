"""The pool whose attention reads it in place."""

from functools import partial
from typing import Any

import numpy as np
import torch

from emberline.engine.scheduler import Limits
from emberline.model.cpu import as_array, kernels
from emberline.model.pools import Attend, KvShape, Rules
from emberline.model.torch.step import Step


class NativePool:
    def __init__(self, shape: KvShape, limits: Limits) -> None:
        size = limits.block_tokens
        padded_head = -(-shape.head_size // size) * size
        # Blocks come first, so that the memory in use is all in one piece. attention.h has the rest.
        self.array = np.empty((limits.blocks, shape.layers, shape.heads, 2, size, padded_head), np.float32)

    def begin(self, step: Step) -> Attend:
        return partial(self._attend, self.places(step))

    def places(self, step: Step) -> tuple[Any, ...]:
        return self.array, step.spans(), step.tables()

    def _attend(
        self,
        places: tuple[Any, ...],
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        rules: Rules,
    ) -> torch.Tensor:
        output = torch.empty(query.shape)
        how = (layer, rules.scale, rules.window or 0, rules.softcap or 0)
        kernels().attend(torch.get_num_threads(), places, how, *map(as_array, (query, key, value, output)))
        return output
