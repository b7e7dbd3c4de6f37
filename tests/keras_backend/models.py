import keras
import numpy as np

import eagerflow as tf

_random = np.random.default_rng(0)
X, Y = _random.normal(size=(24, 3)).astype("f"), _random.normal(size=(24, 2)).astype("f")


def mlp(*middle, built=True, dtype=None):
    keras.utils.set_random_seed(0)
    hidden, last = keras.layers.Dense(4, "tanh", dtype=dtype), keras.layers.Dense(2, dtype=dtype)
    return keras.Sequential([*[keras.Input((3,), dtype=dtype)] * built, hidden, *middle, last])


def step(model, optimizer, x=X, y=Y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(x, training=True) - y))
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return loss


def assert_same_values(actual, expected, tolerance=1e-5):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(np.array(ours), np.array(theirs), tolerance, tolerance)
