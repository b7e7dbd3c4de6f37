"""NumPy's PCG64 on all lanes and threads: the very same uniform numbers, several times faster.

Its state is a 128-bit linear congruential sequence, so each lane can jump ahead to its own place.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from eagerflow.kernels import Shape, ceil_divide, pcg
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.compiler import Chunk, vector_kernel
from eagerflow.kernels.cpu.vector_code import Code, Pointer
from eagerflow.kernels.expr import Expr, where

_UINT64, _LOW_HALF = np.dtype(np.uint64), 0xFFFFFFFF


class Wide(NamedTuple):
    """An integer of 128 bits, which wraps around."""

    high: Expr
    low: Expr

    def times(self, other: Wide, plus: Wide) -> Wide:
        # Vectors multiply halves of 32 bits.
        (a0, a1), (b0, b1) = [(x & _LOW_HALF, x >> 32) for x in (self.low, other.low)]
        middle = a1 * b0 + (a0 * b0 >> 32)
        crossed = a0 * b1 + (middle & _LOW_HALF)
        high = a1 * b1 + (middle >> 32) + (crossed >> 32)
        high += self.high * other.low + self.low * other.high + plus.high
        low = ((crossed << 32) | (a0 * b0 & _LOW_HALF)) + plus.low
        return Wide(high + (low < plus.low).astype(_UINT64), low)


class _WideLocal:
    def __init__(self, code: Code, first: Wide) -> None:
        self._parts = [code.local(part) for part in first]

    @property
    def value(self) -> Wide:
        return Wide(*[part.value for part in self._parts])

    @value.setter
    def value(self, new: Wide) -> None:
        self._parts[0].value, self._parts[1].value = new


def _as_floats(bits: Expr, is_double: bool) -> Expr:
    """The bits of one float64 in [0, 1), or of two float32s."""
    if is_double:
        return ((bits >> 11).astype(np.int64).astype(np.float64) * 2.0**-53).view(_UINT64)
    first, second = [
        ((half.astype(np.uint32) >> 8).astype(np.int32).astype(np.float32) * 2.0**-24).view(
            np.uint32
        )
        for half in (bits, bits >> 32)
    ]
    return first.astype(_UINT64) | (second.astype(_UINT64) << 32)


@vector_kernel
def _draw(code: Code, chunk: Chunk, words: Pointer, out: Pointer, *, is_double: bool) -> None:
    """Fills `out` with the bits of uniform floats. See `pcg.words_of` for the words."""
    state = _WideLocal(code, Wide(code.vector(words[0]), code.vector(words[1])))
    zero = Wide(words[0] & 0, words[0] & 0)
    # Doubled again and again, these jump by each power of two.
    factor, term = [_WideLocal(code, Wide(words[i], words[i + 1])) for i in (2, 4)]
    lane_factor, lane_term = _WideLocal(code, zero), _WideLocal(code, zero)
    steps, reach = chunk.start + 1 + code.lane_numbers(), code.local(1)
    with code.repeat_while(lambda: reach.value <= chunk.start + code.lanes):
        jumps = (steps & reach.value) != 0
        pairs = zip(state.value.times(factor.value, term.value), state.value, strict=True)
        state.value = Wide(*[where(jumps, *pair) for pair in pairs])
        with code.when(reach.value == code.lanes):
            lane_factor.value, lane_term.value = factor.value, term.value
        term.value = term.value.times(factor.value, term.value)
        factor.value = factor.value.times(factor.value, zero)
        reach.value *= 2
    for index, count in code.vectors(chunk.start, chunk.stop):
        high, low = state.value
        mixed, turn = high ^ low, high >> 58
        out.store(index, _as_floats((mixed >> turn) | (mixed << (-turn & 63)), is_double), count)
        state.value = state.value.times(lane_factor.value, lane_term.value)


def uniform(state: int, increment: int, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """What `Generator.random(shape, dtype)` gives, for a `PCG64` with this state and increment."""
    return from_words(pcg.words_of(state, increment), shape, dtype)


def from_words(words: np.ndarray, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """`uniform`, for a generator in the form that `pcg.words_of` gives."""
    size = math.prod(shape)
    out = np.empty(ceil_divide(size * dtype.itemsize, 8), _UINT64, like=words)
    _draw(pool.split(len(out), size), words, out, is_double=dtype.itemsize == 8)
    return out.view(dtype)[:size].reshape(shape)
