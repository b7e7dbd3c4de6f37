"""Explains a constant that differs between recordings: a shape, zeros, a range or a causal mask."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from eagerflow.export.graphs import FLOAT64, INT64, Value
from eagerflow.export.limits import MOST_NUMBERS
from eagerflow.export.sizes import Numbers, Sizes

_Arrays: TypeAlias = Sequence[np.ndarray]  # one for each recording


def explain(sizes: Sizes, arrays: _Arrays) -> Value | None:
    """Nodes that compute each recording's array from its sizes, or None if no pattern fits."""
    g, first = sizes.g, arrays[0]
    if first.size <= MOST_NUMBERS and all(x.shape == first.shape for x in arrays):
        flat = sizes.explain_all(columns_of(arrays), first.dtype)
        return flat if flat is None or first.ndim == 1 else g.reshape(flat, first.shape)
    # A pattern lies along one or two axes, and is repeated along the others.
    repeated = [axis for axis in range(first.ndim) if all(_repeats(x, axis) for x in arrays)]
    shape = sizes.explain_all(list(zip(*[x.shape for x in arrays], strict=True)))
    key = tuple([0 if axis in repeated else slice(None) for axis in range(first.ndim)])
    rank = first.ndim - len(repeated)
    cores = [x[key] if x.size else np.empty((0,) * max(rank, 1), x.dtype) for x in arrays]
    if shape is None or rank > 2:
        return None
    positions = [
        g.range(g.op("Gather", shape, g.constant(axis, INT64)))
        for axis in range(first.ndim)
        if axis not in repeated
    ]
    if rank == 0:
        core = sizes.explain(_firsts(cores), first.dtype)
    elif rank == 1:
        core = _progression(sizes, cores, *positions) or _mirrored(sizes, cores, *positions)
    else:
        core = _triangle(sizes, cores, *positions)
    if core is None:
        return None
    return g.op("Expand", g.op("Unsqueeze", core, repeated) if rank and repeated else core, shape)


def columns_of(arrays: _Arrays) -> list[Numbers]:
    """For arrays of one shape: for each position, the values that they have there."""
    return list(zip(*[x.ravel().tolist() for x in arrays], strict=True))


def _repeats(x: np.ndarray, axis: int) -> bool:
    return not x.size or bool((x == x.take([0], axis)).all())


def _firsts(arrays: _Arrays) -> Numbers:
    return [x.item(0) if x.size else None for x in arrays]


def _progression(sizes: Sizes, vectors: _Arrays, positions: Value) -> Value | None:
    """`start + step * positions`, if each vector is evenly spaced."""
    dtype = vectors[0].dtype
    is_float = dtype.kind == "f"
    steps: list[float | None] = []
    for vector in vectors:
        if len(vector) < 2:
            steps.append(None)
            continue
        first, last, gaps = vector.item(0), vector.item(-1), len(vector) - 1
        step = (last - first) / gaps if is_float else (last - first) // gaps
        tolerance = 4 * float(np.finfo(dtype).eps) * max(abs(first), abs(last)) if is_float else 0
        if (
            not np.isfinite(step)
            or abs(first + step * np.arange(gaps + 1) - vector).max() > tolerance
        ):
            return None
        steps.append(step)
    start, stride = (
        sizes.explain(x, dtype if is_float else INT64) for x in (_firsts(vectors), steps)
    )
    if start is None or stride is None:
        return None
    wide = FLOAT64 if is_float else INT64
    return (positions.cast(wide) * stride.cast(wide) + start.cast(wide)).cast(dtype)


def _mirrored(sizes: Sizes, vectors: _Arrays, positions: Value) -> Value | None:
    """The indices with which `pad` mirrors an axis: `beyond` is 0 for REFLECT, 1 for SYMMETRIC."""
    if vectors[0].dtype.kind != "i" or not all(x.size for x in vectors):
        return None
    lasts = [int(x.max()) for x in vectors]
    for beyond in 0, 1:
        befores = [int(x[0]) + (beyond if x[0] or x[:2].tolist() == [0, 0] else 0) for x in vectors]
        for vector, before, last in zip(vectors, befores, lasts, strict=True):
            i = np.arange(len(vector)) - before
            i = np.minimum(np.maximum(i, -beyond - i), 2 * last + beyond - i)
            if (i != vector).any():
                break
        else:
            start, end = sizes.explain(befores, INT64), sizes.explain(lasts, INT64)
            if start is not None and end is not None:
                g, place = sizes.g, positions - start
                left = g.op("Max", place, -beyond - place)
                return g.op("Min", left, end * 2 + beyond - place).cast(vectors[0].dtype)
    return None


def _triangle(sizes: Sizes, matrices: _Arrays, rows: Value, columns: Value) -> Value | None:
    """One number on a diagonal, or on it and below it, and another elsewhere."""
    g, largest = sizes.g, max(matrices, key=np.size)
    outside = largest[0, -1]
    inside = largest[largest != outside][:1]
    for op_type, holds in ("LessOrEqual", np.less_equal), ("Equal", np.equal):
        # The diagonal starts in the first corner or ends in the last, or lies just below that one.
        for from_end, shift in (0, 0), (0, -1), (1, 0), (1, -1):
            offsets = [from_end * (x.shape[1] - x.shape[0]) + shift for x in matrices]
            if all(
                (np.where(holds(_diagonals(x), offset), inside, outside) == x).all()
                for x, offset in zip(matrices, offsets, strict=True)
            ):
                diagonal = sizes.explain(offsets, INT64)
                if diagonal is not None:
                    is_inside = g.op(op_type, columns - g.op("Unsqueeze", rows, [1]), diagonal)
                    return is_inside.where(g.constant(inside), g.constant(outside))
    return None


def _diagonals(matrix: np.ndarray) -> np.ndarray:
    """For each element, the number of its diagonal."""
    return np.arange(matrix.shape[1]) - np.arange(matrix.shape[0])[:, None]
