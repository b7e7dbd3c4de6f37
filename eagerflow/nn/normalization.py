"""Shifting and scaling activations."""

from __future__ import annotations

import functools

import numpy as np

from eagerflow import dtypes
from eagerflow.array.casting import cast, widened
from eagerflow.array.joining import Gradients
from eagerflow.array.shaping import broadcast_to, reshape
from eagerflow.core.composites import in_one_pass
from eagerflow.core.conversion import as_tensor
from eagerflow.core.derivatives import Joint
from eagerflow.core.elementwise import operands
from eagerflow.core.op import Kernels, Op
from eagerflow.core.tensor import AxesLike, Tensor, TensorLike
from eagerflow.errors import InvalidArgumentError
from eagerflow.kernels import Array, Axes, Kernel, cuda
from eagerflow.kernels import normalization as kernels
from eagerflow.kernels.cpu import normalization as on_cpu
from eagerflow.math.arithmetic import add
from eagerflow.math.exponentials import rsqrt
from eagerflow.math.reductions import as_axes, reduce_mean, unbroadcast
from eagerflow.math.statistics import reduce_variance


def _gradients(
    g: Gradients,
    wanted: list[bool],
    x: Tensor,
    scale: Tensor,
    mean: Tensor,
    variance: Tensor,
    axes: Axes,
    epsilon: float,
) -> list[Tensor | None]:
    """`g` has the gradients of the result, the mean and the variance."""
    count = max(x._array.size // max(mean._array.size, 1), 1)
    terms, for_scale, for_offset = [], None, None
    if g[0] is not None:
        inputs = g[0], x, scale, mean, variance
        for_x, for_scale, for_offset = NORMALIZE_GRAD.run(inputs, (axes, epsilon))
        terms.append(for_x)
    if g[1] is not None:
        terms.append(broadcast_to(cast(g[1] / count, x.dtype), x.shape))
    if g[2] is not None:
        terms.append(cast((widened(x) - mean) * (g[2] * (2 / count)), x.dtype))
    return [functools.reduce(add, terms), for_scale, for_offset]


def _gradients_in_ops(
    g: Tensor, x: Tensor, scale: Tensor, mean: Tensor, variance: Tensor, axes: Axes, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    def summed(values: Tensor) -> Tensor:
        return values if values.shape == scale.shape else unbroadcast(values, scale._array.shape)

    factor, g = rsqrt(variance + epsilon), widened(g)
    y, scaled = (widened(x) - mean) * factor, g * scale
    projected = scaled - reduce_mean(scaled, axes, True) - y * reduce_mean(scaled * y, axes, True)
    return cast(projected * factor, x.dtype), summed(g * y), summed(g)


def _for_halves(kernel: Kernel, count: int) -> Kernel:
    """`kernel`, for when its first `count` arrays are 16-bit floats.

    Only the first result is rounded to 16 bits. The others are sums, and stay in float32.
    """

    def run(*args: Array) -> tuple[Array, ...]:
        first, *others = kernel(*[x.astype(np.float32) for x in args[:count]], *args[count:])
        return first.astype(args[0].dtype), *others

    return run


_WIDE = dtypes.FLOAT - dtypes.HALF
NORMALIZE_GRAD: Op[tuple[Tensor, Tensor, Tensor], Axes, float] = Op(
    "NormalizeGrad",
    kernels.normalize_gradient,
    [dtypes.FLOAT, dtypes.FLOAT, _WIDE],
    attrs=("axes", "epsilon"),
    fast=Kernels(
        cpu=on_cpu.normalize_gradient,
        cpu_half=_for_halves(on_cpu.normalize_gradient, 2),
        cuda=cuda.kernel("reductions.normalize_gradient"),
    ),
    composite=_gradients_in_ops,
)
NORMALIZE: Op[tuple[Tensor, Tensor, Tensor], Axes, float] = Op(
    "Normalize",
    kernels.normalize,
    [dtypes.FLOAT, _WIDE],
    Joint(_gradients),
    lambda inputs, output: (*inputs[:2], *output[1:]),
    allocates=True,
    attrs=("axes", "epsilon"),
    fast=Kernels(
        cpu=on_cpu.normalize,
        cpu_half=_for_halves(on_cpu.normalize, 1),
        cuda=cuda.kernel("reductions.normalize"),
    ),
)


def normalized(
    x: Tensor, scale: Tensor, offset: Tensor, axes: AxesLike, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with mean 0 and variance 1 over `axes`, times `scale`, plus `offset`, in one op.

    `scale` and `offset` have one shape. It also returns the mean and the variance of `x`, with
    those axes kept, and in at least float32.
    """
    wide = dtypes.float32 if x._kind.is_half else x.dtype
    inputs = x, cast(scale, wide), cast(offset, wide)
    return NORMALIZE.run(inputs, (as_axes(axes, x.ndim, NORMALIZE.name), float(epsilon)))


def bias_add(
    value: TensorLike, bias: TensorLike, data_format: str | None = None, name: str | None = None
) -> Tensor:
    """`value` plus a vector along its channels: the last axis, or the second for "NC..."."""
    x, bias = operands("BiasAdd", (value, bias))
    channels_first = data_format is not None and data_format.startswith("NC")
    channels_last = data_format is None or (data_format[:1], data_format[-1:]) == ("N", "C")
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


@in_one_pass("BatchNormalization")
def _shifted_and_scaled(x: Tensor, mean: Tensor, factor: Tensor, offset: Tensor) -> Tensor:
    return (x - mean) * factor + offset


def batch_normalization(
    x: TensorLike,
    mean: TensorLike,
    variance: TensorLike,
    offset: TensorLike | None,
    scale: TensorLike | None,
    variance_epsilon: TensorLike,
    name: str | None = None,
) -> Tensor:
    """`scale * (x - mean) / sqrt(variance + variance_epsilon) + offset`.

    `scale` and `offset` may be None.
    """
    x = as_tensor(x)
    factor = rsqrt(as_tensor(variance, x.dtype) + variance_epsilon)
    terms = mean, factor if scale is None else factor * scale, 0 if offset is None else offset
    return _shifted_and_scaled(x, *[cast(each, x.dtype) for each in terms])
