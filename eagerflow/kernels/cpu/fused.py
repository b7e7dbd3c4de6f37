"""A `ScalarProgram` as one vector loop over arrays that broadcast, whatever their strides."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias, cast

import numpy as np

from eagerflow.kernels import Shape
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.compiler import Chunk, vector_kernel
from eagerflow.kernels.cpu.vector_code import Code, Pointer, lanes_for
from eagerflow.kernels.expr import Expr, where
from eagerflow.kernels.functions import EXACT, VECTORISED
from eagerflow.kernels.integer_math import ON_INTEGERS
from eagerflow.kernels.scalar import ScalarProgram

FusedKernel: TypeAlias = Callable[..., list[np.ndarray]]
Strides: TypeAlias = tuple[int, ...]
# How an operand lies along the innermost axis of a loop.
_BROADCAST, _ADJACENT, _STRIDED = range(3)


def fusable(exactly: bool = False) -> frozenset[str]:
    """See `Backend.fusable`. One call of the C library for each lane would be slower than NumPy."""
    return EXACT if exactly else VECTORISED


def _on_integers(program: ScalarProgram, elements: Sequence[Expr]) -> list[Expr]:
    """Emits a program on integers, in the types of its elements. It must have no constants."""
    known: dict[str | float, Expr] = {f"x{i}": element for i, element in enumerate(elements)}
    for name, function, args, _ in program.steps:
        known[name] = ON_INTEGERS[function](*[known[arg] for arg in args])
    return [known[result] for result in program.results]


@vector_kernel
def _map(
    code: Code,
    chunk: Chunk,
    *arrays: Pointer,
    program: ScalarProgram,
    patterns: Sequence[int],
    most_lanes: int,
) -> None:
    """The arrays are the program's elements, and then its results. The chunk covers axis 0."""
    sizes, count = arrays[-1].shape, program.num_elements
    code.lanes = min(code.lanes, most_lanes)

    def row(x: Pointer, index: Expr) -> Pointer:
        return x.row(where(x.shape[0] > 1, index, 0))

    def nest(axis: int, pointers: Sequence[Pointer]) -> None:
        start, stop = (chunk.start, chunk.stop) if axis == 0 else (code.as_expr(0), sizes[axis])
        if axis < len(sizes) - 1:
            for index in code.range(start, stop):
                nest(axis + 1, [row(x, index) for x in pointers])
            return
        pairs = list(zip(pointers, patterns, strict=True))
        fixed = {x: code.vector(x[0]) for x, pattern in pairs if pattern == _BROADCAST}
        for index, lanes in code.vectors(start, stop):
            # A strided operand has a loop of one lane.
            places = [(x, index * x.strides[0] if how == _STRIDED else index) for x, how in pairs]
            elements = [fixed[x] if x in fixed else x.load(at, lanes) for x, at in places[:count]]
            if any(x.dtype.kind in "iu" for x in arrays):
                results = _on_integers(program, elements)
            else:
                results = code.run_program(program, elements, {})
            for (x, at), result in zip(places[count:], results, strict=True):
                x.store(at, result, lanes)

    nest(0, arrays)


class Layout(NamedTuple):
    """Where an array's elements are. `strides` count bytes."""

    dtype: np.dtype
    shape: Shape
    strides: Strides

    @classmethod
    def contiguous(cls, dtype: np.dtype, shape: Shape) -> Layout:
        strides = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
        return cls(dtype, shape, tuple(strides))

    def broadcast_strides(self, rank: int) -> Strides:
        own = [0 if size == 1 else step for size, step in zip(*self[1:], strict=True)]
        return (0,) * (rank - len(own)) + tuple(own)


def merged_axes(shape: Shape, layouts: Sequence[Layout]) -> tuple[Shape, list[Strides]]:
    """The fewest axes for a loop over `shape`, and each array's strides along those."""
    sizes: list[int] = []
    columns: list[Strides] = []
    strides = [layout.broadcast_strides(len(shape)) for layout in layouts]
    for size, *column in zip(shape, *strides, strict=True):
        if size != 1 and columns and columns[-1] == tuple([step * size for step in column]):
            sizes[-1], columns[-1] = sizes[-1] * size, tuple(column)
        elif size != 1:
            sizes.append(size)
            columns.append(tuple(column))
    if not sizes:
        return (1,), [(layout.dtype.itemsize,) for layout in layouts]
    return tuple(sizes), list(zip(*columns, strict=True))


def _call(program: ScalarProgram, layouts: Sequence[Layout], scope: dict[str, object]) -> str:
    """The source of a call of the kernel on the arrays `a0, a1, ...`, which it puts in `scope`.

    It is written out because loops over the operands would double the time of a small kernel.
    """
    sizes, strides = merged_axes(layouts[-1].shape, layouts)
    is_exact = EXACT.issuperset(step.function for step in program.steps)
    operands, patterns = [], []
    for i, (layout, steps) in enumerate(zip(layouts, strides, strict=True)):
        operand = f"a{i}"
        if any(size > 1 and not step for size, step in zip(*layout[1:], strict=True)):
            operand += f"[{', '.join(':' if step else ':1' for step in layout.strides)}]"
        view = tuple([size if step else 1 for size, step in zip(sizes, steps, strict=True)])
        if view != layout.shape:
            operand += f".reshape({view})"
        pattern = {0: _BROADCAST, layout.dtype.itemsize: _ADJACENT}.get(steps[-1], _STRIDED)
        if pattern == _STRIDED and not is_exact:  # a copy costs less than scalar math
            operand, pattern = f"{operand}.copy()", _ADJACENT
        operands.append(operand)
        patterns.append(pattern)
    most_lanes = lanes_for(sizes[-1] if len(sizes) > 1 else math.inf, may_be_scalar=is_exact)
    scope["kernel"] = _map.compiled(
        *[(layout.dtype, len(sizes)) for layout in layouts],
        program=program,
        patterns=tuple(patterns),
        most_lanes=1 if _STRIDED in patterns else most_lanes,
    )
    cost = math.prod(sizes) if is_exact else 4 * math.prod(sizes)
    length, step = sizes[0], pool.chunk_length(sizes[0], cost)
    task = f"pool.task({length}, {step})" if length > step else pool.alone(length)
    return f"kernel({task}, {', '.join(operands)})"


def _defined(count: int, lines: list[str], scope: dict[str, object]) -> FusedKernel:
    header = f"def run({', '.join(f'a{i}' for i in range(count))}):"
    exec("\n ".join([header, *lines]), scope)
    return cast(FusedKernel, scope["run"])


def loop_for(program: ScalarProgram, *layouts: Layout) -> FusedKernel:
    """A function of the program's elements and results, which fills the results."""
    scope: dict[str, object] = {"pool": pool}
    line = "pass" if 0 in layouts[-1].shape else _call(program, layouts, scope)
    return _defined(len(layouts), [line], scope)


def loop_for_any_layout(program: ScalarProgram) -> Callable[..., None]:
    """`loop_for` for arrays of any layout, at the cost of a lookup in each call."""

    @lru_cache(maxsize=512)
    def planned(*layouts: tuple[np.dtype, Shape, Strides]) -> FusedKernel:
        return loop_for(program, *[Layout(*each) for each in layouts])

    def run(*arrays: np.ndarray) -> None:
        planned(*[(x.dtype, x.shape, x.strides) for x in arrays])(*arrays)

    return run


def fused_kernel(
    program: ScalarProgram,
    shapes: Sequence[Shape],
    dtypes: Sequence[np.dtype],
    reused: Sequence[int | None] = (None,),
) -> FusedKernel:
    """See `Backend.fused`. Shapes that do not broadcast are a `ValueError`."""
    shape, count = np.broadcast_shapes(*shapes), len(shapes)
    layouts = list(map(Layout.contiguous, dtypes, [*shapes, *[shape] * len(reused)]))
    scope = {"np": np, "pool": pool, "dtypes": dtypes, "strided": loop_for_any_layout(program)}
    arrays, lines = [f"a{i}" for i in range(len(dtypes))], []
    for i, j in enumerate(reused, count):
        old = "" if j is None else f"a{j} if a{j}.flags.c_contiguous else "
        lines.append(f"a{i} = {old}np.empty({shape}, dtypes[{i}], like=a0)")
    is_plain = [f"a{i}.flags.c_contiguous" for i in range(count) if math.prod(shapes[i]) > 1]
    if 0 not in shape:
        lines.append(f"if {' and '.join(is_plain) or True}: {_call(program, layouts, scope)}")
        lines.append(f"else: strided({', '.join(arrays)})")
    return _defined(count, [*lines, f"return [{', '.join(arrays[count:])}]"], scope)
