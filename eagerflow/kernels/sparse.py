"""Portable kernels for sparse tensors, which have a row of `indices` for each of their `values`.

In a product, `axis` is the column of `indices` that numbers the rows of the result: 0, or 1 for the
transposed matrix.
"""

from __future__ import annotations

import math

import numpy as np

from eagerflow.kernels import Array, Shape, indexing, usually


def flat_indices(indices: Array, shape: Shape, must_ascend: bool) -> Array:
    """The place of each entry in the flattened dense tensor. `indices` may be a batch."""
    if math.prod(shape) > np.iinfo(np.int64).max:
        raise ValueError(f"a tensor of {list(shape)} has more elements than an int64 can count")
    flat = indexing.nd_rows(shape, indices).reshape(indices.shape[:-1])
    if must_ascend and flat.shape[-1] > 1 and not usually(flat[..., 1:] > flat[..., :-1]):
        *batch, before = np.argwhere(flat[..., 1:] <= flat[..., :-1])[0].tolist()
        previous, index = indices[tuple(batch)][before : before + 2].tolist()
        raise ValueError(
            f"indices[{before + 1}] = {index} is "
            f"{'repeated' if index == previous else 'out of order'}. With validate_indices=False, "
            "any order will do, and the values of a repeated index add up"
        )
    return flat


def check_matrix_indices(indices: Array, shape: Shape) -> None:
    """Raises unless each entry lies in a matrix of this shape."""
    for axis, size in enumerate(shape):
        indexing.check_indices(indices[:, axis], size, f"coordinate {axis} of indices")


def no_row_order(indices: Array, shape: Shape, axis: int) -> tuple[Array, ...]:
    """Only checks the indices, and gives empty arrays: `product` here needs no order."""
    check_matrix_indices(indices, shape)
    return tuple([np.zeros(0, np.int32, like=indices) for _ in range(3)])


def product(values: Array, dense: Array, indices: Array, shape: Shape, axis: int) -> Array:
    """The sparse matrix, or its transpose, times `dense`. The indices have been checked."""
    terms = values[:, None] * dense.take(indices[:, 1 - axis], 0)
    return indexing.sum_rows(terms, indices[:, axis].ravel(), (shape[axis], dense.shape[1]), 1)


def sampled_product(left: Array, right: Array, indices: Array) -> Array:
    """The elements of `left @ right.T` at these indices."""
    check_matrix_indices(indices, (len(left), len(right)))
    return (left.take(indices[:, 0], 0) * right.take(indices[:, 1], 0)).sum(1, left.dtype)
