"""Puts the entries of a sparse tensor in row-major order."""

from __future__ import annotations

import math

import numpy as np

from eagerflow.array.gathering import GATHER_GRAD, gather, take
from eagerflow.array.sorting import argsort, unique
from eagerflow.autodiff.batch_rules import RULES, shifted
from eagerflow.core.conversion import as_axis, as_ints, as_tensor
from eagerflow.core.op import Op
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import INDEX
from eagerflow.errors import InvalidArgumentError
from eagerflow.kernels import Shape, sparse
from eagerflow.sparse.tensor import SparseTensor, require_sparse

FLAT_INDICES: Op[Tensor, Shape, bool] = Op(
    "SparseFlatIndices", sparse.flat_indices, [INDEX], attrs=("dense_shape", "must_ascend")
)
RULES[FLAT_INDICES] = shifted


def flat_indices(x: SparseTensor, must_ascend: bool = False) -> Tensor:
    """The place of each entry in the flattened dense tensor. A bad index raises."""
    return FLAT_INDICES.run((x.indices,), (x._dense_shape, must_ascend))


def summed_into(length: int, places: Tensor, values: Tensor) -> Tensor:
    """`length` rows of zeros, with each of `values` added to the row at its place."""
    return GATHER_GRAD.run((values, places), ((length, *values._array.shape[1:]), 0, 0))


def along_axes(x: SparseTensor, axes: list[int]) -> SparseTensor:
    """The same entries, with only these coordinates."""
    indices = gather(x.indices, axes, axis=1)
    return SparseTensor(indices, x.values, [x._dense_shape[axis] for axis in axes])


def merged(x: SparseTensor) -> tuple[SparseTensor, Tensor]:
    """The same tensor with each index once, in order; and where each entry went in it."""
    flat, shape = flat_indices(x), x._dense_shape
    order = argsort(flat)
    distinct, groups = unique(gather(flat, order))
    targets = summed_into(len(flat), order, groups)  # undoes the sort
    values = summed_into(len(distinct), targets, x.values)
    sizes = np.array([max(size, 1) for size in shape], np.int64)
    strides = np.array([math.prod(sizes[axis + 1 :]) for axis in range(len(shape))], np.int64)
    indices = distinct[:, None] // as_tensor(strides) % as_tensor(sizes)
    return SparseTensor(indices, values, shape), targets


def reorder(sp_input: SparseTensor, name: str | None = None) -> SparseTensor:
    """The same entries in row-major order. Those with one index stay apart, in their order."""
    x = require_sparse(sp_input, "reorder")
    order = argsort(flat_indices(x))
    return SparseTensor(gather(x.indices, order), take(x.values, order, 0), x._dense_shape)


def transpose(
    sp_input: SparseTensor, perm: TensorLike | None = None, name: str | None = None
) -> SparseTensor:
    """The tensor with its axes in the order `perm`, or reversed. The entries are reordered."""
    x = require_sparse(sp_input, "transpose")
    rank = len(x._dense_shape)
    given = range(rank)[::-1] if perm is None else as_ints(perm)
    axes = [as_axis(axis, rank, "SparseTranspose") for axis in given]
    if sorted(axes) != list(range(rank)):
        raise InvalidArgumentError(
            f"SparseTranspose({x._describe()}): {list(given)} is not a permutation of its axes."
        )
    return reorder(along_axes(x, axes))
