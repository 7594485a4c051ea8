"""The runner for every other model: each sequence alone, with the model's own cache."""

import inspect
from typing import Any

import torch
from transformers import DynamicCache

from emberline.engine.runner import Chunk, Draw
from emberline.engine.sequence import Sequence
from emberline.model.sampler import sample


class StockRunner:
    """Feeds a model exactly as `generate()` does, the prompt whole and then a token at a time.

    That is the only pattern that every architecture supports, so a prompt is computed when its last
    chunk is scheduled. The block pool still accounts for the memory.
    """

    shares_prefixes = False

    def __init__(self, model: Any) -> None:
        self._model = model
        self._accepted = set(inspect.signature(model.forward).parameters)
        self._caches: dict[Sequence, Any] = {}

    @torch.inference_mode()
    def run(self, chunks: list[Chunk]) -> list[Draw]:
        sequences = [chunk.sequence for chunk in chunks if chunk.catches_up]
        return [sample(self._next_logits(sequence), [sequence])[0] for sequence in sequences]

    def forget(self, sequence: Sequence) -> None:
        self._caches.pop(sequence, None)

    def _next_logits(self, sequence: Sequence) -> torch.Tensor:
        tokens = torch.tensor([sequence.tokens], device=self._model.device)
        cache = self._caches.get(sequence)
        optional = {
            "position_ids": torch.arange(tokens.shape[1], device=tokens.device)[None],
            "logits_to_keep": 1,
        }
        inputs = self._model.prepare_inputs_for_generation(
            tokens,
            next_sequence_length=None if cache is None else 1,
            is_first_iteration=cache is None,
            cache=self._new_cache() if cache is None else cache,
            use_cache=True,
            **{name: value for name, value in optional.items() if name in self._accepted},
        )
        output = self._model(**inputs, return_dict=True)
        self._caches[sequence] = output.get("cache")  # a model with none reads all its tokens again
        logits: torch.Tensor = output.logits[:, -1]
        return logits

    def _new_cache(self) -> DynamicCache | None:
        if not self._model._supports_default_dynamic_cache():
            return None  # such a model makes its own kind
        return DynamicCache(config=self._model.config.get_text_config(decoder=True))
