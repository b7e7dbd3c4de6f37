"""How a gamma-distributed number moves with `alpha`, if it stays at the same quantile.

That slope is `-(dP / d alpha) / density`, where `P` is the distribution function (implicit
reparameterisation). Three expansions cover all arguments, each with a fixed number of terms. They
are written once, in ops: compiled they make the kernel, and differentiated the higher orders.
"""

from __future__ import annotations

import functools
import math
import sys
from fractions import Fraction

import numpy as np

from eagerflow import dtypes
from eagerflow.array.selecting import where
from eagerflow.core.composites import recorded, scalar_program
from eagerflow.core.devices import gpu_backend
from eagerflow.core.op import Kernels, Op
from eagerflow.core.tensor import Tensor
from eagerflow.kernels import Kernel
from eagerflow.kernels.cpu.fused import loop_for_any_layout
from eagerflow.math.exponentials import log
from eagerflow.math.special import digamma
from eagerflow.math.statistics import polyval

# These thresholds and numbers of terms are tuned together, and give about 13 digits.
_LARGE_ALPHA, _LARGE_X = 10.0, 5.0
_SERIES_TERMS, _FRACTION_TERMS, _ASYMPTOTIC_TERMS = 36, 20, 14
_NEGLIGIBLE = 1e-16


def _by_series(alpha: Tensor, x: Tensor) -> Tensor:
    """For small `x`, from `P = density * x / alpha * (1 + x / (alpha + 1) * (1 + ...))`."""
    total: Tensor | float = 1.0
    decline: Tensor | float = 0.0  # minus the derivative of `total` for `alpha`
    for k in range(_SERIES_TERMS, 0, -1):
        inverse = 1.0 / (alpha + float(k))
        ratio = x * inverse
        total, decline = ratio * total + 1.0, ratio * (inverse * total + decline)
    return x / alpha * ((digamma(alpha + 1.0) - log(x)) * total + decline)


def _by_fraction(alpha: Tensor, x: Tensor) -> Tensor:
    """For large `x`, from `1 - P = density * x / fraction`, with Legendre's continued fraction."""
    excess = x - alpha
    inverse = 1.0 / (excess + (2.0 * _FRACTION_TERMS + 1.0))
    growth = -inverse  # the derivative of `log(fraction)` for `alpha`
    for k in map(float, range(_FRACTION_TERMS, 0, -1)):
        ratio = inverse * k
        tail = ratio * (k - alpha)
        inverse = 1.0 / (excess + (2.0 * k - 1.0) - tail)
        growth = (tail * growth + ratio - 1.0) * inverse
    return x * inverse * (log(x) - digamma(alpha) - growth)


@functools.cache
def _asymptotic_polynomials() -> list[list[float]]:
    """The `g[k]` in `slope = x / alpha * sum(g[k](t) / alpha**k)`, with `t = log(x / alpha)`.

    The slope's differential equation in `x` gives `g[0] = t / (exp(t) - 1)`, and
    `g[k + 1] = (g[k]' - g[k]'(0)) / (exp(t) - 1)`. Highest powers come first.
    """
    exact = [Fraction(1)]
    for n in range(1, 4 * _ASYMPTOTIC_TERMS):  # each step below uses up two terms
        exact.append(-sum([exact[j] / math.factorial(n - j + 1) for j in range(n)], Fraction(0)))
    first = series = np.array(exact, float)
    polynomials = []
    for k in range(_ASYMPTOTIC_TERMS):
        degree = np.flatnonzero(abs(series) > _NEGLIGIBLE * _LARGE_ALPHA**k).max(initial=0)
        polynomials.append(series[degree::-1].tolist())
        quotient = (series * np.arange(len(series)))[2:]
        series = np.convolve(quotient, first)[: len(quotient)]
    return polynomials[::-1]


def _by_asymptotics(alpha: Tensor, x: Tensor) -> Tensor:
    """For large `alpha`, and `x` within a factor of e from it."""
    ratio = x / alpha
    t = log(ratio)
    return ratio * polyval([polyval(g, t) for g in _asymptotic_polynomials()], 1.0 / alpha)


def _slope(alpha: Tensor, x: Tensor) -> Tensor:
    is_zero = x < sys.float_info.min
    is_central = (alpha >= _LARGE_ALPHA) & (x > alpha / math.e) & (x / math.e < alpha)
    is_high = (x > _LARGE_X) & (x > alpha) & ~is_central
    is_low = ~(is_zero | is_central | is_high)  # NaN is here too
    slope: Tensor | float = 0.0
    for applies, expansion in [
        (is_low, _by_series),
        (is_high, _by_fraction),
        (is_central, _by_asymptotics),
    ]:
        # Where it does not apply, it gets arguments for which all its steps stay finite.
        found = expansion(where(applies, alpha, 1.0), where(applies, x, 1.0))
        slope = where(applies, found, slope)
    assert isinstance(slope, Tensor)
    return slope


@functools.cache
def _compiled(for_gpu: bool) -> Kernel:
    program = scalar_program(recorded(_slope, [dtypes.FLOAT] * 2))
    if for_gpu:
        return gpu_backend().fused(program, [(), ()], [np.dtype(np.float64)] * 3, [None])
    return loop_for_any_layout(program)


def _on_cpu(alpha: np.ndarray, x: np.ndarray) -> np.ndarray:
    slopes = np.empty(x.size)
    _compiled(False)(alpha.ravel(), x.ravel(), slopes)
    return slopes.reshape(x.shape)


# Its inputs are `alpha` and the samples, in one shape. It is not an `elementwise` op, because those
# run on NumPy for small arrays, which would take a call for each of some 800 steps.
GAMMA_SLOPE: Op[Tensor] = Op(
    "RandomGammaGrad",
    _on_cpu,
    [frozenset({dtypes.float64})],
    fast=Kernels(cuda=lambda alpha, x: _compiled(True)(alpha, x)[0]),
    composite=_slope,
    pointwise=True,
)
