import math

import numba
import numpy as np
import pytest
import scipy.special

from eagerflow.kernels import formulas
from eagerflow.kernels.cpu import cache, compiler, elementwise, updates
from eagerflow.kernels.rule import Loop, Rule
from eagerflow.kernels.scalar import trace
from tests.helpers import FLOATS, numpy_dtype, run_python

SPECIAL = np.array([0.0, -0.0, 0.5, -1.0, 2.0, 3.25, np.inf, -np.inf, np.nan])


@pytest.mark.parametrize("function", [np.exp, np.tanh])
def test_polynomials_are_within_three_ulp(function):
    x = np.random.default_rng(0).integers(0, 2**32, 10**6, np.uint32).view(np.float32)
    x = np.concatenate([x, np.linspace(-105, 90, 10**6), SPECIAL], dtype=np.float32)
    with np.errstate(all="ignore"):
        exact = function(x.astype(np.float64)).astype(np.float32)
    actual, is_number = elementwise.run_fused(function, (x,), x.dtype), ~np.isnan(exact)
    assert np.array_equal(np.isnan(actual), ~is_number)
    np.testing.assert_array_max_ulp(actual[is_number], exact[is_number], 3)


def test_common_subexpressions_are_shared_and_uniform_ones_hoisted():
    steps = trace(lambda x, rate: x * (1 - rate) + x * (1 - rate), 1, 1).steps
    assert [(step.function, step.uniform) for step in steps] == [
        ("subtract", True),
        ("multiply", False),
        ("add", False),
    ]


def test_a_formula_may_be_longer_than_the_recursion_limit():
    def chain(x):
        for _ in range(5000):
            x = x + 1
        return x

    steps = trace(chain, 1).steps
    assert [step.args for step in steps] == [("x0", 1), *[(f"t{i}", 1) for i in range(4999)]]


def test_a_ufunc_that_only_has_a_numpy_name_is_refused():
    @numba.vectorize(["float64(float64)"])
    def exp(x):
        return 2 * x

    for ufunc in (scipy.special.log1p, scipy.special.gamma, exp):
        with pytest.raises(TypeError, match=f"{ufunc.__name__}.*not NumPy's.*These can: absolute"):
            trace(ufunc, 1)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: x if x > 0 else 0, "np.where"),
        (lambda x: max(x, 0), "np.maximum"),
        (math.sqrt, "np.sqrt"),
        (np.sum, "np.sum"),
        (np.exp2, "np.exp2.*These can: absolute"),
        (lambda x: x << 1, "np.left_shift"),
        (lambda x: x * np.ones(3), "on numbers"),
    ],
)
def test_what_a_formula_cannot_do_is_explained(formula, message):
    with pytest.raises(TypeError, match=message):
        trace(formula, 1)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("loop", [Loop.DENSE, Loop.ROWS, Loop.ALL_ROWS])
@pytest.mark.parametrize("rule", [(formulas.adam_with_amsgrad, 4, 6), (formulas.ftrl, 3, 4)])
def test_loops_vectorise_in_their_own_precision(rule, loop, dtype, monkeypatch):
    modules = []
    monkeypatch.setattr(cache, "machine_code", lambda module, _: modules.append(module))
    monkeypatch.setattr(compiler, "compile_kernel", compiler.compile_kernel.__wrapped__)
    dtypes = [np.dtype(numpy_dtype(dtype))] * (rule[1] + 1)
    updates._compiled.__wrapped__(Rule(*rule), loop, 64, *dtypes)
    lines = modules[0].splitlines()
    wanted, unwanted = ("double", "float") if dtype == "float64" else ("float", "double")
    assert any("fdiv <" in line and f"x {wanted}>" in line for line in lines)
    assert not any("fdiv <" in line and f"x {unwanted}>" in line for line in lines)


@pytest.mark.parametrize("width", [1, 3, 4, 7, 16, 21])
@pytest.mark.parametrize("loop", [Loop.ROWS, Loop.MERGED_ROWS, Loop.ALL_ROWS])
def test_sparse_updates_of_narrow_and_ragged_rows(loop, width):
    rng, rows = np.random.default_rng(0), np.array([7, 2, 7, 0])
    table, grad = [rng.integers(-9, 9, (height, width)).astype("f") for height in (9, len(rows))]
    expected = table.copy()
    np.subtract.at(expected, rows, grad)
    prepare = updates.updater(Rule(np.subtract, 1, 0), loop, (table.dtype,) * 2)
    prepare(np.empty(0), [table], grad, rows)()
    np.testing.assert_array_equal(table, expected)


CONVERSIONS = """
    import numpy as np, ml_dtypes
    from eagerflow.kernels.cpu.elementwise import run_fused
    np.seterr(all="ignore")
    for half in map(np.dtype, (np.float16, ml_dtypes.bfloat16)):
        every = np.arange(2**16, dtype=np.uint16).view(half)
        exact = every.astype(np.float32)
        np.testing.assert_array_equal(run_fused(np.positive, (every,), exact.dtype), exact)
        middles = exact[:-1] / 2 + exact[1:] / 2
        around = [np.nextafter(middles, np.float32(end)) for end in (-np.inf, np.inf)]
        values = np.concatenate([exact, middles, *around, [65519, 65520, 3.4e38, 1e-9]], dtype="f")
        rounded = run_fused(np.positive, (values,), half)
        np.testing.assert_array_equal(rounded.astype("f"), values.astype(half).astype("f"))
    print("exact")
"""


@pytest.mark.parametrize(
    "environment", [{}, {"NUMBA_CPU_NAME": "generic"}], ids=["native", "no F16C"]
)
def test_every_16_bit_value_converts_as_in_numpy(environment):
    assert run_python(CONVERSIONS, **environment) == "exact"


def test_merging_rows_sums_them_accurately():
    rows = np.r_[np.zeros(2_000_000, int), np.arange(1000) << 20]
    distinct, sums = updates._merge(rows, np.full((len(rows), 1), 0.1, "float32"), np.float32)
    assert distinct.tolist() == (np.arange(1000) << 20).tolist()
    np.testing.assert_allclose(sums[:, 0], [200_000.1] + [0.1] * 999, rtol=1e-6)
