"""Runs update rules as generated Numba loops."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from eagerflow.kernels import SMALL, Prepare, indexing
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.source import NO_SCALARS, array_type, as_numba_arrays, update_source
from eagerflow.kernels.cpu.vectorised import FLOATS
from eagerflow.kernels.rule import Loop, Rule

_ravel = np.ndarray.ravel

# Numbers the distinct rows in order of first appearance, with a hash table: sorting is slower.
_NUMBER_ROWS = f"""\
SIGNATURE = types.int64({array_type("int64", 1)}, *[types.int64[::1]] * 3)
def kernel(rows, table, distinct, numbers):
    count, mask = 0, len(table) - 1
    for k in range(len(rows)):
        slot = (rows[k] * 0x2545F4914F6CDD1D >> 24) & mask
        while table[slot] >= 0 and distinct[table[slot]] != rows[k]:
            slot = (slot + 1) & mask
        if table[slot] < 0:
            table[slot] = count
            distinct[count] = rows[k]
            count += 1
        numbers[k] = table[slot]
    return count
"""


@lru_cache(maxsize=1024)
def _kernel(rule: Rule, loop: Loop, *dtypes: np.dtype) -> Callable[..., None]:
    from eagerflow.kernels.cpu.cache import compile_kernel

    return compile_kernel(update_source(rule.program, dtypes, loop))


@cache
def _add_rule() -> Rule:
    return Rule(np.add, 1, 0)


def _merge(rows: np.ndarray, grad: np.ndarray, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows, and the sum of the gradients of each, which is of `dtype` if new."""
    from eagerflow.kernels.cpu.cache import compile_kernel

    table = np.full(2 << len(rows).bit_length(), -1)
    distinct, numbers = np.empty_like(rows), np.empty_like(rows)
    count = compile_kernel(_NUMBER_ROWS)(rows, table, distinct, numbers)
    if count == len(rows):
        return rows, grad
    sums = np.zeros((count, grad.shape[1]))  # float64: one row may be hit millions of times
    _kernel(_add_rule(), Loop.ROWS, sums.dtype, grad.dtype)(
        NO_SCALARS, numbers, sums, *as_numba_arrays([grad])
    )
    return distinct[:count], sums.astype(dtype, copy=False)


def gather_transposed(
    values: np.ndarray, indices: np.ndarray, shape: Any, *axes: int
) -> np.ndarray:
    """See `kernels.indexing.gather_transposed`."""
    is_ours = values.size >= SMALL and values.dtype in FLOATS and not any(axes)
    if not is_ours or values.shape != indices.shape + shape[1:]:
        return indexing.gather_transposed(values, indices, shape, *axes)
    indexing.check_indices(indices, shape[0])
    rows = np.ascontiguousarray(indices.ravel(), np.int64)
    rows, sums = _merge(rows, np.ascontiguousarray(values).reshape(len(rows), -1), values.dtype)
    result = np.zeros(shape, values.dtype)
    result.reshape(shape[0], -1)[rows] = sums
    return result


@lru_cache(maxsize=1024)
def updater(rule: Rule, loop: Loop, dtypes: tuple[np.dtype, ...]) -> Prepare:
    """See `Backend.updater`."""
    if loop is Loop.ROWS:
        return partial(_prepare_rows, _kernel(rule, loop, *dtypes))
    if loop is not Loop.DENSE:
        return partial(_prepare_merged, rule, loop)
    kernel, has_halves = _kernel(rule, loop, *dtypes), any(each.itemsize == 2 for each in dtypes)

    def prepare(scalars: Any, states: list[np.ndarray], grad: np.ndarray, indices: None) -> Any:
        if grad.size < pool.PIECE and not has_halves:
            flat = states if grad.ndim == 1 else map(_ravel, states)
            return partial(kernel, scalars, *flat, grad.ravel())
        return pool.split(kernel, scalars, as_numba_arrays(list(map(_ravel, (*states, grad)))))

    return prepare


def _as_tables(states: list[np.ndarray], grad: np.ndarray, indices: np.ndarray) -> Any:
    """The rows as int64, and the states and the gradient as matrices."""
    arrays = [*states, np.ascontiguousarray(grad)]
    if grad.ndim != 2:
        arrays = [array.reshape(len(array), math.prod(grad.shape[1:])) for array in arrays]
    return np.ascontiguousarray(indices, np.int64), arrays


def _prepare_rows(kernel: Callable[..., None], scalars: Any, *operands: Any) -> Callable[[], None]:
    rows, arrays = _as_tables(*operands)
    return partial(kernel, scalars, rows, *as_numba_arrays(arrays))  # one thread: rows may repeat


def _prepare_merged(rule: Rule, loop: Loop, scalars: Any, *operands: Any) -> Callable[[], None]:
    rows, (*tables, grad) = _as_tables(*operands)
    height, width = tables[0].shape
    rows, grad = _merge(rows, grad, np.float64 if grad.itemsize == 8 else np.float32)
    kernel = _kernel(rule, loop, *[array.dtype for array in (*tables, grad)])
    *tables, grad = as_numba_arrays([*tables, grad])
    step = max(pool.PIECE // max(width, 1), 1)
    pieces: list[Callable[[], None]] = []
    if loop is Loop.MERGED_ROWS:
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            pieces.append(partial(kernel, scalars, rows[part], *tables, grad[part]))
    else:
        order = np.argsort(rows)
        rows, grad = rows[order], grad[order]
        for start in range(0, height, step):
            parts = [table[start : start + step] for table in tables]
            pieces.append(partial(kernel, scalars, start, rows, *parts, grad))
    return partial(pool.run_pieces, pieces)
