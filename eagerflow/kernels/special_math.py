"""Special functions that the C library lacks, without branches, for both devices.

Each takes and returns float64: `in_float64` makes an entry of `functions.FUNCTIONS` of it. At
poles and infinities they agree with SciPy, which computes them for small arrays.
docs/scalar-functions.md has their error bounds.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction

from eagerflow.kernels import coefficients
from eagerflow.kernels.expr import FLOAT64, Expr, apply, multiply_add, where
from eagerflow.kernels.vector_math import parts, polynomial

_LARGE = 8  # from here on, a function is its asymptotic form plus a polynomial in `1 / x`
_DIGAMMA_ZERO = Fraction("1.4616321449683623412626595423257213284681962")
_BESSEL_POLYNOMIALS: list[tuple[Mapping[int, Sequence[float]], ...]] = [
    (coefficients.I0, coefficients.I0_TAIL),
    (coefficients.I1, coefficients.I1_TAIL),
    (coefficients.I2, coefficients.I2_TAIL),
]


def in_float64(function: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """The function for any float. In float32, the cancellations in these would cost many bits."""

    def widened(x: Expr) -> Expr:
        result = function(x.astype(FLOAT64))
        return result.astype(x.dtype) if x.dtype.kind == "f" else result

    return widened


def _past_integer(x: Expr) -> Expr:
    """`x` minus the nearest integer. The subtraction is exact."""
    return x - apply("rint", x)


def _sine(r: Expr) -> Expr:
    """`sin(pi * r) / pi`, for `r` between -1/2 and 1/2."""
    return r * polynomial(r * r, coefficients.SIN_PI)


def gammaln(x: Expr) -> Expr:
    is_reflected = x < -0.5
    z = where(is_reflected, -x, x)
    is_large = z >= _LARGE
    # gamma(z + 1) = z * gamma(z) leads from a small `z` to `2 + t`, up or down.
    whole, t = apply("rint", z), _past_integer(z)
    factors = where(whole == 0.0, abs(z) * (1.0 + z), where(whole == 1.0, z, 1.0))
    for step in range(1, _LARGE - 1):
        factors = where(whole >= step + 2, factors * (z - step), factors)
    logarithm = apply("log", where(is_large, z, factors))
    small = t * polynomial(t, coefficients.LGAMMA) + where(whole < 2.0, -logarithm, logarithm)

    inverse = 1.0 / z
    rest = inverse * polynomial(inverse * inverse, coefficients.LGAMMA_TAIL)
    stirling = multiply_add(z - 0.5, logarithm - 1.0, rest + 0.5 * math.log(2 * math.pi / math.e))
    result = where(is_large, stirling, small)

    # gamma(-z) * gamma(z) = -pi / (z * sin(pi * z))
    reflected = where(t == 0.0, math.inf, -apply("log", abs(z * _sine(t))) - result)
    return where(abs(x) == math.inf, x, where(is_reflected, reflected, result))


def psi(x: Expr) -> Expr:
    """Digamma."""
    z = where(x < 0.0, 1.0 - x, x)
    whole = apply("floor", z)
    fraction = z - whole
    # At `1 + fraction`. With the zero as a factor, the result is accurate right up to that.
    zero, zero_low = parts(_DIGAMMA_ZERO - 1, x)
    base = ((fraction - zero) - zero_low) * polynomial(fraction - 0.5, coefficients.DIGAMMA)
    # psi(z + 1) = psi(z) + 1 / z leads from there to `z`. The steps share one division.
    numerator, denominator = where(whole == 0.0, -1.0, z * 0.0), where(whole == 0.0, z, 1.0)
    for step in range(1, _LARGE - 1):
        is_taken, divisor = whole > step, z - step
        numerator = where(is_taken, multiply_add(numerator, divisor, denominator), numerator)
        denominator = where(is_taken, denominator * divisor, denominator)

    inverse = 1.0 / z
    rest = multiply_add(inverse, polynomial(inverse * inverse, coefficients.DIGAMMA_TAIL), 0.5)
    result = where(z >= _LARGE, apply("log", z) - inverse * rest, base + numerator / denominator)

    # psi(x) = psi(1 - x) - pi / tan(pi * x)
    r = _past_integer(x)
    reflected = result - math.pi * _sine(0.5 - abs(r)) / _sine(r)
    return where(x < 0.0, where(r == 0.0, math.nan, reflected), result)


def trigamma(x: Expr) -> Expr:
    z = where(x < 0.0, 1.0 - x, x)
    # Four steps of trigamma(z) = trigamma(z + 1) + 1 / z**2, the smallest terms first.
    inverse = 1.0 / (z + 3.5)
    result = inverse * polynomial(inverse * inverse, coefficients.TRIGAMMA_TAIL)
    for step in (3.0, 2.0, 1.0, 0.0):
        inverse = 1.0 / (z + step)
        result = multiply_add(inverse, inverse, result)
    # trigamma(x) + trigamma(1 - x) = (pi / sin(pi * x))**2
    inverse = 1.0 / _sine(_past_integer(x))
    reflected = where(x == -math.inf, math.inf, multiply_add(inverse, inverse, -result))
    return where(x < 0.0, reflected, result)


def _erfinv_ratio(margin: Expr) -> Expr:
    """`erfinv(x) / x`, from `margin = 1 - x**2`. That keeps its digits where `x` rounds to 1."""
    w = -apply("log", margin)
    root = apply("sqrt", w)
    inverse = 1.0 / root
    tail = polynomial(inverse - 5 / 16, coefficients.ERFINV_TAIL)
    far_tail = polynomial(inverse - 1 / 8, coefficients.ERFINV_FAR_TAIL)
    middle = polynomial(w - 3.0, coefficients.ERFINV)
    return where(w < 6.0, middle, root * where(w < 25.0, tail, far_tail))


def erfinv(x: Expr) -> Expr:
    return where(x == 0.0, 0.0, x * _erfinv_ratio((1.0 - x) * (1.0 + x)))


def ndtri(p: Expr) -> Expr:
    return math.sqrt(2) * (2.0 * p - 1.0) * _erfinv_ratio(4.0 * p * (1.0 - p))


def _scaled_bessel(order: int, x: Expr) -> Expr:
    """The modified Bessel function of `abs(x)`, times `exp(-abs(x))`."""
    (near_zero, tail), size = _BESSEL_POLYNOMIALS[order], abs(x)
    small = apply("exp", -size) * polynomial(size * size, near_zero)
    for _ in range(order):
        small = small * size
    large = polynomial(1.0 / size - 1 / 16, tail) / apply("sqrt", size)
    return where(size < _LARGE, small, large)


def i0e(x: Expr) -> Expr:
    return _scaled_bessel(0, x)


def i1e(x: Expr) -> Expr:
    size = _scaled_bessel(1, x)
    return where(x < 0.0, -size, size)


def i2e(x: Expr) -> Expr:
    return _scaled_bessel(2, x)
