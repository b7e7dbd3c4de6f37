"""Every update rule and scalar function gives the CPU's results."""

import itertools
from functools import partial

import numpy as np
import pytest

import eagerflow as tf
from eagerflow.core.devices import CPU, available
from eagerflow.kernels.rule import Loop, Rule, parameters_of
from eagerflow.optimizers.fusion import RuleOptions, fuse
from eagerflow.variables.apply_ops import FORMULAS
from tests.helpers import FLOATS, TOLERANCE, assert_close, numpy_dtype
from tests.kernels.test_functions import UNARY_AND_BINARY, of_two_operands
from tests.optimizers import table
from tests.optimizers.test_optimizers import Yogi


def raw_rules():
    for kind, formula in FORMULAS.items():
        names = parameters_of(formula)
        for flags in itertools.product([False, True], repeat=len(names.flags)):
            chosen = partial(formula, **dict(zip(names.flags, flags, strict=True)))
            yield f"{kind}{flags}", Rule(chosen, len(names.states), len(names.scalars))


def optimizer_rules():
    for name in [*table.OPTIMIZERS, *table.BEYOND_KERAS]:
        yield name, fuse(RuleOptions(*table.make(tf, name)._settings(False, False))).rule
    everything = Yogi(**table.OPTIONS["together"])
    yield "a user's rule with options", fuse(RuleOptions(*everything._settings(True, True))).rule


RULES = dict([*raw_rules(), *optimizer_rules()])


def array_dtypes(name, dtype):
    """A raw op's slots have the variable's dtype; an optimizer's have at least float32."""
    own = np.dtype(numpy_dtype(dtype))
    slot = own if "(" in name or own.itemsize > 2 else np.dtype("float32")
    return own, *[slot] * (len(RULES[name].program.results) - 1), own


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", RULES)
def test_update_kernels_match_the_cpu(name, dtype):
    rule, dtypes, rng = RULES[name], array_dtypes(name, dtype), np.random.default_rng(0)
    rows = np.array([4, 0, 4, 2, 4, 0], "int32")
    scalars = rng.uniform(0.1, 0.4, rule.program.num_uniforms)
    if "(" not in name:
        scalars[:2] = 3, 1  # the count of calls, and the period
    for loop in (
        [Loop.DENSE, Loop.ROWS] if "(" in name else [Loop.DENSE, Loop.MERGED_ROWS, Loop.ALL_ROWS]
    ):
        arrays = [rng.uniform(0.5, 0.7, (6, 5)).astype(each) for each in dtypes]
        results = []
        for backend in (CPU.backend, available()["GPU:0"].backend):
            *states, grad = [backend.from_host(array.copy()) for array in arrays]
            indices = None if loop is Loop.DENSE else backend.from_host(rows)
            backend.updater(rule, loop, dtypes)(backend.from_host(scalars), states, grad, indices)()
            results.append([backend.to_host(state) for state in states])
        for on_cpu, on_gpu in zip(*results, strict=True):
            assert_close(on_gpu, on_cpu, TOLERANCE[dtype] / 10)


@pytest.mark.parametrize("loop", [Loop.DENSE, Loop.MERGED_ROWS, Loop.ALL_ROWS])
def test_a_complex_update_matches_the_cpu(loop):
    options = RuleOptions(*table.make(tf, "Adam")._settings(False, False), is_complex=True)
    rule, rng = fuse(options).rule, np.random.default_rng(0)
    dtypes = tuple([np.dtype("complex64" if each else "float32") for each in rule.are_complex])
    scalars = np.array([3, 1, *rng.uniform(0.1, 0.4, rule.program.num_uniforms - 2)])
    arrays = [rng.uniform(0.5, 0.7, (6, 10)).astype("float32").view(x)[:, :5] for x in dtypes]
    results = []
    for backend in (CPU.backend, available()["GPU:0"].backend):
        *states, grad = [backend.from_host(array.copy()) for array in arrays]
        rows = None if loop is Loop.DENSE else backend.from_host(np.array([4, 0, 4, 2, 4, 0]))
        backend.updater(rule, loop, dtypes)(backend.from_host(scalars), states, grad, rows)()
        results.append([backend.to_host(state) for state in states])
    for on_cpu, on_gpu in zip(*results, strict=True):
        assert_close(on_gpu, on_cpu, TOLERANCE["float32"])


@pytest.mark.parametrize("name", UNARY_AND_BINARY)
def test_each_function_agrees_with_numpy(name):
    function = of_two_operands(name)
    gpu = available()["GPU:0"].backend
    special = [0.0, -0.0, 0.5, -1.0, 2.0, 3.25, np.inf, np.nan]
    operands = [grid.ravel() for grid in np.meshgrid(special, special)]
    rule = Rule(function, 1, 0)
    dtypes = (np.dtype(float),) * 2
    state, grad = map(gpu.from_host, operands)
    gpu.updater(rule, Loop.DENSE, dtypes)(gpu.zeros((0,), dtypes[0]), [state], grad, None)()
    with np.errstate(all="ignore"):
        assert_close(gpu.to_host(state), function(*operands), 1e-14)


def test_the_sign_of_negative_zero_is_positive_zero():
    gpu, dtypes = available()["GPU:0"].backend, (np.dtype("float32"),) * 2
    state, grad = gpu.zeros((1,), dtypes[0]), gpu.from_host(np.array([-0.0], "float32"))
    prepare = gpu.updater(Rule(lambda _, g: 1 / np.sign(g), 1, 0), Loop.DENSE, dtypes)
    prepare(gpu.zeros((0,), np.dtype(float)), [state], grad, None)()
    assert gpu.to_host(state).tolist() == [np.inf]
