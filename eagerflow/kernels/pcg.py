"""From a seed to the state of NumPy's PCG64, which every device draws from."""

from __future__ import annotations

import hashlib

import numpy as np

MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645


def digest(data: bytes, size: int) -> int:
    """A hash of `size` bytes."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=size).digest(), "little")


def state_for(seed: np.ndarray) -> tuple[int, int]:
    """The generator's 128-bit state and its odd increment, from a hash of the seed."""
    if seed.shape != (2,):
        raise ValueError("a seed must be two integers")
    bits = digest(seed.astype("<i8").tobytes(), 32)
    return bits >> 128, bits % 2**128 | 1


def words_of(state: int, increment: int) -> np.ndarray:
    """The state, the multiplier and the increment, each with its high half first."""
    numbers = state, MULTIPLIER, increment
    return np.array([half for number in numbers for half in divmod(number, 1 << 64)], np.uint64)
