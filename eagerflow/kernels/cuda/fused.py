"""Runs update rules and elementwise formulas as generated CUDA kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

import cupy
import numpy as np

from eagerflow import dtypes
from eagerflow.kernels import Array, Kernel, Prepare, Write
from eagerflow.kernels.cuda.launch import prepare_launch
from eagerflow.kernels.cuda.source import elementwise_source, update_source
from eagerflow.kernels.precision import in_float32
from eagerflow.kernels.rule import Loop, Rule
from eagerflow.kernels.scalar import ScalarFormula, ScalarProgram, float_program


@lru_cache(maxsize=1024)
def updater(rule: Rule, loop: Loop, array_dtypes: tuple[np.dtype, ...]) -> Prepare:
    """See `Backend.updater`."""
    source = update_source(rule.program, array_dtypes, loop)

    def prepare(scalars: Array, states: list[Array], grad: Array, indices: Array) -> Write:
        if loop is Loop.DENSE:
            return prepare_launch(source, grad.size, scalars, *states, grad)
        order = cupy.argsort(indices, kind="stable").astype(np.int64, copy=False)
        rows, width = indices.take(order).astype(np.int64, copy=False), math.prod(grad.shape[1:])
        size = states[0].size if loop is Loop.ALL_ROWS else grad.size
        return prepare_launch(source, size, scalars, width, len(rows), rows, order, *states, grad)

    return prepare


def elementwise(formula: ScalarFormula, operands: tuple[np.dtype, ...]) -> Kernel:
    """See `Backend.elementwise`."""
    dtype, plain = operands[-1], formula
    if dtypes.as_dtype(dtype) in dtypes.HALF:
        plain = in_float32(formula, dtype, len(operands))
    elif isinstance(formula, np.ufunc):
        return formula  # NumPy hands it to CuPy
    program = float_program(formula, operands)
    if program is None:
        return plain
    run = program_kernel(program, (*operands, dtype), [None])
    return lambda *arrays: run(*arrays)[0]


def program_kernel(
    program: ScalarProgram, array_dtypes: Sequence[np.dtype], reused: Sequence[int | None]
) -> Kernel:
    """See `Backend.fused`."""
    source = elementwise_source(program, array_dtypes)
    outputs = list(zip(reused, array_dtypes[program.num_elements :], strict=True))

    def kernel(*arrays: Array) -> list[Array]:
        shape = np.broadcast_shapes(*[array.shape for array in arrays])
        results = [
            cupy.empty(shape, dtype) if i is None or not arrays[i].flags.c_contiguous else arrays[i]
            for i, dtype in outputs
        ]
        arrays = tuple([x if x.shape == shape else cupy.broadcast_to(x, shape) for x in arrays])
        prepare_launch(source, results[0].size, *arrays, *results)()
        return results

    return kernel
