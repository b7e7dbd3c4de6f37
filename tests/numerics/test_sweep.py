"""Every elementwise function and two of its derivatives, at the edges, against mpmath."""

import functools
import itertools
import math

import mpmath as mp
import numpy as np
import pytest

import eagerflow as tf
from eagerflow.core.op import OPS
from tests.helpers import listening
from tests.numerics.functions import ENTRIES, INF
from tests.numerics.ways import run, with_derivatives

# Each is a float32 too, if it is in range, so that one exact result serves both dtypes.
SIZES = [0, 2.0**-1000, 2.0**-300, 2.0**-100, 2.0**-30, 2.0**-8, 0.375, 1 - 2.0**-14, 1]
SIZES += [1 + 2.0**-14, 2, 2.75, 9.5, 20.25, 38, 300.25, 690.25, 1500.25]
SIZES += [2.0**31, 2.0**70, 2.0**120, 2.0**300, 2.0**600, 2.0**1000, INF]
POINTS = sorted({*SIZES, *[-x for x in SIZES]})


def limit(function, x, domain):
    """The value at `x`. At an infinity or an end of the domain, the limit from inside."""
    if x not in domain:
        return float(function(mp.mpf(x)))
    inward = 1 if x == domain[0] else -1
    with mp.workprec(300):
        if abs(x) == INF:
            near, nearer = [function(-inward * mp.mpf(2) ** n) for n in (100, 200)]
        else:
            near, nearer = [function(x + inward * mp.mpf(2) ** -n) for n in (100, 200)]
    if abs(nearer) > 1.1 * abs(near):
        return math.copysign(INF, mp.sign(nearer))
    return 0.0 if abs(nearer) < 0.9 * abs(near) else float(nearer)


@functools.cache
def exact_results(name):
    entry = ENTRIES[name]
    low, high = entry.domain
    points = [x for x in POINTS if low <= x <= high and not entry.skipped(x)]
    with mp.workprec(100):
        results = [[limit(f, x, entry.domain) for x in points] for f in entry.exact]
    return np.array(points), np.array(results)


def is_right(found, true, order, dtype):
    """Relatively. In float32, a derivative may also be off by some rounding errors of 1."""
    if not math.isfinite(true):
        return found == true
    if dtype == "float64":
        return abs(found - true) <= 1e-10 * abs(true) + 1e-300
    return abs(found - true) <= 3e-5 * abs(true) + (1e-6 if order else 1e-36)


# Compiling takes most of the time, so large arrays are for functions with formulas of their own.
COMPILED = "exp log1p sqrt rsqrt reciprocal sin sinh tanh asin atan asinh acosh erfc".split()
COMPILED += "ndtri lgamma bessel_i0e sigmoid softplus softsign elu silu gelu".split()
CASES = [
    *itertools.product(ENTRIES, ["float32", "float64"], ["small"]),
    *itertools.product(ENTRIES, ["float64"], ["small replay"]),
    *itertools.product([*COMPILED, "sigmoid cross-entropy for 1"], ["float64"], ["large"]),
    *itertools.product(["sqrt", "approximate gelu"], ["float32"], ["large", "large replay"]),
    *itertools.product(["tanh", "softplus", "atan2 of x"], ["float64"], ["large replay"]),
]


@pytest.mark.parametrize(("name", "dtype", "way"), CASES)
def test_value_and_two_derivatives(name, dtype, way):
    points, exact = exact_results(name)
    with np.errstate(all="ignore"):
        fits = points.astype(dtype) == points
        points, exact = points[fits], exact[:, fits].astype(dtype).astype(float)
    entry = ENTRIES[name]
    results = run(way, with_derivatives(entry.function, 2), np.append(points, np.nan).astype(dtype))
    faults = [
        f"derivative {order} at {x:.9g} is {found}, not {true}"
        for order in range(3)
        for x, found, true in zip(points, results[order][:-1], exact[order], strict=True)
        if not is_right(float(found), float(true), order, dtype)
    ]
    assert not faults, "\n".join(faults)
    at_nan = [each[-1] for each in results]
    assert np.isnan(at_nan[:1] if entry.is_piecewise_linear else at_nan).all(), at_nan


def test_every_elementwise_op_is_swept():
    with listening() as heard:
        for entry in ENTRIES.values():
            for dtype in ("float32", "float64"):
                with_derivatives(entry.function, 3)(tf.constant(0.5, dtype))
    differentiable = {name for name, op in OPS.items() if op.elementwise and op.derivatives}
    # These only join or choose between swept ops, on several operands. The op table has them.
    others = """AbsoluteError BatchNormalization BinaryCrossEntropy CategoricalLogLikelihood
    ClippedLog Dropout EuclideanNormGrad FloorMod FullLogPoissonLoss HingeLoss HuberLoss MulNoNan
    RelativeEntropy RelativeError Rescale ShiftedLog SquaredError SquaredLogarithmicError"""
    assert differentiable - set(heard.names) - set(others.split()) == set()
