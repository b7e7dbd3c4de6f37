"""Special functions. What has no vector form runs on SciPy, which loads at its first use."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from eagerflow.array.selecting import drop_where, where
from eagerflow.core.callers import expects_infinity
from eagerflow.core.composites import in_one_pass
from eagerflow.core.conversion import as_tensor
from eagerflow.core.derivatives import (
    Derivative,
    Keeps,
    keep_all,
    keep_inputs,
    keep_output,
    not_implemented,
)
from eagerflow.core.elementwise import Unary, elementwise, operands, unary
from eagerflow.core.op import Location, Op
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import FLOAT
from eagerflow.interrupts import imported
from eagerflow.kernels.formulas import X
from eagerflow.kernels.functions import FUNCTIONS
from eagerflow.kernels.scalar import function_named
from eagerflow.math.arithmetic import abs, product_or_zero, sign
from eagerflow.math.exponentials import exp, rsqrt
from eagerflow.math.guarded import xlog1py, xlogy
from eagerflow.math.reductions import reduce_sum
from eagerflow.math.statistics import polyval

_ERF_SLOPE = 2 / math.sqrt(math.pi)  # at 0
_HANKEL_FROM, _HANKEL_TERMS = 30.0, 16  # from there on, that many terms give all of float64


def _scipy(name: str) -> Callable[..., X]:
    if name in FUNCTIONS:
        return function_named(name)

    def formula(*args: X) -> X:
        return getattr(imported("scipy.special"), name)(*args)

    return formula


def _unary(op_name: str, scipy_name: str, derivative: Derivative, keeps: Keeps, doc: str) -> Unary:
    return unary(op_name, _scipy(scipy_name), FLOAT, derivative, keeps, doc=doc)


@in_one_pass("ErfGrad")
def _erf_gradient(g: Tensor, x: Tensor) -> Tensor:
    # For large `abs(x)`, `exp(-x * x)` is 0 in any dtype, and its own slope would be `inf * 0`.
    return drop_where(abs(x) > 30.0, g * _ERF_SLOPE * exp(-x * x))


erf = _unary("Erf", "erf", _erf_gradient, keep_inputs, "The error function.")
erfc = _unary(
    "Erfc",
    "erfc",
    lambda g, x: _erf_gradient(-g, x),
    keep_inputs,
    "`1 - erf(x)`, accurate for large `x`.",
)
erfinv = _unary(
    "Erfinv",
    "erfinv",
    lambda g, y: g / _ERF_SLOPE * exp(y * y),
    keep_output,
    "The inverse of `erf`.",
)
ndtri = _unary(
    "Ndtri",
    "ndtri",
    lambda g, y: g * math.sqrt(2 * math.pi) * exp(0.5 * y * y),
    keep_output,
    "The quantile of the standard normal distribution.",
)
_trigamma: Unary = _unary(
    "Trigamma", "trigamma", lambda g, x: g * polygamma(2.0, x), keep_inputs, "`polygamma(1, x)`."
)
digamma: Unary = _unary(
    "Digamma", "psi", lambda g, x: g * _trigamma(x), keep_inputs, "The derivative of `lgamma`."
)
lgamma = unary(
    "Lgamma",
    lambda x: np.where(x == -np.inf, np.inf, _scipy("gammaln")(x)),  # SciPy has -inf there
    FLOAT,
    lambda g, x: g * digamma(x),
    keep_inputs,
    doc="The logarithm of the absolute value of the gamma function.",
)


def _polygamma(order: X, x: X) -> X:
    higher = (-1.0) ** (order + 1) * _scipy("gamma")(order + 1) * _scipy("zeta")(order + 1, x)
    return np.where(order == 0, _scipy("psi")(x), higher) if np.any(order == 0) else higher


# Logarithms keep the factors of a density in range, but have no slope where a factor is 0.
@expects_infinity
def _gamma_density(a: Tensor, x: Tensor) -> Tensor:
    by_power = x ** (a - 1.0) * exp(-x - lgamma(a))
    by_logarithm = exp(xlogy(a - 1.0, x) - x - lgamma(a))
    return where(x < 1.0, by_power, drop_where(x == np.inf, by_logarithm))


@expects_infinity
def _beta_density(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    log_factor = lgamma(a + b) - lgamma(a) - lgamma(b)
    by_power = product_or_zero(x ** (a - 1.0) * (1.0 - x) ** (b - 1.0), exp(log_factor))
    by_logarithm = exp(xlogy(a - 1.0, x) + xlog1py(b - 1.0, -x) + log_factor)
    return where((x == 0.0) | (x == 1.0), by_power, by_logarithm)


def _in_last_input(
    op_name: str,
    formula: Callable[..., X],
    parameters: int,
    derivative: Derivative,
    location: Location = Location.INPUTS,
) -> Op[Tensor]:
    """An op with a derivative for its last input, and none for the `parameters` before it."""
    missing = [not_implemented(f"{op_name} for its parameters")] * parameters
    return elementwise(op_name, formula, FLOAT, [*missing, derivative], keep_inputs, location)


POLYGAMMA = _in_last_input(
    "Polygamma", _polygamma, 1, lambda g, a, x: g * polygamma(a + 1.0, x), Location.HOST
)
ZETA = _in_last_input(
    "Zeta", _scipy("zeta"), 1, lambda g, x, q: -g * x * zeta(x + 1.0, q), Location.HOST
)
IGAMMA = _in_last_input("Igamma", _scipy("gammainc"), 1, lambda g, *at: g * _gamma_density(*at))
IGAMMAC = _in_last_input("Igammac", _scipy("gammaincc"), 1, lambda g, *at: -g * _gamma_density(*at))
BETAINC = _in_last_input("Betainc", _scipy("betainc"), 2, lambda g, *at: g * _beta_density(*at))


def polygamma(a: TensorLike, x: TensorLike, name: str | None = None) -> Tensor:
    """The `a`-th derivative of `digamma`."""
    return POLYGAMMA.run(operands("Polygamma", (a, x)))


def zeta(x: TensorLike, q: TensorLike, name: str | None = None) -> Tensor:
    """Hurwitz's zeta function. Only `q` has a gradient."""
    return ZETA.run(operands("Zeta", (x, q)))


def igamma(a: TensorLike, x: TensorLike, name: str | None = None) -> Tensor:
    """The regularised lower incomplete gamma function. Only `x` has a gradient."""
    return IGAMMA.run(operands("Igamma", (a, x)))


def igammac(a: TensorLike, x: TensorLike, name: str | None = None) -> Tensor:
    """`1 - igamma(a, x)`."""
    return IGAMMAC.run(operands("Igammac", (a, x)))


def betainc(a: TensorLike, b: TensorLike, x: TensorLike, name: str | None = None) -> Tensor:
    """The regularised incomplete beta function. Only `x` has a gradient."""
    return BETAINC.run(operands("Betainc", (a, b, x)))


def lbeta(x: TensorLike, name: str | None = None) -> Tensor:
    """The logarithm of the beta function of the values along the last axis."""
    x = as_tensor(x)
    return reduce_sum(lgamma(x), -1) - lgamma(reduce_sum(x, -1))


def erfcinv(x: TensorLike, name: str | None = None) -> Tensor:
    """The inverse of `erfc`."""
    return ndtri(0.5 * as_tensor(x)) * -math.sqrt(0.5)


def _bessel_gradient(g: Tensor, order: Tensor, x: Tensor, y: Tensor) -> Tensor:
    below, above = (BESSEL.run((abs(order + step), x)) for step in (-1.0, 1.0))
    return g * (0.5 * (below + above) - sign(x) * y)


def _far_bessel_slope(order: int, x: Tensor) -> Tensor:
    """The slope for a large `abs(x)`, from Hankel's series in `1 / x`, term by term."""
    coefficient, slopes = 1 / math.sqrt(2 * math.pi), []
    for k in range(_HANKEL_TERMS):
        slopes.append(-(k + 0.5) * coefficient)
        coefficient *= ((2 * k + 1) ** 2 - 4 * order**2) / (8 * (k + 1))
    inverse = 1.0 / abs(x)
    slope = polyval(slopes[::-1], inverse) * inverse * rsqrt(abs(x))
    return slope if order % 2 else slope * sign(x)


# The usual formulas for these slopes are differences, which lose a digit each time `x` grows
# tenfold. So a large `x` uses a series.
@in_one_pass("BesselI0eGrad")
def _i0e_gradient(g: Tensor, x: Tensor, y: Tensor) -> Tensor:
    near = bessel_i1e(x) - sign(x) * y
    return g * where(abs(x) > _HANKEL_FROM, _far_bessel_slope(0, x), near)


@in_one_pass("BesselI1eGrad")
def _i1e_gradient(g: Tensor, x: Tensor, y: Tensor) -> Tensor:
    near = 0.5 * (bessel_i0e(x) + _bessel_i2e(x)) - sign(x) * y
    return g * where(abs(x) > _HANKEL_FROM, _far_bessel_slope(1, x), near)


# Each order's derivative needs the orders beside it. The first three have fast ops of their own.
BESSEL: Op[Tensor] = elementwise(
    "BesselIe", _scipy("ive"), FLOAT, [None, _bessel_gradient], keep_all, Location.HOST
)
bessel_i0e: Unary = _unary(
    "BesselI0e",
    "i0e",
    _i0e_gradient,
    keep_all,
    "The modified Bessel function of order 0, times `exp(-abs(x))`.",
)
bessel_i1e: Unary = _unary(
    "BesselI1e",
    "i1e",
    _i1e_gradient,
    keep_all,
    "The modified Bessel function of order 1, times `exp(-abs(x))`.",
)
_bessel_i2e: Unary = _unary(
    "BesselI2e",
    "i2e",
    lambda g, x, y: _bessel_gradient(g, as_tensor(2.0, x.dtype), x, y),
    keep_all,
    "The modified Bessel function of order 2, times `exp(-abs(x))`.",
)
