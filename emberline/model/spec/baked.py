"""The format that `bake --quantize` writes. It is the descriptor's own tensors, so a start only maps them.

A matrix `X` is stored as `X.codes` and `X.scales`, with a fused tensor's experts stacked on a first axis.
The file's metadata has a key `X`, whose value is JSON for the descriptor's other fields.
"""

import json
from dataclasses import dataclass

from emberline.model.spec.quantisation import BITS, PANEL, SPAN, Kind
from emberline.model.spec.tensor_files import FLOATS, Headers, Place

CODES, SCALES = ".codes", ".scales"


@dataclass(frozen=True)
class BakedMatrix:
    codes: Place
    scales: Place
    kind: Kind
    outputs: int
    group: int

    @property
    def parts(self) -> list[Place]:
        return [self.codes, self.scales]

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-3], self.outputs, self.codes.shape[-2] * 32 // BITS[self.kind]

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes


def baked_matrices(headers: Headers) -> dict[str, BakedMatrix]:
    names = [name.removesuffix(CODES) for name in headers.places if name.endswith(CODES)]
    return {name: _checked(headers, name) for name in names}


def _checked(headers: Headers, name: str) -> BakedMatrix:
    """The kernels trust these shapes, so a damaged file must stop here."""
    try:
        fields = json.loads(headers.metadata[name])
        matrix = BakedMatrix(headers.places[name + CODES], headers.places[name + SCALES], **fields)
        if _fits(matrix):
            return matrix
    except (KeyError, IndexError, TypeError, ValueError):
        pass
    raise ValueError(f"the codes, scales and metadata of {name} do not fit together. Bake the model again.")


def _fits(matrix: BakedMatrix) -> bool:
    *experts, outputs, inputs = matrix.shape
    if not (isinstance(outputs, int) and isinstance(matrix.group, int)):
        return False
    if len(experts) > 1 or matrix.group <= 0 or matrix.group % SPAN or inputs % SPAN:
        return False
    panels = (*experts, -(-outputs // PANEL))
    return (
        (matrix.codes.stored_as, matrix.codes.shape) == ("I32", (*panels, matrix.codes.shape[-2], PANEL))
        and matrix.scales.shape == (*panels, -(-inputs // matrix.group), PANEL)
        and matrix.scales.stored_as in FLOATS
    )
