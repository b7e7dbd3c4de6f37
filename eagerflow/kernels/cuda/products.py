"""Matrix products of real floats, straight on cuBLAS.

CuPy's own would copy transposed operands, widen batches of 16-bit floats, and never use TF32.
"""

from __future__ import annotations

import functools
import math
import threading
import weakref
from typing import NamedTuple

import cupy
import numpy as np
from cupy.cuda import cublas

from eagerflow.kernels import Array, Shape, cuda
from eagerflow.kernels.cuda import memory, strides
from eagerflow.kernels.cuda.source import name_of
from eagerflow.kernels.cuda.strides import Layout, layout_of
from eagerflow.kernels.emitter import precision_of
from eagerflow.kernels.expr import FLOAT32, FLOAT64, FLOATS

_CUDA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
# CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION: or partial sums might be rounded to 16 bits.
_WITH_WHOLE_SUMS = 16
_FACTORS = {dtype: [np.array(number, dtype) for number in (0, 1)] for dtype in FLOATS}


class _Handle:
    """A cuBLAS handle. Each thread has its own, because one must not serve two threads at once."""

    def __init__(self) -> None:
        self.address = cublas.create()
        weakref.finalize(self, cublas.destroy, self.address).atexit = False
        cublas.setMathMode(self.address, _WITH_WHOLE_SUMS)


_thread = threading.local()


class _Stack(NamedTuple):
    """Matrices as cuBLAS reads them, in elements."""

    is_transposed: bool
    leading: int  # from one row to the next, or one column if transposed
    step: int  # from one matrix to the next


@functools.lru_cache(maxsize=4096)
def _as_stack(layout: Layout, batch: Shape) -> _Stack | None:
    """How cuBLAS can read an array where it is, or None if it must be copied first."""
    rows, columns = layout[1][-2:]
    *outer, down, across = strides.steps_in(layout, len(batch) + 2)
    axes = strides.merged_axes(batch, [tuple(outer)], range(len(batch)))
    if len(axes) > 1 or (step := axes[0].steps[0]) < 0:
        return None
    if (across == 1 or columns == 1) and (down >= columns or rows == 1):
        return _Stack(False, max(down, columns), step)
    if (down == 1 or rows == 1) and (across >= rows or columns == 1):
        return _Stack(True, max(across, rows), step)
    return None


def _operand(x: Array, batch: Shape) -> tuple[Array, _Stack]:
    if (stack := _as_stack(layout_of(x), batch)) is not None:
        return x, stack
    x = cupy.broadcast_to(x, batch + x.shape[-2:])
    # A copy is fastest along memory.
    return _operand(x.mT.copy().mT if x.strides[-2] == x.itemsize else x.copy(), batch)


def _compute_type(dtype: np.dtype) -> int:
    if dtype == FLOAT64:
        return cublas.CUBLAS_COMPUTE_64F
    is_fast = dtype == FLOAT32 and cuda.settings.uses_tensor_float_32
    return cublas.CUBLAS_COMPUTE_32F_FAST_TF32 if is_fast else cublas.CUBLAS_COMPUTE_32F


def multiply(a: Array, b: Array, out: Array, adds: bool = False) -> Array:
    """`out = a @ b`, or `out += a @ b`. `out` is contiguous, and may be float32 for 16 bits."""
    batch, (rows, columns), depth = out.shape[:-2], out.shape[-2:], a.shape[-1]
    if not out.size or not depth:
        if not adds:
            out.fill(0)
        return out
    (a, left), (b, right) = _operand(a, batch), _operand(b, batch)
    if not hasattr(_thread, "handle"):
        _thread.handle = _Handle()
    factors, kind = _FACTORS[precision_of([a.dtype])], _CUDA_TYPES[name_of(a.dtype)]
    # cuBLAS is column-major, so it is asked for `b.T @ a.T`.
    head = _thread.handle.address, right.is_transposed, left.is_transposed, columns, rows, depth
    first = factors[1].ctypes.data, b.data.ptr, kind, right.leading
    second = a.data.ptr, kind, left.leading
    result = factors[adds].ctypes.data, out.data.ptr, _CUDA_TYPES[name_of(out.dtype)], columns
    how = _compute_type(a.dtype), cublas.CUBLAS_GEMM_DEFAULT
    if (count := math.prod(batch)) == 1:
        cublas.gemmEx(*head, *first, *second, *result, *how)
    else:
        operands = *first, right.step, *second, left.step, *result, rows * columns
        cublas.gemmStridedBatchedEx(*head, *operands, count, *how)
    return out


def matmul(a: Array, b: Array, transpose_a: bool = False, transpose_b: bool = False) -> Array:
    """See `kernels.matrices.matmul`."""
    a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"the inner sizes {a.shape[-1]} and {b.shape[-2]} differ")
    batch = a.shape[:-2]
    if batch != b.shape[:-2]:
        batch = np.broadcast_shapes(batch, b.shape[:-2])
    return multiply(a, b, memory.empty((*batch, a.shape[-2], b.shape[-1]), a.dtype))
