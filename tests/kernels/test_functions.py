"""Each function of the table against NumPy, at special values, in every kind of loop."""

import numpy as np
import pytest
from scipy import special

import eagerflow as tf
from eagerflow.kernels import SMALL
from eagerflow.kernels.cpu import CpuBackend
from eagerflow.kernels.functions import IN_FORMULAS
from eagerflow.kernels.rule import Loop, Rule
from eagerflow.kernels.scalar import function_named, trace

BACKEND = CpuBackend()
UNARY_AND_BINARY = sorted(IN_FORMULAS - {"where", "uniform_power"})


def of_two_operands(name):
    function = getattr(np, name, None) or getattr(special, name, None) or function_named(name)
    return function if getattr(function, "nin", 1) == 2 else lambda x, y: function(x)


FORMULAS = {
    **{name: of_two_operands(name) for name in UNARY_AND_BINARY},
    "where": lambda x, y: np.where(x, y, -y),
    "uniform_power": lambda x, y: x**1.5,
}
IN_EACH_PRECISION = pytest.mark.parametrize("dtype", [np.dtype("f4"), np.dtype("f8")], ids=str)


@pytest.fixture(autouse=True)
def no_warnings():
    with np.errstate(all="ignore"):
        yield


def special_pairs(dtype):
    """Each pair of special values, often enough that an eager op takes its compiled loop."""
    limits = np.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.tiny, 0.5, 1, 2.5, 3, 100, limits.max, np.inf]
    values = np.array([*sizes, *np.negative(sizes), np.nan], dtype)
    return [np.resize(grid, 4 * SMALL + 3) for grid in np.meshgrid(values, values)]


def assert_like_numpy(name, actual, x, y):
    expected = FORMULAS[name](x, y).astype(x.dtype)
    assert np.array_equal(np.isnan(actual), np.isnan(expected)), name
    compared = ~np.isnan(expected)
    if name in ("maximum", "minimum"):  # NumPy's choice between 0 and -0 depends on the processor
        compared &= (x != 0) | (y != 0)
    if name == "gammaln":  # SciPy's overflows for the smallest doubles, and cancels near its zeros
        compared &= (abs(x) != 5e-324) & (x != -2.5)
    actual, expected = actual[compared], expected[compared]
    assert np.array_equal(np.signbit(actual), np.signbit(expected)), name
    ulps = 0 if name in BACKEND.fusable(exactly=True) else 4
    limits = np.finfo(x.dtype)
    tolerances = ulps * limits.eps, ulps * limits.smallest_subnormal
    np.testing.assert_allclose(actual, expected, *tolerances, err_msg=name)


def all_functions(x, y):
    return [formula(x, y) for formula in FORMULAS.values()]


def test_the_sweep_covers_the_table():
    assert {step.function for step in trace(all_functions, 2).steps} == IN_FORMULAS


@IN_EACH_PRECISION
def test_in_an_update(dtype):
    x, y = special_pairs(dtype)
    states = [x.copy() for _ in FORMULAS]
    rule = Rule(lambda first, *others: all_functions(first, others[-1]), len(states), 0)
    BACKEND.updater(rule, Loop.DENSE, (dtype,) * (len(states) + 1))(np.empty(0), states, y, None)()
    for name, state in zip(FORMULAS, states, strict=True):
        assert_like_numpy(name, state, x, y)


@IN_EACH_PRECISION
def test_in_a_fused_loop(dtype):
    (x, y), count = special_pairs(dtype), len(FORMULAS)
    program = trace(all_functions, 2)
    kernel = BACKEND.fused(program, [x.shape] * 2, [dtype] * (2 + count), [None] * count)
    for name, result in zip(FORMULAS, kernel(x, y), strict=True):
        assert_like_numpy(name, result, x, y)


@IN_EACH_PRECISION
@pytest.mark.parametrize("name", FORMULAS)
def test_in_an_eager_op(name, dtype):
    def formula(x, y):
        return FORMULAS[name](x, y) * dtype.type(1)  # an op's loop must return floats

    x, y = special_pairs(dtype)
    assert_like_numpy(name, BACKEND.elementwise(formula, (dtype, dtype))(x, y), x, y)


@IN_EACH_PRECISION
@pytest.mark.parametrize("exponent", [0.5, -0.5, 0.0, 3.0, np.inf, np.nan])
def test_a_power_with_a_hyperparameter_as_its_exponent(exponent, dtype):
    x, _ = special_pairs(dtype)
    state, rule = np.empty_like(x), Rule(lambda _, grad, power: grad**power, 1, 1)
    BACKEND.updater(rule, Loop.DENSE, (dtype,) * 2)(np.array([exponent]), [state], x, None)()
    limits = np.finfo(dtype)
    np.testing.assert_allclose(state, x**exponent, 4 * limits.eps, limits.smallest_subnormal)


def hard_divisions(dtype):
    """Quotients of all sizes, and those that lie within a rounding error of an integer."""
    rng, count = np.random.default_rng(0), 2 * SMALL + 1
    limits = np.finfo(dtype)
    y = rng.normal(size=count) * 2.0 ** rng.integers(limits.minexp - 20, limits.maxexp, count)
    y = y.astype(dtype)
    quotients = 2.0 ** rng.uniform(-3, limits.nmant + 3, count) * rng.choice([-1, 1], count)
    multiples = (y * np.rint(quotients)).astype(dtype)
    beside = [np.nextafter(multiples, dtype.type(end)) for end in (0, np.inf)]
    return np.concatenate([(y * quotients).astype(dtype), multiples, *beside]), np.tile(y, 4)


def floormod_has_numpys_bits(dtype):
    with np.errstate(all="ignore"):
        x, y = hard_divisions(np.dtype(dtype))
        actual, expected = tf.math.floormod(x, y).numpy(), np.remainder(x, y)
    is_number = ~np.isnan(expected)
    same_nans = np.isnan(actual[~is_number]).all()
    return bool(same_nans and actual[is_number].tobytes() == expected[is_number].tobytes())


@IN_EACH_PRECISION
def test_floormod_is_exact(dtype):
    assert floormod_has_numpys_bits(dtype)


def test_the_sign_of_negative_zero_is_the_same_in_an_update_as_eagerly():
    class Inverse(tf.optimizers.Optimizer):
        @staticmethod
        def update_rule(var, grad):
            return (1 / np.sign(grad),)

    zero, w = tf.constant([-0.0]), tf.Variable([0.0])
    Inverse().apply([zero], [w])
    assert w.numpy().tolist() == (1 / tf.sign(zero)).numpy().tolist() == [np.inf]


def test_what_rounds_differently_is_not_fused_exactly():
    assert BACKEND.fusable() - BACKEND.fusable(exactly=True) >= {"exp", "tanh", "erf"}
    assert BACKEND.fusable(exactly=True) >= {"sqrt", "divide"}
