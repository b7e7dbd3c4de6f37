"""Replays give what eager calls give: for the op table, whole models, and random programs."""

import re

import numpy as np
import pytest

import eagerflow as tf
from eagerflow.keras import layers
from tests.helpers import TOLERANCE, assert_close, wide
from tests.op_table import CASES, ROWS
from tests.op_table.rows import arrays_of, is_inexact

# These rows make variables or set the seed. The whole models below draw, and scale their loss.
NEVER_REPLAYED = {"life of a resource", "scaled step", "dropout", "moments of draws", "categorical"}


class KeepingOneVariable:
    """Stands for `tf` in a row, since a call that makes a variable is never replayed."""

    variable = None

    def Variable(self, start):
        if self.variable is None:
            self.variable = tf.Variable(start)
        return self.variable.assign(start)

    def __getattr__(self, name):
        return getattr(tf, name)


def with_gradients(row):
    library = KeepingOneVariable()

    def both(*tensors):
        floats = [x for x in tensors if x.dtype.is_floating or x.dtype.is_complex]
        with tf.GradientTape() as tape:
            tape.watch(floats)
            results = tf.nest.flatten(row.function(library, *tensors))
            outputs = list(map(tf.convert_to_tensor, results))
        targets = [y for y in outputs if y._kind.differentiable and row.has_gradient]
        gradients = (
            tape.gradient(targets, floats, [y + y for y in targets], "zero") if targets else []
        )
        return outputs + gradients

    return both


def outcome(function, tensors):
    try:
        return function(*tensors)
    except (tf.errors.OpError, ValueError) as error:
        return type(error)


@pytest.mark.filterwarnings(
    "ignore:This function makes a variable", "ignore:The function both runs"
)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        (name, dtype)
        for name, dtype in CASES
        if dtype == [*ROWS[name].dtypes, *{"float32"} & {*ROWS[name].dtypes}][-1]
    ],
)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_op_table(name, dtype, is_compiled):
    """It is recorded on the row's inputs, and replayed on those and on others."""
    eager, arrays = with_gradients(ROWS[name]), arrays_of(ROWS[name], dtype)
    traced = tf.function(eager, jit_compile=is_compiled)
    others = [(x * 0.9).astype(x.dtype) if is_inexact(x) else x for x in arrays]
    rolled = [x if is_inexact(x) else np.roll(x, 1) for x in others]
    for values in (arrays, arrays, others, rolled):
        tensors = list(map(tf.constant, values))
        expected, actual = outcome(eager, tensors), outcome(traced, tensors)
        if isinstance(expected, type):
            assert actual is expected
            continue
        for ours, theirs in zip(actual, expected, strict=True):
            assert ours.dtype == theirs.dtype
            scale = np.nanmax(np.abs(wide(theirs)), initial=1)
            assert_close(ours, theirs, TOLERANCE.get(dtype, 1e-10) * min(scale, 1e3))
    assert bool(re.search("replayed [1-9]", traced.explain())) != (name in NEVER_REPLAYED)


def network():
    images = [
        layers.Conv2D(4, 3, activation="relu"),
        layers.BatchNormalization(),
        layers.MaxPool2D(),
    ]
    steps = [layers.Reshape((-1, 4)), layers.GRU(5, dropout=0.2), layers.LayerNormalization()]
    return tf.keras.Sequential([*images, *steps, layers.Dropout(0.3), layers.Dense(3, "softmax")])


def lookup():
    stack = [
        layers.Lambda(lambda x: tf.cast(abs(x[:, :, 0, 0]) * 2, tf.int32)),
        layers.Embedding(12, 4),
    ]
    return tf.keras.Sequential(
        [*stack, layers.Flatten(), layers.Dense(3, "softmax", kernel_regularizer="l2")]
    )


def scaled():
    return tf.optimizers.LossScaleOptimizer(
        tf.optimizers.Adam(0.01, global_clipnorm=0.5), 2.0**120, 2
    )


@pytest.mark.parametrize(
    ("make_model", "make_optimizer"),
    [
        (network, lambda: tf.optimizers.SGD(tf.optimizers.schedules.CosineDecay(0.1, 9), 0.9)),
        (lookup, lambda: tf.optimizers.Nadam(0.01, use_ema=True, gradient_accumulation_steps=2)),
        (lookup, lambda: tf.optimizers.Adagrad(0.1, use_locking=True)),
        (lookup, scaled),
    ],
)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_all_state_advances_as_it_does_eagerly(make_model, make_optimizer, is_compiled):
    def train(wrap):
        tf.random.set_seed(0)
        model, optimizer, mean = make_model(), make_optimizer(), tf.metrics.Mean()
        rng, calls = np.random.default_rng(0), []

        @wrap
        def step(x, y, boost):
            calls.append(1)
            with tf.GradientTape() as tape:
                scores = model(x + 0.1 * tf.random.normal(x.shape), training=True)
                loss = tf.losses.SparseCategoricalCrossentropy()(y, scores) + sum(model.losses)
                boosted = optimizer.scale_loss(loss * boost)
            weights = model.trainable_variables
            optimizer.apply(tape.gradient(boosted, weights), weights)
            return mean(loss)

        means = []
        for count in range(10):
            if count == 6 and isinstance(optimizer.learning_rate, tf.Variable):
                optimizer.learning_rate = 0.05
            boost = np.float32(1e9 if make_optimizer is scaled and count == 5 else 1)
            means.append(step(rng.normal(size=(6, 6, 6, 1)).astype("f"), np.arange(6) % 3, boost))
        return len(calls), [*means, *model.weights, *optimizer.variables, tf.random.normal([])]

    _, expected = train(lambda f: f)
    calls, actual = train(tf.function(jit_compile=is_compiled))
    assert calls == 2
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, 2e-5)


@pytest.mark.parametrize("shape", [(3,), (300, 70)])
def test_no_result_argument_or_variable_is_overwritten(shape):
    w = tf.Variable(tf.ones(shape))

    @tf.function(jit_compile=True)
    def f(x):
        doubled = x + x
        view, before = tf.reshape(doubled, [-1]), w.read_value()
        w.assign_add(tf.tanh(doubled * x))
        return before, view, tf.nn.relu(x * 3.0 - w), x

    x = tf.fill(shape, 0.5)
    results = [f(x) for _ in range(4)]
    for count, (before, view, last, same) in enumerate(results):
        assert_close(before, np.full(shape, 1 + count * np.tanh(0.5)))
        assert_close(last, np.maximum(0.5 - (count + 1) * np.tanh(0.5), np.zeros(shape)))
        assert np.all(view == 1) and np.all(same == 0.5)
