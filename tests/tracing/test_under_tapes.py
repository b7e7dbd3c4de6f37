"""A call under a tape or an accumulator replays its forward and its backward pass."""

import numpy as np
import pytest

import eagerflow as tf
from eagerflow.autodiff import ForwardAccumulator
from tests.helpers import assert_close, assert_equal

RNG = np.random.default_rng(0)


def network():
    layers = tf.keras.layers
    stack = [layers.Embedding(9, 4), layers.GRU(5, return_sequences=True)]
    stack += [layers.BatchNormalization(), layers.Dropout(0.2), layers.Dense(6, "gelu")]
    return tf.keras.Sequential([*stack, layers.LayerNormalization(), layers.Dense(2)])


@pytest.mark.parametrize("is_compiled", [False, True])
def test_training_with_the_tape_outside(is_compiled):
    batches = RNG.integers(0, 9, (6, 3, 4))

    def train(wrap):
        tf.random.set_seed(0)
        model, optimizer, calls = network(), tf.optimizers.SGD(0.001), []
        forward = wrap(lambda x: calls.append(1) or model(x, training=True))
        for x in batches:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.sin(forward(x) * forward(x[::-1].copy())))
            gradients = tape.gradient(loss, model.trainable_variables)
            assert isinstance(gradients[0], tf.IndexedSlices)
            optimizer.apply(gradients, model.trainable_variables)
        return model.weights, len(calls), len(tape.operations())

    (actual, calls, records), (expected, *_) = (
        train(tf.function(jit_compile=is_compiled)),
        train(lambda f: f),
    )
    assert calls == 2 and records < 8
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, 1e-4)


def derivatives(f, x, sources):
    """Reverse over reverse, forward over reverse, and reverse over forward."""
    ones = [tf.ones_like(each) for each in sources]
    with tf.GradientTape(persistent=True) as outer, ForwardAccumulator(sources, ones) as forward:
        outer.watch(sources)
        with tf.GradientTape() as tape:
            tape.watch(sources)
            y = f(x)
        first = tape.gradient(y, sources)
    found = first + forward.jvp(first) + outer.gradient(first, sources)
    with tf.GradientTape() as tape:
        tape.watch(sources)
        y = f(x)
    return found + outer.gradient(forward.jvp(first[0]), sources) + tape.jacobian(y, sources)


@pytest.mark.parametrize("has_a_loop", [False, True])
def test_higher_derivatives_for_arguments_variables_and_captured_tensors(has_a_loop):
    w, captured = tf.Variable(RNG.normal(size=(3, 3))), tf.constant(RNG.normal(size=3))

    def layer(x, _=None):
        return tf.sin(tf.linalg.matvec(w, x) * captured) / (1 + x * x)

    def f(x):
        return tf.foldl(layer, tf.range(3), x) if has_a_loop else layer(layer(layer(x)))

    replayed = tf.function(f)
    with tf.GradientTape():
        replayed(captured)
    for _ in range(3):
        x = tf.constant(RNG.normal(size=3))
        pairs = zip(
            *[derivatives(each, x, [x, w, captured]) for each in (replayed, f)], strict=True
        )
        for ours, theirs in pairs:
            assert_close(ours, theirs, 1e-9)
    assert replayed.experimental_get_tracing_count() == 1


def long_root(x):
    for _ in range(10):
        x = x * 1.0 + 0.0
    return tf.sqrt(x)


def test_none_stays_none_and_a_mask_passes():
    f, w = tf.function(lambda x: (long_root(x), tf.stop_gradient(w * 2))), tf.Variable(1.0)
    for _ in range(3):
        x = tf.constant([4.0, -1.0])
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            root, constant = f(x)
            y = tf.where(x > 0, root, constant)
        assert_equal(tape.gradient(y, x), [0.25, 0])
        assert tape.gradient(y, w) is None
    assert "debug=True" in str(tape.explain(y, w))


def test_a_custom_gradient_runs_eagerly_with_a_warning():
    @tf.custom_gradient
    def scaled(x):
        return long_root(x), lambda g: g * x

    f = tf.function(scaled)
    with pytest.warns(UserWarning, match="custom .* gradient.*Move the tape into the function"):
        assert [float(tf.autodiff.grad(f)(x)) for x in (1.0, 2.0, 3.0)] == [1, 2, 3]
