"""Elementwise kernels over any strides: ops, casts, and what `function` has fused."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from eagerflow import dtypes
from eagerflow.kernels import Array, Kernel, Shape
from eagerflow.kernels.cuda import launch, memory, strides
from eagerflow.kernels.cuda.source import CudaCode, is_half
from eagerflow.kernels.cuda.strides import Layout, layout_of
from eagerflow.kernels.emitter import precision_of
from eagerflow.kernels.expr import BOOL, INT64, Expr, Number, where
from eagerflow.kernels.precision import in_float32
from eagerflow.kernels.scalar import ScalarFormula, ScalarProgram, program_of

# From the code, and an element of each input, to one of each result.
_Write: TypeAlias = Callable[[CudaCode, list[Expr]], Sequence[Number]]
_Plan: TypeAlias = tuple[Shape, launch.Function | None, tuple[int], tuple[object, ...]]
_MOST_TERMS = 32  # of a sum in one launch


class Loop:
    """Call it with arrays that broadcast. It returns contiguous results of these dtypes.

    For each result, `reused` may give an input whose memory it can take.
    """

    def __init__(
        self, write: _Write, results: Sequence[np.dtype], reused: Sequence[int | None] = ()
    ) -> None:
        self.write, self.results = write, tuple(results)
        self._outputs = list(zip(reused or [None] * len(results), results, strict=True))

    def __call__(self, *arrays: Array) -> list[Array]:
        shape, function, grid, numbers = _plan(self, *map(layout_of, arrays))
        results = [
            memory.empty(shape, dtype)
            if i is None or not arrays[i].flags.c_contiguous
            else arrays[i]
            for i, dtype in self._outputs
        ]
        if function is not None:
            function(grid, launch.BLOCK, (*numbers, *arrays, *results))
        return results


@functools.lru_cache(maxsize=4096)
def _plan(loop: Loop, *layouts: Layout) -> _Plan:
    shape = np.broadcast_shapes(*[each for _, each, _ in layouts])
    if not (size := math.prod(shape)):
        return shape, None, (0,), ()
    steps = [strides.steps_in(each, len(shape)) for each in layouts]
    axes = strides.merged_axes(shape, steps, range(len(shape)))
    index = launch.index_type(max(size, strides.reach(axes)))
    c_type, numbers = launch.by_value(np.array(strides.as_numbers(axes), index))
    inputs = tuple([dtype for dtype, _, _ in layouts])
    arrays = [f"{dtype.name}* a{i}" for i, dtype in enumerate(inputs + loop.results)]
    parameters = ("const index size", f"const {c_type} axes", *arrays)
    function = launch.compiled(_body(loop, inputs, len(axes)), parameters, index)
    return shape, function, (launch.blocks_for(size),), (index.type(size), numbers)


@functools.lru_cache(maxsize=4096)
def _body(loop: Loop, inputs: tuple[np.dtype, ...], rank: int) -> launch.Body:
    code = CudaCode(precision_of(inputs + loop.results))
    with code.block(launch.FOR_EACH):
        offsets = strides.write_offsets(code, "axes", "i", rank, len(inputs))
        elements = [code.load(f"a{i}[{offsets[i]}]", dtype) for i, dtype in enumerate(inputs)]
        results = zip(loop.write(code, elements), loop.results, strict=True)
        for i, (result, dtype) in enumerate(results, len(inputs)):
            code.store(f"a{i}[i]", result, dtype)
    return launch.Body(str(code))


@functools.lru_cache(maxsize=1024)
def program_loop(
    program: ScalarProgram, results: tuple[np.dtype, ...], reused: tuple[int | None, ...] = ()
) -> Loop:
    return Loop(lambda code, elements: code.run_program(program, elements, {}), results, reused)


@functools.lru_cache(maxsize=1024)
def elementwise(formula: ScalarFormula, operands: tuple[np.dtype, ...]) -> Kernel:
    """See `Backend.elementwise`. What is not a formula over floats goes through NumPy to CuPy."""
    dtype = operands[-1]
    is_ours = dtypes.as_dtype(dtype).is_floating and set(operands) <= {dtype, BOOL}
    program = program_of(formula, len(operands)) if is_ours else None
    if program is None or not program.steps:
        return in_float32(formula, dtype, len(operands)) if is_half(dtype) else formula
    loop = program_loop(program, (BOOL if program.gives_truth_value() else dtype,))
    return lambda *arrays: loop(*arrays)[0]


def _chosen(condition: Array, x: Array, y: Array) -> Array:
    return np.where(condition, x, y)


def select(condition: Array, x: Array, y: Array) -> Array:
    return elementwise(_chosen, (BOOL, x.dtype, x.dtype))(condition, x, y)


def _sum(*terms: Array) -> Array:
    half = len(terms) // 2  # pairwise, so that rounding errors do not pile up
    return _sum(*terms[:half]) + _sum(*terms[half:]) if half else terms[0]


def add_n(*terms: Array) -> Array:
    if any(term.shape != terms[0].shape for term in terms):
        raise ValueError("all terms must have the same shape")
    dtype = terms[0].dtype
    if len(terms) > _MOST_TERMS:
        wide, starts = precision_of([dtype]), range(0, len(terms), _MOST_TERMS)
        sums = [_summing(wide)(*terms[start : start + _MOST_TERMS])[0] for start in starts]
        return converted(add_n(*sums), dtype)
    return _summing(dtype)(*terms)[0]


@functools.cache
def _summing(dtype: np.dtype) -> Loop:
    return Loop(lambda code, terms: [_sum(*terms)], [dtype])


def _as_integer(x: Expr, dtype: np.dtype) -> Expr:
    """Truncates a float as x86 does: an overflow gives the lowest integer, where CUDA saturates."""
    signed = INT64 if dtype.itemsize == 8 or dtype == np.uint32 else np.dtype(np.int32)
    limit = 2.0 ** (8 * signed.itemsize - 1)
    whole = where(abs(x) < limit, x, -limit).astype(signed).astype(dtype)
    return where(x >= limit, x.astype(dtype), whole) if dtype == np.uint64 else whole


@functools.lru_cache(maxsize=64)
def _conversion(dtype: np.dtype) -> Loop:
    def write(code: CudaCode, elements: list[Expr]) -> list[Expr]:
        truncates = elements[0].dtype.kind == "f" and dtype.kind in "iu"
        return [_as_integer(elements[0], dtype)] if truncates else elements

    return Loop(write, [dtype])


def converted(x: Array, dtype: np.dtype) -> Array:
    """`x.astype(dtype)`, with the CPU's results."""
    return x.astype(dtype) if "c" in (x.dtype.kind, dtype.kind) else _conversion(dtype)(x)[0]
