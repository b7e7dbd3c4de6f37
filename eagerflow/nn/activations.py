"""Activation functions."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from eagerflow.array.casting import cast
from eagerflow.array.creation import zeros_like
from eagerflow.array.joining import concat
from eagerflow.array.selecting import drop_where, keep_where, where
from eagerflow.array.shaping import move_axis
from eagerflow.core.composites import in_one_pass
from eagerflow.core.conversion import as_axis, as_tensor
from eagerflow.core.derivatives import keep_inputs, keep_output, passthrough
from eagerflow.core.elementwise import elementwise, operands
from eagerflow.core.op import Kernels, Op
from eagerflow.core.tensor import AxesLike, Tensor, TensorLike
from eagerflow.dtypes import FLOAT, REAL, float32
from eagerflow.kernels import cuda
from eagerflow.kernels import softmax as kernels
from eagerflow.kernels.cpu import rows
from eagerflow.math.arithmetic import abs, minimum, square
from eagerflow.math.exponentials import exp, sigmoid
from eagerflow.math.reductions import reduce_sum
from eagerflow.math.special import erfc

RELU_GRAD: Op[Tensor] = elementwise(
    "ReluGrad",
    lambda dy, y: dy * (y > 0),
    FLOAT,
    [lambda g, y: RELU_GRAD.run((g, y)), lambda g, y: zeros_like(g)],
    lambda inputs, output: inputs[1:],
)
RELU = elementwise(
    "Relu", lambda x: np.maximum(x, 0), REAL, [lambda g, y: RELU_GRAD.run((g, y))], keep_output
)


def relu(features: TensorLike, name: str | None = None) -> Tensor:
    """`max(features, 0)`. Its gradient at 0 is 0."""
    return RELU.run((features if type(features) is Tensor else as_tensor(features),))


SOFTMAX_GRAD: Op[Tensor] = Op(
    "SoftmaxGrad",
    kernels.softmax_gradient,
    [FLOAT],
    composite=lambda g, y: (g - reduce_sum(g * y, -1, keepdims=True)) * y,
    widens=True,
    allocates=True,
    fast=Kernels(cpu=rows.softmax_gradient, cuda=cuda.kernel("reductions.softmax_gradient")),
)
LOG_SOFTMAX_GRAD: Op[Tensor] = Op(
    "LogSoftmaxGrad",
    kernels.log_softmax_gradient,
    [FLOAT],
    composite=lambda g, y: g - exp(y) * reduce_sum(g, -1, keepdims=True),
    widens=True,
    allocates=True,
    fast=Kernels(
        cpu=rows.log_softmax_gradient, cuda=cuda.kernel("reductions.log_softmax_gradient")
    ),
)


def softmax_gradient(g: Tensor, probabilities: Tensor) -> Tensor:
    """The gradient for the logits, from that for their softmax."""
    return SOFTMAX_GRAD.run((g, probabilities))


SOFTMAX: Op[Tensor] = Op(
    "Softmax",
    kernels.softmax,
    [FLOAT],
    [softmax_gradient],
    keep_output,
    widens=True,
    allocates=True,
    fast=Kernels(cpu=rows.softmax_of_rows, cuda=cuda.kernel("reductions.softmax")),
)
LOG_SOFTMAX: Op[Tensor] = Op(
    "LogSoftmax",
    kernels.log_softmax,
    [FLOAT],
    [lambda g, y: LOG_SOFTMAX_GRAD.run((g, y))],
    keep_output,
    allocates=True,
    fast=Kernels(cpu=rows.log_softmax, cuda=cuda.kernel("reductions.log_softmax")),
    widens=True,
)


def _along(op: Op[Tensor], logits: TensorLike, axis: AxesLike) -> Tensor:
    x = as_tensor(logits)
    if axis is None:
        return op.run((x,))
    axis = as_axis(axis, x._array.ndim, op.name)
    return move_axis(op.run((move_axis(x, axis, -1),)), -1, axis)


def softmax(logits: TensorLike, axis: AxesLike = None, name: str | None = None) -> Tensor:
    """`exp(logits)`, scaled to sum to 1 along `axis`, which is the last by default."""
    return _along(SOFTMAX, logits, axis)


def log_softmax(logits: TensorLike, axis: AxesLike = None, name: str | None = None) -> Tensor:
    """The logarithm of `softmax`, accurate for large logits."""
    return _along(LOG_SOFTMAX, logits, axis)


_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
ELU = elementwise(
    "Elu",
    lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
    FLOAT,
    [lambda g, x: g * exp(drop_where(x > 0.0, x))],
    keep_inputs,
)


def elu(features: TensorLike, name: str | None = None) -> Tensor:
    """`features` where positive, and `exp(features) - 1` elsewhere."""
    return ELU.run((as_tensor(features),))


_selu = in_one_pass("Selu")(lambda x: _SELU_SCALE * where(x >= 0.0, x, _SELU_ALPHA * elu(x)))
_relu6 = in_one_pass("Relu6")(lambda x: minimum(6, relu(x)))
_leaky_relu = in_one_pass("LeakyRelu")(lambda x, alpha: where(x > 0.0, x, x * alpha))
SOFTSIGN = elementwise(
    "Softsign",
    lambda x: np.where(np.isinf(x), np.sign(x), x / (1 + np.absolute(x))),
    FLOAT,
    [lambda g, x: g * square(1.0 / (1.0 + abs(x)))],
    keep_inputs,
)


_FAR = 1000.0  # beyond this, a gate such as `sigmoid` is exactly 0 or 1 in any dtype


# The derivatives of these two ops are right only together, in `gated`: each hands its gradient on
# unchanged.
_NEAR: Op[Tensor] = Op(
    "Near",
    lambda x: np.minimum(np.maximum(x, -_FAR), _FAR),
    [FLOAT],
    [passthrough],
    elementwise=True,
    is_builtin=False,
)
_BEYOND: Op[Tensor] = Op(
    "Beyond",
    lambda y, x: np.where(x > _FAR, x, y),
    [FLOAT],
    [passthrough, None],
    elementwise=True,
    is_builtin=False,
)


def gated(x: Tensor, gate: Callable[[Tensor], Tensor]) -> Tensor:
    """`x * gate(x)`, for a gate that rises from 0 to 1 at least as fast as `sigmoid`.

    For huge `abs(x)`, the product or its slope could be `inf * 0`. The function is a straight line
    there, so its derivatives are taken at `_FAR`, which costs less than a `where` in each of them.
    """
    near = _NEAR.run((x,))
    return _BEYOND.run((near * gate(near), x))


def _normal_distribution(x: Tensor) -> Tensor:
    return 0.5 * erfc(x * -math.sqrt(0.5))


def _nearly_normal_distribution(x: Tensor) -> Tensor:
    return sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))


_gelu = in_one_pass("Gelu")(lambda x: gated(x, _normal_distribution))
_approximate_gelu = in_one_pass("ApproximateGelu")(lambda x: gated(x, _nearly_normal_distribution))
_silu = in_one_pass("Silu")(lambda x: gated(x, sigmoid))


@in_one_pass("Swish")
def _swish(x: Tensor, beta: Tensor) -> Tensor:
    signal = x * beta
    return where(abs(signal) > _FAR, keep_where(signal > 0.0, x), x * sigmoid(signal))


def selu(features: TensorLike, name: str | None = None) -> Tensor:
    """`elu`, scaled so that it keeps a mean of 0 and a variance of 1."""
    return _selu(as_tensor(features))


def relu6(features: TensorLike, name: str | None = None) -> Tensor:
    """`features` held between 0 and 6. At both kinks, its gradient is 0."""
    return _relu6(as_tensor(features))


def leaky_relu(features: TensorLike, alpha: TensorLike = 0.2, name: str | None = None) -> Tensor:
    """`features` where positive, and `alpha * features` elsewhere, at 0 too."""
    x = as_tensor(features)
    x = cast(x, float32) if x.dtype.is_integer else x
    if type(alpha) in (int, float) and alpha == 0:
        return relu(x)  # `-inf * 0` is NaN
    return _leaky_relu(*operands("LeakyRelu", (x, alpha)))


def crelu(features: TensorLike, axis: TensorLike = -1, name: str | None = None) -> Tensor:
    """The `relu` of `features` and of their negatives, side by side."""
    x = as_tensor(features)
    return relu(concat([x, -x], axis))


def gelu(features: TensorLike, approximate: bool = False, name: str | None = None) -> Tensor:
    """`features` times their normal distribution function, or an approximation with `tanh`."""
    x = as_tensor(features)
    if not x.dtype.is_floating:
        raise ValueError(f"gelu needs floats, not {x._describe()}.")
    return _approximate_gelu(x) if approximate else _gelu(x)


def silu(features: TensorLike, beta: TensorLike = 1.0) -> Tensor:
    """`features * sigmoid(beta * features)`, also known as swish."""
    x = as_tensor(features)
    if x.dtype.is_complex:
        return x * sigmoid(x * cast(beta, x.dtype))
    return _silu(x) if type(beta) is float and beta == 1 else _swish(x, cast(beta, x.dtype))


def softsign(features: TensorLike, name: str | None = None) -> Tensor:
    """`features / (1 + abs(features))`."""
    return SOFTSIGN.run((as_tensor(features),))
