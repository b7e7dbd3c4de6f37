"""Softmax and its relatives along the rows of large arrays, each in one kernel."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from eagerflow.kernels import Kernel, softmax
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.compiler import Chunk, vector_kernel
from eagerflow.kernels.cpu.copies import contiguous
from eagerflow.kernels.cpu.reductions import is_large
from eagerflow.kernels.cpu.vector_code import Code, Count, Pointer, lanes_for
from eagerflow.kernels.expr import Expr, apply, minimum, where

_BLOCK = 4096  # a long row is summed in blocks of this many terms, for accuracy


def write_row_sum(code: Code, width: Expr, term: Callable[[Expr, Count], Expr]) -> Expr:
    """The sum of `term(index, count)` over a row."""
    total = code.local(code.vector(0.0))
    for start in code.range(0, width, _BLOCK):
        block = code.local(code.vector(0.0))
        for c, count in code.vectors(start, minimum(start + _BLOCK, width)):
            block.value += code.masked(term(c, count), count, 0.0)
        total.value += block.value
    return code.across(lambda a, b: a + b, total.value)


def write_exponentials(code: Code, x: Pointer, y: Pointer, width: Expr) -> tuple[Expr, Expr]:
    """Writes `y = exp(x - max(x))`, and returns that maximum and the sum of `y`."""
    highest = code.local(code.vector(-math.inf))
    for c, count in code.vectors(0, width):
        seen = code.masked(x.load(c, count), count, -math.inf)
        highest.value = where(seen > highest.value, seen, highest.value)
    shift = code.across(lambda a, b: where(a > b, a, b), highest.value)

    def exponential(c: Expr, count: Count) -> Expr:
        value = apply("exp", code.masked(x.load(c, count) - shift, count, 0.0))
        y.store(c, value, count)
        return value

    return shift, write_row_sum(code, width, exponential)


def write_softmax_row(code: Code, x: Pointer, y: Pointer, width: Expr) -> tuple[Expr, Expr]:
    """Writes `y = softmax(x)`, and returns what `write_exponentials` does."""
    shift, total = write_exponentials(code, x, y, width)
    scale = 1.0 / total
    for c, count in code.vectors(0, width):
        y.store(c, y.load(c, count) * scale, count)
    return shift, total


def _write_log_softmax(code: Code, x: Pointer, y: Pointer, width: Expr) -> None:
    shift, total = write_exponentials(code, x, y, width)
    logarithm = apply("log", code.vector(total))
    for c, count in code.vectors(0, width):
        y.store(c, x.load(c, count) - shift - logarithm, count)


def _write_softmax_gradient(code: Code, g: Pointer, y: Pointer, dx: Pointer, width: Expr) -> None:
    along = write_row_sum(code, width, lambda *at: g.load(*at) * y.load(*at))
    for c, count in code.vectors(0, width):
        dx.store(c, (g.load(c, count) - along) * y.load(c, count), count)


def _write_log_softmax_gradient(
    code: Code, g: Pointer, y: Pointer, dx: Pointer, width: Expr
) -> None:
    total = write_row_sum(code, width, g.load)
    for c, count in code.vectors(0, width):
        dx.store(c, g.load(c, count) - apply("exp", y.load(c, count)) * total, count)


def _write_cross_entropy(
    code: Code, x: Pointer, labels: Pointer, loss: Pointer, slopes: Pointer, width: Expr
) -> None:
    shift, total = write_exponentials(code, x, slopes, width)
    logarithm = apply("log", code.vector(total))
    scale = write_row_sum(code, width, labels.load) / total

    def term(c: Expr, count: Count) -> Expr:
        label, logit = labels.load(c, count), x.load(c, count)
        is_absent = (label == 0.0) & ((logit == -math.inf) | (logit - shift == -math.inf))
        slopes.store(c, where(is_absent, 0.0, slopes.load(c, count) * scale - label), count)
        return where(is_absent, 0.0, label * (logarithm - (logit - shift)))

    loss[0] = write_row_sum(code, width, term)


@vector_kernel
def _each_row(
    code: Code, chunk: Chunk, *matrices: Pointer, write: Callable[..., object], most_lanes: int
) -> None:
    code.lanes = min(code.lanes, most_lanes)
    for row in code.range(chunk.start, chunk.stop):
        write(code, *[x.row(row) for x in matrices], matrices[0].shape[1])


def run_on_rows(write: Callable[..., object], *arrays: np.ndarray) -> None:
    """Compiles `write(code, *rows, width)`, and runs it on each row along the last axis."""
    size, width = arrays[0].size, arrays[0].shape[-1]
    matrices = [contiguous(x).reshape(size // width, -1) for x in arrays]
    lanes = lanes_for(width, may_be_scalar=False)
    _each_row(pool.split(size // width, 4 * size), *matrices, write=write, most_lanes=lanes)


def _row_kernel(write: Callable[..., object], portable: Kernel) -> Kernel:
    def kernel(*arrays: np.ndarray) -> np.ndarray:
        if not is_large(arrays[0]):
            return portable(*arrays)
        result = np.empty(arrays[0].shape, arrays[0].dtype, like=arrays[0])
        run_on_rows(write, *arrays, result)
        return result

    return kernel


softmax_of_rows = _row_kernel(write_softmax_row, softmax.softmax)
log_softmax = _row_kernel(_write_log_softmax, softmax.log_softmax)
softmax_gradient = _row_kernel(_write_softmax_gradient, softmax.softmax_gradient)
log_softmax_gradient = _row_kernel(_write_log_softmax_gradient, softmax.log_softmax_gradient)


def cross_entropy(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """See `kernels.softmax.cross_entropy`."""
    if not is_large(logits):
        return softmax.cross_entropy(logits, labels)
    losses, slopes = (
        np.empty(logits.shape[:-1], logits.dtype, like=logits),
        np.empty(logits.shape, logits.dtype, like=logits),
    )
    run_on_rows(_write_cross_entropy, logits, labels, losses, slopes)
    return losses, slopes
