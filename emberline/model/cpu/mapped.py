"""Maps a lean model's weights for the C kernels, if they are unquantised or `bake` has rounded them."""

import math
import mmap
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from emberline.model.cpu import quantised
from emberline.model.cpu.decoder import NativeWeights
from emberline.model.packed.weights import LeanCheckpoint
from emberline.model.spec.baked import BakedMatrix, baked_matrices
from emberline.model.spec.config import LeanConfig
from emberline.model.spec.quantisation import Rounded, Scheme
from emberline.model.spec.tensor_files import FLOATS, Headers, Place, read_headers
from emberline.model.spec.tensors import weight_files

_DTYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4", "I32": "<i4"}


def why_repacked(scheme: Scheme | None, quantize: Rounded | None) -> str | None:
    if scheme:
        return None if scheme.is_baked else f"the model's weights ({scheme}) are repacked at each start"
    return "--quantize rounds the weights at each start, unless `bake` has done it" if quantize else None


class MappedTensors:
    def __init__(self, plain: dict[str, Place], baked: dict[str, BakedMatrix]) -> None:
        self.stored: dict[str, Place | BakedMatrix] = {**plain, **baked}
        self.shapes = {name: each.shape for name, each in self.stored.items()}
        self._files: dict[Path, mmap.mmap] = {}

    @classmethod
    def open(cls, folder: Path, quantize: Rounded | None) -> Self | None:
        """None if a tensor has yet to be rounded or repacked, which takes torch."""
        scheme = Scheme.read(folder)
        return None if why_repacked(scheme, quantize) else cls.of(read_headers(weight_files(folder)), scheme)

    @classmethod
    def of(cls, headers: Headers, scheme: Scheme | None) -> Self | None:
        """None if a tensor is of a type that the kernels do not read."""
        baked = baked_matrices(headers) if scheme else {}
        parts = {part.name for matrix in baked.values() for part in matrix.parts}
        plain = {name: place for name, place in headers.places.items() if name not in parts}
        is_usual = all(each.stored_as in FLOATS and name not in baked for name, each in plain.items())
        return cls(plain, baked) if is_usual else None

    def is_spare(self, name: str) -> bool:
        return False

    def is_plain(self, name: str) -> bool:
        return isinstance(self.stored[name], Place)

    def holds_weights(self, name: str) -> bool:
        return True

    def read(self, name: str) -> Any:
        """Matrices stay mapped, and vectors are converted to float32."""
        if isinstance(stored := self.stored[name], BakedMatrix):
            return quantised(
                stored.kind, stored.outputs, stored.group, *map(self._map, stored.parts), None, None
            )
        array = self._map(stored)
        if array.ndim > 1:
            return array
        return (
            (array.astype(np.uint32) << 16).view(np.float32)
            if stored.stored_as == "BF16"
            else array.astype(np.float32)
        )

    def _map(self, place: Place) -> NDArray[Any]:
        if place.path not in self._files:
            with place.path.open("rb") as file:
                self._files[place.path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        numbers, dtype = math.prod(place.shape), _DTYPES[place.stored_as]
        return np.frombuffer(self._files[place.path], dtype, numbers, place.offset).reshape(place.shape)


class MappedCheckpoint(LeanCheckpoint):
    def __init__(self, tensors: MappedTensors, config: LeanConfig) -> None:
        super().__init__(tensors, config)
        self._tensors = tensors
        self.nbytes = sum(tensors.stored[self._prefix + name].nbytes for name in self._shapes)

    def arrays(self) -> NativeWeights:
        return self._assemble({name: self._tensors.read(self._prefix + name) for name in self._shapes})
