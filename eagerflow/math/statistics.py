"""Reductions that are composed of simpler ones."""

from __future__ import annotations

import math
from collections.abc import Sequence

from eagerflow import dtypes
from eagerflow.array.casting import cast, imag, real, stop_gradient, widened
from eagerflow.array.creation import zeros_like
from eagerflow.array.selecting import keep_where, where
from eagerflow.array.shaping import reshape
from eagerflow.core.composites import in_one_pass
from eagerflow.core.conversion import as_tensor
from eagerflow.core.tensor import AxesLike, Tensor, TensorLike
from eagerflow.dtypes import DTypeLike
from eagerflow.kernels import Axes
from eagerflow.math.arithmetic import maximum, square
from eagerflow.math.comparisons import is_finite
from eagerflow.math.exponentials import exp, log, sqrt
from eagerflow.math.lengths import length_of, rescaled, safe_scale
from eagerflow.math.reductions import as_axes, reduce_max, reduce_mean, reduce_sum


def squared_magnitude(x: Tensor) -> Tensor:
    """`abs(x) ** 2`, real, smooth at 0, and in at least float32."""
    return square(real(x)) + square(imag(x)) if x.dtype.is_complex else square(widened(x))


@in_one_pass("ShiftedLog")
def _shifted_log(total: Tensor, shift: Tensor) -> Tensor:
    # Where all terms are -inf the gradient must be 0, but `log` and `exp` would make `inf * 0`.
    return where(total == 0.0, -math.inf, log(total) + shift)


def reduce_logsumexp(
    input_tensor: TensorLike, axis: AxesLike = None, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """`log(reduce_sum(exp(input_tensor)))`, without overflow.

    Where all terms are -inf, its gradient is 0.
    """
    x = as_tensor(input_tensor)
    wide = widened(x)
    highest = reduce_max(stop_gradient(wide), axis, keepdims=True)
    shift = keep_where(is_finite(highest), highest)
    total = reduce_sum(exp(wide - shift), axis, keepdims)
    return cast(_shifted_log(total, reshape(shift, total.shape)), x.dtype)


def _centred(x: Tensor, axis: AxesLike) -> Tensor:
    if x.dtype.is_integer:
        raise TypeError(f"A variance needs floats, not {x._describe()}. Use cast().")
    x = widened(x)
    return x - reduce_mean(x, axis, True)


def _without(axes: Axes, reduced: Tensor) -> Tensor:
    return reshape(reduced, [n for axis, n in enumerate(reduced._array.shape) if axis not in axes])


def reduce_variance(
    input_tensor: TensorLike, axis: AxesLike = None, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """The variance over `axis`, or over all axes: the mean squared distance from the mean."""
    x = as_tensor(input_tensor)
    variance = reduce_mean(squared_magnitude(_centred(x, axis)), axis, keepdims)
    return cast(variance, x.dtype.real_dtype)


def reduce_std(
    input_tensor: TensorLike, axis: AxesLike = None, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """The standard deviation over `axis`, or all axes. Where all are equal, its gradient is 0."""
    x = as_tensor(input_tensor)
    centred, axes = _centred(x, axis), as_axes(axis, x.ndim, "Mean")
    count = math.prod([x._array.shape[each] for each in axes])
    std = length_of(centred, axes, count**-0.5 if count else math.inf)  # NaN for no values
    return cast(std if keepdims else _without(axes, std), x.dtype.real_dtype)


def reduce_euclidean_norm(
    input_tensor: TensorLike, axis: AxesLike = None, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """The root of the sum of the squared magnitudes. At zero, its gradient is 0."""
    x = as_tensor(input_tensor)
    axes = as_axes(axis, x.ndim, "EuclideanNorm")
    length = length_of(cast(x, dtypes.float64) if x.dtype.is_integer else x, axes)
    return cast(length if keepdims else _without(axes, length), x.dtype)


def count_nonzero(
    input: TensorLike,
    axis: AxesLike = None,
    keepdims: bool | None = None,
    dtype: DTypeLike = dtypes.int64,
    name: str | None = None,
) -> Tensor:
    """How many elements are not zero."""
    x = as_tensor(input)
    return cast(reduce_sum(cast(x != zeros_like(x), dtypes.int64), axis, bool(keepdims)), dtype)


def l2_normalize(
    x: TensorLike,
    axis: AxesLike = None,
    epsilon: TensorLike = 1e-12,
    name: str | None = None,
    dim: AxesLike = None,
) -> Tensor:
    """`x / sqrt(max(sum(x ** 2), epsilon))` along `axis`, of which `dim` is the old name."""
    if axis is not None and dim is not None:
        raise ValueError("l2_normalize takes axis or dim, not both.")
    x = as_tensor(x)
    scale = safe_scale(x._array.size)
    length = length_of(x, as_axes(dim if axis is None else axis, x.ndim, "L2Normalize"), scale)
    if isinstance(epsilon, int | float):
        least = as_tensor(math.sqrt(max(epsilon, 0)) * scale, length.dtype)
    else:
        least = sqrt(cast(epsilon, length.dtype)) * scale
    return rescaled(x, maximum(length, least), scale)


def polyval(coeffs: Sequence[TensorLike], x: TensorLike, name: str | None = None) -> Tensor:
    """The value at `x` of the polynomial with these coefficients, the highest power's first."""
    if not isinstance(coeffs, list | tuple):
        raise ValueError(f"The coefficients must be a list, not {coeffs!r:.80}.")
    x = as_tensor(x)
    result = as_tensor(coeffs[0], x.dtype) if coeffs else zeros_like(x)
    for coefficient in coeffs[1:]:
        result = result * x + coefficient
    return result
