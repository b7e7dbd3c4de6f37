"""The apply ops against TensorFlow's, and the optimizers against Keras 3."""

import inspect

import numpy as np
import pytest
import tensorflow

import eagerflow
from tests.helpers import FLOATS, TOLERANCE, assert_close
from tests.optimizers import table
from tests.variables import apply_table

BOTH = eagerflow, tensorflow


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("kind", "sparse"), apply_table.FORMS)
def test_raw_op(kind, sparse, dtype):
    for number, settings in enumerate(apply_table.settings_of(kind)):
        rows = np.array([3, 0, 4], ["int32", "int64"][number % 2]) if sparse else None
        settings["use_locking"] = bool(number % 2)
        ours = apply_table.run(eagerflow, kind, dtype, rows, settings)
        try:
            theirs = apply_table.run(tensorflow, kind, dtype, rows, settings)
        except tensorflow.errors.InvalidArgumentError as error:
            assert "No OpKernel" in error.message and dtype.endswith("16")
            theirs = apply_table.run(tensorflow, kind, "float32", rows, settings)
        for name in ours:  # TensorFlow rounds to 16 bits after every operation
            assert_close(ours[name], theirs[name], 3 * TOLERANCE[dtype])


@pytest.mark.parametrize(("kind", "sparse"), apply_table.FORMS)
def test_the_same_signs_are_refused(kind, sparse):
    def is_refused(tf, settings):
        try:
            apply_table.run(tf, kind, "float32", [0, 1] if sparse else None, settings)
        except tf.errors.InvalidArgumentError:
            return True
        return False

    for settings in apply_table.settings_of(kind)[:2]:
        for name in [name for name, value in settings.items() if type(value) is float]:
            for value in (-0.5, 0.0, 0.5):
                changed = {**settings, name: value}
                assert is_refused(eagerflow, changed) == is_refused(tensorflow, changed), changed


def test_the_same_apply_ops_exist_with_the_same_keywords():
    def signatures(tf):
        ops = {
            name: getattr(tf.raw_ops, name)
            for name in dir(tf.raw_ops)
            if "Apply" in name and "Accumulator" not in name
        }
        return {
            name: {p.name: p.default for p in inspect.signature(op).parameters.values()}
            for name, op in ops.items()
            if name.startswith(("Resource", "Apply", "SparseApply")) and name != "ApplyOp"
        }

    assert signatures(eagerflow) == signatures(tensorflow)


def assert_same_run(make, dtype="float32", **options):
    optimizers = [make(tf) for tf in BOTH]
    ours, theirs = (
        table.train(tf, o, dtype, **options) for tf, o in zip(BOTH, optimizers, strict=True)
    )
    for first, second in zip(ours, theirs, strict=True):
        assert_close(first, second, 5e-5)
    assert_close(optimizers[0].iterations, optimizers[1].iterations)
    return optimizers


@pytest.mark.parametrize("option", table.OPTIONS)
@pytest.mark.parametrize("name", table.OPTIMIZERS)
def test_optimizer(name, option):
    assert_same_run(lambda tf: table.make(tf, name, table.OPTIONS[option]))


@pytest.mark.parametrize("name", table.OPTIMIZERS)
def test_optimizer_signature_and_config(name):
    classes = [getattr(tf.optimizers, name.split()[0]) for tf in BOTH]
    ours, theirs = (cls().get_config() for cls in classes)
    assert ours == {**theirs, "name": ours["name"], "use_locking": False, "lazy": False}
    positional = [p for p in inspect.signature(classes[1]).parameters if p != "kwargs"]
    config = table.make(tensorflow, name, table.OPTIONS["together"]).get_config()
    assert classes[0](*map(config.get, positional)).get_config().items() >= config.items()


@pytest.mark.filterwarnings("ignore:.*[gG]radients")
@pytest.mark.parametrize("option", ["ema", "accumulation"])
def test_a_variable_without_a_gradient_in_some_steps(option):
    def gradients(step):
        return [table.normal(step)[0], None if step in (2, 3) else table.normal(step)[1]]

    assert_same_run(lambda tf: table.make(tf, "Adam", table.OPTIONS[option]), gradients=gradients)


def test_loss_scaling():
    def gradients(step):
        return [g * (np.inf if step in (2, 6) else 8) for g in table.normal(step)]

    ours, theirs = assert_same_run(
        lambda tf: tf.keras.mixed_precision.LossScaleOptimizer(
            table.make(tf, "SGD momentum"), 8.0, 2
        ),
        gradients=gradients,
    )
    assert_close(ours.scale_loss(1.0), theirs.scale_loss(1.0))


@pytest.mark.parametrize(("name", "args", "_"), table.SCHEDULES)
def test_schedule(name, args, _):
    ours, theirs = (getattr(tf.optimizers.schedules, name)(*args) for tf in BOTH)
    assert ours.get_config() == theirs.get_config()
    assert_close([ours(step) for step in range(40)], [theirs(step) for step in range(40)])
    for period in (None, 2):
        assert_same_run(
            lambda tf, period=period: tf.optimizers.SGD(
                getattr(tf.optimizers.schedules, name)(*args), gradient_accumulation_steps=period
            )
        )
