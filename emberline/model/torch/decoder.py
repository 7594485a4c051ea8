"""The lean decoder in plain torch: the Llama family, without transformers' modelling code."""

import math

import torch
from torch.nn.functional import embedding, linear, rms_norm, silu

from emberline.model.spec.config import LeanConfig
from emberline.model.torch.hardware import to_device
from emberline.model.torch.step import Attend, AttentionConfig, Pool, Step
from emberline.model.torch.weights import Layer, Weights


class LeanDecoder:
    def __init__(self, config: LeanConfig, weights: Weights, pool: Pool) -> None:
        self._config, self._weights, self._pool = config, weights, pool
        self._device = weights.embedding.device
        self._frequencies = rope_frequencies(config).to(self._device)
        self._rules = [
            AttentionConfig(config.head_size**-0.5, config.window(at)) for at in range(len(weights.layers))
        ]

    def __call__(self, step: Step) -> torch.Tensor:
        tokens, positions = to_device([step.tokens, step.positions], self._device)
        return self.forward(
            tokens, positions, to_device(step.wanted_rows, self._device), self._pool.begin(step)
        )

    def forward(
        self, tokens: torch.Tensor, positions: torch.Tensor, wanted_rows: torch.Tensor, attend: Attend
    ) -> torch.Tensor:
        hidden = embedding(tokens, self._weights.embedding)
        cos, sin = self._turns(positions)
        for index, layer in enumerate(self._weights.layers):
            query, key, value = self._project(layer, self._norm(hidden, layer.attention_norm))
            mixed = attend(index, _rotate(query, cos, sin), _rotate(key, cos, sin), value, self._rules[index])
            hidden = hidden + linear(mixed.flatten(1), *layer.output)
            normed = self._norm(hidden, layer.mlp_norm)
            hidden = hidden + linear(
                silu(linear(normed, *layer.gate)) * linear(normed, *layer.up), *layer.down
            )
        return linear(self._norm(hidden[wanted_rows], self._weights.norm), self._weights.head)

    def _turns(self, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """RoPE's factors, `[rows, 1, head size]`: cos for each dimension, signed sin for its pair."""
        angles, dtype = positions[:, None, None] * self._frequencies, self._weights.embedding.dtype
        sin = angles.sin()
        return angles.cos().repeat(1, 1, 2).to(dtype), torch.cat([-sin, sin], dim=-1).to(dtype)

    def _project(self, layer: Layer, normed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        heads = (len(normed), -1, self._config.head_size)
        query, key, value = (
            linear(normed, *each).view(heads) for each in (layer.query, layer.key, layer.value)
        )
        return self._norm(query, layer.query_norm), self._norm(key, layer.key_norm), value

    def _norm(self, values: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
        return values if weight is None else rms_norm(values, weight.shape, weight, self._config.rms_norm_eps)


def rope_frequencies(config: LeanConfig) -> torch.Tensor:
    """The angle per position, in radians, for each pair of a head's dimensions."""
    rope, head_size = config.rope_parameters, config.head_size
    plain = 1 / rope.rope_theta ** (torch.arange(0, head_size, 2).float() / head_size)
    if rope.rope_type != "llama3":
        return plain / rope.factor if rope.rope_type == "linear" else plain
    # High frequencies stay, low ones are scaled down, and those in between are blended.
    turns = rope.original_max_position_embeddings / (2 * math.pi / plain)
    kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
    return (1 - kept) * plain / rope.factor + kept * plain


def _rotate(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    return heads * cos + heads.roll(heads.shape[-1] // 2, -1) * sin
