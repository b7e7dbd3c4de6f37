"""The ONNX rules for ops that move elements: shapes, slices, gathers and scatters."""

from __future__ import annotations

import copy
import functools
import math
import operator
from collections.abc import Sequence

import numpy as np

from eagerflow.array.dynamic_slicing import Index, Key
from eagerflow.export.graphs import INT32, INT64, LARGEST_INDEX, Builder, Rule, Value, widened
from eagerflow.kernels import Shape
from eagerflow.nest import Structure

_WHOLE = slice(None)


def _reshape(g: Builder, x: Value, shape: Shape) -> Value:
    """It takes the recorded result's shape, in which any -1 of `shape` has been worked out."""
    return g.reshape(x, g.results[0].shape)


def _expand(g: Builder, x: Value, shape: Shape) -> Value:
    return g.op("Expand", x, shape)


def _spelt_out(key: Key, rank: int) -> list[int | slice | Index | None]:
    """The key with a part for each axis, and no `...`."""
    spare = rank - sum(part is not None and part is not ... for part in key)
    parts: list[int | slice | Index | None] = []
    for part in key if ... in key else (*key, ...):
        parts += [_WHOLE] * spare if part is ... else [part]
    return parts


def _bounds(part: slice) -> tuple[int, int, int]:
    step = 1 if part.step is None else part.step
    first, last = (0, LARGEST_INDEX) if step > 0 else (-1, -LARGEST_INDEX)
    return (
        first if part.start is None else part.start,
        last if part.stop is None else part.stop,
        step,
    )


def _reversed(g: Builder, x: Value, axis: int) -> Value:
    result = g.op("Slice", x, [-1], [-LARGEST_INDEX], [axis], [-1])
    result.recorded_shape = x.recorded_shape
    return result


def _sliced(g: Builder, x: Value, key: Key, indices: Sequence[Value] = ()) -> Value:
    parts = _spelt_out(key, x.rank)
    by_axis = list(enumerate(part for part in parts if part is not None))
    cuts = {}
    for axis, part in by_axis:
        if not isinstance(part, slice) or part == _WHOLE:
            continue
        if part.start is not None and (part.step or 1) < 0:
            # From a start before the first element ONNX would give that element, and Python none.
            x = _reversed(g, x, axis)
            part = slice(-1 - part.start, None if part.stop is None else -1 - part.stop, -part.step)
        cuts[axis] = _bounds(part)
    if cuts:
        starts, stops, steps = zip(*cuts.values(), strict=True)
        x = g.op("Slice", x, starts, stops, list(cuts), steps)
    given = list(indices)
    for axis, part in reversed(by_axis):
        if not isinstance(part, slice):
            index = given.pop().cast(INT64) if part is Index.GIVEN else g.constant(part, INT64)
            x = g.op("Gather", x, index, axis=axis)
    kept = [part for part in parts if part is None or isinstance(part, slice)]
    new_axes = [axis for axis, part in enumerate(kept) if part is None]
    return g.op("Unsqueeze", x, new_axes) if new_axes else x


def _positions(g: Builder, shape: Shape) -> Value:
    """The position of each element in the flattened array."""
    return g.reshape(g.range(math.prod(shape)), shape)


def _with_slice(
    g: Builder, x: Value, values: Value, key: Key, indices: Sequence[Value], reduction: str
) -> Value:
    """`x`, which has the shape of the op's result, with `values` at a slice."""
    shape = g.results[0].shape
    places = g.op("Reshape", _sliced(g, _positions(g, shape), key, indices), [-1])
    flat, values = g.op("Reshape", x, [-1]), g.op("Reshape", values, [-1])
    return g.reshape(g.op("ScatterElements", flat, places, values, reduction=reduction), shape)


def _changing_slice(reduction: str) -> Rule:
    return lambda g, x, values, *args: _with_slice(g, x, values, args[-1], args[:-1], reduction)


def _placed_in_zeros(g: Builder, x: Value, key: Key, shape: Shape) -> Value:
    parts = _spelt_out(key, len(shape))
    block = [part for part in parts if isinstance(part, slice) and part.step in (None, 1)]
    if not block or len(block) < len(parts):
        return _with_slice(g, g.full(shape, 0, x.dtype), x, key, (), "none")
    before = [part.indices(size)[0] for part, size in zip(block, shape, strict=True)]
    after = [size - start - own for size, start, own in zip(shape, before, x.shape, strict=True)]
    return g.op("Pad", x, before + after)


def _sum_of_slices(g: Builder, *args: Structure) -> Value:
    *parts, keys, shape = args
    terms = [_placed_in_zeros(g, x, key, shape) for x, key in zip(parts, keys, strict=True)]
    return functools.reduce(operator.add, terms)


def _stack(g: Builder, *args: Structure) -> Value:
    *parts, axis = args
    return g.op("Concat", *[g.op("Unsqueeze", x, [axis]) for x in parts], axis=axis)


def _unstack(g: Builder, x: Value, axis: int) -> list[Value]:
    return [g.op("Gather", x, g.constant(i, INT64), axis=axis) for i in range(x.shape[axis])]


def _split(g: Builder, x: Value, sizes: Sequence[int], axis: int) -> list[Value]:
    return g.node("Split", [x, g.constant(sizes, INT64)], [x.dtype] * len(sizes), {"axis": axis})


def _gather(g: Builder, x: Value, indices: Value, axis: int, batch_dims: int) -> Value:
    if not batch_dims:
        return g.op("Gather", x, indices.cast(widened(indices.dtype)), axis=axis)
    # GatherND indexes the axis just after the batch axes, so `axis` is moved there first.
    batch, between = range(batch_dims), range(batch_dims, axis)
    moved = g.transpose(x, [*batch, axis, *between, *range(axis + 1, x.rank)])
    vectors = g.op("Unsqueeze", indices.cast(INT64), [-1])
    picked = g.op("GatherND", moved, vectors, batch_dims=batch_dims)
    start, stop = indices.rank, indices.rank + len(between)
    rest = range(stop, x.rank + indices.rank - batch_dims - 1)
    return g.transpose(picked, [*batch, *range(start, stop), *range(batch_dims, start), *rest])


def _scattered_rows(g: Builder, rows: Value, ids: Value, updates: Value, reduction: str) -> Value:
    """Combines `updates` into the rows `ids`. Unlike ScatterND, this is safe for repeated ids."""
    shape = g.op("Concat", g.op("Size", ids, dtype=INT64) * [1], g.size_of(rows, 1), axis=0)
    places = g.op("Expand", g.op("Reshape", ids, [-1, 1]), shape)
    updates = g.op("Reshape", updates, shape, allowzero=1)
    return g.op("ScatterElements", rows, places, updates, reduction=reduction)


def _scatter(g: Builder, x: Value, updates: Value, indices: Value, reduction: str) -> Value:
    shape, depth = g.results[0].shape, indices.shape[-1]
    ids = g.op("GatherND", _positions(g, shape[:depth]), indices.cast(INT64))
    rows = g.reshape(x, (math.prod(shape[:depth]), math.prod(shape[depth:])))
    return g.reshape(_scattered_rows(g, rows, ids, updates, reduction), shape)


def _scatter_nd(g: Builder, updates: Value, indices: Value, shape: Shape) -> Value:
    return _scatter(g, g.full(shape, 0, updates.dtype), updates, indices, "add")


def _gather_gradient(
    g: Builder, values: Value, indices: Value, shape: Shape, axis: int, batch_dims: int
) -> Value:
    places = _gather(g, _positions(g, shape), indices, axis, batch_dims)
    zeros = g.full((math.prod(shape), 1), 0, values.dtype)
    return g.reshape(_scattered_rows(g, zeros, places, values, "add"), shape)


def _segments(reduction: str) -> Rule:
    def rule(g: Builder, data: Value, ids: Value, count: int) -> Value:
        limits = np.finfo(data.dtype) if data.dtype.kind == "f" else np.iinfo(data.dtype)
        start = {"add": 0, "mul": 1, "max": limits.min, "min": limits.max}[reduction]
        # A row with a negative id is dropped: it goes to an extra first row, which is then cut off.
        rows = g.full((count + 1, math.prod(data.shape[1:])), start, data.dtype)
        rows = _scattered_rows(g, rows, g.op("Max", ids.cast(INT64) + 1, 0), data, reduction)
        return g.reshape(g.op("Slice", rows, [1], [LARGEST_INDEX]), g.results[0].shape)

    return rule


def _sparse_product(
    g: Builder, values: Value, dense: Value, indices: Value, *args: Structure
) -> Value:
    """Each entry adds its multiple of a row of `dense` to a row of the result."""
    row_axis = args[-1]
    rows, columns = (_sliced(g, indices, (..., axis)) for axis in (row_axis, 1 - row_axis))
    terms = g.op("Gather", dense, columns) * g.op("Unsqueeze", values, [1])
    return _scattered_rows(g, g.full(g.results[0].shape, 0, dense.dtype), rows, terms, "add")


def one_hot(g: Builder, indices: Value, depth: int, axis: int, dtype: np.dtype) -> Value:
    classes = g.reshape(g.range(depth), (depth, *[1] * (indices.rank - axis)))
    return g.op("Unsqueeze", indices.cast(INT64), [axis]).equals(classes).cast(dtype)


def _argsort(g: Builder, x: Value, count: int, descending: bool) -> Value:
    inputs = x.cast(widened(x.dtype)), g.constant([count], INT64)
    _, places = g.node("TopK", inputs, [inputs[0].dtype, INT64], {"largest": int(descending)})
    return places.cast(INT32)


def _search(g: Builder, sequences: Value, values: Value, side: str) -> Value:
    pairs = g.op("Unsqueeze", sequences, [-2]), g.op("Unsqueeze", values, [-1])
    is_before = g.op("Less" if side == "left" else "LessOrEqual", *pairs)
    return g.op("ReduceSum", is_before.cast(INT64), [values.rank], keepdims=0)


def _diagonal_places(g: Builder, length: int, offset: int, columns: int) -> Value:
    first = g.constant(max(-offset, 0) * columns + max(offset, 0), INT64)
    return g.range(length) * (columns + 1) + first


def _diagonal_part(g: Builder, x: Value, offset: int) -> Value:
    *batch, rows, columns = x.shape
    places = _diagonal_places(g, g.results[0].shape[-1], offset, columns)
    return g.op("Gather", g.reshape(x, (*batch, rows * columns)), places, axis=len(batch))


def _on_diagonal(g: Builder, x: Value, offset: int, shape: Shape) -> Value:
    rows, columns = shape[-2:]
    places = g.op("Expand", _diagonal_places(g, x.shape[-1], offset, columns), x.shape)
    zeros = g.full((*x.shape[:-1], rows * columns), 0, x.dtype)
    return g.reshape(g.op("ScatterElements", zeros, places, x, axis=-1), g.results[0].shape)


RULES: dict[str, Rule] = {
    # A variable's handle stands for its value.
    "ReadVariableOp": lambda g, handle: copy.copy(handle),
    "ResourceGather": _gather,
    "ResourceStridedSlice": _sliced,
    "Reshape": _reshape,
    "ExpandDims": _reshape,
    "Squeeze": _reshape,
    "BroadcastTo": _expand,
    "Fill": _expand,
    "Transpose": Builder.transpose,
    "StridedSlice": _sliced,
    "StridedSliceGrad": _placed_in_zeros,
    "SumOfSlices": _sum_of_slices,
    "SliceAt": lambda g, x, *args: _sliced(g, x, args[-1], args[:-1]),
    "SetSliceAt": _changing_slice("none"),
    "AddSliceAt": _changing_slice("add"),
    "ConcatV2": lambda g, *args: g.op("Concat", *args[:-1], axis=args[-1]),
    "Pack": _stack,
    "Unpack": _unstack,
    "SplitV": _split,
    "GatherV2": _gather,
    "GatherV2Grad": _gather_gradient,
    "GatherNd": lambda g, x, indices: g.op("GatherND", x, indices.cast(INT64)),
    "ScatterNd": _scatter_nd,
    "TensorScatterUpdate": functools.partial(_scatter, reduction="none"),
    "TensorScatterAdd": functools.partial(_scatter, reduction="add"),
    "TensorScatterSub": lambda g, x, updates, indices: _scatter(g, x, -updates, indices, "add"),
    "TensorScatterMax": functools.partial(_scatter, reduction="max"),
    "TensorScatterMin": functools.partial(_scatter, reduction="min"),
    "UnsortedSegmentSum": _segments("add"),
    "UnsortedSegmentProd": _segments("mul"),
    "UnsortedSegmentMax": _segments("max"),
    "UnsortedSegmentMin": _segments("min"),
    "SparseTensorDenseMatMul": _sparse_product,
    "OneHot": one_hot,
    "ArgSort": _argsort,
    "SearchSorted": _search,
    "MatrixDiagPartV3": _diagonal_part,
    "MatrixDiagV3": _on_diagonal,
}
