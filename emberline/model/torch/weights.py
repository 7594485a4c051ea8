"""Loads a lean model's weights through torch: repacked for the C kernels, or streamed to any device."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from emberline.model.packed import weights as packed
from emberline.model.spec.config import LeanConfig
from emberline.model.spec.quantisation import PANEL, Rounded
from emberline.model.torch.quantised import Matrix, Quantised
from emberline.model.torch.stored import StoredTensors

_NEIGHBOURS = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")]  # each set shares its input
_BY_PANEL = ("codes", "scales", "zeros")


Linear = packed.Linear[Matrix, torch.Tensor]
Layer = packed.Layer[Matrix, torch.Tensor]
Weights = packed.Weights[Matrix, torch.Tensor]


class Checkpoint(packed.LeanCheckpoint):
    def __init__(self, folder: Path, config: LeanConfig, quantize: Rounded | None = None) -> None:
        self._stored = StoredTensors(folder, quantize)
        super().__init__(self._stored, config)

    def bytes_in(self, dtype: torch.dtype | None) -> int:
        """What the weights take. Unquantised ones count in `dtype`, or as stored if it is None."""
        return self._stored.bytes_in(dtype, [self._prefix + name for name in self._shapes])

    def mapped(self) -> Weights:
        """Matrices that need no repacking stay memory-mapped. The vectors are converted to float32."""
        tensors = {name: self._read(name, torch.device("cpu")) for name in self._shapes}
        vectors = {name: tensors[name].float() for name, shape in self._shapes.items() if len(shape) == 1}
        return self._assemble(tensors | vectors)

    def copied(self, device: torch.device, dtype: torch.dtype) -> Weights:
        """Streamed, so the host never holds the whole model. Q/K/V and gate/up are adjacent for `joined`."""
        plain: dict[str, torch.Tensor] = {}
        others: dict[str, Matrix] = {}
        for names in {_neighbours(name): None for name in self._shapes}:
            if all(self._stored.is_plain(self._prefix + name) for name in names):
                rows = [self._shapes[name][0] for name in names]
                whole = torch.empty(sum(rows), *self._shapes[names[0]][1:], device=device, dtype=dtype)
                plain |= zip(names, whole.split(rows), strict=True)
            else:
                matrices = [self._read(name, device, dtype) for name in names]
                others |= zip(names, _side_by_side(matrices), strict=True)
        self._stored.read_into({self._prefix + name: tensor for name, tensor in plain.items()})
        return self._assemble(plain | others)

    def _read(self, name: str, device: torch.device, dtype: torch.dtype | None = None) -> Any:
        return self._stored.read(self._prefix + name, device, dtype)


def joined(*neighbours: Linear) -> Linear | None:
    """Views Q, K and V, or gate and up, as one matrix. The weights must come from `Checkpoint.copied`.

    Returns None if they differ in kind, group or order, or if padding would lie between them.
    """
    weights: list[Any] = [each.weight for each in neighbours]
    biases = [each.bias for each in neighbours if each.bias is not None]
    weight: Matrix | None = None
    if all(isinstance(each, torch.Tensor) for each in weights):
        weight = _spanning(weights)
    elif _can_join(weights):
        parts: dict[str, Any] = {name: _spanning(each) for name, each in _by_panel(weights).items()}
        if all(part is not None for part in parts.values()):
            weight = replace(weights[0], outputs=sum(each.outputs for each in weights), **parts)
    bias = _spanning(biases) if len(biases) == len(neighbours) else None
    return None if weight is None or (biases and bias is None) else Linear(weight, bias)


def _spanning(tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """One view of them all, if they follow each other in one allocation."""
    first, storages = tensors[0], {each.untyped_storage().data_ptr() for each in tensors}
    if len(storages) > 1 or any(a.data_ptr() + a.nbytes != b.data_ptr() for a, b in pairwise(tensors)):
        return None
    row = math.prod(first.shape[1:])
    return first.as_strided((sum(map(len, tensors)) * row,), (1,)).view(-1, *first.shape[1:])


def _side_by_side(matrices: list[Any]) -> list[Any]:
    """Moves quantised neighbours into one allocation, if they can be joined."""
    if len(matrices) == 1 or not _can_join(matrices):
        return matrices
    panels = [len(each.codes) for each in matrices]
    parts = {name: torch.cat(each).split(panels) for name, each in _by_panel(matrices).items()}
    return [
        replace(matrix, **{name: pieces[at] for name, pieces in parts.items()})
        for at, matrix in enumerate(matrices)
    ]


def _can_join(matrices: Sequence[Any]) -> bool:
    if not all(isinstance(each, Quantised) for each in matrices):
        return False
    forms = {(each.kind, each.group, each.scales.dtype, *each.tensors) for each in matrices}
    orders = [each.order for each in matrices if each.order is not None]
    is_padded = any(each.outputs % PANEL for each in matrices[:-1])
    return len(forms) == 1 and not is_padded and all(torch.equal(*pair) for pair in pairwise(orders))


def _by_panel(matrices: Sequence[Quantised]) -> dict[str, list[torch.Tensor]]:
    names = [name for name in _BY_PANEL if name in matrices[0].tensors]
    return {name: [each.tensors[name] for each in matrices] for name in names}


def _neighbours(name: str) -> tuple[str, ...]:
    part = name.split(".")[-2]
    parts = next((parts for parts in _NEIGHBOURS if part in parts), (part,))
    return tuple(name.replace(part, each) for each in parts)
