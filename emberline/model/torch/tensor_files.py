"""Safetensors files, tensor by tensor: mapped, or read without leaving any page of the file resident."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open

from emberline.model.spec.tensor_files import Place, read_headers

DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_PIECE_BYTES = 8 * 2**20
_READERS = 8  # some read the disk while others copy to the device


class Entry(Place):
    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.known_type]

    def read(self) -> torch.Tensor:
        data = torch.empty(self.nbytes, dtype=torch.uint8)
        _fill(data, self.path, self.offset)
        return data.view(self.dtype).view(self.shape)


class TensorFiles:
    def __init__(self, paths: list[Path]) -> None:
        self.headers = read_headers(paths)
        self.entries = {name: Entry(*place) for name, place in self.headers.places.items()}
        self._opened = {path: safe_open(path, framework="pt") for path in paths}

    def load(self, entry: Entry, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Maps the tensor if it can be used as it is stored. Otherwise it is copied."""
        if device.type == "cpu" and dtype in (None, entry.dtype):
            mapped: torch.Tensor = self._opened[entry.path].get_tensor(entry.name)
            return mapped
        tensor = torch.empty(entry.shape, dtype=dtype or entry.dtype, device=device)
        read_into({entry: tensor})
        return tensor


class _Piece(NamedTuple):
    entry: Entry
    offset: int
    target: torch.Tensor


def read_into(tensors: dict[Entry, torch.Tensor]) -> None:
    """Fills the tensors with large reads into pinned memory. A mapped file would fault page by page."""
    own = threading.local()

    def read(piece: _Piece) -> None:
        if not hasattr(own, "buffer"):
            own.buffer = torch.empty(_PIECE_BYTES, dtype=torch.uint8, pin_memory=piece.target.is_cuda)
        data = own.buffer[: len(piece.target) * piece.entry.dtype.itemsize]
        _fill(data, piece.entry.path, piece.offset)
        piece.target.copy_(data.view(piece.entry.dtype).to(piece.target.device))

    with ThreadPoolExecutor(_READERS) as readers:
        list(readers.map(read, _pieces(tensors)))


def _pieces(tensors: dict[Entry, torch.Tensor]) -> Iterator[_Piece]:
    for entry in sorted(tensors, key=lambda entry: (entry.path, entry.offset)):
        for index, target in enumerate(tensors[entry].view(-1).split(_PIECE_BYTES // entry.dtype.itemsize)):
            yield _Piece(entry, entry.offset + index * _PIECE_BYTES, target)


def _fill(data: torch.Tensor, path: Path, offset: int) -> None:
    with path.open("rb") as file:
        file.seek(offset)
        if file.readinto(data.numpy().data) != len(data):
            raise OSError(f"{path.name} is shorter than its header says. Download it again.")
