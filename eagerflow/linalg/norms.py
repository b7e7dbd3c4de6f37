"""Norms of vectors and matrices."""

from __future__ import annotations

import math

from eagerflow.array.casting import cast, stop_gradient, widened
from eagerflow.array.selecting import drop_where, where
from eagerflow.array.shaping import reshape, transpose
from eagerflow.core.conversion import as_axis, as_ints, as_tensor
from eagerflow.core.tensor import AxesLike, Tensor, TensorLike
from eagerflow.linalg.decompositions import svd
from eagerflow.math.arithmetic import abs
from eagerflow.math.comparisons import is_finite
from eagerflow.math.reductions import reduce_max, reduce_sum
from eagerflow.math.statistics import reduce_euclidean_norm


def _vector_norm(x: Tensor, order: float | str, axes: list[int]) -> Tensor:
    if order in ("euclidean", "fro", 2):
        return reduce_euclidean_norm(x, axes, keepdims=True)
    if order in (1, math.inf):
        return (reduce_sum if order == 1 else reduce_max)(abs(x), axes, keepdims=True)
    sizes, power = widened(abs(x)), float(order)
    # Dividing by the largest element keeps the powers from overflowing, or all vanishing. The norm
    # does not depend on that divisor, so the divisor needs no gradient.
    largest = reduce_max(stop_gradient(sizes), axes, keepdims=True)
    unit = where(is_finite(largest) & (largest > 0.0), largest, 1.0)
    powers = (sizes / unit) ** power
    if power < 1:  # the slope at 0 is infinite
        powers = drop_where(sizes == 0.0, powers)
    total = reduce_sum(powers, axes, keepdims=True)
    return cast(drop_where(total == 0.0, total ** (1 / power) * unit), x.dtype.real_dtype)


def _matrix_norm(x: Tensor, order: float | str, axes: list[int]) -> Tensor:
    if order in ("euclidean", "fro"):
        return _vector_norm(x, 2, axes)
    if order == 2:
        matrices = transpose(x, [*[axis for axis in range(x.ndim) if axis not in axes], *axes])
        kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return reshape(reduce_max(svd(matrices, compute_uv=False), -1), kept)
    summed, other = axes if order == 1 else axes[::-1]
    return reduce_max(reduce_sum(abs(x), summed, keepdims=True), other, keepdims=True)


def norm(
    tensor: TensorLike,
    ord: float | str = "euclidean",
    axis: AxesLike = None,
    keepdims: bool | None = None,
    name: str | None = None,
) -> Tensor:
    """The norm of all elements, of vectors along an axis, or of matrices along a pair of axes.

    `ord` is "euclidean", 1, 2 or infinity; for vectors any positive number; for matrices "fro".
    At zero, the gradient is 0.
    """
    x, listed = as_tensor(tensor), None if axis is None else as_ints(axis)
    axes = list(range(x.ndim)) if listed is None else [as_axis(a, x.ndim, "Norm") for a in listed]
    if listed is not None and (len(axes) not in (1, 2) or len(set(axes)) < len(axes)):
        raise ValueError(f"The axis of a norm must be None, one axis, or two, not {axis}.")
    if listed is not None and len(axes) == 2:
        if ord not in ("euclidean", "fro", 1, 2, math.inf):
            raise ValueError(f"There is no matrix norm of order {ord!r}.")
        result = _matrix_norm(x, ord, axes)
    elif ord == "euclidean" or (not isinstance(ord, str) and ord > 0):
        result = _vector_norm(x, ord, axes)
    else:
        raise ValueError(f"There is no vector norm of order {ord!r}.")
    shape = [size for each, size in enumerate(result.shape) if keepdims or each not in axes]
    return reshape(result, shape)


def normalize(
    tensor: TensorLike,
    ord: float | str = "euclidean",
    axis: AxesLike = None,
    name: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`tensor` divided by its norm, and that norm, which keeps the dimensions."""
    x = as_tensor(tensor)
    length = norm(x, ord, axis, keepdims=True)
    return x / cast(length, x.dtype), length
