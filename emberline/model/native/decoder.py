"""The lean decoder as one call into C."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from emberline.model.cpu import as_array, kernels
from emberline.model.cpu.runner import NativePool
from emberline.model.torch.step import Step

if TYPE_CHECKING:
    from emberline.model.spec.config import LeanConfig
    from emberline.model.torch.weights import Weights


class NativeDecoder:
    def __init__(self, config: "LeanConfig", weights: "Weights", pool: NativePool) -> None:
        self._pool = pool
        self._vocabulary_size = config.vocab_size
        layers = [(config.window(at) or 0, *_arrays(layer)) for at, layer in enumerate(weights.layers)]
        frequencies = config.rope_parameters.frequencies(config.head_size)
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
