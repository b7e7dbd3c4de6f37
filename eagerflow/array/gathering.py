"""Ops that pick elements by index, and their transposes, which put them back."""

from __future__ import annotations

import math

import numpy as np

from eagerflow import dtypes, errors
from eagerflow.array.casting import cast
from eagerflow.array.joining import concat
from eagerflow.array.selecting import where
from eagerflow.array.shaping import expand_dims, reshape, squeeze
from eagerflow.core.conversion import as_axis, as_indices, as_int, as_ints, as_tensor
from eagerflow.core.derivatives import Gradient, keep_indices
from eagerflow.core.indexed_slices import IndexedSlices
from eagerflow.core.op import Kernels, Op
from eagerflow.core.tensor import AxesLike, Operand, Tensor, TensorLike
from eagerflow.dtypes import ANY, INDEX, INTEGER
from eagerflow.kernels import Shape, indexing
from eagerflow.kernels.cpu import gathers


class Gatherable(Operand):
    """A variable, as `gather` sees it: it can copy some slices without reading its whole value."""

    __slots__ = ()

    def _dims(self) -> Shape:
        raise NotImplementedError

    def _gather(self, indices: Tensor, axis: int, batch_dims: int) -> Tensor:
        raise NotImplementedError


def gather_gradient(
    g: Tensor, shape: Shape, indices: Tensor, axis: int, batch_dims: int
) -> Gradient:
    """The gradient of a gather from a tensor of `shape`: sparse when whole rows were taken."""
    if axis != 0:
        return GATHER_GRAD.run((g, indices), (shape, axis, batch_dims))
    if indices._array.ndim != 1:
        count = indices._array.size
        g, indices = reshape(g, (count, *shape[1:])), reshape(indices, (count,))
    return IndexedSlices(g, indices, shape)


def _keep_second(inputs: tuple[Tensor, ...], output: Tensor) -> tuple[Tensor]:
    return (inputs[1],)


GATHER: Op[Tensor, int, int] = Op(
    "GatherV2",
    indexing.gather,
    [ANY, INTEGER],
    [gather_gradient, None],
    keep_indices,
    linear=True,
    attrs=("axis", "batch_dims"),
    fast=Kernels(cpu=gathers.gather),
)
GATHER_GRAD: Op[Tensor, Shape, int, int] = Op(
    "GatherV2Grad",
    indexing.gather_transposed,
    [ANY, INTEGER],
    [lambda g, indices, shape, *attrs: GATHER.run((g, indices), attrs), None],
    _keep_second,
    linear=True,
    widens=True,
    attrs=("shape", "axis", "batch_dims"),
    fast=Kernels(cpu=gathers.gather_transposed),
)
GATHER_ND: Op[Tensor] = Op(
    "GatherNd",
    indexing.gather_nd,
    [ANY, INDEX],
    [lambda g, shape, indices: scatter_nd(indices, g, shape), None],
    keep_indices,
    linear=True,
)
SCATTER_ND: Op[Tensor, Shape] = Op(
    "ScatterNd",
    indexing.scatter_nd,
    [ANY, INDEX],
    [lambda g, indices, shape: gather_nd(g, indices), None],
    _keep_second,
    linear=True,
    widens=True,
    attrs=("shape",),
    fast=Kernels(cpu=gathers.scatter_nd),
)


def gather(
    params: TensorLike,
    indices: TensorLike,
    validate_indices: bool | None = None,
    axis: AxesLike = None,
    batch_dims: int = 0,
    name: str | None = None,
) -> Tensor:
    """The slices of `params` at `indices` along `axis`. Indices are always checked; none wraps.

    From a variable, only those slices are read. Along axis 0 the gradient is an `IndexedSlices`.
    """
    indices = as_indices(indices)
    source = params if isinstance(params, Gatherable) else as_tensor(params)
    if batch_dims < 0:
        batch_dims += indices._array.ndim
    rank = source._array.ndim if isinstance(source, Tensor) else len(source._dims())
    axis = as_axis(batch_dims if axis is None else axis, rank, "GatherV2")
    if not 0 <= batch_dims <= min(axis, indices._array.ndim):
        raise errors.InvalidArgumentError(
            f"GatherV2: batch_dims ({batch_dims}) must be at most axis ({axis}) and the rank of "
            f"indices ({indices._array.ndim})."
        )
    if isinstance(source, Tensor):
        return GATHER.run((source, indices), (axis, batch_dims))
    return source._gather(indices, axis, batch_dims)


def _with_batch_coordinates(indices: Tensor, batch_dims: int) -> Tensor:
    outer = indices._array.shape[:-1]
    coordinates = np.moveaxis(np.indices(outer)[:batch_dims], 0, -1)
    return concat([as_tensor(coordinates, indices.dtype), indices], -1)


def gather_nd(
    params: TensorLike,
    indices: TensorLike,
    batch_dims: int = 0,
    name: str | None = None,
    bad_indices_policy: str = "",
) -> Tensor:
    """The slices of `params` that the index vectors along the last axis of `indices` point to."""
    require_index_errors(bad_indices_policy)
    indices = as_indices(indices)
    if indices._kind.dtype is dtypes.int16:  # the one narrow type that TensorFlow takes
        indices = cast(indices, dtypes.int32)
    if not batch_dims and indices._array.shape[1:] == (1,) and indices.dtype in INDEX:
        return gather(params, reshape(indices, [-1]))  # whole rows: the gradient is sparse
    params = as_tensor(params)
    if batch_dims:
        batch = indices._array.shape[:-1][:batch_dims]
        if len(batch) != batch_dims or batch != params._array.shape[:batch_dims]:
            raise ValueError(
                f"GatherNd({params._describe()}, {indices._describe()}): the operands do not "
                f"share {batch_dims} batch dimensions."
            )
        indices = _with_batch_coordinates(indices, batch_dims)
    return GATHER_ND.run((params, indices))


def scatter_nd(
    indices: TensorLike,
    updates: TensorLike,
    shape: TensorLike,
    bad_indices_policy: str = "",
    name: str | None = None,
) -> Tensor:
    """Zeros of `shape`, plus each of `updates` where its index vector points."""
    require_index_errors(bad_indices_policy)
    return SCATTER_ND.run((as_tensor(updates), as_indices(indices)), (as_ints(shape),))


def require_index_errors(bad_indices_policy: str) -> None:
    """Refuses the policies that let a bad index pass."""
    if bad_indices_policy not in ("", "DEFAULT", "ERROR"):
        raise errors.UnimplementedError(
            f"bad_indices_policy={bad_indices_policy!r} is not supported: a bad index raises."
        )


def boolean_mask(
    tensor: TensorLike, mask: TensorLike, axis: AxesLike = None, name: str = "boolean_mask"
) -> Tensor:
    """The slices of `tensor` where `mask` is true. The mask covers the axes from `axis` on."""
    x, mask = as_tensor(tensor), as_tensor(mask)
    shape, covered = x._array.shape, mask._array.shape
    start = 0 if axis is None else as_int(axis)
    if start < 0:
        start += len(shape)
    if not covered or start < 0 or shape[start : start + len(covered)] != covered:
        raise ValueError(
            f"The mask {mask._describe()} does not fit {x._describe()} at axis {start}."
        )
    flat = reshape(x, (*shape[:start], math.prod(covered), *shape[start + len(covered) :]))
    return gather(flat, reshape(where(reshape(mask, (-1,))), (-1,)), axis=start)


def densify(slices: IndexedSlices) -> Tensor:
    """The dense tensor that `slices` stands for."""
    if slices._dense_shape is None:
        raise ValueError("An IndexedSlices needs a dense_shape to become a tensor.")
    return GATHER_GRAD.run((slices.values, slices.indices), (slices._dense_shape, 0, 0))


def take(x: Tensor, indices: TensorLike, axis: int, batch_dims: int = 0) -> Tensor:
    """`gather` with a dense gradient, for the ops that are composed of it."""
    if axis:
        return gather(x, indices, axis=axis, batch_dims=batch_dims)
    return squeeze(gather(expand_dims(x, 0), indices, axis=1), 0)
