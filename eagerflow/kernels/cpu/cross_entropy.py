"""The sparse cross-entropy as one kernel. On short rows, NumPy's ten passes are mostly overhead."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from eagerflow.kernels import indexing, softmax
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.compiler import Chunk, Faults, vector_kernel
from eagerflow.kernels.cpu.copies import contiguous
from eagerflow.kernels.cpu.launcher import Compiled
from eagerflow.kernels.cpu.reductions import is_large
from eagerflow.kernels.cpu.rows import write_softmax_row
from eagerflow.kernels.cpu.vector_code import Code, Pointer
from eagerflow.kernels.expr import FLOAT64, Expr, apply, where

# Beyond both limits, it is faster to run vectors along each row than across several rows.
_MOST_CLASSES, _MOST_LOGITS = 12, 2048


def _write_exponentials(code: Code, chunk: Chunk, x: Pointer, y: Pointer, shifts: Pointer) -> None:
    """`y = exp(x - shifts)`, where `shifts` gets each row's maximum. Vectors span several rows."""
    width = x.shape[1]
    for row in code.range(chunk.start, chunk.stop):
        line, highest = x + row * width, code.local(x[row * width])
        for j in code.range(1, width):
            highest.value = where(line[j] > highest.value, line[j], highest.value)
        for j in code.range(0, width):
            y[row * width + j] = line[j] - highest.value
        shifts[row] = highest.value
    for index, count in code.vectors(chunk.start * width, chunk.stop * width):
        y.store(index, apply("exp", y.load(index, count)), count)


def _write_normalized(code: Code, y: Pointer, width: Expr) -> Expr:
    """Divides a short row by its sum, and returns that in float64."""
    total = code.local(code.constant(0, FLOAT64))
    for j in code.range(0, width):
        total.value += y[j]
    scale = (1 / total.value).astype(code.real)
    for j in code.range(0, width):
        y[j] *= scale
    return total.value


@vector_kernel
def _cross_entropy(
    code: Code,
    chunk: Chunk,
    logits: Pointer,
    labels: Pointer,
    losses: Pointer,
    slopes: Pointer,
    *,
    has_short_rows: bool,
) -> Faults:
    """Returns how many labels are out of range."""
    classes, faults = logits.shape[1], code.local(0)
    if has_short_rows:
        _write_exponentials(code, chunk, logits, slopes, losses)
    for row in code.range(chunk.start, chunk.stop):
        x, y, label = logits + row * classes, slopes + row * classes, labels[row].astype(np.int64)
        if has_short_rows:
            highest, total = losses[row], _write_normalized(code, y, classes)
        else:
            highest, total = write_softmax_row(code, x, y, classes)
        is_valid = (label >= 0) & (label < classes)
        faults.value += ~is_valid
        with code.when(is_valid):
            y[label] -= 1
            losses[row] = apply("log", total) - (x[label] - highest)
    return faults.value


@lru_cache(maxsize=64)
def _compiled(real: np.dtype, index: np.dtype, has_short_rows: bool) -> Compiled:
    types = (real, 2), (index, 1), (real, 1), (real, 2)
    return _cross_entropy.compiled(*types, has_short_rows=has_short_rows)


def sparse_cross_entropy(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """See `kernels.softmax.sparse_cross_entropy`."""
    shape, dtype, size = logits.shape, logits.dtype, logits.size
    if len(shape) != 2 and is_large(logits):
        indexing.check_indices(labels, shape[-1], "labels")  # to name a bad one's position
        losses, slopes = sparse_cross_entropy(logits.reshape(-1, shape[-1]), labels.ravel())
        return losses.reshape(labels.shape), slopes.reshape(shape)
    if len(shape) == 2 and size:
        has_short_rows = shape[1] <= _MOST_CLASSES or size <= _MOST_LOGITS
        if has_short_rows or is_large(logits):
            kernel = _compiled(dtype, labels.dtype, has_short_rows)
            losses, slopes = (
                np.empty(shape[0], dtype, like=logits),
                np.empty(shape, dtype, like=logits),
            )
            task = pool.split(shape[0], size)
            if not kernel(task, contiguous(logits), labels.ravel(), losses, slopes):
                return losses, slopes
    return softmax.sparse_cross_entropy(logits, labels)  # which also reports a bad label
