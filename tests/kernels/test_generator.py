import math
import sys

import numpy as np
import pytest

from eagerflow.kernels import formulas
from eagerflow.kernels.cpu import cache, elementwise, source, updates
from eagerflow.kernels.rule import Loop, Rule
from eagerflow.kernels.scalar import trace
from tests.helpers import FLOATS, numpy_dtype, run_python

SPECIAL = np.array([0.0, -0.0, 0.5, -1.0, 2.0, 3.25, np.inf, -np.inf, np.nan])


@pytest.mark.parametrize("name", sorted(set(source._FUNCTIONS) - {"where"}))
def test_each_function_agrees_with_numpy(name):
    function = getattr(np, name)
    operands = [grid.ravel() for grid in np.meshgrid(*[SPECIAL] * function.nin)]
    with np.errstate(all="ignore"):
        expected = function(*operands).astype(float)
    state, rule = operands[0].copy(), Rule(lambda *args: function(*args[: function.nin]), 1, 0)
    updates.updater(rule, Loop.DENSE, (state.dtype,) * 2)(
        np.empty(0), [state], operands[-1], None
    )()
    np.testing.assert_allclose(state, expected, rtol=1e-15)
    if name in source.VECTORISED:
        actual = elementwise.run_fused(function, tuple(operands), np.dtype(float))
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("function", [np.exp, np.tanh])
def test_polynomials_are_within_three_ulp(function):
    x = np.random.default_rng(0).integers(0, 2**32, 10**6, np.uint32).view(np.float32)
    x = np.concatenate([x, np.linspace(-105, 90, 10**6), SPECIAL], dtype=np.float32)
    with np.errstate(all="ignore"):
        exact = function(x.astype(np.float64)).astype(np.float32)
    actual, is_number = elementwise.run_fused(function, (x,), x.dtype), ~np.isnan(exact)
    assert np.array_equal(np.isnan(actual), ~is_number)
    np.testing.assert_array_max_ulp(actual[is_number], exact[is_number], 3)


VECTOR_KERNELS = """
    import numpy as np
    from eagerflow.kernels import normalization, softmax, windows
    from eagerflow.kernels.cpu import elementwise, products, rows, windows as fast
    rng = np.random.default_rng(0)
    def normal(*shape):
        return rng.normal(size=shape).astype("f")
    def same(kernel, portable, *args):
        results = kernel(*args), portable(*args)
        for a, b in zip(*[each if type(each) is tuple else [each] for each in results]):
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=2e-5 * abs(b).max())
    window = windows.Window((23, 20), (3, 2), (2, 1), (1, 2))
    x, w, g = normal(70, 23, 20, 19), normal(3, 2, 19, 37), normal(70, *window.positions, 37)
    pooled, winners = windows.max_pool(x, window)
    for name, args in {
        "convolve": (x, w), "convolve_for_input": (g, w), "convolve_for_filters": (x, g),
        "depthwise": (x, w[..., 0]), "depthwise_for_input": (pooled, w[..., 0]),
        "depthwise_for_filters": (x, pooled), "max_pool": (x,), "unpool": (pooled, winners),
    }.items():
        same(getattr(fast, name), getattr(windows, name), *args, window)
    for a, b in [(normal(301, 600), normal(600, 137)), (x[:, 1:3], x[:, 3:5].mT.copy())]:
        same(lambda a, b: products.matmul(a, b, False, False), np.matmul, a, b)
        same(lambda a, b: products.matmul(a.mT.copy(), b.mT.copy(), True, True), np.matmul, a, b)
    same(rows.select, np.where, x[0, 0] > 0, x, x[0, 0, 0, :1])
    same(rows.softmax_of_rows, softmax.softmax, x * 30)
    for axes in [(3,), (0, 1, 2), (0,)]:
        same(rows.summed, lambda x, axes, keep: x.sum(axes, float, None, keep), x, axes, True)
        same(rows.standardize, normalization.standardize, x, axes, 0.1)
        scale = x.max(axes, keepdims=True)
        same(rows.standardize_gradient, normalization.standardize_gradient, x, x * x, scale, axes)
    repeated = np.broadcast_to(x[..., :1], x.shape)
    for other in (x[0, 0], x[:, :1, :, :1], x[::-1, :, :, ::-1], repeated):
        same(lambda *xs: elementwise.run_fused(np.subtract, xs, x.dtype), np.subtract, x, other)
    print("same")
"""


@pytest.mark.parametrize("environment", [{}, {"NUMBA_CPU_NAME": "generic"}], ids=["native", "SSE"])
def test_vector_kernels_agree_with_the_portable_ones(environment):
    assert run_python(VECTOR_KERNELS, **environment) == "same"


def test_common_subexpressions_are_shared_and_uniform_ones_hoisted():
    steps = trace(lambda x, rate: x * (1 - rate) + x * (1 - rate), 1, 1).steps
    assert [(step.function, step.uniform) for step in steps] == [
        ("subtract", True),
        ("multiply", False),
        ("add", False),
    ]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: x if x > 0 else 0, "np.where"),
        (lambda x: max(x, 0), "np.maximum"),
        (math.sqrt, "np.sqrt"),
        (np.sum, "np.sum"),
        (lambda x: x * np.ones(3), "on numbers"),
    ],
)
def test_what_a_formula_cannot_do_is_explained(formula, message):
    with pytest.raises(TypeError, match=message):
        trace(formula, 1)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("loop", [Loop.DENSE, Loop.ROWS, Loop.ALL_ROWS])
@pytest.mark.parametrize("rule", [(formulas.adam_with_amsgrad, 4, 6), (formulas.ftrl, 3, 4)])
def test_loops_vectorise_in_their_own_precision(rule, loop, dtype):
    program = Rule(*rule).program
    text = source.update_source(program, [np.dtype(numpy_dtype(dtype))] * (rule[1] + 1), loop)
    cache._compile("kernel", cache._HEADER + text, None)
    kernel = sys.modules["kernel"].dispatcher
    lines = kernel.inspect_llvm(kernel.signatures[0]).splitlines()
    wanted, unwanted = ("double", "float") if dtype == "float64" else ("float", "double")
    assert any("fdiv <" in line and f"x {wanted}>" in line for line in lines)
    assert not any("fdiv <" in line and f"x {unwanted}>" in line for line in lines)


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
