"""Wrappers of the C kernels: the KV pool, the lean decoder, and a linear layer for transformers' modules."""

from functools import partial
from typing import Any

import numpy as np
import torch

from emberline.engine.scheduler import Limits
from emberline.model import cpu
from emberline.model.cpu import as_array, kernels
from emberline.model.spec.config import LeanConfig
from emberline.model.spec.kv_cache import KvShape
from emberline.model.torch.decoder import rope_frequencies
from emberline.model.torch.kv_pool import PlainPool
from emberline.model.torch.step import Attend, AttentionConfig, Pool, Step
from emberline.model.torch.weights import Weights
from emberline.settings import Settings


class NativePool:
    """The KV pool on a CPU. The C attention kernel reads it in place, without copying keys out."""

    def __init__(self, shape: KvShape, limits: Limits) -> None:
        size = limits.block_tokens
        padded_head = -(-shape.head_size // size) * size
        # Blocks are the first axis, so that the memory in use is contiguous. attention.h describes a block.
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
        rules: AttentionConfig,
    ) -> torch.Tensor:
        output = torch.empty(query.shape)
        how = (layer, rules.scale, rules.window or 0, rules.softcap or 0)
        kernels().attend(torch.get_num_threads(), places, how, *map(as_array, (query, key, value, output)))
        return output


def new_pool(
    shape: KvShape, limits: Limits, settings: Settings, device: torch.device, dtype: torch.dtype
) -> Pool:
    if cpu.serves(settings, device, dtype):
        return NativePool(shape, limits)
    return PlainPool(shape, limits, device, dtype)


class NativeDecoder:
    def __init__(self, config: LeanConfig, weights: Weights, pool: NativePool) -> None:
        self._pool = pool
        self._vocabulary_size = config.vocab_size
        layers = [(config.window(at) or 0, *_arrays(layer)) for at, layer in enumerate(weights.layers)]
        frequencies = rope_frequencies(config)
        shared = _arrays((weights.embedding, frequencies, weights.norm, (weights.head, None)))
        sizes = (config.num_attention_heads, config.intermediate_size, config.rms_norm_eps)
        self._model = (*sizes, *shared, layers)

    def __call__(self, step: Step) -> torch.Tensor:
        logits = np.empty((len(step.wanted_rows), self._vocabulary_size), np.float32)
        tokens, wanted_rows = np.array(step.tokens, np.int32), np.array(step.wanted_rows, np.int32)
        kernels().decode(
            torch.get_num_threads(), self._model, self._pool.places(step), tokens, wanted_rows, logits
        )
        return torch.from_numpy(logits)


def _arrays(tensors: Any) -> Any:
    return tuple(map(_arrays, tensors)) if isinstance(tensors, tuple) else as_array(tensors)


class NativeLinear(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows = input.reshape(-1, self.in_features)
        output = torch.empty(len(rows), self.out_features)
        weights = as_array(self.weight), as_array(self.bias)
        kernels().multiply(torch.get_num_threads(), weights, as_array(rows), as_array(output))
        return output.view(*input.shape[:-1], self.out_features)


def use_native_products(*roots: torch.nn.Module) -> None:
    for module in (module for root in roots for module in root.modules()):
        if type(module) is torch.nn.Linear:
            module.__class__ = NativeLinear
            module.weight = torch.nn.Parameter(_narrowest(module.weight.data), requires_grad=False)


def _narrowest(weight: torch.Tensor) -> torch.Tensor:
    """Converts a float32 weight back to the 16-bit dtype that it was stored in, if that is lossless."""
    narrowed = (weight.to(dtype) for dtype in (torch.bfloat16, torch.float16))
    return next((each for each in narrowed if torch.equal(each.float(), weight)), weight)
