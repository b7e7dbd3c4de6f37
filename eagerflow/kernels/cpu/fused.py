"""A `ScalarProgram` as one vector loop over arrays that broadcast."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from eagerflow.kernels import SMALL, Shape
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.compiler import Chunk, vector_kernel
from eagerflow.kernels.cpu.vector_code import Code, Pointer
from eagerflow.kernels.functions import EXACT, VECTORISED
from eagerflow.kernels.scalar import ScalarProgram

_SHORTEST_ROW = 4
# For each axis of the loop, whether an array runs along it. If not, it is broadcast.
_Pattern: TypeAlias = tuple[bool, ...]
FusedKernel: TypeAlias = Callable[..., list[np.ndarray]]


def fusable(real: np.dtype, exactly: bool = False) -> frozenset[str]:
    """See `Backend.fusable`. One call of the C library for each lane would be slower than NumPy."""
    return EXACT if exactly else VECTORISED[real]


@vector_kernel
def _map(
    code: Code, chunk: Chunk, *arrays: Pointer, program: ScalarProgram, patterns: Sequence[_Pattern]
) -> None:
    """The arrays are the program's elements, and then its results. The chunk is of axis 0."""
    sizes, count = arrays[-1].shape, program.num_elements

    def nest(axis: int, pointers: Sequence[Pointer]) -> None:
        start, stop = (chunk.start, chunk.stop) if axis == 0 else (code.as_expr(0), sizes[axis])
        pairs = [(x, pattern[axis]) for x, pattern in zip(pointers, patterns, strict=True)]
        if axis < len(sizes) - 1:
            for index in code.range(start, stop):
                nest(axis + 1, [x.row(index if runs else 0) for x, runs in pairs])
            return
        inputs = [x if runs else code.vector(x[0]) for x, runs in pairs[:count]]
        for index, lanes in code.vectors(start, stop):
            elements = [x.load(index, lanes) if isinstance(x, Pointer) else x for x in inputs]
            results = code.run_program(program, elements, {})
            for pointer, result in zip(pointers[count:], results, strict=True):
                pointer.store(index, result, lanes)

    nest(0, arrays)


def _merged(shapes: Sequence[Shape], shape: Shape) -> tuple[Shape, tuple[_Pattern, ...]]:
    """Fewer axes for the same loop, and each operand's pattern over those."""
    padded = [(1,) * (len(shape) - len(each)) + each for each in shapes]
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    sizes, columns = [], []
    for column, run in itertools.groupby(axes, lambda axis: [each[axis] != 1 for each in padded]):
        sizes.append(math.prod(shape[axis] for axis in run))
        columns.append(column)
    if not sizes:
        return (1,), ((True,),) * len(shapes)
    return tuple(sizes), tuple(zip(*columns, strict=True))


def fused_kernel(
    program: ScalarProgram,
    shapes: Sequence[Shape],
    dtypes: Sequence[np.dtype],
    reused: Sequence[int | None] = (None,),
) -> FusedKernel | None:
    """See `Backend.fused`. Shapes that do not broadcast are a `ValueError`."""
    shape = np.broadcast_shapes(*shapes)
    num_inputs, shapes = len(shapes), [*shapes, *[shape] * len(program.results)]
    sizes, patterns = _merged(shapes, shape)
    if len(sizes) > 1 and sizes[-1] < _SHORTEST_ROW and math.prod(sizes) >= SMALL:
        return None
    types = [(dtype, len(sizes)) for dtype in dtypes]
    kernel = _map.compiled(*types, program=program, patterns=patterns)
    length, step = sizes[0], pool.chunk_length(sizes[0], math.prod(sizes))
    # The call is written out: loops over the operands would double the time of a small kernel.
    arrays = [f"a{i}" for i in range(len(dtypes))]
    lines, operands = [f"def run({', '.join(arrays[:num_inputs])}):"], []
    for i, j in enumerate(reused, num_inputs):
        old = "" if j is None else f"a{j} if a{j}.flags.c_contiguous else "
        lines.append(f" a{i} = {old}np.empty({shape}, dtypes[{i}])")
    for i, pattern in enumerate(patterns):
        view = tuple([size if runs else 1 for size, runs in zip(sizes, pattern, strict=True)])
        operand = f"a{i}" if view == shapes[i] else f"a{i}.reshape({view})"
        if i < num_inputs and view[-1] > 1:  # vectors are read along memory
            operand = f"b if (b := {operand}).strides[-1] == {dtypes[i].itemsize} else b.copy()"
        operands.append(operand)
    task = f"pool.task({length}, {step})" if length > step else pool.alone(length)
    lines.append(f" kernel({task}, {', '.join(operands)})")
    lines.append(f" return [{', '.join(arrays[num_inputs:])}]")
    scope: dict[str, Any] = {"np": np, "pool": pool, "kernel": kernel, "dtypes": dtypes}
    exec("\n".join(lines), scope)
    return scope["run"]
