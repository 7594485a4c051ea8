"""The few operations of the sampler that NumPy and torch spell differently. This is NumPy's side."""

from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = Any  # a NumPy array, or a tensor on a GPU


class Device:
    xp: ModuleType = np  # for the functions that both libraries have under one name
    rows_at_once = 8  # few enough to stay in the CPU's cache

    def put(self, values: NDArray[Any]) -> Array:
        return values

    def top(self, scores: Array, count: int) -> tuple[Array, Array]:
        """Each row's `count` highest scores, highest first, and their columns."""
        columns = np.argpartition(scores, -count)[:, -count:]
        columns = self.take(columns, np.argsort(-self.take(scores, columns)))
        return self.take(scores, columns), columns

    def take(self, values: Array, columns: Array) -> Array:
        return values[np.arange(len(values))[:, None], columns]

    def log_softmax(self, scores: Array) -> Array:
        shifted = scores - scores.max(-1, keepdims=True)
        shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
        return shifted

    def bits(self, packed: Array) -> Array:
        """Eight booleans for each byte, the lowest bit first."""
        return np.unpackbits(packed, bitorder="little").view(bool)

    def column(self, values: list[Any], dtype: type = np.float32) -> Array:
        """One value for each row."""
        return self.put(np.array(values, dtype)[:, None])

    def floats(self, values: Array, *, copy: bool = False) -> Array:
        return self.xp.asarray(values, dtype=self.xp.float32, copy=copy or None)


HOST = Device()
