"""Runs scalar formulas on arrays: through NumPy, or as one generated loop where that is faster."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from eagerflow import dtypes
from eagerflow.kernels import SMALL, with_shortcut
from eagerflow.kernels.cpu import loops
from eagerflow.kernels.cpu.source import VECTORISED
from eagerflow.kernels.precision import in_float32
from eagerflow.kernels.scalar import ScalarProgram, float_program, program_of

# These are one pass in NumPy too, but on one thread, and slow where short rows broadcast.
_BROADCASTING = ("add", "subtract", "multiply", "divide")
_BEATS_ONE_PASS_FROM = 1 << 15


def kernel_for(formula: Callable[..., Any], operands: tuple[np.dtype, ...]) -> Callable[..., Any]:
    """See `Backend.elementwise`."""
    dtype = operands[-1]
    is_half = dtypes.as_dtype(dtype) in dtypes.HALF
    plain = in_float32(formula, dtype, len(operands)) if is_half else formula
    is_one_pass = isinstance(plain, np.ufunc)
    if is_one_pass and formula.__name__ not in _BROADCASTING:
        return plain
    program = float_program(formula, operands, VECTORISED)
    if program is None:
        return plain
    if plain is formula and not is_one_pass:
        plain = _with_typed_constants(program, dtype)
    least = _BEATS_ONE_PASS_FROM if is_one_pass else SMALL

    def kernel(*arrays: np.ndarray) -> Any:
        if arrays[0].size < least > arrays[-1].size:
            return plain(*arrays)
        return run_fused(formula, arrays, dtype, plain)

    return with_shortcut(kernel, plain)


def _with_typed_constants(program: ScalarProgram, dtype: np.dtype) -> Callable[..., Any]:
    """The program as NumPy calls. On small arrays, a Python number would double their time."""
    names: dict[str, Any] = {}

    def name(arg: str | float) -> str:
        if isinstance(arg, float):
            names[constant := f"c{len(names)}"] = np.array(arg, dtype)
            return constant
        return arg

    lines = [f"def formula({', '.join(f'x{i}' for i in range(program.num_elements))}):"]
    for step in program.steps:
        names[step.function] = getattr(np, step.function)
        lines.append(f" {step.name} = {step.function}({', '.join(map(name, step.args))})")
    exec("\n".join([*lines, f" return {program.results[0]}"]), names)
    return names["formula"]


@lru_cache(maxsize=1024)
def _loop(formula: Callable[..., Any], shapes: Any, array_dtypes: Any) -> Any:
    program = program_of(formula, len(shapes))
    return program and loops.loop_for(program, shapes, array_dtypes)


def run_fused(
    formula: Callable[..., Any], arrays: Sequence[np.ndarray], dtype: np.dtype, plain: Any = None
) -> np.ndarray:
    """The formula over float arrays, as `dtype`, in one pass; or `plain`, for very short rows."""
    shapes = tuple([array.shape for array in arrays])
    loop = _loop(formula, shapes, (*[array.dtype for array in arrays], dtype))
    return (plain or formula)(*arrays) if loop is None else loop(*arrays)[0]
