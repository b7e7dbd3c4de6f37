"""Runs scalar formulas on arrays: through NumPy, or as one generated loop where that is faster."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from eagerflow import dtypes
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.source import NO_SCALARS, VECTORISED, as_numba_arrays, elementwise_source
from eagerflow.kernels.precision import in_float32
from eagerflow.kernels.scalar import Program, float_program, trace

# Below this size NumPy's passes stay in the cache, and a script need not load Numba.
FUSE_FROM = 1 << 13


def kernel_for(formula: Callable[..., Any], operands: tuple[np.dtype, ...]) -> Callable[..., Any]:
    """See `Backend.elementwise`."""
    dtype = operands[-1]
    plain = formula
    if dtypes.as_dtype(dtype) in dtypes.HALF:
        plain = in_float32(formula, dtype, len(operands))
    elif isinstance(formula, np.ufunc):
        return formula
    program = float_program(formula, operands, VECTORISED)
    if program is None:
        return plain

    if plain is formula:
        plain = _with_typed_constants(program, dtype)

    def kernel(*arrays: np.ndarray) -> Any:
        first = arrays[0]
        if first.size < FUSE_FROM:
            return plain(*arrays)
        for array in arrays:
            if array.shape != first.shape or not array.flags.c_contiguous:
                return plain(*arrays)
        return run_fused(formula, arrays, dtype)

    return kernel


def _with_typed_constants(program: Program, dtype: np.dtype) -> Callable[..., Any]:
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


@cache
def _loop(formula: Callable[..., Any], *array_dtypes: np.dtype) -> Callable[..., None]:
    from eagerflow.kernels.cpu.cache import compile_kernel

    return compile_kernel(elementwise_source(trace(formula, len(array_dtypes) - 1), array_dtypes))


def run_fused(
    formula: Callable[..., Any], arrays: tuple[np.ndarray, ...], dtype: np.dtype
) -> np.ndarray:
    """The formula over float arrays of one shape, as `dtype`, in one pass."""
    result = np.empty(arrays[0].shape, dtype)
    flat = [array.ravel() for array in (*arrays, result)]
    loop = _loop(formula, *[array.dtype for array in flat])
    pool.split(loop, NO_SCALARS, as_numba_arrays(flat))()
    return result
