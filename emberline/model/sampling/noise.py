"""The randomness of a draw. It depends on the seed, choice, position and token, and on nothing else."""

import hashlib

import numpy as np

from emberline.engine.sequence import Sequence
from emberline.model.sampling.device import Array, Device

# MurmurHash3's finalizer, as 32-bit signed integers.
_MULTIPLIERS = (0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32)


def gumbel_noise(tokens: Array, sequences: list[Sequence], on: Device) -> Array:
    """A hash of each sequence's key and each of its tokens. A generator would need one call per row."""
    keys = on.put(np.frombuffer(bytearray().join(map(_key, sequences)), "<i4").reshape(-1, 2))
    bits = on.xp.asarray(tokens, dtype=on.xp.int32) * (keys[:, :1] | 1) + keys[:, 1:]
    for multiplier in _MULTIPLIERS:
        bits ^= (bits >> 16) & 0xFFFF
        bits *= multiplier
    # The top 23 bits plus half a step give a value strictly between 0 and 1.
    uniform = (on.floats(bits >> 9) + (2**22 + 0.5)) * 2**-23
    return -on.xp.log(-on.xp.log(uniform))


def _key(sequence: Sequence) -> bytes:
    name = f"{sequence.sampling.seed}/{sequence.choice}/{len(sequence.tokens)}"
    return hashlib.blake2b(name.encode(), digest_size=8).digest()
