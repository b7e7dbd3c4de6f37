"""Ops that rearrange the axes of one tensor. They share its memory where they can."""

from __future__ import annotations

import math

import numpy as np

from eagerflow import errors
from eagerflow.array.casting import conj
from eagerflow.core.conversion import as_axis, as_ints, as_tensor
from eagerflow.core.derivatives import keep_shape, passthrough
from eagerflow.core.op import Kernels, Op
from eagerflow.core.tensor import AxesLike, Tensor, TensorLike
from eagerflow.dtypes import ANY
from eagerflow.kernels import Array, Axes, Shape
from eagerflow.kernels.cpu import copies

_ON_HOST = (np.ndarray, np.generic)
_SMALL = 4096  # elements that are quicker to copy than to view with zero strides


def _with_all_sizes(x: Tensor, shape: Shape) -> Shape:
    """Checks a shape that has a negative size. For an empty tensor, it also resolves the -1."""
    if min(shape) < -1:
        raise errors.InvalidArgumentError(f"Reshape({x._describe()}): {list(shape)} is no shape.")
    if (known := -math.prod(shape)) > 0 and x._array.size % known:
        raise errors.InvalidArgumentError(
            f"Reshape({x._describe()}): {list(shape)} needs a multiple of {known} values."
        )
    if x._array.size or 0 not in shape or shape.count(-1) > 1:
        return shape
    known = math.prod([size for size in shape if size > 0])
    missing = math.prod([size for size in x._array.shape if size]) // known
    return tuple([missing if size == -1 else size for size in shape])


def repeat_to(x: Array, shape: Shape) -> Array:
    """`x` broadcast to `shape`: a copy if that is small, and otherwise a view."""
    if x.ndim > len(shape):
        raise ValueError(f"cannot broadcast to the lower rank of {list(shape)}")
    if math.prod(shape) > _SMALL or not isinstance(x, _ON_HOST):
        return np.broadcast_to(x, shape)
    result = np.empty(shape, x.dtype)
    result[...] = x
    return result


def _reshape(x: Array, shape: Shape) -> Array:
    return x.reshape(shape)


def _reshaping(op_name: str) -> Op[Tensor, Shape]:
    return Op(
        op_name,
        _reshape,
        [ANY],
        [lambda g, source_shape, shape: RESHAPE.run((g,), (source_shape,))],
        keep_shape,
        attrs=("shape",),
        fast=Kernels(cpu=copies.reshape, cpu_small=_reshape),
        is_view=True,
        linear=True,
    )


RESHAPE: Op[Tensor, Shape] = _reshaping("Reshape")
EXPAND_DIMS = _reshaping("ExpandDims")
SQUEEZE = _reshaping("Squeeze")
BROADCAST_TO: Op[Tensor, Shape] = Op(
    "BroadcastTo",
    repeat_to,
    [ANY],
    [passthrough],
    linear=True,
    broadcasts=True,
    attrs=("shape",),
    is_view=True,
)
TRANSPOSE: Op[Tensor, Axes] = Op(
    "Transpose",
    lambda x, perm: x.transpose(perm),
    [ANY],
    [lambda g, perm: transpose(g, [perm.index(axis) for axis in range(len(perm))])],
    linear=True,
    attrs=("perm",),
)


def reshape(tensor: TensorLike, shape: TensorLike, name: str | None = None) -> Tensor:
    """The same elements, in the same order, in another shape. One size may be -1."""
    x, dims = as_tensor(tensor), as_ints(shape)
    return RESHAPE.run((x,), (_with_all_sizes(x, dims) if dims and min(dims) < 0 else dims,))


def expand_dims(input: TensorLike, axis: TensorLike, name: str | None = None) -> Tensor:
    """`input` with a new axis of size 1."""
    x = as_tensor(input)
    shape = x._array.shape
    position = as_axis(axis, len(shape) + 1, "ExpandDims")
    return EXPAND_DIMS.run((x,), ((*shape[:position], 1, *shape[position:]),))


def squeeze(input: TensorLike, axis: AxesLike = None, name: str | None = None) -> Tensor:
    """`input` without the given axes of size 1, or without all of them."""
    x = as_tensor(input)
    shape = x._array.shape
    axes = [] if axis is None else [as_axis(each, len(shape), "Squeeze") for each in as_ints(axis)]
    if any(shape[each] != 1 for each in axes):
        raise errors.InvalidArgumentError(f"Squeeze({x._describe()}): axes {axes} are not all 1.")
    if axes:
        kept = [size for each, size in enumerate(shape) if each not in axes]
    else:
        kept = [size for size in shape if size != 1]
    return SQUEEZE.run((x,), (tuple(kept),))


def transpose(
    a: TensorLike, perm: TensorLike | None = None, conjugate: bool = False, name: str = "transpose"
) -> Tensor:
    """`a` with its axes in the order `perm`, or reversed."""
    x = conj(a) if conjugate else as_tensor(a)
    rank = x._array.ndim
    order = range(rank)[::-1] if perm is None else as_ints(perm)
    return TRANSPOSE.run((x,), (tuple([as_axis(axis, rank, "Transpose") for axis in order]),))


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    """`x` with one axis moved. Both may count from the end."""
    rank = x._array.ndim
    source, destination = source % rank, destination % rank
    if source == destination:
        return x
    order = [axis for axis in range(rank) if axis != source]
    order.insert(destination, source)
    return TRANSPOSE.run((x,), (tuple(order),))


def broadcast_to(input: TensorLike, shape: TensorLike, name: str | None = None) -> Tensor:
    """`input` repeated along its axes of size 1, and along new leading ones, to fill `shape`."""
    return BROADCAST_TO.run((as_tensor(input),), (as_ints(shape),))
