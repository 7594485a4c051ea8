"""Prepares images for a batched model: encodes them once, and says where in the prompt their features go."""

import inspect
from collections.abc import Callable
from functools import cache
from itertools import groupby
from typing import Any

import torch

from emberline.engine.sequence import Images
from emberline.model.spec.pools import WIDEST_IMAGE
from emberline.model.torch.hardware import naming_out_of_memory
from emberline.protocol.base import invalid

Inputs = dict[str, Any]


class ImageEncoder:
    def __init__(self, load_model: Callable[[], Any], *, is_bidirectional: bool = False) -> None:
        """The model is first asked for when an image comes. Its decoder is not used."""
        self._model = cache(load_model)
        self._is_bidirectional = is_bidirectional

    def __call__(
        self, tokens: list[int], inputs: Inputs, digest: bytes, reload: Callable[[], Inputs]
    ) -> Images:
        """Only `reload` is kept, so that the caller decides whether a waiting request holds its pixels."""
        model = self._model().base_model
        spans = _runs(tokens, model.config.image_token_id)
        if not spans:
            raise invalid("messages", "the model's chat template leaves images out")
        if self._is_bidirectional and max(map(len, spans)) > WIDEST_IMAGE:
            raise invalid("messages", f"the processor makes more than {WIDEST_IMAGE} tokens of an image")
        positions, shift = None, 0
        if hasattr(model, "get_rope_index"):
            axes, shifts = model.get_rope_index(torch.tensor([tokens]), **inputs)
            positions, shift = axes[:, 0], int(shifts)
        features = _Features(model, reload, sum(map(len, spans)))
        return Images(features, digest, spans, self._is_bidirectional, positions, shift)


class _Features:
    """Made on the engine's thread, then kept in host memory in place of the pixels, which are far larger."""

    def __init__(self, model: Any, load: Callable[[], Inputs], rows: int) -> None:
        self._model, self._rows = model, rows
        self._held: Callable[[], Inputs] | torch.Tensor = load

    def __call__(self) -> torch.Tensor:
        if not isinstance(self._held, torch.Tensor):
            self._held = self._encode(self._held())
        return self._held

    @naming_out_of_memory()
    @torch.inference_mode()
    def _encode(self, inputs: Inputs) -> torch.Tensor:
        encode = self._model.get_image_features
        taken = {name: inputs[name] for name in inspect.signature(encode).parameters if name in inputs}
        by_image = encode(**on_device(taken, self._model), return_dict=True).pooler_output
        return torch.cat([each.flatten(0, -2) for each in by_image]).view(self._rows, -1).cpu()


def on_device(inputs: Inputs, model: Any) -> Inputs:
    return {
        name: value.to(model.device, model.dtype if value.is_floating_point() else None)
        for name, value in inputs.items()
    }


def _runs(tokens: list[int], wanted: int) -> tuple[range, ...]:
    runs, start = [], 0
    for token, run in groupby(tokens):
        end = start + len(list(run))
        if token == wanted:
            runs.append(range(start, end))
        start = end
    return tuple(runs)
