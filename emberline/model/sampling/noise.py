"""Randomness that depends on seed, choice and position alone, so company and preemption change no draw."""

import hashlib
import struct

import torch

from emberline.engine.sequence import Sequence
from emberline.model.transfer import to_device

# MurmurHash3's finalizer, as 32-bit signed integers.
_MULTIPLIERS = (0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32)


def gumbel_noise(like: torch.Tensor, sequences: list[Sequence]) -> torch.Tensor:
    """A hash of each row's key and each token's id, where a generator would take a call for every row."""
    keys = to_device(list(map(_key, sequences)), like.device, torch.int32)
    bits = (
        torch.arange(like.shape[1], dtype=torch.int32, device=like.device) * (keys[:, :1] | 1) + keys[:, 1:]
    )
    for multiplier in _MULTIPLIERS:
        bits ^= (bits >> 16) & 0xFFFF
        bits *= multiplier
    # The top 23 bits, and half a step, keep it strictly between 0 and 1.
    uniform = (bits >> 9).float().add_(2**22 + 0.5).mul_(2**-23)
    return uniform.log_().neg_().log_().neg_()


def _key(sequence: Sequence) -> tuple[int, ...]:
    name = f"{sequence.sampling.seed}/{sequence.choice}/{len(sequence.tokens)}"
    return struct.unpack("<ii", hashlib.blake2b(name.encode(), digest_size=8).digest())
