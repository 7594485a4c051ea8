"""Writes and reads the tensors of the format that `spec/baked.py` describes."""

import json
from dataclasses import dataclass

import torch

from emberline.model.spec.baked import CODES, SCALES, BakedMatrix, baked_matrices
from emberline.model.torch.quantised import Quantised
from emberline.model.torch.tensor_files import TensorFiles


def as_baked(
    name: str, value: torch.Tensor | Quantised | list[Quantised]
) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The tensors that stand for what `StoredTensors.read` gave, and what their file's metadata must hold."""
    if isinstance(value, torch.Tensor):
        return {name: value}, {}
    first = value[0] if isinstance(value, list) else value
    if first.zeros is not None or first.order is not None:
        raise ValueError(f"{name} has zero points or an order, which the baked format does not hold.")
    codes, scales = first.codes, first.scales
    if isinstance(value, list):
        codes, scales = (
            torch.stack([each.codes for each in value]),
            torch.stack([each.scales for each in value]),
        )
    fields = {"kind": first.kind, "outputs": first.outputs, "group": first.group}
    return {name + CODES: codes, name + SCALES: scales}, {name: json.dumps(fields)}


@dataclass(frozen=True)
class BakedTensors(BakedMatrix):
    files: TensorFiles

    def read(self, device: torch.device) -> Quantised | list[Quantised]:
        codes, scales = (self.files.load(self.files.entries[part.name], device) for part in self.parts)
        if codes.dim() == 3:
            return Quantised(self.kind, self.outputs, self.group, codes, scales)
        return [
            Quantised(self.kind, self.outputs, self.group, *each) for each in zip(codes, scales, strict=True)
        ]


def baked_tensors(files: TensorFiles) -> dict[str, BakedTensors]:
    return {
        name: BakedTensors(**vars(each), files=files) for name, each in baked_matrices(files.headers).items()
    }
