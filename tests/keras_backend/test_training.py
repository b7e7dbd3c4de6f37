"""`fit`, `evaluate` and `predict`, beside loops that are written out."""

import keras
import numpy as np
import pytest

import eagerflow as tf
from tests.helpers import listening
from tests.keras_backend.models import X, Y, assert_same_values, mlp, step


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, i):
        return X[10 * i : 10 * i + 10], Y[10 * i : 10 * i + 10]


def endless():
    while True:
        yield from map(Batches().__getitem__, range(3))


def dataset():
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(10)


SOURCES = {
    "arrays": lambda: {"x": X, "y": Y, "batch_size": 10},
    "tensors": lambda: {"x": tf.constant(X), "y": tf.constant(Y), "batch_size": 10},
    "generator": lambda: {"x": endless(), "steps_per_epoch": 3},
    "PyDataset": lambda: {"x": Batches()},
    "Dataset": lambda: {"x": dataset()},
    "of unknown length": lambda: {"x": dataset().filter(lambda x, y: True)},
    "repeated": lambda: {"x": dataset().repeat(), "steps_per_epoch": 3},
}


def noisy():
    return mlp(keras.layers.BatchNormalization(), keras.layers.Dropout(0.3, seed=1))


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.parametrize(
    "how", [{}, {"run_eagerly": True}, {"jit_compile": True, "steps_per_execution": 3}]
)
@pytest.mark.parametrize("source", SOURCES)
def test_fit_takes_the_steps_of_a_loop(source, how):
    model, twin, optimizer = noisy(), noisy(), keras.optimizers.Adam(0.05)
    model.compile(keras.optimizers.Adam(0.05), "mse", **how)
    history = model.fit(
        **SOURCES[source](), epochs=4, verbose=0, shuffle=False, validation_data=dataset()
    )
    for losses in zip(history.history["loss"], history.history["val_loss"], strict=True):
        own = [step(twin, optimizer, *Batches()[i]) for i in range(3)]
        assert_same_values(
            losses, [np.average(own, weights=[10, 10, 4]), np.mean((twin(X) - Y) ** 2)]
        )
    assert_same_values([model.predict(X, 10, verbose=0)], [twin(X)])


def test_steps_are_replayed_and_callbacks_still_act():
    class Counting(keras.Sequential):
        def train_step(self, data):
            calls.append(None)
            return super().train_step(data)

    model, calls, seen = Counting(mlp().layers), [], []
    model.compile(keras.optimizers.SGD(0.1), "mse")
    freeze = keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 if epoch < 3 else 0.0)
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda i, logs: seen.append(logs["loss"])
    )
    losses = model.fit(X, Y, 4, 5, 0, [freeze, watch], shuffle=False).history["loss"]
    assert len(calls) <= 4 and len(seen) == 30
    assert losses[0] > losses[2] > losses[3] == losses[4] == pytest.approx(seen[-1])


def test_evaluate_weights_its_samples():
    model, weights = mlp(), np.arange(24, dtype="f")
    model.compile(loss="mse", weighted_metrics=["mae"])
    errors = model(X).numpy() - Y
    expected = (
        np.mean((errors**2).mean(1) * weights),
        np.average(abs(errors).mean(1), weights=weights),
    )
    assert_same_values(model.evaluate(X, Y, 7, 0, weights), expected)


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@pytest.mark.parametrize(
    ("layer", "op"),
    [
        (lambda x: keras.layers.Bidirectional(keras.layers.LSTM(2))(x), "RecurrentSequence"),
        (
            lambda x: keras.layers.GRU(2, return_sequences=True)(keras.layers.Masking()(x)),
            "RecurrentSequence",
        ),
        (lambda x: keras.layers.BatchNormalization()(x, training=True), "Normalize"),
        (lambda x: keras.layers.MultiHeadAttention(2, 4)(x, x), "DotProductAttention"),
    ],
)
def test_layers_use_fused_ops(layer, op):
    with listening() as heard:
        layer(tf.ones([4, 80, 4]))
    assert op in heard.names


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: keras.ops.cast(X, "float8_e4m3fn"),
        lambda: keras.ops.convert_to_tensor(X, sparse=True),
        lambda: keras.ops.convert_to_tensor([[1], [2, 3]], ragged=True),
        lambda: keras.ops.convert_to_tensor(["a"], "string"),
        lambda: keras.layers.Hashing(3),
        lambda: keras.layers.IntegerLookup(),
        lambda: mlp().layers[0].quantize("float8"),
        lambda: keras.ops.one_hot([1], 3, sparse=True),
    ],
)
def test_what_is_out_of_reach_is_declined(attempt):
    with pytest.raises(NotImplementedError, match=r"docs/keras\.md"):
        attempt()


def test_a_step_in_the_style_of_keras_2_reports_its_loss():
    class Old(keras.Sequential):
        def test_step(self, data):
            self.compiled_loss(data[1], self(data[0]))
            return {each.name: each.result() for each in self.metrics}

    model = Old(mlp().layers)
    model.compile(loss="mse")
    assert model.evaluate(X, Y, 10, 0) == pytest.approx(np.mean((model(X) - Y) ** 2))


def test_fit_validates_through_evaluate_and_keeps_to_the_limit_of_epochs():
    class Watching(keras.Sequential):
        def evaluate(self, x, y, **options):
            seen.append(len(y))
            return super().evaluate(x, y, **options)

    model, seen = Watching(mlp().layers), []
    model.compile("sgd", "mse")
    keras.config.set_max_epochs(2)
    try:
        with pytest.warns(UserWarning, match="limits the epochs"):
            model.fit(X, Y, epochs=5, verbose=0, validation_data=(X[:7], Y[:7]))
    finally:
        keras.config.set_max_epochs(None)
    assert seen == [7, 7]


def test_validation_from_a_generator():
    model = mlp()
    model.compile(keras.optimizers.SGD(0.0), "mse")
    options = {"validation_data": endless(), "validation_steps": 3}
    losses = model.fit(X, Y, epochs=3, verbose=0, **options).history["val_loss"]
    assert_same_values(losses, [np.mean((model(X) - Y) ** 2)] * 3)


def test_int8_quantisation_keeps_the_outputs():
    model = mlp()
    expected = model(X)
    model.quantize("int8")
    assert_same_values([model(X)], [expected], 0.05)
