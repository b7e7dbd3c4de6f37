import numpy as np
import pytest

import eagerflow as tf
from tests.helpers import assert_close, assert_equal, listening, wide
from tests.optimizers import reference, table

LossScaleOptimizer = tf.keras.mixed_precision.LossScaleOptimizer


@pytest.mark.parametrize("option", ["plain", "clipnorm", "ema", "accumulation"])
@pytest.mark.parametrize("name", ["Adam", "Nadam"])
def test_skipped_steps_leave_no_trace(name, option):
    optimizer = LossScaleOptimizer(table.make(tf, name, table.OPTIONS[option]), 64.0, 1)
    variables = table.variables_of(tf, "float64")
    for step in range(1, table.STEPS + 1):
        optimizer.apply([g * float(optimizer.loss_scale) for g in table.normal(step)], variables)
        bad = tf.IndexedSlices(np.array([[np.nan, np.inf, -np.inf][step % 3]]), [1])
        optimizer.apply([table.normal(0)[0], bad], variables)
    for variable, expected in zip(
        variables, reference.train(name, table.OPTIONS[option]), strict=True
    ):
        assert_close(variable, expected, 1e-10)


def test_the_scale_halves_on_a_skip_and_doubles_after_a_run():
    w = tf.Variable(-1.0, constraint=tf.abs)
    optimizer, scales = LossScaleOptimizer(tf.optimizers.SGD(), 8.0, 2), []
    optimizer.apply([np.inf], [w])
    assert w == -1
    with listening() as heard:
        for grad in (0, np.nan, 0, 0, 0, 0):
            optimizer.apply([grad], [w])
            scales.append(optimizer.loss_scale)
    assert heard.escapes == 0
    assert scales == [4, 2, 2, 4, 4, 8] and optimizer.iterations == 5


def test_a_long_run_of_skips_warns_once_and_recovers():
    w, optimizer = tf.Variable(1.0), LossScaleOptimizer(tf.optimizers.SGD(0.5))
    with pytest.warns(UserWarning, match="last 32 steps were skipped") as caught:
        for _ in range(300):
            optimizer.apply_gradients([(np.nan, w)])
    assert len(caught) == 1
    optimizer.minimize(lambda: w, [w])
    assert w == 0.5


def with_scale_loss(optimizer, loss_of, weights):
    with tf.GradientTape() as tape:
        loss = optimizer.scale_loss(loss_of())
    optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))


def with_older_methods(optimizer, loss_of, weights, only_look=False):
    with tf.GradientTape() as tape:
        loss = optimizer.get_scaled_loss(loss_of())
    scaled = tape.gradient(loss, weights)
    grads, _ = tf.clip_by_global_norm(optimizer.get_unscaled_gradients(scaled), 100.0)
    optimizer.apply_gradients(zip(scaled if only_look else grads, weights, strict=True))


def with_a_look_at_unscaled_gradients(*args):
    with_older_methods(*args, only_look=True)


@pytest.mark.parametrize(
    "step", [with_scale_loss, with_older_methods, with_a_look_at_unscaled_gradients]
)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_mixed_precision_trains_where_gradients_would_vanish(step, dtype):
    x, truth = (tf.cast(each, dtype) for each in table.normal(0, [(64, 4), (4, 1)]))
    master = tf.Variable(tf.zeros([4, 1]))
    w = tf.MixedPrecisionVariable(master, dtype)

    def loss_of():
        return 1e-7 * tf.reduce_mean(tf.cast(x @ w - x @ truth, tf.float32) ** 2)

    with tf.GradientTape() as tape:
        loss = loss_of()
    assert wide(tape.gradient(loss, w)).any() == (dtype == "bfloat16")
    optimizer = LossScaleOptimizer(tf.optimizers.SGD(2e6), 2.0**42)
    for _ in range(60):
        step(optimizer, loss_of, [w])
    assert_close(master, truth, 1e-2)
    assert (optimizer.iterations < 60) == (dtype == "float16")


def test_config_and_delegation():
    optimizer = LossScaleOptimizer(tf.optimizers.Adam(beta_1=0.5), 4.0)
    optimizer.learning_rate = 0.25
    again = LossScaleOptimizer.from_config(optimizer.get_config())
    assert_equal(
        [again.learning_rate, again.loss_scale, again.inner_optimizer.beta_1], [0.25, 4, 0.5]
    )


@pytest.mark.parametrize("option", ["clipnorm", "global_clipnorm"])
@pytest.mark.parametrize("scale", [2.0**-55, 2.0**62, 2.0**110])
def test_norms_survive_any_scale(option, scale):
    w = tf.Variable([1.0])
    LossScaleOptimizer(tf.optimizers.SGD(1.0, **{option: 1e-6}), scale).apply([[4e-6 * scale]], [w])
    assert_close((1 - w) * 1e6, [1], 0.05)


def test_unscaled_gradients_may_be_applied_in_parts():
    a, b, optimizer = tf.Variable(1.0), tf.Variable(1.0), LossScaleOptimizer(tf.optimizers.SGD(0.5))
    optimizer.build([a, b])
    with tf.GradientTape() as tape:
        loss = optimizer.get_scaled_loss(a + b)
    for pair in zip(
        optimizer.get_unscaled_gradients(tape.gradient(loss, [a, b])), [a, b], strict=True
    ):
        optimizer.apply_gradients([pair])
    assert (a, b) == (0.5, 0.5) and isinstance(optimizer, tf.optimizers.Optimizer)
