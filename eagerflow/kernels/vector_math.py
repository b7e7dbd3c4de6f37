"""Vector forms of the C library's functions, which `functions.FUNCTIONS` names."""

from __future__ import annotations

import math

import numpy as np

from eagerflow.kernels.expr import Expr, Number, apply, multiply_add, where


def _polynomial(x: Expr, *coefficients: float) -> Number:
    """The coefficients go from the highest power down."""
    result: Number = coefficients[0]
    for coefficient in coefficients[1:]:
        result = multiply_add(result, x, coefficient)
    return result


def _reduced(x: Expr) -> tuple[Expr, Expr]:
    """The integer `n` and `expm1(r)` for `x = n * log(2) + r`, by Taylor's series."""
    n = apply("floor", multiply_add(x, 1 / math.log(2), 0.5))
    high = 0.693359375  # few enough bits that its product with `n` is exact
    r = multiply_add(n, high - math.log(2), multiply_add(n, -high, x))
    series = _polynomial(r, *[1 / math.factorial(power) for power in range(7, 1, -1)])
    return n.astype(np.int32), multiply_add(r * r, series, r)


def _power_of_two(n: Expr) -> Expr:
    """`2 ** n` as float32, where that is a normal number."""
    return ((n + 127) << 23).view(np.float32)


def exp_float32(x: Expr) -> Expr:
    """Within 3 ulp."""
    # What underflows is computed as `exp(0)`: arithmetic that ends in a subnormal number is slow.
    n, rest = _reduced(where(x > -104.0, where(x < 89.0, x, 89.0), 0.0))
    half = n >> 1  # two factors reach infinity and the subnormal numbers
    result = (rest + 1.0) * _power_of_two(half) * _power_of_two(n - half)
    return where(x > -104.0, result, where(x == x, 0.0, x))


def tanh_float32(x: Expr) -> Expr:
    """Within 3 ulp."""
    n, rest = _reduced(where(abs(x) < 10.0, abs(x), 10.0) * 2.0)
    scale = _power_of_two(n)
    grown = multiply_add(rest, scale, scale - 1.0)
    size = grown / (grown + 2.0)
    return where(x > 0.0, size, where(x < 0.0, -size, x))
