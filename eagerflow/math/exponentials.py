"""Powers, logarithms, and the S-shaped functions made of them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from eagerflow.array.selecting import drop_where, where
from eagerflow.core.composites import elementwise_composite, in_one_pass
from eagerflow.core.conversion import as_tensor
from eagerflow.core.derivatives import Derivative, Keeps, keep_all, keep_inputs, keep_output
from eagerflow.core.elementwise import Unary, elementwise, operands, unary
from eagerflow.core.op import Op
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import FLOAT, INEXACT, NUMERIC, float64
from eagerflow.kernels.formulas import X
from eagerflow.kernels.scalar import holds_integers
from eagerflow.math.arithmetic import product_or_zero, square


def _inexact(
    op_name: str, formula: Callable[[X], X], derivative: Derivative, keeps: Keeps, doc: str
) -> Unary:
    return unary(op_name, formula, INEXACT, derivative, keeps, doc=doc)


exp = _inexact("Exp", np.exp, lambda g, y: g * y, keep_output, "`e ** x`.")
expm1 = _inexact(
    "Expm1", np.expm1, lambda g, x: g * exp(x), keep_inputs, "`exp(x) - 1`, accurate near 0."
)
log = _inexact("Log", np.log, lambda g, x: g / x, keep_inputs, "The natural logarithm.")
log1p = _inexact(
    "Log1p", np.log1p, lambda g, x: g / (x + 1.0), keep_inputs, "`log(1 + x)`, accurate near 0."
)
# At the poles of the roots and powers, a gradient of 0 stays 0.
SQRT_GRAD: Op[Tensor] = elementwise(
    "SqrtGrad",
    lambda y, dy: np.where(dy == 0, 0, dy / (y + y)),
    INEXACT,
    [
        lambda g, y, dx: SQRT_GRAD.run((y, product_or_zero(-2.0 * g, dx))),
        lambda g, y, dx: SQRT_GRAD.run((y, g)),
    ],
    lambda inputs, output: (inputs[0], output),
)
sqrt = _inexact(
    "Sqrt", np.sqrt, lambda g, y: SQRT_GRAD.run((y, g)), keep_output, "The square root."
)
rsqrt = _inexact(
    "Rsqrt",
    lambda x: 1 / np.sqrt(x),
    lambda g, y: product_or_zero(product_or_zero(-0.5 * g, y), square(y)),
    keep_output,
    "`1 / sqrt(x)`.",
)


def _keep_for_slope(inputs: tuple[Tensor, ...], output: Tensor) -> tuple[Tensor, ...]:
    """What `tanh` and `sigmoid` keep for their slope: the input in float64, else the output.

    The slope is cheapest from the output, but loses its digits where that rounds to 1. Those who
    choose float64 want the accuracy.
    """
    return inputs if output._kind.dtype is float64 else (output,)


def _tanh_tail_gradient(x: X, dy: X) -> X:
    decay = np.exp(-2 * abs(x))
    return dy * (4 * decay / np.square(1 + decay))


def _sigmoid_tail_gradient(x: X, dy: X) -> X:
    decay = np.exp(-x)  # as in `sigmoid`, so that a fused loop computes it once
    y = 1 / (1 + decay)
    return dy * (y * np.where(x > 0, decay * y, 1 - y))


TANH_TAIL_GRAD: Op[Tensor] = elementwise(
    "TanhTailGrad",
    _tanh_tail_gradient,
    FLOAT,
    [
        lambda g, x, dy: TANH_TAIL_GRAD.run((x, -2.0 * g * dy * tanh(x))),
        lambda g, x, dy: TANH_TAIL_GRAD.run((x, g)),
    ],
    keep_inputs,
)
SIGMOID_TAIL_GRAD: Op[Tensor] = elementwise(
    "SigmoidTailGrad",
    _sigmoid_tail_gradient,
    FLOAT,
    [
        lambda g, x, dy: SIGMOID_TAIL_GRAD.run((x, g * dy * tanh(-0.5 * x))),
        lambda g, x, dy: SIGMOID_TAIL_GRAD.run((x, g)),
    ],
    keep_inputs,
)
TANH_GRAD_GRAD: Op[Tensor] = elementwise(
    "TanhGradGrad",
    lambda a, b, c: -2 * a * b * c,
    INEXACT,
    [
        lambda g, a, b, c: TANH_GRAD_GRAD.run((g, b, c)),
        lambda g, a, b, c: TANH_GRAD_GRAD.run((a, g, c)),
        lambda g, a, b, c: TANH_GRAD_GRAD.run((a, b, g)),
    ],
    keep_inputs,
)
TANH_GRAD: Op[Tensor] = elementwise(
    "TanhGrad",
    lambda y, dy: dy * (1 - y * y),
    INEXACT,
    [lambda g, y, dy: TANH_GRAD_GRAD.run((y, dy, g)), lambda g, y, dy: TANH_GRAD.run((y, g))],
    keep_inputs,
)
tanh: Unary = _inexact(
    "Tanh",
    np.tanh,
    lambda g, kept: (TANH_TAIL_GRAD if kept._kind.dtype is float64 else TANH_GRAD).run((kept, g)),
    _keep_for_slope,
    "The hyperbolic tangent.",
)
SIGMOID_GRAD: Op[Tensor] = elementwise(
    "SigmoidGrad",
    lambda y, dy: dy * y * (1 - y),
    INEXACT,
    [lambda g, y, dy: g * dy * (1.0 - (y + y)), lambda g, y, dy: SIGMOID_GRAD.run((y, g))],
    keep_inputs,
)
sigmoid = _inexact(
    "Sigmoid",
    lambda x: 1 / (1 + np.exp(-x)),
    lambda g, kept: (SIGMOID_TAIL_GRAD if kept._kind.dtype is float64 else SIGMOID_GRAD).run(
        (kept, g)
    ),
    _keep_for_slope,
    "`1 / (1 + exp(-x))`.",
)


def _base_gradient(g: Tensor, x: Tensor, y: Tensor, power: Tensor) -> Tensor:
    # The derivative of x ** 0 is 0 even at x = 0, where the plain formula gives 0 * inf.
    base = where((x == 0.0) & (y == 0.0), 1.0, x)
    return product_or_zero(g * y, POW.run((base, y - 1.0)))


def _exponent_gradient(g: Tensor, x: Tensor, y: Tensor, power: Tensor) -> Tensor:
    has_no_log = x == 0.0 if x.dtype.is_complex else x <= 0.0
    return g * product_or_zero(drop_where(has_no_log, power), log(where(has_no_log, 1.0, x)))


def _power(x: X, y: X) -> X:
    if holds_integers(y) and (y < 0).any():  # CuPy would give 0
        raise ValueError("integers to negative integer powers are not allowed")
    return np.power(x, y)


POW: Op[Tensor] = elementwise(
    "Pow", _power, NUMERIC, [_base_gradient, _exponent_gradient], keep_all
)


def _whole_power(exponent: int) -> Op[Tensor]:
    """Declares `x ** exponent` as a few products, which take a tenth of the time of `POW`."""

    def multiplied(x: Tensor, count: int = exponent) -> Tensor:
        if count == 1:
            return x
        squared = square(multiplied(x, count // 2))
        return squared * x if count % 2 else squared

    return elementwise_composite("Pow", multiplied, is_builtin=False)


_WHOLE_POWERS: dict[object, Op[Tensor]] = {n: _whole_power(n) for n in range(2, 9)}


def pow(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """`x ** y`. Where `x` is not positive, the gradient for `y` is 0."""
    if type(y) is int and y == 2:
        return square(x)
    if type(y) in (int, float) and y in _WHOLE_POWERS:
        x = as_tensor(x)
        if x._kind.dtype.is_floating:
            return _WHOLE_POWERS[y].run((x,))
    return POW.run(operands("Pow", (x, y)))


SOFTPLUS = elementwise(
    "Softplus",
    lambda x: np.maximum(x, 0) + np.log1p(np.exp(-abs(x))),
    FLOAT,
    [lambda g, x: g * sigmoid(x)],
    keep_inputs,
)


def softplus(features: TensorLike, name: str | None = None) -> Tensor:
    """`log(1 + exp(features))`, without overflow."""
    return SOFTPLUS.run((as_tensor(features),))


_log_sigmoid = in_one_pass("LogSigmoid")(lambda x: -softplus(-x))


def log_sigmoid(x: TensorLike, name: str | None = None) -> Tensor:
    """`log(sigmoid(x))`, accurate for very negative `x`."""
    return _log_sigmoid(as_tensor(x))
