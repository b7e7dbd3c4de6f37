"""Random numbers, from the PCG64 that the CPU uses for the same seed.

Each thread jumps ahead to its own places in that sequence. So uniform numbers are the CPU's. Other
distributions take a varying count of those, which the CPU can do in order and a GPU cannot.
"""

from __future__ import annotations

import functools
import math

import cupy
import numpy as np

from eagerflow.kernels import Array, Shape, ceil_divide, pcg
from eagerflow.kernels.cuda import launch, loops, memory
from eagerflow.kernels.cuda.source import name_of
from eagerflow.kernels.emitter import precision_of

_PER_THREAD = 32  # numbers, which share the cost of a jump
_START = "Stream stream(words, blockIdx.x * THREADS + threadIdx.x, gridDim.x * THREADS);"
_PAIR_OF_FLOATS = """
const uint64 bits = stream.bits();
out[2 * i] = floorf(unit_float(bits) * steps) / steps;
if (2 * i + 1 < count) out[2 * i + 1] = floorf(unit_float(bits >> 32) * steps) / steps;
"""
# Rounding to nearest could reach 1, so 16-bit floats are rounded down to a multiple of one step.
_STEPS = {"float32": 2.0**24, "float16": 2.0**11, "bfloat16": 2.0**8}
_TRUNCATED = "auto z = zero; do z = stream.normal(zero); while (fabs(z) > 2); out[i] = z;"
_POISSON = """
const double rate = rates[i] < 0 ? 0 : rates[i];
if (rate < usual) out[i] = stream.poisson(rate);
else out[i] = rint(rate * (1 + stream.normal(0.0) / sqrt(rate)));
"""
# Lemire's method, as in NumPy: the high half of `word * span`, unless the low half is too small.
_CANDIDATES = """
const uint64 word = words[i], low = word * span;
const bool is_wide = width == 64;
offsets[i] = is_wide ? __umul64hi(word, span) : low >> width;
is_kept[i] = (is_wide ? low : low & ((1ull << width) - 1)) >= threshold;
"""
_COMPACT = "if (is_kept[i] && ends[i] <= count) out[ends[i] - 1] = lowest + offsets[i];"
_SEARCH = """
index low = 0;
for (index high = classes; low < high;) {
    const index middle = (low + high) / 2;
    if (cumulative[i / count * classes + middle] <= points[i]) low = middle + 1;
    else high = middle;
}
out[i] = low;
"""


@functools.cache
def _body(statements: str) -> launch.Body:
    return launch.Body(f"{_START}\n{launch.FOR_EACH} {{ {statements} }}", ("random.cuh",))


def _draw(
    statements: str,
    seed: np.ndarray,
    out: Array,
    size: int | None = None,
    **arguments: launch.Argument,
) -> Array:
    """Runs the statements for each `i` below the size, or that of `out`. They use `stream`."""
    size = out.size if size is None else size
    arguments = {
        "size": size,
        "words": pcg.words_of(*pcg.state_for(seed)),
        "out": out,
        **arguments,
    }
    blocks = launch.blocks_for(ceil_divide(size, _PER_THREAD))
    launch.prepared(_body(statements), blocks, arguments)()
    return out


def uniform(seed: np.ndarray, shape: Shape, dtype: np.dtype) -> Array:
    out = memory.empty(shape, dtype)
    if dtype == np.float64:
        return _draw("out[i] = unit_double(stream.bits());", seed, out)
    steps, pairs = np.float32(_STEPS[name_of(dtype)]), ceil_divide(out.size, 2)
    return _draw(_PAIR_OF_FLOATS, seed, out, size=pairs, count=out.size, steps=steps)


def normal(seed: np.ndarray, shape: Shape, dtype: np.dtype) -> Array:
    zero = precision_of([dtype]).type(0)
    return _draw("out[i] = stream.normal(zero);", seed, memory.empty(shape, dtype), zero=zero)


def truncated_normal(seed: np.ndarray, shape: Shape, dtype: np.dtype) -> Array:
    return _draw(_TRUNCATED, seed, memory.empty(shape, dtype), zero=precision_of([dtype]).type(0))


def _words(seed: np.ndarray, count: int, width: int) -> Array:
    """The generator's first outputs, in pieces of that many bits."""
    whole = memory.empty(ceil_divide(count * width, 64), np.uint64)
    return _draw("out[i] = stream.bits();", seed, whole).view(f"u{width // 8}")[:count]


def integers(seed: np.ndarray, low: np.ndarray, high: np.ndarray, shape: Shape) -> Array:
    """The CPU's numbers. It draws more than it needs, and keeps those that NumPy would keep."""
    out, span = memory.empty(shape, low.dtype), int(high) - int(low)
    width = 32 if low.itemsize == 8 and span <= 1 << 32 else 8 * low.itemsize
    threshold = (1 << width) % span
    expected = out.size / (1 - threshold / (1 << width))
    size = math.ceil(expected + 16 * math.sqrt(expected) + 128)  # too few once in 1e50 draws
    found = {"offsets": memory.empty(size, np.uint64), "is_kept": memory.empty(size, np.int64)}
    limits = {"span": np.uint64(span), "threshold": np.uint64(threshold), "width": width}
    launch.for_each(_CANDIDATES, size, words=_words(seed, size, width), **found, **limits)
    ends, lowest = found["is_kept"].cumsum(), np.uint64(int(low) % (1 << 64))
    launch.for_each(_COMPACT, size, out=out, count=out.size, ends=ends, lowest=lowest, **found)
    return out


def permutation(seed: np.ndarray, count: int) -> Array:
    return _words(seed, count, 64).argsort()


def categories(seed: np.ndarray, cumulative: Array, count: int) -> Array:
    """`count` classes for each row of running sums of weights."""
    shape, classes = (len(cumulative), count), cumulative.shape[1]
    points, out = (
        uniform(seed, shape, cumulative.dtype) * cumulative[:, -1:],
        memory.empty(shape, np.int64),
    )
    arguments = {"cumulative": launch.contiguous(cumulative), "points": points, "out": out}
    launch.for_each(_SEARCH, out.size, classes=classes, count=count, **arguments)
    return out


def gamma(seed: np.ndarray, alpha: Array) -> Array:
    out = memory.empty(alpha.shape, np.float64)
    return _draw("out[i] = stream.gamma(alphas[i]);", seed, out, alphas=launch.contiguous(alpha))


def poisson(seed: np.ndarray, rate: Array, usual: float) -> Array:
    """Poisson counts, as float64. From a rate of `usual` on, they are rounded normal numbers."""
    rates = loops.converted(rate, np.dtype(np.float64))
    return _draw(_POISSON, seed, cupy.empty_like(rates), rates=rates, usual=usual)
