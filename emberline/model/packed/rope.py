"""The lean decoder's rotary position embedding, with the ways of stretching it to longer contexts."""

import math
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emberline.model.spec.config import LeanConfig, Rope

Floats = NDArray[np.floating]


def frequencies(config: LeanConfig) -> Floats:
    """The angle per position, in radians, for each pair of a head's dimensions."""
    rope, head_size = config.rope_parameters, config.head_size
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / head_size
    # In float32, as the models were trained. Only the power is wider, since CPUs differ in its last bit.
    plain = 1 / (rope.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
    if rope.rope_type in ("default", "linear"):
        return plain / rope.factor if rope.rope_type == "linear" else plain
    # High frequencies stay, low ones are scaled down, and those in between are blended.
    kept = _kept_by_llama3(rope, plain) if rope.rope_type == "llama3" else _kept_by_yarn(rope, head_size)
    return (1 - kept) * plain / rope.factor + kept * plain


def attention_scale(config: LeanConfig) -> float:
    """YaRN lengthens queries and keys alike, which comes to the same as a larger scale."""
    rope, scale = config.rope_parameters, 1 / math.sqrt(config.head_size)
    if rope.rope_type != "yarn":
        return scale
    growth = 0.1 * math.log(max(1, rope.factor))
    if rope.mscale and rope.mscale_all_dim:
        stretch = (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    else:
        stretch = 1 + growth
    return scale * (rope.attention_factor or stretch) ** 2


def query_factors(rope: Rope, positions: Any, xp: ModuleType) -> Any:
    """Ministral 3 sharpens its attention each time that a position passes the length it was trained on."""
    if not rope.llama_4_scaling_beta:
        return None
    return 1 + rope.llama_4_scaling_beta * xp.log1p(positions // rope.original_max_position_embeddings)


def _kept_by_llama3(rope: Rope, plain: Floats) -> Floats:
    turns = rope.original_max_position_embeddings / (2 * math.pi / plain)
    return ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clip(0, 1)


def _kept_by_yarn(rope: Rope, head_size: int) -> Floats:
    # The pairs that make `beta_fast` and `beta_slow` turns within the original context.
    first, last = (
        head_size
        / 2
        * math.log(rope.original_max_position_embeddings / (2 * math.pi * turns), rope.rope_theta)
        for turns in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    ramp = (np.arange(head_size // 2, dtype=np.float32) - first) / (last - first or 0.001)
    kept: Floats = 1 - ramp.clip(0, 1)
    return kept
