"""A `ScalarProgram` as one vector loop over arrays that broadcast."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eagerflow.kernels import SMALL, Shape
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.source import VECTORISED
from eagerflow.kernels.cpu.vectorised import compiled
from eagerflow.kernels.scalar import ScalarProgram

_SHORTEST_ROW = 4


def functions_for(real: np.dtype) -> frozenset[str]:
    """What a loop can compute. All but exp and tanh, within 3 ulp, round exactly as NumPy does."""
    return frozenset(VECTORISED).union(("exp", "tanh") if real == np.float32 else ())


def write_loop(
    code: Any,
    program: ScalarProgram,
    patterns: tuple[str, ...],
    piece: Any,
    step: Any,
    *arrays: Any,
) -> None:
    """Over a piece of the first axis. A pattern has "-" for each axis that is broadcast."""
    sizes = arrays[-1].shape
    start, stop = piece * step, np.minimum((piece + 1) * step, sizes[0])

    def nest(axis: int, pointers: Sequence[Any]) -> None:
        low, high = (start, stop) if axis == 0 else (0, sizes[axis])
        if axis == len(sizes) - 1:
            return row(pointers, low, high)
        for index in code.range(low, high):
            moves = [pattern[axis] != "-" for pattern in patterns]
            pairs = zip(pointers, moves, strict=True)
            nest(axis + 1, [p + index * p.strides[axis] if move else p for p, move in pairs])

    def row(pointers: Sequence[Any], low: Any, high: Any) -> None:
        inputs = list(zip(pointers[: program.num_elements], patterns, strict=False))
        fixed = [pointer[0] if pattern[-1] == "-" else None for pointer, pattern in inputs]
        for index, count in code.vectors(high, low):
            values: dict[Any, Any] = {
                f"x{i}": pointer.load(index, count) if fixed[i] is None else fixed[i]
                for i, (pointer, _) in enumerate(inputs)
            }
            for name, function, args, _ in program.steps:
                values[name] = code.apply(function, *[values.get(arg, arg) for arg in args])
            for pointer, result in zip(pointers[len(inputs) :], program.results, strict=True):
                pointer.store(index, values.get(result, result), count)

    nest(0, arrays)


def _merged(shapes: Sequence[Shape], shape: Shape) -> tuple[Shape, list[str]]:
    """Fewer axes for the same loop, and each operand's pattern over those."""
    padded = [(1,) * (len(shape) - len(each)) + each for each in shapes]
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    runs = itertools.groupby(axes, lambda axis: ["-x"[each[axis] != 1] for each in padded])
    groups = [(marks, math.prod(shape[axis] for axis in run)) for marks, run in runs]
    groups = groups or [(["x"] * len(shapes), 1)]
    patterns = ["".join(marks[i] for marks, _ in groups) for i in range(len(shapes))]
    return tuple([size for _, size in groups]), patterns


def loop_for(
    program: ScalarProgram,
    shapes: Sequence[Shape],
    dtypes: Sequence[np.dtype],
    reused: Sequence[int | None] = (None,),
) -> Callable[..., list[np.ndarray]] | None:
    """See `Backend.fused`. Shapes that do not broadcast are a `ValueError`."""
    shape = np.broadcast_shapes(*shapes)
    sizes, patterns = _merged([*shapes, *[shape] * len(program.results)], shape)
    if len(sizes) > 1 and sizes[-1] < _SHORTEST_ROW and math.prod(sizes) >= SMALL:
        return None
    views = [
        tuple([1 if mark == "-" else size for mark, size in zip(each, sizes, strict=True)])
        for each in patterns
    ]
    names = [dtype.name for dtype in dtypes]
    parameters = " ".join(["shared int", *[f"{name}:{len(sizes)}" for name in names]])
    real = "float64" if "float64" in names else "float32"
    kernel = compiled(write_loop, real, parameters, program, tuple(patterns))
    count, step = pool.shares(sizes[0], math.prod(sizes))
    # Written out, because loops over the operands would take longer than a small kernel.
    scope = {"np": np, "kernel": kernel, "board": pool.board, "dtypes": dtypes}
    arrays = [f"a{i}" for i in range(len(dtypes))]
    lines = [f"def run({', '.join(arrays[: len(shapes)])}):"]
    for i, j in enumerate(reused, len(shapes)):
        old = "" if j is None else f"a{j} if a{j}.flags.c_contiguous else "
        lines.append(f" a{i} = {old}np.empty({shape}, dtypes[{i}])")
    for i, (view, dtype) in enumerate(zip(views, dtypes, strict=True)):
        lines.append(
            f" b{i} = a{i}" + f".reshape({view})" * (view != (*shapes, *[shape] * len(reused))[i])
        )
        if view[-1] > 1 and i < len(shapes):  # vectors are read along memory
            lines.append(f" if b{i}.strides[-1] != {dtype.itemsize}: b{i} = b{i}.copy()")
        lines += [f" b{i} = b{i}.view(np.uint16)"] * (dtype.itemsize == 2)
    operands = ", ".join(f"b{i}" for i in range(len(dtypes)))
    lines.append(f" kernel(board({count}), {count}, {step}, {operands})")
    exec("\n".join([*lines, f" return [{', '.join(arrays[len(shapes) :])}]"]), scope)
    return scope["run"]  # type: ignore[return-value]
