"""The hooked path: runs transformers' own modules on our paged KV pool, through their attention hook."""

from typing import Any

import torch
from transformers import AttentionInterface

from emberline.model.cpu.runner import NativePool, use_native_products
from emberline.model.torch.hardware import to_device
from emberline.model.torch.step import Attend, AttentionConfig, Pool, Step

# Model types whose tokens interact only in the attention hook, masked only by causality and a sliding window.
# Anything else (recurrent or convolution layers, rules kept in the mask, sinks) would give wrong
# answers, or leak one request into another, with no error. Each entry is tested against transformers.
PACKED_TYPES = frozenset({
    "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "ministral3", "mistral",
    "mixtral", "olmo2", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3",
})  # fmt: skip
# Image-text models that pass text to their language model unchanged.
PACKED_WRAPPERS = frozenset({"gemma3", "idefics3", "mistral3"})
# "dynamic" and "longrope" are left out because they depend on the highest position in the whole step.
_PACKED_ROPE_TYPES = frozenset({"default", "linear", "llama3", "yarn"})

_ATTENTION = "emberline_paged"


def can_pack(model: Any) -> bool:
    config = model.config.text_config if model.config.model_type in PACKED_WRAPPERS else model.config
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    return (
        config.model_type in PACKED_TYPES
        and type(model).__module__.startswith("transformers.models.")  # remote code may reuse a type's name
        and all(each.get("rope_type", "default") in _PACKED_ROPE_TYPES for each in [rope, *by_layer_type])
        and not getattr(config, "use_bidirectional_attention", False)
        and getattr(config, "is_causal", True) is not False
    )


class HookedNetwork:
    def __init__(self, model: Any, pool: Pool) -> None:
        self._model = model
        self._config = model.config.get_text_config(decoder=True)
        self._pool = pool
        # GPT-2 reads tokens back to look for padding, which a CUDA graph cannot do. A step has no padding.
        model.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None
        if isinstance(pool, NativePool):
            use_native_products(model.get_decoder(), model.get_output_embeddings())

    def __call__(self, step: Step) -> torch.Tensor:
        tokens, positions = to_device([step.tokens, step.positions], self._model.device)
        wanted_rows = to_device(step.wanted_rows, self._model.device)
        return self.forward(tokens, positions, wanted_rows, self._pool.begin(step))

    def forward(
        self, tokens: torch.Tensor, positions: torch.Tensor, wanted_rows: torch.Tensor, attend: Attend
    ) -> torch.Tensor:
        # The hook is set only for this call, since the stock runner uses the same modules for images.
        stock, self._config._attn_implementation = self._config._attn_implementation, _ATTENTION
        try:
            output = self._model(
                input_ids=tokens[None],
                position_ids=positions[None],
                use_cache=False,
                logits_to_keep=wanted_rows,
                attend=attend,
            )
        finally:
            self._config._attn_implementation = stock
        logits: torch.Tensor = output.logits[0]
        return logits


def _hook(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    attend: Attend,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Takes `[1, heads, rows, head size]` and gives `[1, rows, heads, head size]`."""
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    return attend(module.layer_idx, query, key, value, AttentionConfig(scaling, sliding_window, softcap))[
        None
    ], None


AttentionInterface.register(_ATTENTION, _hook)
