"""Reads the quantised matrices that others publish. Each class is one way of laying the numbers out."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import ClassVar

import torch

from emberline.model.spec.quantisation import ALL, BITS, PANEL, SPAN, Scheme
from emberline.model.spec.tensor_files import FLOATS
from emberline.model.torch.quantised import Quantised
from emberline.model.torch.tensor_files import Entry

Parts = dict[str, torch.Tensor]

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that holds each of its eight outputs


class PublishedMatrix(ABC):
    """A matrix, or a fused tensor's experts. Making one checks the types and shapes of all its parts."""

    # What follows the matrix's stem in the name of each part. A part may go by several names.
    SUFFIXES: ClassVar[dict[str, tuple[str, ...]]]
    NAME: ClassVar[str] = ""  # follows the stem in the name that the unquantised matrix would have

    def __init__(
        self, stem: str, entries: Mapping[str, Entry], scheme: Scheme, *, inputs_first: bool
    ) -> None:
        self.name, self._scheme, self._bits = stem + self.NAME, scheme, BITS[scheme.kind]
        self._parts = {
            role: entries[stem + suffix]
            for role, suffixes in self.SUFFIXES.items()
            for suffix in suffixes
            if stem + suffix in entries
        }
        self._stem, self._inputs_first = stem, inputs_first
        self.shape = self._measure()  # `[outputs, inputs]`, after any experts
        *self._experts, self._outputs, self._inputs = self.shape
        self._block = [
            whole if size == ALL else min(size, whole)
            for size, whole in zip(scheme.block, self.shape[-2:], strict=True)
        ]
        self._grid = (-(-self._outputs // self._block[0]), -(-self._inputs // self._block[1]))
        self._check()

    @classmethod
    def stem(cls, entry: Entry) -> str | None:
        """None unless the entry is the codes of such a matrix."""
        [suffix] = cls.SUFFIXES["codes"]
        return entry.name.removesuffix(suffix) if entry.name.endswith(suffix) else None

    @abstractmethod
    def _measure(self) -> tuple[int, ...]: ...

    @abstractmethod
    def _check(self) -> None: ...

    @abstractmethod
    def _decode(self, parts: Parts) -> Parts:
        """One matrix's unsigned `[outputs, inputs]` codes, and its blocks' scales and zeros."""

    @property
    def parts(self) -> list[Entry]:
        return list(self._parts.values())

    @property
    def nbytes(self) -> int | None:
        """None if the descriptor cannot hold its groups, so that it has to be unpacked."""
        if self._inputs % SPAN or self._block[1] % SPAN:
            return None
        group_bytes = max(2, self._parts["scales"].dtype.itemsize) + self._scheme.has_zeros
        row = self._inputs * self._bits // 8 + self._grid[1] * group_bytes
        order = 4 * self._inputs * self._scheme.is_ordered
        return math.prod(self._experts) * (-(-self._outputs // PANEL) * PANEL * row + order)

    def read(self, device: torch.device) -> torch.Tensor | Quantised | list[Quantised]:
        if not self._experts:
            return self._matrix(self._parts, device)
        experts = [
            self._matrix({role: part.at(index) for role, part in self._parts.items()}, device)
            for index in range(self._experts[0])
        ]
        small = [each for each in experts if isinstance(each, Quantised)]
        return small or torch.stack([each for each in experts if isinstance(each, torch.Tensor)])

    def _matrix(self, entries: Mapping[str, Entry], device: torch.device) -> torch.Tensor | Quantised:
        parts = self._decode({role: entry.read().to(device) for role, entry in entries.items()})
        codes, scales, zeros = parts["codes"], self._by_output(parts["scales"]), parts.get("zeros")
        if not scales.isfinite().all():
            raise ValueError(
                f"its tensor {entries['scales'].name} holds a scale that is not a finite number."
            )
        if zeros is not None:
            is_middle = not self._scheme.has_zeros and bool((zeros == 2 ** (self._bits - 1)).all())
            zeros = None if is_middle else self._by_output(zeros)
        in_turn = torch.arange(self._inputs, device=device) // self._block[1]
        groups = self._checked_groups(parts["groups"].long()) if "groups" in parts else in_turn
        ordered, order = groups.sort(stable=True)
        if self.nbytes is None or not torch.equal(ordered, in_turn):
            return self._unpacked(codes, scales[:, groups], None if zeros is None else zeros[:, groups])
        if torch.equal(groups, in_turn):
            return Quantised.pack(self._scheme.kind, codes, scales, self._block[1], zeros)
        return Quantised.pack(self._scheme.kind, codes[:, order], scales, self._block[1], zeros, order.int())

    def _by_output(self, by_block: torch.Tensor) -> torch.Tensor:
        return by_block.reshape(self._grid).repeat_interleave(self._block[0], dim=0)[: self._outputs]

    def _checked_groups(self, groups: torch.Tensor) -> torch.Tensor:
        if groups.min() < 0 or groups.max() >= self._grid[1]:
            raise ValueError(f"its tensor {self._parts['groups'].name} names a group that has no scale.")
        return groups

    def _unpacked(
        self, codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None
    ) -> torch.Tensor:
        if self._scheme.kind == "fp8":
            values = codes.view(torch.float8_e4m3fn).float()
        else:
            values = codes.float() - (2 ** (self._bits - 1) if zeros is None else zeros)
        return values * scales

    def _codes(self, types: Collection[str], dimensions: Collection[int]) -> tuple[int, ...]:
        codes = self._parts["codes"]
        if codes.stored_as not in types or len(codes.shape) not in dimensions or 0 in codes.shape:
            raise self._fault(f"mis-shaped: {codes.name} is {codes.stored_as} {list(codes.shape)}")
        return codes.shape

    def _expect(self, role: str, types: Collection[str], *shape: int, needed: bool = True) -> None:
        """Axes of size 1 are not compared, since makers differ in whether they keep them."""
        if not (part := self._parts.get(role)):
            if needed:
                raise self._fault(f"missing: {self._stem}{self.SUFFIXES[role][-1]}")
        elif part.stored_as not in types:
            raise self._fault(f"mis-typed: {part.name} is {part.stored_as} and not {' or '.join(types)}")
        elif [size for size in part.shape if size != 1] != [size for size in shape if size != 1]:
            raise self._fault(f"mis-shaped: {part.name} is {list(part.shape)} and not {list(shape)}")

    def _expect_groups(self) -> None:
        needed = self._scheme.is_ordered
        self._expect("groups", ("I32", "I64"), *self._experts, self._inputs, needed=needed)

    def _words(self, count: int) -> int:
        return -(-count * self._bits // 32)

    def _numbers(self, words: torch.Tensor, count: int) -> torch.Tensor:
        """The first `count` numbers of each row of words, whose lowest bits come first."""
        data = words.contiguous().view(torch.uint8)
        numbers = data if self._bits == 8 else torch.stack([data & 15, data >> 4], dim=-1).flatten(1)
        return numbers[:, :count]

    def _unsigned(self, signed: torch.Tensor) -> torch.Tensor:
        unsigned: torch.Tensor = signed.view(torch.uint8) + 2 ** (self._bits - 1)
        if int(unsigned.max()) >= 2**self._bits:
            raise self._fault(f"{self.name} holds numbers of more than {self._bits} bits")
        return unsigned

    def _fault(self, fault: str) -> ValueError:
        return misfit(self._scheme, fault)


class _Plain(PublishedMatrix):
    """A byte for each weight, under the matrix's own name: FP8, or compressed-tensors' signed integers."""

    SUFFIXES: ClassVar = {
        "codes": ("",),
        "scales": ("_scale_inv", "_scale"),  # both multiply the codes
        "zeros": ("_zero_point",),
        "groups": ("_g_idx",),
    }

    @classmethod
    def stem(cls, entry: Entry) -> str | None:
        is_codes = entry.stored_as in ("F8_E4M3", "I8") and not entry.name.endswith("_zero_point")
        return entry.name if is_codes else None

    def _measure(self) -> tuple[int, ...]:
        shape = self._codes(["F8_E4M3" if self._scheme.kind == "fp8" else "I8"], (2, 3))
        self._is_turned = self._inputs_first and len(shape) == 3
        return (shape[0], shape[2], shape[1]) if self._is_turned else shape

    def _check(self) -> None:
        scales = self._parts.get("scales")
        if (
            scales
            and self.name.endswith("gate_up_proj")
            and (self._grid, scales.shape[1:]) == ((1, 1), (2, 1))
        ):
            self._block[0], self._grid = self._outputs // 2, (2, 1)  # the gate and the up kept a scale each
        grid = (*self._experts, *(self._grid[::-1] if self._is_turned else self._grid))
        self._expect("scales", FLOATS, *grid)
        self._expect("zeros", [self._parts["codes"].stored_as], *grid, needed=self._scheme.has_zeros)
        self._expect_groups()

    def _decode(self, parts: Parts) -> Parts:
        if self._is_turned:
            parts = {role: part.t() for role, part in parts.items()}
        if self._scheme.kind != "fp8":
            return parts | {role: self._unsigned(parts[role]) for role in parts.keys() & {"codes", "zeros"}}
        if (parts["codes"].view(torch.uint8) & 127).max() == 127:  # the kernels would read it as 480
            raise ValueError(f"its tensor {self.name} holds a weight that is not a number.")
        if "zeros" in parts and parts.pop("zeros").float().any():
            raise self._fault(f"unused: {self._parts['zeros'].name}")
        return parts | {"codes": parts["codes"].view(torch.uint8)}


class _Packed(PublishedMatrix):
    """compressed-tensors' words: codes are packed along the inputs, and zeros along the outputs."""

    SUFFIXES: ClassVar = {
        "codes": ("_packed",),
        "scales": ("_scale",),
        "zeros": ("_zero_point",),
        "groups": ("_g_idx",),
        "shape": ("_shape",),
    }

    def _measure(self) -> tuple[int, ...]:
        self._codes(["I32"] if self._scheme.kind != "fp8" else [], (2,))
        self._expect("shape", ("I64", "I32"), 2)
        return tuple(self._parts["shape"].read().flatten().clamp(min=1).tolist())

    def _check(self) -> None:
        self._expect("codes", ["I32"], self._outputs, self._words(self._inputs))
        self._expect("scales", FLOATS, *self._grid)
        if (zeros := self._parts.get("zeros")) and zeros.stored_as == "I8":
            self._expect("zeros", ["I8"], *self._grid)
        else:
            packed = self._words(self._grid[0]), self._grid[1]
            self._expect("zeros", ["I32"], *packed, needed=self._scheme.has_zeros)
        self._expect_groups()

    def _decode(self, parts: Parts) -> Parts:
        if (zeros := parts.get("zeros")) is not None and zeros.dtype == torch.int8:
            parts["zeros"] = self._unsigned(zeros)
        elif zeros is not None:
            parts["zeros"] = self._numbers(zeros.view(-1, self._grid[1]).T, self._grid[0]).T
        return parts | {"codes": self._numbers(parts["codes"], self._inputs)}


class _Gptq(PublishedMatrix):
    """Every part has the inputs on its first axis. Codes are packed along the inputs, and zeros across."""

    SUFFIXES: ClassVar = {
        "codes": (".qweight",),
        "scales": (".scales",),
        "zeros": (".qzeros",),
        "groups": (".g_idx",),
    }
    NAME = ".weight"

    def _measure(self) -> tuple[int, ...]:
        words, outputs = self._codes(["I32"], (2,))
        return outputs, words * 32 // self._bits

    def _check(self) -> None:
        self._expect("scales", FLOATS, self._grid[1], self._outputs)
        self._expect("zeros", ["I32"], self._grid[1], self._words(self._outputs))
        self._expect_groups()

    def _decode(self, parts: Parts) -> Parts:
        words = parts["zeros"].view(self._grid[1], -1)
        if self._scheme.zeros_less_one:  # taken from the whole word, so a zero of 0 borrowed from the next
            words = words + (0x11111111 if self._bits == 4 else 0x01010101)
        codes, zeros = self._numbers(parts["codes"].T, self._inputs), self._numbers(words, self._outputs)
        return parts | {"codes": codes, "scales": parts["scales"].t(), "zeros": zeros.T}


class _Awq(_Gptq):
    """As GPTQ, but codes too are packed along the outputs, and a word's nibbles are shuffled."""

    def _measure(self) -> tuple[int, ...]:
        inputs, words = self._codes(["I32"], (2,))
        return words * 8, inputs

    def _decode(self, parts: Parts) -> Parts:
        codes, zeros = (self._unshuffled(parts[role]) for role in ("codes", "zeros"))
        return parts | {"codes": codes.T, "scales": parts["scales"].t(), "zeros": zeros.T}

    def _unshuffled(self, words: torch.Tensor) -> torch.Tensor:
        numbers = self._numbers(words.view(-1, self._outputs // 8), self._outputs)
        return numbers.view(len(numbers), -1, 8)[..., _AWQ_PLACES].flatten(1)


class _Mxfp4(PublishedMatrix):
    """gpt-oss's experts: 16 bytes for each block of 32 inputs, and a byte for its scale's exponent."""

    SUFFIXES: ClassVar = {"codes": ("_blocks",), "scales": ("_scales",)}

    def _measure(self) -> tuple[int, ...]:
        experts, outputs, groups, _ = self._codes(["U8"], (4,))
        return experts, outputs, groups * 32

    def _check(self) -> None:
        self._expect("codes", ["U8"], *self._experts, *self._grid, 16)
        self._expect("scales", ["U8"], *self._experts, *self._grid)

    def _decode(self, parts: Parts) -> Parts:
        scales = parts["scales"].view(torch.float8_e8m0fnu).to(torch.bfloat16)
        return {"codes": self._numbers(parts["codes"].flatten(1), self._inputs), "scales": scales}


_LAYOUTS: dict[str, list[type[PublishedMatrix]]] = {
    "awq": [_Awq],
    "compressed-tensors": [_Plain, _Packed],
    "fp8": [_Plain],
    "gptq": [_Gptq],
    "modelopt": [_Plain],
    "mxfp4": [_Mxfp4],
}


def published_matrices(
    entries: Mapping[str, Entry], scheme: Scheme, *, inputs_first: bool
) -> dict[str, PublishedMatrix]:
    """`inputs_first` says that the family stores its fused experts as `[experts, inputs, outputs]`."""
    matrices = [
        layout(stem, entries, scheme, inputs_first=inputs_first)
        for layout in _LAYOUTS[scheme.method]
        for stem in filter(None, map(layout.stem, entries.values()))
    ]
    return {matrix.name: matrix for matrix in matrices}


def misfit(scheme: Scheme, fault: str) -> ValueError:
    return ValueError(f"its tensors do not fit the quantisation, {scheme}, that its config states ({fault}).")
