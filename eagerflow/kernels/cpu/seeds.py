"""Draws from a seed without Python: the numbers that `random.draws` gets from NumPy.

BLAKE2b (RFC 7693) hashes the seed into the state of a PCG64. NumPy's own C function makes normal
numbers of that generator's bits.
"""

from __future__ import annotations

import ctypes
import functools
import math

import numpy as np

from eagerflow.kernels import Shape
from eagerflow.kernels.cpu.compiler import Int, vector_kernel
from eagerflow.kernels.cpu.llvm import type_name, typed
from eagerflow.kernels.cpu.uniform import Wide, from_words
from eagerflow.kernels.cpu.vector_code import Code, Pointer
from eagerflow.kernels.expr import FLOAT64, INT64, Expr, Number
from eagerflow.kernels.pcg import MULTIPLIER

_UINT64 = np.dtype(np.uint64)
_SEED_BYTES, _DIGEST_BYTES = 16, 32
# The first 64 bits of the fractions of these square roots.
_INITIAL = [math.isqrt(prime << 128) % 2**64 for prime in (2, 3, 5, 7, 11, 13, 17, 19)]
# In each round, the places at which the first two words of the message come. The others are zero.
_PLACES = [(0, 1), (10, 8), (3, 13), (13, 3), (1, 9), (4, 14), (8, 2), (9, 5), (6, 12), (15, 6)]
_QUARTERS = [(i, 4 + i, 8 + i, 12 + i) for i in range(4)]
_QUARTERS += [(i, 4 + (i + 1) % 4, 8 + (i + 2) % 4, 12 + (i + 3) % 4) for i in range(4)]


def _rotated(x: Expr, bits: Expr | int) -> Expr:
    return (x >> bits) | (x << (-bits & 63))


@vector_kernel
def _hash(code: Code, seed: Pointer, words: Pointer) -> None:
    """Stores the words that `uniform.from_words` takes."""
    message = [seed.row(i)[0].astype(INT64).astype(_UINT64) for i in range(2)]
    start = [_INITIAL[0] ^ 0x01010000 ^ _DIGEST_BYTES, *_INITIAL[1:]]
    numbers = start + _INITIAL
    numbers[12] ^= _SEED_BYTES
    numbers[14] ^= 2**64 - 1  # this block is the last
    v = [code.constant(number, _UINT64) for number in numbers]
    for places in _PLACES + _PLACES[:2]:
        terms = dict(zip(places, message, strict=True))
        for quarter, (a, b, c, d) in enumerate(_QUARTERS):
            for half, (first_turn, second_turn) in enumerate([(32, 24), (16, 63)]):
                v[a] = v[a] + v[b] + terms.get(2 * quarter + half, 0)
                v[d] = _rotated(v[d] ^ v[a], first_turn)
                v[c] = v[c] + v[d]
                v[b] = _rotated(v[b] ^ v[c], second_turn)
    digest = [v[i] ^ v[i + 8] ^ start[i] for i in range(4)]
    state, increment = (digest[3], digest[2]), (digest[1], digest[0] | 1)
    stored: list[Number] = [*state, *divmod(MULTIPLIER, 2**64), *increment]
    for index, word in enumerate(stored):
        words[index] = word


def _words_for(seed: np.ndarray) -> np.ndarray:
    """The six words of `_hash`, and room for two more: a flag, and 32 bits not yet used."""
    words = np.empty(8, _UINT64, like=seed)
    _hash(seed, words)
    return words


def uniform(seed: np.ndarray, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Floats in [0, 1)."""
    return from_words(_words_for(seed), shape, dtype)


def _define_generator(kernel: Code) -> None:
    """Defines the three functions of NumPy's `bitgen_t`, on the words of `_words_for`."""

    def next_bits(code: Code, words: Pointer) -> Expr:
        state, factor, term = [Wide(words[i], words[i + 1]) for i in (0, 2, 4)]
        words[0], words[1] = high, low = state.times(factor, term)
        return _rotated(high ^ low, high >> 58)

    def next_half(code: Code, words: Pointer) -> Expr:
        result, has_spare = code.local(words[7]), words[6] != 0
        with code.when(~has_spare):
            result.value = next_bits(code, words)
            words[7] = result.value >> 32
        words[6] = ~has_spare
        return result.value.astype(np.uint32)

    def next_double(code: Code, words: Pointer) -> Expr:
        return (next_bits(code, words) >> 11).astype(FLOAT64) * 2.0**-53

    for write in (next_bits, next_half, next_double):
        code = Code(FLOAT64)
        result = write(code, Pointer(code, "%words", _UINT64))
        code.write(f"ret {typed(result)}")
        header = f"internal {type_name(result.dtype)} @{write.__name__}(ptr %words)"
        kernel.declarations.add(code.definition(header))


@vector_kernel
def _fill(code: Code, function: Int, words: Pointer, out: Pointer) -> None:
    """Calls a function of NumPy's C interface for distributions."""
    _define_generator(code)
    generator = Pointer(code, code.allocate("i64", 5), INT64)
    fields = words.address, "@next_bits", "@next_half", "@next_double", "@next_bits"
    for index, field in enumerate(fields):
        generator[index] = code.integer(field)
    words[6] = 0
    operands = f"ptr {generator.address}, {typed(out.shape[0])}, ptr {out.address}"
    code.write(f"call void {code.address(function)}({operands})")


@functools.cache
def _address_of(name: str) -> int:
    library = ctypes.CDLL(np.random._generator.__file__)
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def normal(seed: np.ndarray, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Standard normal floats."""
    result = np.empty(shape, dtype, like=seed)
    name = "random_standard_normal_fill" if dtype == FLOAT64 else "random_standard_normal_fill_f"
    _fill(_address_of(name), _words_for(seed), result.reshape(-1))
    return result
