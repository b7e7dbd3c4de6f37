"""Trigonometric and hyperbolic functions."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from eagerflow.array.casting import imag, real
from eagerflow.array.selecting import drop_where, where
from eagerflow.core.composites import in_one_pass
from eagerflow.core.conversion import as_tensor
from eagerflow.core.derivatives import keep_all, keep_inputs, keep_output
from eagerflow.core.elementwise import Unary, elementwise, operands, unary
from eagerflow.core.op import Op
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import FLOAT, INEXACT
from eagerflow.kernels.formulas import X
from eagerflow.math.arithmetic import product_or_zero, reciprocal
from eagerflow.math.exponentials import rsqrt

sin: Unary = unary("Sin", np.sin, INEXACT, lambda g, x: g * cos(x), keep_inputs, doc="The sine.")
cos: Unary = unary("Cos", np.cos, INEXACT, lambda g, x: -g * sin(x), keep_inputs, doc="The cosine.")
tan = unary("Tan", np.tan, INEXACT, lambda g, y: g * (1.0 + y * y), keep_output, doc="The tangent.")
sinh: Unary = unary(
    "Sinh", np.sinh, INEXACT, lambda g, x: g * cosh(x), keep_inputs, doc="The hyperbolic sine."
)
cosh: Unary = unary(
    "Cosh", np.cosh, INEXACT, lambda g, x: g * sinh(x), keep_inputs, doc="The hyperbolic cosine."
)


def _inverse(op_name: str, formula: np.ufunc, slope: Callable[[Tensor], Tensor]) -> Unary:
    def derivative(g: Tensor, x: Tensor) -> Tensor:
        return product_or_zero(g, slope(x))  # at a pole, a gradient of 0 stays 0

    doc = f"The inverse of `{op_name[1:]}`."
    return unary(op_name, formula, INEXACT, derivative, keep_inputs, doc=doc)


def _hypot(x: X, y: X) -> X:
    """`np.hypot`, in functions that vectorise."""
    larger, smaller = np.maximum(abs(x), abs(y)), np.minimum(abs(x), abs(y))
    ratio = np.where(larger == smaller, 1, smaller / larger)  # not 0 / 0 or inf / inf
    return larger * np.sqrt(1 + ratio * ratio)


HYPOT: Op[Tensor] = elementwise(
    "Hypot",
    _hypot,
    FLOAT,
    [lambda g, x, y, length: g * (x / length), lambda g, x, y, length: g * (y / length)],
    keep_all,
)
_one_minus_square = unary(
    "OneMinusSquare",
    lambda x: (1 - x) * (1 + x),
    INEXACT,
    lambda g, x: -2.0 * g * x,
    keep_inputs,
    doc="`1 - x * x`. The value is accurate near 1, and the slope near 0.",
)
_atan_slope = unary(
    "AtanSlope",
    lambda x: 1 / (1 + x * x),
    INEXACT,
    lambda g, x, y: -2.0 * g * product_or_zero(x, y) * y,
    keep_all,
    doc="`1 / (1 + x * x)`, whose own slope does not underflow early.",
)


def _asinh_slope(x: Tensor) -> Tensor:
    if x.dtype.is_complex:
        return 1.0 / cosh(asinh(x))
    length = HYPOT.run((x, as_tensor(1.0, x.dtype)))
    return drop_where(length == np.inf, 1.0 / length)


asin = _inverse("Asin", np.arcsin, lambda x: rsqrt(_one_minus_square(x)))
acos = _inverse("Acos", np.arccos, lambda x: -rsqrt(_one_minus_square(x)))
atan = _inverse("Atan", np.arctan, _atan_slope)
asinh: Unary = _inverse("Asinh", np.arcsinh, _asinh_slope)
acosh = _inverse("Acosh", np.arccosh, lambda x: rsqrt(x - 1.0) * rsqrt(x + 1.0))
atanh = _inverse("Atanh", np.arctanh, lambda x: reciprocal(_one_minus_square(x)))


@in_one_pass("Atan2Grad")
def _atan2_gradient(g: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """`g * x / (x * x + y * y)`, without the squares, which overflow or vanish."""
    length = HYPOT.run((x, y))
    return drop_where(length == np.inf, product_or_zero(g, x / length / length))


ATAN2 = elementwise(
    "Atan2",
    np.arctan2,
    FLOAT,
    [lambda g, y, x: _atan2_gradient(g, x, y), lambda g, y, x: _atan2_gradient(-g, y, x)],
    keep_inputs,
)


def atan2(y: TensorLike, x: TensorLike, name: str | None = None) -> Tensor:
    """The angle of the point `(x, y)`, between -pi and pi."""
    return ATAN2.run(operands("Atan2", (y, x)))


def angle(input: TensorLike, name: str | None = None) -> Tensor:
    """The argument of a complex number. For a real one it is 0 or pi."""
    x = as_tensor(input)
    if x.dtype.is_complex:
        return atan2(imag(x), real(x))
    return where(x < 0, as_tensor(np.pi, x.dtype), 0)
