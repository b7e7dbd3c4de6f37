"""Runs scalar formulas on arrays: through NumPy, or as one generated loop where that is faster."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from eagerflow import dtypes
from eagerflow.kernels import SMALL, Kernel, Shape
from eagerflow.kernels.cpu.fused import FusedKernel, fused_kernel
from eagerflow.kernels.functions import EXACT
from eagerflow.kernels.precision import in_float32
from eagerflow.kernels.scalar import ScalarFormula, ScalarProgram, float_program, program_of

# These are one pass in NumPy too, but on one thread, and slow where short rows broadcast.
_BROADCASTING = ("add", "subtract", "multiply", "divide")
_BEATS_ONE_PASS_FROM = 1 << 15


def kernel_for(formula: ScalarFormula, operands: tuple[np.dtype, ...]) -> Kernel:
    """See `Backend.elementwise`."""
    dtype = operands[-1]
    is_half = dtypes.as_dtype(dtype) in dtypes.HALF
    plain = in_float32(formula, dtype, len(operands)) if is_half else formula
    is_one_pass = isinstance(plain, np.ufunc)
    if is_one_pass and formula.__name__ not in _BROADCASTING:
        return plain
    program = float_program(formula, operands)
    if program is None or not EXACT.issuperset(step.function for step in program.steps):
        return plain
    if plain is formula and not is_one_pass:
        plain = _with_typed_constants(program, dtype)
    least = _BEATS_ONE_PASS_FROM if is_one_pass else SMALL

    def kernel(*arrays: np.ndarray) -> np.ndarray:
        if arrays[0].size < least and arrays[-1].size < least:
            return plain(*arrays)
        return run_fused(formula, arrays, dtype, plain)

    # An op calls this in place of `kernel` if its first operand is small, to save a Python call.
    kernel.for_small = plain  # type: ignore[attr-defined]
    return kernel


def _with_typed_constants(program: ScalarProgram, dtype: np.dtype) -> Kernel:
    """The program as NumPy calls, written out. On small arrays, a Python number doubles a call."""
    scope: dict[str, Any] = {step.function: getattr(np, step.function) for step in program.steps}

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


@lru_cache(maxsize=1024)
def _fused(
    formula: ScalarFormula, shapes: tuple[Shape, ...], array_dtypes: tuple[np.dtype, ...]
) -> FusedKernel | None:
    program = program_of(formula, len(shapes))
    return None if program is None else fused_kernel(program, shapes, array_dtypes)


def run_fused(
    formula: ScalarFormula,
    arrays: Sequence[np.ndarray],
    dtype: np.dtype,
    plain: Kernel | None = None,
) -> np.ndarray:
    """The formula over float arrays, as `dtype`, in one pass; or `plain`, for very short rows."""
    shapes = tuple([array.shape for array in arrays])
    kernel = _fused(formula, shapes, (*[array.dtype for array in arrays], dtype))
    return (plain or formula)(*arrays) if kernel is None else kernel(*arrays)[0]
