"""Trigonometric and hyperbolic functions."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from eagerflow.array.casting import imag, real
from eagerflow.array.selecting import where
from eagerflow.core.conversion import as_tensor
from eagerflow.core.derivatives import keep_inputs, keep_output
from eagerflow.core.elementwise import Unary, elementwise, operands, unary
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import FLOAT, INEXACT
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


def _inverse(op_name: str, formula: np.ufunc, derivative: Callable[[Tensor], Tensor]) -> Unary:
    doc = f"The inverse of `{op_name[1:]}`."
    return unary(op_name, formula, INEXACT, lambda g, x: g * derivative(x), keep_inputs, doc=doc)


# 1 - x * x is written as a product, which stays accurate near 1.
asin = _inverse("Asin", np.arcsin, lambda x: rsqrt((1.0 - x) * (1.0 + x)))
acos = _inverse("Acos", np.arccos, lambda x: -rsqrt((1.0 - x) * (1.0 + x)))
atan = _inverse("Atan", np.arctan, lambda x: 1.0 / (1.0 + x * x))
asinh: Unary = _inverse("Asinh", np.arcsinh, lambda x: 1.0 / cosh(asinh(x)))
acosh = _inverse("Acosh", np.arccosh, lambda x: rsqrt(x - 1.0) * rsqrt(x + 1.0))
atanh = _inverse("Atanh", np.arctanh, lambda x: 1.0 / ((1.0 - x) * (1.0 + x)))

ATAN2 = elementwise(
    "Atan2",
    np.arctan2,
    FLOAT,
    [lambda g, y, x: g * x / (x * x + y * y), lambda g, y, x: -g * y / (x * x + y * y)],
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
