"""Runs scalar formulas on arrays: through NumPy, or as one generated loop where that is faster."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from eagerflow import dtypes
from eagerflow.kernels import SMALL, Kernel, Shape, is_planned
from eagerflow.kernels.cpu.fused import FusedKernel, Layout, loop_for
from eagerflow.kernels.expr import FLOATS
from eagerflow.kernels.formulas import X
from eagerflow.kernels.functions import EXACT, VECTORISED
from eagerflow.kernels.precision import in_float32
from eagerflow.kernels.scalar import (
    ScalarFormula,
    ScalarProgram,
    float_program,
    function_named,
    program_of,
)

_BEATS_ONE_PASS_FROM = 1 << 15  # NumPy's is on one thread, and slow where short rows broadcast
_SLOW_IN_SCIPY, _BEATS_SCIPY_FROM = ("trigamma", "i2e"), 128  # it has only general forms of these


def kernel_for(formula: ScalarFormula, operands: tuple[np.dtype, ...]) -> Kernel:
    """See `Backend.elementwise`."""
    dtype = operands[-1]
    is_half = dtypes.as_dtype(dtype) in dtypes.HALF
    plain = in_float32(formula, dtype, len(operands)) if is_half else formula
    program = float_program(formula, operands)
    functions = {step.function for step in program.steps} if program else set()
    if program is None or not VECTORISED.issuperset(functions):
        return plain
    is_one_pass = isinstance(plain, np.ufunc)
    if plain is formula and not is_one_pass:
        plain = _with_typed_constants(program, dtype)
    least = _BEATS_ONE_PASS_FROM if is_one_pass and EXACT.issuperset(functions) else SMALL
    if not functions.isdisjoint(_SLOW_IN_SCIPY):
        least = _BEATS_SCIPY_FROM

    def kernel(*arrays: np.ndarray) -> np.ndarray:
        first, last = arrays[0], arrays[-1]
        if first.size < least and last.size < least and not is_planned(last):
            cannot_grow = first.shape[first.ndim - last.ndim :] == last.shape
            if cannot_grow or _size(arrays) < least:
                return plain(*arrays)
        return run_fused(formula, arrays, dtype)

    # An op calls this in place of `kernel` if its first operand is small, to save a Python call.
    kernel.for_small = plain if least >= SMALL else None  # type: ignore[attr-defined]
    return kernel


def _with_typed_constants(program: ScalarProgram, dtype: np.dtype) -> Kernel:
    """The program as a function of NumPy calls, with its constants as arrays of `dtype`.

    On small arrays, a Python number as an operand would double the time of a call.
    """
    scope: dict[str, Any] = {step.function: function_named(step.function) for step in program.steps}

    def name(arg: str | float) -> str:
        if isinstance(arg, float):
            scope[constant := f"c{len(scope)}"] = np.array(arg, dtype)
            return constant
        return arg

    lines = [f"def formula({', '.join(f'x{i}' for i in range(program.num_elements))}):"]
    for step in program.steps:
        lines.append(f" {step.name} = {step.function}({', '.join(map(name, step.args))})")
    exec("\n".join([*lines, f" return {program.results[0]}"]), scope)
    return scope["formula"]


def _size(arrays: Sequence[np.ndarray]) -> int:
    """The result's size, or 0 for shapes that do not broadcast, which NumPy then reports."""
    try:
        return np.broadcast(*arrays).size
    except ValueError:
        return 0


@lru_cache(maxsize=2048)
def _plan(formula: ScalarFormula, dtype: np.dtype, *operands: tuple) -> tuple[Shape, FusedKernel]:
    program, layouts = program_of(formula, len(operands)), [Layout(*each) for each in operands]
    assert program is not None
    shape = np.broadcast_shapes(*[layout.shape for layout in layouts])
    return shape, loop_for(program, *layouts, Layout.contiguous(dtype, shape))


def run_fused(formula: ScalarFormula, arrays: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """The formula over arrays of floats and bools, as `dtype`, in one pass."""
    shape, loop = _plan(formula, dtype, *[(x.dtype, x.shape, x.strides) for x in arrays])
    result = np.empty(shape, dtype, like=arrays[-1])
    loop(*arrays, result)
    return result


def _chosen(condition: X, x: X, y: X) -> X:
    return np.where(condition, x, y)


def select(condition: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """`np.where`. Large arrays get a vector loop, since NumPy's branches on each element."""
    if x.dtype not in FLOATS or max(condition.size, x.size, y.size) < SMALL:
        return np.where(condition, x, y)
    return run_fused(_chosen, (condition, x, y), x.dtype)
