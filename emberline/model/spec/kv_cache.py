"""The shape of a model's KV cache and its context length, read from a transformers config object."""

from dataclasses import dataclass
from typing import Any

_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions", "seq_length")
_CONTEXT_WHEN_UNSTATED = 8192  # recurrent and ALiBi models have no limit of their own


@dataclass(frozen=True)
class KvShape:
    layers: int
    heads: int
    head_size: int

    @property
    def numbers_per_token(self) -> int:
        return 2 * self.layers * self.heads * self.head_size


def kv_shape(config: Any) -> KvShape:
    """Exact for models on the paged KV pool. For stock models it is an estimate, used to budget memory."""
    query_heads = _size(config, "num_attention_heads") or 1
    return KvShape(
        layers=_size(config, "num_hidden_layers") or 32,
        heads=_size(config, "num_key_value_heads") or query_heads,
        head_size=_size(config, "head_dim") or (_size(config, "hidden_size") or 4096) // query_heads,
    )


def context_length(config: Any) -> int:
    return _size(config, *_CONTEXT_NAMES) or _CONTEXT_WHEN_UNSTATED


def _size(config: Any, *names: str) -> int | None:
    stated = config.get_text_config(decoder=True)
    sizes = (getattr(stated, name, None) for name in names)
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)
