"""The functions of `vector_code` that are made of several instructions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np


def _polynomial(code: Any, x: Any, *coefficients: float) -> Any:
    """From the highest power down."""
    result: Any = coefficients[0]
    for coefficient in coefficients[1:]:
        result = code.multiply_add(result, x, coefficient)
    return result


def _reduced(code: Any, x: Any) -> tuple[Any, Any]:
    """`n` and `expm1(r)` for `x = n * log(2) + r`, by Taylor's series. For float32."""
    n = np.floor(code.multiply_add(x, 1 / math.log(2), 0.5))
    high = 0.693359375  # few enough bits that its product with `n` is exact
    r = code.multiply_add(n, high - math.log(2), code.multiply_add(n, -high, x))
    series = _polynomial(code, r, *[1 / math.factorial(power) for power in range(7, 1, -1)])
    return n, code.multiply_add(r * r, series, r)


def _exp(code: Any, x: Any) -> Any:
    # What underflows is computed as `exp(0)`: arithmetic that ends in a subnormal number is slow.
    n, rest = _reduced(code, np.where(x > -104.0, np.where(x < 89.0, x, 89.0), 0.0))
    half = np.floor(n * 0.5)  # two factors reach infinity and the subnormal numbers
    result = (rest + 1.0) * code.power_of_two(half) * code.power_of_two(n - half)
    return np.where(x > -104.0, result, np.where(x == x, 0.0, x))


def _tanh(code: Any, x: Any) -> Any:
    n, rest = _reduced(code, np.where(abs(x) < 10.0, abs(x), 10.0) * 2.0)
    scale = code.power_of_two(n)
    grown = code.multiply_add(rest, scale, scale - 1.0)
    size = grown / (grown + 2.0)
    return np.where(x > 0.0, size, np.where(x < 0.0, -size, x))


COMPOSITES: dict[str, Callable[..., Any]] = {
    "negative": lambda code, x: -0.0 - x,
    "positive": lambda code, x: x,
    "square": lambda code, x: x * x,
    "reciprocal": lambda code, x: 1.0 / x,
    "sign": lambda code, x: np.where(x > 0.0, 1.0, np.where(x < 0.0, -1.0, abs(x))),
    "maximum": lambda code, x, y: np.where((x > y) | (x != x), x, y),
    "minimum": lambda code, x, y: np.where((x < y) | (x != x), x, y),
    "isnan": lambda code, x: x != x,
    "isinf": lambda code, x: abs(x) == math.inf,
    "isfinite": lambda code, x: abs(x) < math.inf,
    "exp": _exp,
    "tanh": _tanh,
}
