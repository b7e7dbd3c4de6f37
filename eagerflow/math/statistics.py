"""Reductions that are composed of simpler ones."""

from __future__ import annotations

from collections.abc import Sequence

from eagerflow import dtypes
from eagerflow.array.casting import cast, imag, real, stop_gradient, widened
from eagerflow.array.creation import zeros_like
from eagerflow.array.selecting import keep_where
from eagerflow.array.shaping import reshape
from eagerflow.core.conversion import as_tensor
from eagerflow.core.tensor import AxesLike, Tensor, TensorLike
from eagerflow.dtypes import DTypeLike
from eagerflow.math.arithmetic import maximum, square
from eagerflow.math.clipping import norm_from_squares
from eagerflow.math.comparisons import is_finite
from eagerflow.math.exponentials import exp, log, rsqrt
from eagerflow.math.reductions import reduce_max, reduce_mean, reduce_sum


def squared_magnitude(x: Tensor) -> Tensor:
    """`abs(x) ** 2`, real, smooth at 0, and in at least float32."""
    return square(real(x)) + square(imag(x)) if x.dtype.is_complex else square(widened(x))


def reduce_logsumexp(
    input_tensor: TensorLike, axis: AxesLike = None, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """`log(reduce_sum(exp(input_tensor)))`, without overflow."""
    x = as_tensor(input_tensor)
    wide = widened(x)
    highest = reduce_max(stop_gradient(wide), axis, keepdims=True)
    shift = keep_where(is_finite(highest), highest)
    logarithm = log(reduce_sum(exp(wide - shift), axis, keepdims))
    return cast(logarithm + reshape(shift, logarithm.shape), x.dtype)


def _wide_variance(x: Tensor, axis: AxesLike, keepdims: bool) -> Tensor:
    if x.dtype.is_integer:
        raise TypeError(f"A variance needs floats, not {x._describe()}. Use cast().")
    x = widened(x)
    return reduce_mean(squared_magnitude(x - reduce_mean(x, axis, True)), axis, keepdims)


def reduce_variance(
    input_tensor: TensorLike, axis: AxesLike = None, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """The mean squared distance from the mean."""
    x = as_tensor(input_tensor)
    return cast(_wide_variance(x, axis, keepdims), x.dtype.real_dtype)


def reduce_std(
    input_tensor: TensorLike, axis: AxesLike = None, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """The root of the variance. Where all values are equal, its gradient is 0."""
    x = as_tensor(input_tensor)
    return cast(norm_from_squares(_wide_variance(x, axis, keepdims)), x.dtype.real_dtype)


def reduce_euclidean_norm(
    input_tensor: TensorLike, axis: AxesLike = None, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """The root of the sum of the squared magnitudes. At zero, its gradient is 0."""
    x = as_tensor(input_tensor)
    squares = squared_magnitude(cast(x, dtypes.float64) if x.dtype.is_integer else x)
    return cast(norm_from_squares(reduce_sum(squares, axis, keepdims)), x.dtype)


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
    squares = reduce_sum(squared_magnitude(x), dim if axis is None else axis, keepdims=True)
    wide = widened(x)
    scale = rsqrt(maximum(squares, cast(epsilon, squares.dtype)))
    return cast(wide * cast(scale, wide.dtype), x.dtype)


def polyval(coeffs: Sequence[TensorLike], x: TensorLike, name: str | None = None) -> Tensor:
    """The polynomial with these coefficients, the highest power's first."""
    if not isinstance(coeffs, list | tuple):
        raise ValueError(f"The coefficients must be a list, not {coeffs!r:.80}.")
    x = as_tensor(x)
    result = as_tensor(coeffs[0], x.dtype) if coeffs else zeros_like(x)
    for coefficient in coeffs[1:]:
        result = result * x + coefficient
    return result
