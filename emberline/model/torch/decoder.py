"""The lean decoder in plain torch: the Llama family, without transformers' modelling code."""

from collections.abc import Callable

import torch
from torch.nn.functional import rms_norm, silu

from emberline.model.packed import rope
from emberline.model.packed.step import Step
from emberline.model.spec.config import LeanConfig
from emberline.model.torch.attention import AttentionConfig
from emberline.model.torch.hardware import to_device
from emberline.model.torch.pools import Caches, Pools
from emberline.model.torch.quantised import look_up, product
from emberline.model.torch.shown import Shown, shown_in
from emberline.model.torch.weights import Layer, Weights


class LeanDecoder:
    def __init__(self, config: LeanConfig, weights: Weights, pools: Pools) -> None:
        self._config, self._weights, self._pools = config, weights, pools
        self._device = weights.norm.device
        self._frequencies = torch.from_numpy(rope.frequencies(config)).to(self._device)
        self._rules = [
            AttentionConfig(rope.attention_scale(config), config.window(at))
            for at in range(len(weights.layers))
        ]

    def __call__(self, step: Step) -> torch.Tensor:
        tokens, positions = to_device([step.tokens, step.positions], self._device)
        wanted_rows = to_device(step.wanted_rows, self._device)
        return self.forward(tokens, positions, wanted_rows, self._pools.begin(step), shown_in(step))

    def forward(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        wanted_rows: torch.Tensor,
        caches: Caches,
        shown: Shown | None = None,
    ) -> torch.Tensor:
        hidden, (cos, sin) = self._embed(tokens, shown), self._turns(positions)
        sharpen = self._sharpening(positions)
        for index, layer in enumerate(self._weights.layers):
            query, key, value = self._project(layer, self._norm(hidden, layer.attention_norm))
            query, key = sharpen(_rotate(query, cos, sin)), _rotate(key, cos, sin)
            mixed = caches.attend(index, query, key, value, self._rules[index])
            hidden = hidden + product(mixed.flatten(1), *layer.output)
            normed = self._norm(hidden, layer.mlp_norm)
            hidden = hidden + product(
                silu(product(normed, *layer.gate)) * product(normed, *layer.up), *layer.down
            )
        return product(self._norm(hidden[wanted_rows], self._weights.norm), self._weights.head)

    def _embed(self, tokens: torch.Tensor, shown: Shown | None) -> torch.Tensor:
        embeddings = look_up(tokens, self._weights.embedding, self._weights.norm.dtype)
        return shown.put_into(embeddings) if shown else embeddings

    def _sharpening(self, positions: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
        factors: torch.Tensor | None = rope.query_factors(self._config.rope_parameters, positions, torch)
        if factors is None:
            return lambda query: query
        return factors.to(self._weights.norm.dtype)[:, None, None].mul

    def _turns(self, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """RoPE's factors, `[rows, 1, head size]`: cos for each dimension, signed sin for its pair."""
        angles, dtype = positions[:, None, None] * self._frequencies, self._weights.norm.dtype
        sin = angles.sin()
        return angles.cos().repeat(1, 1, 2).to(dtype), torch.cat([-sin, sin], dim=-1).to(dtype)

    def _project(self, layer: Layer, normed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        heads = (len(normed), -1, self._config.head_size)
        query, key, value = (
            product(normed, *each).view(heads) for each in (layer.query, layer.key, layer.value)
        )
        return self._norm(query, layer.query_norm), self._norm(key, layer.key_norm), value

    def _norm(self, values: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
        return values if weight is None else rms_norm(values, weight.shape, weight, self._config.rms_norm_eps)


def _rotate(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    return heads * cos + heads.roll(heads.shape[-1] // 2, -1) * sin
