"""The fused steps, beside Keras's own formulas."""

import keras
import numpy as np
import pytest

import eagerflow as tf
from tests.helpers import listening
from tests.keras_backend.models import X, Y, assert_same_values, mlp, step

FUSED = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"amsgrad": True, "beta_1": 0.5}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.5, "centered": True}),
    (
        "Ftrl",
        {
            "l1_regularization_strength": 0.01,
            "l2_shrinkage_regularization_strength": 0.1,
            "beta": 0.2,
        },
    ),
    *[(name, {}) for name in ("AdamW", "Nadam", "Adamax", "Adagrad", "Adadelta", "Lion")],
]
OPTIONS = [
    {},
    {"weight_decay": 0.1, "clipnorm": 0.1},
    {"clipvalue": 0.05, "loss_scale_factor": 4.0},
    {"global_clipnorm": 0.2, "gradient_accumulation_steps": 3},
    {"use_ema": True, "ema_momentum": 0.8, "ema_overwrite_frequency": 3},
    {
        "learning_rate": keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5),
        "gradient_accumulation_steps": 2,
    },
]


def as_written(kind):
    class Unfused(kind):
        def update_step(self, gradient, variable, learning_rate):
            super().update_step(gradient, variable, learning_rate)

    return Unfused


def trained(optimizer, wrap=lambda step: step, make=mlp, batch=(X, Y)):
    model, run = make(), wrap(step)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    with listening() as heard:
        step(model, optimizer, *batch)
    for _ in range(7):
        run(model, optimizer, *batch)
    return model.variables + optimizer.variables, [x for x in heard.names if "ResourceApply" in x]


@pytest.mark.parametrize("options", OPTIONS, ids=" ".join)
@pytest.mark.parametrize(("name", "own"), FUSED)
def test_a_fused_step_is_the_one_that_keras_writes(name, own, options):
    kind, arguments = getattr(keras.optimizers, name), {"learning_rate": 0.05} | own | options
    expected, fused_ops = trained(as_written(kind)(**arguments))
    assert not fused_ops
    for wrap in lambda step: step, tf.function:
        state, fused_ops = trained(kind(**arguments), wrap)
        assert len(fused_ops) == 1
        assert_same_values(state, expected, 1e-4)


@pytest.mark.parametrize("name", ["Lamb", "Adafactor", "Muon", "ScheduleFreeAdamW"])
def test_the_other_optimizers_replay_as_written(name):
    kind = getattr(keras.optimizers, name)
    assert_same_values(trained(kind(0.01), tf.function)[0], trained(kind(0.01))[0])


def embedding():
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(50, 2)])


@pytest.mark.parametrize(("name", "own"), FUSED)
def test_gradients_stay_sparse(name, own):
    kind, batch = getattr(keras.optimizers, name), (np.arange(24) % 7 * 3, Y)
    model, optimizer = embedding(), kind(0.05, **own)
    with tf.GradientTape() as tape:
        y = model(batch[0])
    grads = tape.gradient(y, model.trainable_variables)
    assert isinstance(grads[0], tf.IndexedSlices)
    with listening() as heard:
        optimizer.apply(grads, model.trainable_variables)
    assert not any("Segment" in x or "Scatter" in x for x in heard.names)
    found, expected = [
        trained(k(0.05, **own), make=embedding, batch=batch)[0] for k in (kind, as_written(kind))
    ]
    assert_same_values(found, expected, 1e-4)


@pytest.mark.parametrize("accumulation", [None, 2])
def test_loss_scaling_replays_and_skips_as_keras_does(accumulation):
    def state_after(kind, wrap):
        model, inner = mlp(), kind(0.05, gradient_accumulation_steps=accumulation)
        optimizer, calls = keras.optimizers.LossScaleOptimizer(inner, 8.0, 3), []

        @wrap
        def run(factor):
            calls.append(None)
            with tf.GradientTape() as tape:
                loss = optimizer.scale_loss(tf.reduce_mean(tf.square(model(X) - Y)) * factor)
            optimizer.apply(tape.gradient(loss, model.weights), model.weights)

        for factor in [1, 1, 1, 1, np.inf, 1, np.nan, 1, 1, 1, 1, 1]:
            run(tf.constant(factor, tf.float32))
        return model.variables + optimizer.variables, len(calls)

    state, calls = state_after(keras.optimizers.Adam, tf.function)
    assert_same_values(state, state_after(as_written(keras.optimizers.Adam), lambda f: f)[0])
    assert calls <= 4


def test_a_subclass_runs_its_own_step():
    class SignDescent(keras.optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            self.assign_sub(variable, learning_rate * keras.ops.sign(gradient))

    for w in keras.Variable([1.0, 2.0]), tf.Variable([1.0, 2.0]):
        SignDescent(0.5).apply([tf.constant([3.0, -7.0])], [w])
        assert_same_values(w.numpy(), [0.5, 2.5])


def test_constraints_and_plain_variables():
    bounded = keras.layers.Dense(
        1, use_bias=False, kernel_constraint="non_neg", kernel_initializer="ones"
    )
    bounded.build((None, 2))
    plain = tf.Variable(1.0)
    keras.optimizers.SGD(1.0).apply([tf.constant([[3.0], [0.5]]), 0.25], [bounded.kernel, plain])
    assert_same_values([bounded.kernel, plain], [[[0], [0.5]], 0.75])
