"""Shifting and scaling activations."""

from __future__ import annotations

import functools

from eagerflow import dtypes
from eagerflow.array.casting import cast, widened
from eagerflow.array.joining import Gradients
from eagerflow.array.shaping import broadcast_to, reshape
from eagerflow.core.conversion import as_tensor
from eagerflow.core.elementwise import operands
from eagerflow.core.op import Kernels, Op
from eagerflow.core.tensor import AxesLike, Tensor, TensorLike
from eagerflow.errors import InvalidArgumentError
from eagerflow.kernels import Axes
from eagerflow.kernels import normalization as kernels
from eagerflow.kernels.cpu import rows
from eagerflow.math.arithmetic import add
from eagerflow.math.exponentials import rsqrt
from eagerflow.math.reductions import as_axes, reduce_mean
from eagerflow.math.statistics import reduce_variance


def _standardize_gradient(
    g: Gradients, y: Tensor, variance: Tensor, axes: Axes, epsilon: float
) -> Tensor:
    """`g` has the gradients of the standardised values, the mean and the variance."""
    scale, count = rsqrt(variance + epsilon), y._array.size / max(variance._array.size, 1)
    terms = []
    if g[0] is not None:
        terms.append(STANDARDIZE_GRAD.run((g[0], y, scale), (axes,)))
    if g[1] is not None:
        terms.append(broadcast_to(g[1] / count, y.shape))
    if g[2] is not None:
        terms.append(y * (g[2] * (2 / max(count, 1)) / scale))
    return functools.reduce(add, terms)


def _projection(g: Tensor, y: Tensor, scale: Tensor, axes: Axes) -> Tensor:
    return (g - reduce_mean(g, axes, True) - y * reduce_mean(g * y, axes, True)) * scale


STANDARDIZE_GRAD: Op[Tensor, Axes] = Op(
    "StandardizeGrad",
    kernels.standardize_gradient,
    [dtypes.FLOAT],
    attrs=("axes",),
    fast=Kernels(cpu=rows.standardize_gradient),
    allocates=True,
    composite=_projection,
)
STANDARDIZE: Op[tuple[Tensor, Tensor, Tensor], Axes, float] = Op(
    "Standardize",
    kernels.standardize,
    [dtypes.FLOAT],
    [_standardize_gradient],
    lambda inputs, output: (output[0], output[2]),
    allocates=True,
    attrs=("axes", "epsilon"),
    fast=Kernels(cpu=rows.standardize),
)


def standardized(x: Tensor, axes: AxesLike, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with mean 0 and variance 1 over `axes`, and its own mean and variance, in one op.

    They keep those axes, and are of at least float32.
    """
    return STANDARDIZE.run((widened(x),), (as_axes(axes, x.ndim, STANDARDIZE.name), float(epsilon)))


def bias_add(
    value: TensorLike, bias: TensorLike, data_format: str | None = None, name: str | None = None
) -> Tensor:
    """`value` plus a vector along its channels: the last axis, or the second for "NC..."."""
    x, bias = operands("BiasAdd", (value, bias))
    channels_first = data_format is not None and data_format.startswith("NC")
    channels_last = data_format is None or (data_format[0], data_format[-1]) == ("N", "C")
    if not (channels_first or channels_last):
        raise ValueError(f"data_format must be like 'N...C' or 'NC...', not {data_format!r}.")
    if x.ndim < 2 or bias.shape != [x.shape[1 if channels_first else -1]]:
        raise InvalidArgumentError(
            f"BiasAdd({x._describe()}, {bias._describe()}): the bias must have one value a channel."
        )
    return x + (reshape(bias, (len(bias), *[1] * (x.ndim - 2))) if channels_first else bias)


def moments(
    x: TensorLike,
    axes: AxesLike,
    shift: TensorLike | None = None,
    keepdims: bool = False,
    name: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The mean and the variance over `axes`. `shift` would not change them, and is not used."""
    x = as_tensor(x)
    return reduce_mean(x, axes, keepdims), reduce_variance(x, axes, keepdims)


def batch_normalization(
    x: TensorLike,
    mean: TensorLike,
    variance: TensorLike,
    offset: TensorLike | None,
    scale: TensorLike | None,
    variance_epsilon: TensorLike,
    name: str | None = None,
) -> Tensor:
    """`scale * (x - mean) / sqrt(variance + variance_epsilon) + offset`. Either may be None."""
    x = as_tensor(x)
    factor = rsqrt(as_tensor(variance, x.dtype) + variance_epsilon)
    result = (x - cast(mean, x.dtype)) * cast(factor if scale is None else factor * scale, x.dtype)
    return result if offset is None else result + cast(offset, x.dtype)
