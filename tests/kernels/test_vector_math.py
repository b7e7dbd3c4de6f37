"""The vector forms against mpmath, in units in the last place."""

import math
import re
from pathlib import Path

import mpmath as mp
import numpy as np
import pytest

from eagerflow.kernels.cpu.fused import fused_kernel
from eagerflow.kernels.functions import EXACT, SPECIAL, VECTORISED
from eagerflow.kernels.scalar import function_named, trace
from tests.helpers import run_python
from tests.kernels import fit_polynomials

PAGE = Path(__file__).parents[2] / "docs" / "scalar-functions.md"
BOUNDS = {
    name: float(bound)
    for bound, names in re.findall(r"^\| ([\d.]+) ulp \| (.*) \|$", PAGE.read_text(), re.MULTILINE)
    for name in re.findall(r"`(\w+)`", names)
}


def computed(name, *arrays):
    program, dtype = trace(function_named(name), len(arrays)), arrays[0].dtype
    kernel = fused_kernel(program, [x.shape for x in arrays], [dtype] * (len(arrays) + 1))
    return kernel(*arrays)[0]


def exact(name, *numbers):
    if name == "erfc" and abs(numbers[0]) > 40:  # mpmath gives up on huge arguments
        return mp.mpf(0 if numbers[0] > 0 else 2)
    if name in ("exp", "expm1", "sinh", "cosh", "tanh", "erf"):
        numbers = (max(min(numbers[0], 1e4), -1e4),)
    return getattr(mp, name.replace("arc", "a"))(*numbers)


def samples(name, dtype, count, seed=0):
    """All magnitudes, the usual range, and the hardest to reduce: near 1 and `n * pi / 2`."""
    rng, limits = np.random.default_rng(seed), np.finfo(dtype)
    exponents = rng.uniform(limits.minexp - limits.nmant, limits.maxexp - 0.01, count)
    reach = math.log(limits.max)
    parts = [2.0**exponents, rng.uniform(0, 2, count), rng.uniform(0, math.sqrt(reach) + 1, count)]
    parts += [rng.uniform(0, 1.2 * reach, count), 1 + 2.0 ** -rng.uniform(0, 30, count)]
    parts += [np.rint(10 ** rng.uniform(0, 10, count)) * (np.pi / 2), 1 / parts[-1]]
    x = (np.concatenate(parts) * rng.choice([-1, 1], 7 * count)).astype(dtype)
    x = x[x != 0]
    if name == "power":  # results of all magnitudes
        x = abs(x[abs(x) != 1])
        y = rng.uniform(-1.1 * reach, 1.1 * reach, len(x)) / np.log(x.astype(float))
        return x, np.where(rng.random(len(x)) < 0.5, y, rng.normal(size=len(x))).astype(dtype)
    return (x, rng.permutation(x)) if name == "arctan2" else (x,)


def worst_error(name, dtype, count, seed=0):
    arrays, limits, worst = samples(name, dtype, count, seed), np.finfo(dtype), 0.0
    rows = zip(computed(name, *arrays).tolist(), *[x.tolist() for x in arrays], strict=True)
    with mp.workprec(120):
        for result, *numbers in rows:
            true = exact(name, *numbers)
            if isinstance(true, mp.mpc):
                assert math.isnan(result), numbers
            elif abs(true) > float(limits.max):
                assert result == math.copysign(math.inf, mp.sign(true)), numbers
            else:
                exponent = math.frexp(max(abs(float(true)), float(limits.tiny)))[1]
                error = float(abs(result - true) / mp.ldexp(1, exponent - 1 - limits.nmant))
                assert math.isfinite(error), numbers
                worst = max(worst, error)
    return worst


def test_the_docs_state_a_bound_for_each():
    assert set(BOUNDS) == VECTORISED - EXACT - {"uniform_power", *SPECIAL}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", BOUNDS)
def test_error_bounds(name, dtype):
    assert worst_error(name, dtype, 150) <= BOUNDS[name]


def test_the_bounds_hold_without_fused_multiply_add():
    source = """
        from tests.kernels.test_vector_math import BOUNDS, worst_error
        from tests.kernels.test_functions import floormod_has_numpys_bits
        assert floormod_has_numpys_bits("f") and floormod_has_numpys_bits("d")
        names = ["exp", "log", "power", "sin", "erfc"]
        print([n for n in names for dtype in "fd" if worst_error(n, dtype, 50) > BOUNDS[n]])
    """
    assert run_python(source, NUMBA_CPU_NAME="generic") == "[]"


def test_the_coefficients_are_those_that_the_script_fits():
    assert fit_polynomials.FILE.read_text() == fit_polynomials.source()
