"""Reads safetensors files into tensors on any device, a piece at a time."""

import json
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

STORED_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_PIECE_BYTES = 8 * 2**20
_READERS = 8  # some read the disk while others copy to the device


class _Piece(NamedTuple):
    path: Path
    offset: int
    stored_as: torch.dtype
    target: torch.Tensor


def read_into(tensors: dict[str, torch.Tensor], paths: list[Path]) -> None:
    """Large reads into pinned memory, where a mapped file would fault its way in page by page."""
    own = threading.local()

    def read(piece: _Piece) -> None:
        if not hasattr(own, "buffer"):
            own.buffer = torch.empty(_PIECE_BYTES, dtype=torch.uint8, pin_memory=piece.target.is_cuda)
        data = own.buffer[: len(piece.target) * piece.stored_as.itemsize]
        with piece.path.open("rb") as file:
            file.seek(piece.offset)
            if file.readinto(data.numpy()) != len(data):
                raise OSError(f"{piece.path.name} ends too soon")
        piece.target.copy_(data.view(piece.stored_as).to(piece.target.device))

    with ThreadPoolExecutor(_READERS) as readers:
        list(readers.map(read, (piece for path in paths for piece in _pieces(path, tensors))))


def _pieces(path: Path, tensors: dict[str, torch.Tensor]) -> Iterator[_Piece]:
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    header.pop("__metadata__", None)
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        stored_as, start = STORED_DTYPES[entry["dtype"]], data_start + entry["data_offsets"][0]
        for index, target in enumerate(tensors[name].view(-1).split(_PIECE_BYTES // stored_as.itemsize)):
            yield _Piece(path, start + index * _PIECE_BYTES, stored_as, target)
