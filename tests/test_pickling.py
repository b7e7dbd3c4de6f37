"""Everything public survives `pickle` and `copy.deepcopy`."""

import copy
import inspect
import pickle

import numpy as np
import pytest

import eagerflow as tf
from eagerflow import keras
from eagerflow.keras import layers
from tests.helpers import assert_equal
from tests.test_public_api import public


def twins(value):
    return pickle.loads(pickle.dumps(value)), copy.deepcopy(value)


def members(namespace, accepts):
    return [x for name in namespace.__all__ if accepts(x := getattr(namespace, name))]


def test_functions_and_classes_come_back_as_themselves():
    for path, value, _ in public():
        owner = path.rpartition(".")[0].rpartition(".")[2]
        if owner.islower() and (inspect.isfunction(value) or inspect.isclass(value)):
            assert all(twin is value for twin in twins(value)), path


def made(cls):
    """An instance, from the first arguments that the class takes. None if it takes none of them."""
    for args in [(), (2,), (2, 2), (0.5,), (0.1, 10, 0.5)]:
        try:
            return cls(*args)
        except (TypeError, ValueError, AttributeError):
            continue
    return None


@pytest.mark.parametrize(
    "name", ["layers", "initializers", "regularizers", "losses", "metrics", "optimizers"]
)
def test_instances(name):
    instances = [made(cls) for cls in members(getattr(keras, name), inspect.isclass)]
    assert instances.count(None) <= 2
    for instance in instances:
        assert all(type(twin) is type(instance) for twin in twins(instance))


def functional():
    start = keras.Input((3, 2))
    attended = layers.MultiHeadAttention(1, 2)(start, start)
    return keras.Model(start, layers.GRU(2)(layers.LayerNormalization()(attended + start)) * 2)


def every_activation():
    functions = members(keras.activations, inspect.isfunction)
    return keras.Sequential([layers.Dense(2, f) for f in functions if f.__name__ != "get"])


MODELS = {
    "functional": functional,
    "activations": every_activation,
    "lstm": lambda: keras.Sequential([layers.LSTM(2), layers.Lambda(tf.sin)]),
    "mixed": lambda: keras.Sequential([layers.Dense(2, "tanh", dtype="mixed_float16")]),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_copy_of_a_run_trains_like_the_original(name):
    tf.random.set_seed(0)
    x = np.random.default_rng(0).random((2, 3, 2), np.float32)

    def step(model, optimizer, loss, metric):
        with tf.GradientTape() as tape:
            y = model(x)
            value = optimizer.scale_loss(loss(tf.zeros_like(y), y))
        optimizer.apply(tape.gradient(value, model.trainable_weights), model.trainable_weights)
        return metric(tf.zeros_like(y), y)

    optimizer = tf.optimizers.LossScaleOptimizer(tf.optimizers.Adam(0.1), 2.0)
    run = MODELS[name](), optimizer, keras.losses.Huber(), keras.metrics.MeanAbsoluteError()
    step(*run)
    copies, expected = twins(run), [step(*run) for _ in range(2)]
    for each in copies:
        assert_equal([step(*each) for _ in range(2)], expected)
