"""Shows a safetensors checkpoint, quantised or not, under the names and shapes of the unquantised model."""

import ctypes
import math
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Protocol

import torch

from emberline.model.spec import checks
from emberline.model.spec.quantisation import (
    MODELOPT_CONFIG,
    PANEL,
    Json,
    Rounded,
    Scheme,
    check_can_round,
    read_json,
    rounded_kind,
    stated_quantisation,
)
from emberline.model.spec.tensor_files import FLOATS, Place
from emberline.model.spec.tensors import weight_files
from emberline.model.torch.baked import baked_tensors
from emberline.model.torch.published import misfit, published_matrices
from emberline.model.torch.quantised import Quantised
from emberline.model.torch.rounding import quantise
from emberline.model.torch.tensor_files import Entry, TensorFiles, read_into

Stored = torch.Tensor | Quantised | list[Quantised]

# The families whose fused experts are `[experts, inputs, outputs]`.
_INPUTS_FIRST = ("gpt_oss", "llama4", "qwen3_vl_moe")
# We quantise neither activations nor the KV cache.
_OF_ACTIVATIONS = re.compile(r"(\.|_proj_)(activation|input|output|[qkv]|kv|prob)_(scale|zero_point)$")
_OF_WEIGHTS = re.compile(
    r"(weight|proj)[._](scale|scale_inv|scales|zero_point|g_idx|shape)$|\.(qzeros|g_idx)$|_global_scale$"
)
_UNPACKED = torch.float16  # for a matrix that cannot stay small, unless a dtype is asked for
_NUMBERS_AT_ONCE = 2**22  # bounds the memory that rounding takes
_BYTES_BETWEEN_TRIMS = 2**25


class _Matrix(Protocol):
    @property
    def parts(self) -> Sequence[Place]: ...

    @property
    def shape(self) -> tuple[int, ...]:
        """`[outputs, inputs]`, after any experts."""

    @property
    def nbytes(self) -> int | None:
        """None if it is unpacked."""

    def read(self, device: torch.device) -> Stored: ...


class StoredTensors:
    """Raises `ValueError` if a quantised tensor and its scales do not fit each other and the config.

    The caller compares `shapes` with its model. `quantize` rounds the tensors that `rounded_kind` names.
    """

    def __init__(self, folder: Path, quantize: Rounded | None = None) -> None:
        config, modelopt = read_json(folder / "config.json"), read_json(folder / MODELOPT_CONFIG)
        check_can_round(config, modelopt, quantize)
        self.scheme = Scheme.parse(config, modelopt)
        if not self.scheme and (stated := stated_quantisation(config, modelopt)):
            raise ValueError(checks.unknown_quantisation(str(stated.get("quant_method"))))
        self._inputs_first = str(config.get("model_type")).startswith(_INPUTS_FIRST)
        self._files = TensorFiles(weight_files(folder))
        self._matrices = self._find_matrices(config, quantize)
        self._plain = self._find_plain()
        self._bytes_since_trim = 0
        self.shapes = {name: entry.shape for name, entry in self._plain.items()}
        self.shapes |= {name: self._as_stored(matrix.shape) for name, matrix in self._matrices.items()}

    def is_quantised(self, name: str) -> bool:
        """Whether it stays small. If its groups turn out to be uneven, `read` still gives a Tensor."""
        return name in self._matrices and self._matrices[name].nbytes is not None

    def is_spare(self, name: str) -> bool:
        """Whether it is one of the all-zero biases that AutoGPTQ writes for layers that have none."""
        is_gptq = self.scheme is not None and self.scheme.method == "gptq"
        is_bias = name.endswith(".bias") and f"{name.removesuffix('.bias')}.weight" in self._matrices
        return is_gptq and is_bias and not self._plain[name].read().any()

    def is_turned(self, shape: tuple[int, ...]) -> bool:
        """Whether a tensor of that shape is `[experts, inputs, outputs]` in this family."""
        return self._inputs_first and len(shape) == 3

    def bytes_in(self, dtype: torch.dtype | None, names: Iterable[str] | None = None) -> int:
        """What `read` holds for those tensors, or for all, if it is given that `dtype`."""
        return sum(self._bytes(name, dtype) for name in (self.shapes if names is None else names))

    def read(self, name: str, device: torch.device, dtype: torch.dtype | None = None) -> Stored:
        """A list has an `[outputs, inputs]` matrix for each expert. `dtype` is for unquantised floats.

        On a CPU, what needs no conversion is mapped. Nothing else leaves a page of the file resident.
        """
        if entry := self._plain.get(name):
            return self._files.load(entry, device, dtype if entry.dtype.is_floating_point else None)
        matrix = self._matrices[name].read(device)
        self._bytes_since_trim += self._bytes(name, dtype)
        if self._bytes_since_trim > _BYTES_BETWEEN_TRIMS:
            self._bytes_since_trim = 0
            _trim_heap()
        if not isinstance(matrix, torch.Tensor):
            return matrix
        return (matrix.mT if self.is_turned(matrix.shape) else matrix).to(dtype or _UNPACKED).contiguous()

    def is_plain(self, name: str) -> bool:
        """Whether it is an unquantised tensor of 16 or 32 bits, which `read_into` can fill."""
        return name in self._plain and self._plain[name].stored_as in FLOATS

    def holds_weights(self, name: str) -> bool:
        """Whether `read` gives a `Quantised`, or floats of 16 or 32 bits."""
        return name in self._matrices or self.is_plain(name)

    def read_into(self, tensors: dict[str, torch.Tensor]) -> None:
        read_into({self._plain[name]: tensor for name, tensor in tensors.items()})

    def _find_matrices(self, config: Json, quantize: Rounded | None) -> dict[str, _Matrix]:
        entries = self._files.entries
        if self.scheme and self.scheme.is_baked:
            return dict(baked_tensors(self._files))
        if self.scheme:
            return dict(published_matrices(entries, self.scheme, inputs_first=self._inputs_first))
        return {
            name: _RoundedMatrix(entry, kind, self.is_turned(entry.shape))
            for name, entry in entries.items()
            if quantize
            and entry.stored_as in FLOATS
            and (kind := rounded_kind(config, name, entry.shape, quantize))
        }

    def _find_plain(self) -> dict[str, Entry]:
        used = {part.name for matrix in self._matrices.values() for part in matrix.parts}
        plain = {name: entry for name, entry in self._files.entries.items() if name not in used}
        if self.scheme and not self.scheme.is_baked:
            plain = {name: entry for name, entry in plain.items() if not _OF_ACTIVATIONS.search(name)}
        if self.scheme and (unused := [n for n in plain if _OF_WEIGHTS.search(n) or n in self._matrices]):
            raise misfit(self.scheme, f"unused: {min(unused)}")
        if reason := checks.unscaled({name: entry.stored_as for name, entry in plain.items()}):
            raise ValueError(reason)
        return plain

    def _bytes(self, name: str, dtype: torch.dtype | None) -> int:
        if entry := self._plain.get(name):
            return math.prod(entry.shape) * (dtype or entry.dtype).itemsize
        matrix = self._matrices[name]
        return matrix.nbytes or math.prod(matrix.shape) * (dtype or _UNPACKED).itemsize

    def _as_stored(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (shape[0], shape[2], shape[1]) if self.is_turned(shape) else shape


@dataclass(frozen=True)
class _RoundedMatrix:
    entry: Entry
    kind: Rounded
    is_turned: bool

    @property
    def parts(self) -> list[Entry]:
        return [self.entry]

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.entry.shape
        return (shape[0], shape[2], shape[1]) if self.is_turned else shape

    @property
    def nbytes(self) -> int:
        *experts, outputs, inputs = self.shape
        return math.prod(experts) * -(-outputs // PANEL) * _panel(inputs, self.kind).nbytes

    def read(self, device: torch.device) -> Quantised | list[Quantised]:
        if len(self.shape) == 2:
            return self._in_pieces(device)
        experts = (self.entry.at(index).read().to(device) for index in range(self.shape[0]))
        return [self._rounded(each.T if self.is_turned else each) for each in experts]

    def _rounded(self, weight: torch.Tensor) -> Quantised:
        rounded = quantise(weight, self.kind)
        if not rounded.scales.isfinite().all():
            raise ValueError(
                f"its tensor {self.entry.name} holds a weight that is too large, or not a number."
            )
        return rounded

    def _in_pieces(self, device: torch.device) -> Quantised:
        outputs, inputs = self.shape
        panel, panels = _panel(inputs, self.kind), -(-outputs // PANEL)
        codes, scales = (
            each.new_empty(panels, *each.shape[1:], device=device) for each in (panel.codes, panel.scales)
        )
        step = max(1, _NUMBERS_AT_ONCE // (inputs * PANEL))
        for at in range(0, panels, step):
            piece = self._rounded(self.entry.rows(at * PANEL, step * PANEL).read().to(device))
            codes[at : at + step], scales[at : at + step] = piece.codes, piece.scales
        return replace(panel, outputs=outputs, codes=codes, scales=scales)


def _trim_heap() -> None:
    """Repacking leaves holes between the matrices. glibc would keep them, and they can double the memory."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@cache
def _panel(inputs: int, kind: Rounded) -> Quantised:
    """A sample, which shows the groups and types that rounding chooses."""
    return quantise(torch.zeros(PANEL, inputs, device="cpu"), kind)
