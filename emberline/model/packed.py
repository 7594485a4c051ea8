"""The runner that computes all sequences of a step in one row."""

import torch
from transformers import AttentionInterface, PreTrainedModel

from emberline.engine.runner import Chunk, Draw
from emberline.engine.scheduler import Limits
from emberline.engine.sequence import Sequence
from emberline.model.attention import paged_attention
from emberline.model.layout import Layout
from emberline.model.sampler import sample
from emberline.model.shape import KvShape

# Types in which tokens meet only inside the attention hook, under no rule but causality and a window.
# Anything else (recurrent or convolution layers, rules kept in the mask, sinks) would give wrong
# answers, or leak one request into another, with no error. Each entry is tested against transformers.
PACKED_TYPES = frozenset({
    "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral",
    "olmo2", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3",
})  # fmt: skip
# "dynamic" and "longrope" are missing because they depend on the longest position in the row.
_PACKED_ROPE_TYPES = frozenset({"default", "linear", "llama3", "yarn"})

_ATTENTION = "emberline_paged"
AttentionInterface.register(_ATTENTION, paged_attention)


def can_pack(model: PreTrainedModel) -> bool:
    config = model.config
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    return (
        config.model_type in PACKED_TYPES
        and type(model).__module__.startswith("transformers.models.")  # remote code may reuse a type's name
        and all(each.get("rope_type", "default") in _PACKED_ROPE_TYPES for each in [rope, *by_layer_type])
        and not getattr(config, "use_bidirectional_attention", False)
        and getattr(config, "is_causal", True) is not False
    )


class PackedRunner:
    shares_prefixes = True

    def __init__(self, model: PreTrainedModel, limits: Limits) -> None:
        model.set_attn_implementation(_ATTENTION)
        self._model = model
        self._block_tokens = limits.block_tokens
        shape = KvShape.of(model.config)
        self._pool = torch.empty(
            (shape.layers, 2, limits.tokens, shape.heads, shape.head_size),
            dtype=model.dtype,
            device=model.device,
        )

    @torch.inference_mode()
    def run(self, chunks: list[Chunk]) -> list[Draw]:
        layout = Layout(chunks, self._block_tokens, self._pool.device, self._pool.dtype)
        output = self._model(
            input_ids=layout.tokens[None],
            position_ids=layout.positions[None],
            use_cache=False,
            logits_to_keep=layout.drawing_rows,
            kv_pool=self._pool,
            layout=layout,
        )
        return sample(output.logits[0], [chunk.sequence for chunk in chunks if chunk.catches_up])

    def forget(self, sequence: Sequence) -> None:
        """A sequence has nothing here but its blocks, which the scheduler owns."""
