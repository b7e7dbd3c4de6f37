"""Vector forms that are made of those in `vector_math`. None overflows before its result does."""

from __future__ import annotations

import math

from eagerflow.kernels.expr import Expr, apply, where
from eagerflow.kernels.vector_math import arctan2, exp, expm1, log, log1p

_LARGE = 1e9  # from here on, the 1 in `x * x + 1` makes no difference in any precision


def _half_exp(x: Expr) -> Expr:
    """`exp(x) / 2`. The `where` makes an `Expr` of the constant, with the lanes of `x`."""
    return exp(x, factor=where(x == x, 0.5, x))


def sinh(x: Expr) -> Expr:
    grown = expm1(abs(x))
    size = where(abs(x) < 20.0, 0.5 * (grown + grown / (grown + 1.0)), _half_exp(abs(x)))
    return apply("copysign", where(abs(x) < 1e-20, x, size), x)


def cosh(x: Expr) -> Expr:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def arctan(x: Expr) -> Expr:
    return arctan2(x, where(x == x, 1.0, x))


def arcsin(x: Expr) -> Expr:
    return arctan2(x, apply("sqrt", (1.0 - x) * (1.0 + x)))


def arccos(x: Expr) -> Expr:
    return arctan2(apply("sqrt", (1.0 - x) * (1.0 + x)), x)


def arcsinh(x: Expr) -> Expr:
    size = abs(x)
    excess = x * x / (1.0 + apply("sqrt", x * x + 1.0))
    result = log1p(where(size < _LARGE, size + excess, size))
    return apply("copysign", where(size < _LARGE, result, log(size) + math.log(2)), x)


def arccosh(x: Expr) -> Expr:
    result = log1p((x - 1.0) + apply("sqrt", (x - 1.0) * (x + 1.0)))
    return where(x < 1.0, math.nan, where(x < _LARGE, result, log(x) + math.log(2)))


def arctanh(x: Expr) -> Expr:
    return apply("copysign", 0.5 * log1p(2.0 * abs(x) / (1.0 - abs(x))), x)
