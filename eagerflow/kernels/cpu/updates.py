"""Update rules as vector loops: over all elements, over given rows, or over all rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple, TypeAlias

import numpy as np

from eagerflow.kernels import Array, Prepare, Write
from eagerflow.kernels.complex_scalars import grouped, part_dtype
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.compiler import Chunk, Doubles, Indices, vector_kernel
from eagerflow.kernels.cpu.copies import contiguous
from eagerflow.kernels.cpu.launcher import Compiled
from eagerflow.kernels.cpu.vector_code import Code, Count, Pointer
from eagerflow.kernels.expr import FLOAT32, FLOAT64, INT64, Expr, minimum, where
from eagerflow.kernels.functions import EXACT, VECTORISED
from eagerflow.kernels.rule import Loop, Rule
from eagerflow.kernels.scalar import ScalarProgram

_ADD, _NO_SCALARS = Rule(np.add, 1, 0), np.empty(0)
# The rows of a sparse update are scattered over memory, where the hardware cannot foresee them. So
# the first cache lines of a later row are prefetched.
_ROWS_AHEAD, _PREFETCHED, _PER_CACHE_LINE = 8, 128, 16
_WIDE = 16  # a row of this many elements fills a vector of any processor
# A span is a run of adjacent elements: its start, its length, and a loader of its gradient.
_Spans: TypeAlias = Iterator[tuple[Expr, Expr, Callable[[Expr, Count], list[Expr]]]]


class _Numbers(NamedTuple):
    """An array of real or complex numbers. Those have two parts, which alternate in memory."""

    code: Code
    floats: Pointer
    parts: int

    def at(self, index: Expr) -> _Numbers:
        """The rest of it, from this number on."""
        return self._replace(floats=self.floats + index * self.parts)

    def load(self, index: Expr, count: Count) -> list[Expr]:
        """A vector for each part."""
        vectors = [self.floats.load(*place) for place in self._places(index, count)]
        lanes = self.code.lanes
        if self.parts == 1 or lanes == 1:
            return vectors
        first, second = vectors
        return [self.code.shuffle(first, second, range(part, 2 * lanes, 2)) for part in (0, 1)]

    def store(self, index: Expr, vectors: list[Expr], count: Count) -> None:
        """The reverse of `load`."""
        lanes = self.code.lanes
        if self.parts == 2 and lanes > 1:
            real, imag = map(self.code.vector, vectors)
            order = [i // 2 + i % 2 * lanes for i in range(2 * lanes)]
            vectors = [self.code.shuffle(real, imag, x) for x in (order[:lanes], order[lanes:])]
        for vector, (start, used) in zip(vectors, self._places(index, count), strict=True):
            self.floats.store(start, vector, used)

    def _places(self, index: Expr, count: Count) -> list[tuple[Expr, Count]]:
        """The start and the count of each vector of floats that these numbers fill."""
        if self.parts == 1:
            return [(index, count)]
        offsets = 0, self.code.lanes
        return [(2 * index + x, None if count is None else 2 * count - x) for x in offsets]


@vector_kernel
def _update(
    code: Code,
    chunk: Chunk,
    scalars: Doubles,
    *arrays: Pointer,
    program: ScalarProgram,
    are_complex: tuple[bool, ...],
    loop: Loop,
    most_lanes: int,
) -> None:
    """The arrays are the states, the gradient and, if that is sparse, its rows."""
    code.lanes = min(code.lanes, most_lanes)
    uniforms = code.run_uniform_steps(program, [scalars[i] for i in range(program.num_uniforms)])
    *states, grad = [_Numbers(code, arrays[i], 1 + each) for i, each in enumerate(are_complex)]
    rows = arrays[len(are_complex) :]
    keeps_part = [result == f"x{i}" for i, result in enumerate(program.results)]
    is_left_alone = list(map(all, grouped(keeps_part, are_complex[:-1])))
    if loop is Loop.DENSE:
        spans: _Spans = iter([(chunk.start, chunk.stop - chunk.start, grad.at(chunk.start).load)])
    elif loop is Loop.ALL_ROWS:
        spans = _all_rows(code, chunk, grad, *rows)
    else:
        spans = _given_rows(code, chunk, states, grad, *rows)
    for start, length, load_grad in spans:
        for index, count in code.vectors(0, length):
            old = [part for state in states for part in state.load(start + index, count)]
            new = code.run_program(program, [*old, *load_grad(index, count)], uniforms)
            for i, parts in enumerate(grouped(new, are_complex[:-1])):
                if not is_left_alone[i]:
                    states[i].store(start + index, parts, count)


def _given_rows(
    code: Code, chunk: Chunk, tables: Sequence[_Numbers], grad: _Numbers, rows: Pointer
) -> _Spans:
    """A span for each row in the chunk, which is a range of `rows`."""
    width = grad.floats.shape[1]
    for k in code.range(chunk.start, chunk.stop):
        ahead = rows[minimum(k + _ROWS_AHEAD, chunk.stop - 1)] * width
        for j in code.range(0, minimum(width, _PREFETCHED), _PER_CACHE_LINE):
            for table in tables:
                table.at(ahead + j).floats.prefetch(0, for_writing=True)
        yield rows[k] * width, width, grad.at(k * width).load


def _all_rows(code: Code, chunk: Chunk, grad: _Numbers, rows: Pointer, firsts: Pointer) -> _Spans:
    """The chunk covers the tables' rows. A span is a given row, or all those before the next one.

    `rows` is sorted, and ends with the tables' height. `firsts` has each chunk's first place in it.
    """
    width = grad.floats.shape[1]
    row, k = code.local(chunk.start), code.local(firsts[chunk.number])
    with code.repeat_while(lambda: row.value < chunk.stop):
        is_given = rows[k.value] == row.value
        stop = where(is_given, row.value + 1, minimum(rows[k.value], chunk.stop))

        def load_grad(index: Expr, count: Count) -> list[Expr]:
            loaded = [code.local(code.vector(0.0)) for _ in range(grad.parts)]
            with code.when(is_given):
                for i, part in enumerate(grad.at(k.value * width).load(index, count)):
                    loaded[i].value = part
            return [part.value for part in loaded]

        yield row.value * width, (stop - row.value) * width, load_grad
        row.value, k.value = stop, k.value + is_given


@vector_kernel
def _number_rows(
    code: Code, rows: Indices, buckets: Indices, distinct: Indices, numbers: Indices
) -> Expr:
    """Numbers the distinct rows in order of first appearance, and counts them. Sorting is slower.

    `buckets` is a hash table of those numbers. It starts as -1, and its size is a power of two.
    """
    count, mask = code.local(0), buckets.shape[0] - 1
    for k in code.range(0, rows.shape[0]):
        row = rows[k]
        bucket, number = code.local(row * 0x2545F4914F6CDD1D >> 24), code.local(-1)
        with code.repeat_while(lambda: number.value < 0):  # noqa: B023 - it is called at once
            found = buckets[bucket.value & mask]
            with code.when(found >= 0):
                number.value = where(distinct[found] == row, found, -1)
            with code.when(found < 0):
                buckets[bucket.value & mask] = number.value = count.value
                distinct[count.value] = row
                count.value += 1
            bucket.value += 1
        numbers[k] = number.value
    return count.value


@lru_cache(maxsize=1024)
def _compiled(rule: Rule, loop: Loop, width: int, *dtypes: np.dtype) -> Compiled:
    """The kernel for rows of this width."""
    functions = {step.function for step in rule.program.steps if not step.uniform}
    # The C library takes scalars, and narrow rows would leave most of a whole vector idle.
    is_scalar = not VECTORISED.issuperset(functions) or (width < 4 and EXACT.issuperset(functions))
    most_lanes = 1 if is_scalar else 4 if width < _WIDE else _WIDE
    # A dense loop needs only the addresses of its arrays, which rank 0 gives.
    rank, index_arrays = {Loop.DENSE: (0, 0), Loop.ROWS: (2, 1), Loop.ALL_ROWS: (2, 2)}[loop]
    types = [(FLOAT64, 1), *[(part_dtype(x), rank) for x in dtypes], *[(INT64, 1)] * index_arrays]
    return _update.compiled(
        *types, program=rule.program, are_complex=rule.are_complex, loop=loop, most_lanes=most_lanes
    )


def _merge(rows: np.ndarray, grad: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows, and the sum of the gradients of each, which is of `dtype` if new."""
    if grad.dtype.kind == "c":  # each part is summed by itself
        parts = grad.view(part_dtype(grad.dtype))
        rows, parts = _merge(rows, parts, parts.dtype)
        return rows, parts.view(grad.dtype)
    buckets = np.full(2 << len(rows).bit_length(), -1)
    distinct, numbers = np.empty_like(rows), np.empty_like(rows)
    count = _number_rows(rows, buckets, distinct, numbers)
    if count == len(rows):
        return rows, grad
    sums = np.zeros((count, grad.shape[1]))  # float64: one row may be hit millions of times
    add_rows = _compiled(_ADD, Loop.ROWS, grad.shape[1], sums.dtype, grad.dtype)
    add_rows(pool.alone(len(rows)), _NO_SCALARS, sums, grad, numbers)
    return distinct[:count], sums.astype(dtype, copy=False)


def updater(rule: Rule, loop: Loop, dtypes: tuple[np.dtype, ...]) -> Prepare:
    """See `Backend.updater`."""
    if loop in (Loop.MERGED_ROWS, Loop.ALL_ROWS):
        return partial(_prepare_merged, rule, loop)
    if loop is Loop.ROWS:
        return partial(
            _prepare_rows, lru_cache(lambda width: _compiled(rule, loop, width, *dtypes))
        )
    kernel = _compiled(rule, loop, _WIDE, *dtypes)

    def prepare_dense(scalars: Array, states: list[Array], grad: Array, _: None) -> Write:
        size = grad.size
        if size <= pool.CHUNK:  # `pool.alone`, written out: a step may have many small variables
            return partial(kernel, (0, size, pool.CHUNK), scalars, *states, grad.ravel())
        step = pool.chunk_length(size, size)
        return pool.deferred(kernel, size, step, scalars, *states, grad.ravel())

    return prepare_dense


def _as_tables(states: list[np.ndarray], grad: np.ndarray, indices: np.ndarray) -> list[np.ndarray]:
    """The states and the gradient as matrices, and the rows as int64."""
    arrays = [*states, contiguous(grad)]
    if grad.ndim != 2:
        arrays = [array.reshape(len(array), math.prod(grad.shape[1:])) for array in arrays]
    return [*arrays, contiguous(indices.astype(np.int64, copy=False))]


def _prepare_rows(kernel_for: Callable[[int], Compiled], scalars: Array, *operands: Array) -> Write:
    arrays = _as_tables(*operands)
    count, width = arrays[-2].shape
    return partial(kernel_for(width), pool.alone(count), scalars, *arrays)  # rows may repeat


def _prepare_merged(rule: Rule, loop: Loop, scalars: Array, *operands: Array) -> Write:
    *tables, grad, rows = _as_tables(*operands)
    rows, grad = _merge(rows, grad, FLOAT64 if grad.dtype == FLOAT64 else FLOAT32)
    (height, width), dtypes = tables[0].shape, [array.dtype for array in (*tables, grad)]
    if loop is Loop.MERGED_ROWS:
        kernel = _compiled(rule, Loop.ROWS, width, *dtypes)
        step = pool.chunk_length(len(rows), grad.size)
        return pool.deferred(kernel, len(rows), step, scalars, *tables, grad, rows)
    kernel, step = _compiled(rule, loop, width, *dtypes), pool.chunk_length(height, height * width)
    order = np.argsort(rows)
    rows = np.concatenate([rows[order], [height]])
    firsts = rows.searchsorted(np.arange(0, height, step))
    return pool.deferred(kernel, height, step, scalars, *tables, grad[order], rows, firsts)
