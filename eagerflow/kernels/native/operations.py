"""Kernels on planned arrays, for the work that an eager call would leave to NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from eagerflow import dtypes
from eagerflow.kernels import Array
from eagerflow.kernels.cpu import copies, pool
from eagerflow.kernels.cpu.compiler import Chunk, Faults, Indices, Int, vector_kernel
from eagerflow.kernels.cpu.fused import loop_for_any_layout
from eagerflow.kernels.cpu.small_products import of_small_operands
from eagerflow.kernels.cpu.updates import updater
from eagerflow.kernels.cpu.vector_code import Code, Pointer, lanes_for
from eagerflow.kernels.expr import BOOL, FLOATS, INT64, where
from eagerflow.kernels.functions import IN_FORMULAS
from eagerflow.kernels.integer_math import ON_INTEGERS
from eagerflow.kernels.native.plan import NotNative
from eagerflow.kernels.precision import BLOCK
from eagerflow.kernels.rule import Loop, scatter_rule
from eagerflow.kernels.scalar import ON_BOOLS, ScalarProgram, Statement

_FOR_BOOLS = {BOOL: "logical_and logical_or logical_xor logical_not where equal not_equal".split()}
_COPY = loop_for_any_layout(ScalarProgram(1, 0, (), ("x0",)))


@lru_cache(maxsize=256)
def _loop_of(function: str, count: int) -> Callable[..., None]:
    step = Statement("t0", function, tuple([f"x{i}" for i in range(count)]), False)
    return loop_for_any_layout(ScalarProgram(count, 0, (step,), ("t0",)))


def apply(function: str, operands: Sequence[Array], out: Array) -> None:
    """`out[...] = function(*operands)`, for a ufunc's name and operands of its own dtypes."""
    dtype = operands[-1].dtype
    function = ON_BOOLS.get(function, function) if dtype == BOOL else function
    if dtype.kind in "iu":
        is_known = function in ON_INTEGERS and operands[0].dtype in (dtype, bool)
    else:
        is_known = function in (IN_FORMULAS if dtype in FLOATS else _FOR_BOOLS.get(dtype, ()))
    if not is_known:
        raise NotNative(f"No kernel computes {function} for {dtype}.")
    _loop_of(function, len(operands))(*operands, out)


def _as_words(x: Array) -> Array:
    """A view in a dtype whose bits every kernel keeps."""
    if x.itemsize > 8:
        raise NotNative(f"No kernel copies {x.dtype}.")
    return x if x.dtype in FLOATS else x.view(f"u{x.itemsize}")


def assign(out: Array, x: Array) -> None:
    """`out[...] = x`."""
    if x.place == out.place or not out.size:
        return
    x = np.broadcast_to(x.reshape(x.shape[max(x.ndim - out.ndim, 0) :]), out.shape)
    if x.dtype == out.dtype:
        copies.copy_by_kernel(_as_words(out), _as_words(x))
        return
    source, target = map(dtypes.as_dtype, (x.dtype, out.dtype))
    # NumPy's answers for these depend on the processor, or on rounding once and not twice.
    is_unsafe = source.is_floating and target.is_integer and target not in dtypes.INDEX
    rounds_twice = target in dtypes.HALF and source is not dtypes.float32
    if source.is_complex or target.is_complex or is_unsafe or rounds_twice:
        raise NotNative(f"No kernel converts {x.dtype} to {out.dtype}.")
    _COPY(x, out)


def product(left: Array, right: Array) -> Array:
    """`left @ right`."""
    if left.dtype not in FLOATS or left.dtype != right.dtype or min(left.ndim, right.ndim) < 2:
        raise NotNative("Only matrices of floats are multiplied.")
    if not (left.size and right.size):
        return np.zeros((left.layout @ right.layout).shape, left.dtype, like=left)
    return of_small_operands(left, right)


@vector_kernel
def _count_zeros(code: Code, x: Pointer) -> Faults:
    zeros = code.local(code.vector(0).astype(np.int32))
    for index, count in code.vectors(0, x.shape[0]):
        zeros.value |= (code.first(count) & (x.load(index, count) == 0)).astype(np.int32)
    return code.across(lambda a, b: a | b, zeros.value)


def count_zeros(x: Array) -> None:
    """Plans a check that a contiguous vector has no zero. A zero is a fault."""
    _count_zeros(x)


@vector_kernel
def _locate(
    code: Code, first: Pointer, index: Pointer, length: Int, stride: Int, address: Indices
) -> Faults:
    given = index[0].astype(INT64)
    position = where(given < 0, given + length, given) if index.dtype.kind == "i" else given
    address[0] = code.integer(first.address) + position * stride
    return (position < 0) | (position >= length)


def locate(first: Array, index: Array, length: int, stride: int, address: Array) -> None:
    """Stores the address of the slice at `index`, of `length` that are `stride` bytes apart."""
    types = (np.dtype(np.uint8), 0), (index.dtype, 0), (INT64, 0)
    _locate.compiled(*types)(first, index, length, stride, address)


@vector_kernel
def _take(
    code: Code, chunk: Chunk, x: Pointer, indices: Pointer, out: Pointer, *, most_lanes: int
) -> Faults:
    """`out[i, k] = x[i, indices[k]]`. The chunk covers those rows."""
    code.lanes, faults = min(code.lanes, most_lanes), code.local(0)
    for i, k in code.grid(chunk.start, chunk.stop, indices.shape[0]):
        row = indices[k].astype(INT64)
        is_valid = (row >= 0) & (row < x.shape[1])
        faults.value += ~is_valid
        with code.when(is_valid):
            for c, count in code.vectors(0, x.shape[2]):
                out.row(i).row(k).store(c, x.row(i).row(row).load(c, count), count)
    return faults.value


def take(x: Array, indices: Array, axis: int) -> Array:
    """`x.take(indices, axis)`."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    result: Array = np.empty(before + indices.shape + after, x.dtype, like=x)
    if result.size:
        outer, width = math.prod(before), math.prod(after)
        source = _as_words(copies.contiguous(x)).reshape(outer, -1, width)
        target = _as_words(result).reshape(outer, -1, width)
        task = pool.split(outer * indices.size, result.size)
        _take(task, source, indices.ravel(), target, most_lanes=lanes_for(width))
    return result


def write_rows(
    ufunc: np.ufunc | None, loop: Loop, table: Array, rows: Array, values: Array
) -> None:
    """See `indexing.ROW_WRITERS`. Short sums need no merging, so each `loop` goes row by row."""
    if table.dtype not in FLOATS or (ufunc is not None and len(rows) > BLOCK):
        raise NotNative("Long sums need more precision than the table has.")
    values = np.broadcast_to(values, (len(rows), *table.shape[1:]))
    prepare = updater(scatter_rule(ufunc), Loop.ROWS, (table.dtype, values.dtype))
    prepare(np.empty(0), [table], values, rows)()
