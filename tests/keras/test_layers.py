import copy
import pickle

import numpy as np
import pytest

import eagerflow as tf
from eagerflow import keras
from eagerflow.keras import layers
from tests.helpers import assert_close, assert_equal, in_threads

X = np.linspace(-1, 1, 12).reshape(4, 3)


@pytest.fixture(autouse=True)
def fresh_settings():
    keras.backend.clear_session()
    yield
    keras.backend.clear_session()
    keras.backend.set_floatx("float32")


def test_modules_and_layers_find_each_others_variables():
    class Scaled(keras.Model):
        def __init__(self):
            super().__init__()
            self.scale, self.inner = tf.Variable(2.0, name="scale"), tf.Module()
            self.inner.parts = [{"dense": layers.Dense(2)}]
            self.inner.back, self.inner.b = self, tf.Variable(1.0, name="b", trainable=False)

        def call(self, x):
            return self.inner.parts[0]["dense"](x) * self.scale

    model = Scaled()
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        model(X)
        tape.watch(model.trainable_variables)
        y = model(X)
    assert [v.path for v in model.weights] == ["scale", "b", "dense/kernel", "dense/bias"]
    assert_equal(tape.gradient(y, model.trainable_variables)[2], [8, 8])
    assert len(model.inner.trainable_variables) == 3
    model.trainable = False
    assert model.trainable_variables == []
    model.trainable = True
    assert [v.path for v in model.non_trainable_weights] == ["b"]


def test_weights_follow_every_change():
    inner = layers.Layer()
    model, counts = keras.Sequential([inner]), []
    for change in [
        lambda: inner.add_weight(),
        lambda: setattr(inner, "v", tf.Variable(1.0)),
        lambda: model.add(keras.Sequential([keras.Input((1,)), layers.Dense(1)])),
        lambda: model.pop(),
        lambda: setattr(inner, "v", []),
        lambda: inner.v.append(tf.Variable(1.0)),
    ]:
        change()
        counts.append(len(model.weights))
    assert counts == [1, 2, 4, 2, 1, 2]


def test_keras_2_spellings():
    class Old(layers.Layer):
        def build(self, input_shape):
            self.kernel = self.add_weight(
                "kernel", shape=[int(input_shape[-1]), 1], initializer="ones"
            )
            super().build(input_shape)

        def call(self, x):
            return x @ self.kernel

    class Count(keras.metrics.Metric):
        def __init__(self):
            super().__init__(name="count")
            self.n = self.add_weight("n", initializer="zeros")

        def reset_states(self):
            self.n.assign(7.0)

    model = keras.Sequential([Old(input_shape=(3,)), layers.LeakyReLU(alpha=0.5)])
    assert [v.path for v in model.weights] == ["old/kernel"]
    y = X.sum(1)
    assert_close(keras.losses.mean_squared_error(y[:, None], model(X)), np.minimum(y / 2, 0) ** 2)
    mean, count = keras.metrics.Mean(), Count()
    mean(3.0), mean.reset_states(), count.reset_state()
    assert (mean.result(), count.n) == (0, 7)


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_mixed_precision_shows_only_inside_call(half, tmp_path):
    keras.mixed_precision.set_global_policy(f"mixed_{half}")
    seen = []
    dense = layers.Dense(
        2, kernel_regularizer=lambda w: (seen.append(tf.identity(w).dtype), tf.reduce_sum(w))[1]
    )
    peek = layers.Lambda(
        lambda x: (seen.append(tf.identity(dense.kernel).dtype), dense.losses, x)[2]
    )
    model = keras.Sequential([dense, layers.BatchNormalization(), peek])
    with tf.GradientTape() as tape:
        y = model(X, training=True)
    assert isinstance(dense.kernel, tf.MixedPrecisionVariable)
    assert (y.dtype, seen) == (half, [half, "float32"])
    values = [*tape.gradient(y, model.trainable_weights), *map(tf.identity, model.weights)]
    assert {each.dtype.name for each in values + model.get_weights()} == {"float32"}
    model.save_weights(tmp_path / "w")
    assert tf.train.load_tensors(tmp_path / "w")["layers/dense.0/kernel"].dtype == tf.float32


def test_what_ported_scripts_rely_on():
    ids = keras.Input((3,), dtype="int32")
    steps = layers.Embedding(3, 1, weights=[np.arange(3.0)[:, None]])(ids)
    model = keras.Model([ids], [layers.GlobalAvgPool1D()(steps, mask=ids != 0)], trainable=False)
    assert_equal(model(np.array([[1, 2, 0]])), [[1.5]])
    assert (model.output_shape, model.trainable_weights) == ((None, 1), [])
    assert model.predict(tf.data.Dataset.from_tensors(([[1, 1, 0]], 0))) == 1

    noisy = layers.Lambda(lambda x: x + tf.zeros([128, 3]), output_shape=(3,))
    assert noisy(keras.Input((3,))).shape == (None, 3)
    stack = keras.Sequential([layers.Dense(2), layers.Dense(1)])
    stack(X)
    assert keras.Model(stack.inputs, stack.layers[0].output)(X).shape == (4, 2)

    attention = layers.MultiHeadAttention(8, 32)
    attention(*[tf.ones([1, 2, 256])] * 2)
    assert_close([w.std() for w in attention.get_weights()[::2]], [1 / 16] * 4, 0.002)
    assert keras.losses.mse([[1.5, 2.5]], [[2, 4]]) == 1.25


def test_a_trial_run_leaves_new_layers_as_they_were_built():
    class Always(layers.Layer):
        def __init__(self):
            super().__init__()
            self.inner = layers.BatchNormalization()

        def call(self, x):
            return self.inner(x, training=True)

    assert_equal(keras.Sequential([keras.Input((2,)), Always()]).weights[3], [1, 1])


def test_floatx():
    keras.backend.set_floatx("float64")
    y = layers.Dense(1, kernel_initializer="ones")(X.astype("f"))
    assert y.dtype == keras.losses.MeanSquaredError()(y, y).dtype == tf.float64


def test_training_reaches_nested_layers_and_stays_in_its_thread():
    class Outer(layers.Layer):
        def __init__(self):
            super().__init__()
            self.inner = keras.Sequential([layers.Dropout(0.25, seed=1)])

        def call(self, x):
            return self.inner(x)

    outer, ones = Outer(), tf.ones([100, 100])
    first, second = outer(ones, training=True), outer(ones, training=True)
    assert_close(np.unique(first), [0, 4 / 3])
    assert abs(np.mean(first == 0) - 0.25) < 0.02 and np.any(first != second)
    runs = [lambda t=t: {bool(np.all(outer(ones, training=t))) for _ in range(200)} for t in (0, 1)]
    assert in_threads(*runs) == [{True}, {False}]


def test_a_functional_model_knows_its_shapes_and_parts():
    images = keras.Input((None, None, 1))
    x = layers.BatchNormalization()(layers.Conv2D(2, 3, name="features")(images), training=True)
    model = keras.Model(images, layers.Dense(5)(layers.GlobalAvgPool2D()(x)), name="net")
    assert (x.shape, model.output.shape) == ((None, None, None, 2), (None, 5))
    assert_equal(model.layers[2].moving_variance, [1, 1])
    part = keras.Model(model.input, model.get_layer("features").output)
    assert part.predict(np.ones((5, 4, 6, 1)), 2).shape == (5, 2, 4, 2)
    lines = []
    model.summary(print_fn=lines.append)
    assert "(None, None, None, 2)  20" in lines[0] and "Non-trainable params: 4" in lines[0]


def test_build_by_shape_and_copies():
    model = keras.Sequential([layers.Dense(2, "relu"), layers.Dropout(0.1), layers.Dense(1)])
    model.build((None, 3))
    assert model.count_params() == 11 and model.layers[0].output.shape == (None, 2)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_equal(twin(X), model(X))
        twin.weights[-1].assign_add([1.0])
        assert_close(twin(X), model(X) + 1)


def test_a_gradient_penalty_through_all_kinds_of_layers():
    tf.random.set_seed(0)
    stack = [layers.Conv2DTranspose(2, 2, 2), layers.BatchNormalization(), layers.MaxPool2D()]
    stack += [layers.Conv2D(2, 2, activation="tanh"), layers.Reshape((-1, 2)), layers.LSTM(2)]
    model = keras.Sequential(stack)

    def penalty(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x, training=True)
        return tf.reduce_sum(tape.gradient(y, x) ** 2)

    tf.test.assert_gradients(penalty, [tf.random.normal([2, 3, 2, 1])], modes=["reverse"])


def test_embedding_gradients_are_sparse():
    layer = layers.Embedding(1000, 2, dtype="mixed_float16")
    with tf.GradientTape() as tape:
        y = layer(np.array([[3, 3, 5]]))
    assert tape.gradient(y, layer.embeddings).indices.numpy().tolist() == [3, 3, 5]


def test_errors_name_the_cause_and_change_nothing():
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2)])
    before = model.get_weights()
    for error, words, attempt in [
        (tf.errors.UnimplementedError, "GradientTape", lambda: model.compile("adam")),
        (tf.errors.UnimplementedError, "GradientTape", lambda: model.fit(X, X)),
        (tf.errors.UnimplementedError, "mask", lambda: layers.Embedding(3, 2, mask_zero=True)),
        (ValueError, "bias", lambda: model.set_weights([before[0] + 1, np.ones(3)])),
        (ValueError, "not built", lambda: layers.Dense(2).set_weights(before)),
        (ValueError, "Lambda", lambda: tf.sin(model.output)),
        (ValueError, "no input", lambda: keras.Model(keras.Input((3,)), model.output)),
        (ValueError, "Unknown activation", lambda: layers.Dense(2, "rleu")),
        (TypeError, "lora_rank", lambda: layers.Dense(2, lora_rank=1)),
        (AttributeError, "tf.keras.layers.ConvLSTM2D.*compat", lambda: layers.ConvLSTM2D),
    ]:
        with pytest.raises(error, match=words):
            attempt()
    assert_equal(model.weights[0], before[0])


def test_a_subclass_may_use_the_names_of_symbols_for_itself():
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.inputs, self.outputs, self.input_shape = layers.Dense(2), layers.Dense(1), (3,)

        def call(self, x):
            return self.outputs(self.inputs(x))

    model = Own()
    assert model(X).shape == (4, 1) and len(model.weights) == 4 and model.input_shape == (3,)


class Forgetful(keras.Model):
    def __init__(self):
        self.dense = layers.Dense(1)

    def call(self, x):
        return self.dense(x)


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda: Forgetful()(X), RuntimeError, r"super\(\).__init__"),
        (lambda: Forgetful()(tf.ones([1, 2])), RuntimeError, r"super\(\).__init__"),
        (lambda: layers.Dense(1)(tf.data.Dataset.range(3)), TypeError, "not a dataset"),
        (lambda: keras.losses.MeanSquaredError(X, X), TypeError, "Make the loss first"),
        (lambda: keras.metrics.CategoricalAccuracy()([0] * 4, X), ValueError, "sparse form"),
        (lambda: tf.optimizers.SGD().apply_gradients([tf.ones(2)]), TypeError, "zip"),
        (
            lambda: tf.data.Dataset.range(3).map(lambda x: x.typo).element_spec,
            AttributeError,
            "typo",
        ),
        (lambda: tf.data.Dataset.range(3).snapshot, AttributeError, "compatibility.md"),
    ],
)
def test_a_common_mistake_is_named(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()


@pytest.mark.parametrize("policy", ["float16", "bfloat16", "mixed_bfloat16", "float32"])
@pytest.mark.parametrize("declared", [{"input_shape": (3,)}, {"input_length": 3}, {}])
def test_ids_are_not_rounded_on_their_way_to_an_embedding(policy, declared):
    keras.mixed_precision.set_global_policy(policy)
    ids = [257, 2049, 2**24 + 1 if policy == "float32" else 4001]
    model = keras.Sequential([layers.Embedding(ids[-1] + 1, 1, "zeros", **declared)])
    if not declared:
        model.build((None, 3))
    for each in (model, keras.Model(model.inputs, model.outputs)):
        with tf.GradientTape() as tape:
            rows = each(tf.constant([ids]))
        assert tape.gradient(rows, model.weights[0]).indices.numpy().tolist() == ids


def test_input_length_takes_ids_in_a_list():
    model = keras.Sequential([layers.Embedding(4, 1, input_length=3)])
    assert model([tf.constant([[0, 1, 2]])]).shape == model([[0, 1, 2]]).shape == (1, 3, 1)


@pytest.mark.parametrize("cls", [layers.LSTM, layers.GRU])
def test_a_recurrent_layer_skips_masked_steps(cls):
    layer, x = cls(2), np.linspace(-1, 1, 24).reshape(2, 4, 3)
    assert_close(layer(x, mask=np.array([[True, False, True, False]] * 2)), layer(x[:, ::2]))


@pytest.mark.parametrize("cls", [layers.LSTM, layers.GRU])
def test_recurrent_dropout_acts_only_in_training(cls):
    layer, x = cls(8, recurrent_dropout=0.5, seed=1), np.linspace(-1, 1, 24).reshape(2, 4, 3)
    assert_equal(layer(x), layer(x))
    assert not np.allclose(layer(x, training=True), layer(x))


@pytest.mark.parametrize("is_functional", [False, True])
def test_a_sequential_takes_its_input_from_a_first_model(is_functional):
    def nested():
        first = tf.keras.Sequential([layers.Dense(2, input_shape=(3,))])
        if is_functional:
            first = tf.keras.Model(first.input, first.output)
        inner = tf.keras.Sequential([first, layers.Dense(4)])
        return tf.keras.Sequential([inner, tf.keras.Sequential([layers.Dense(1)])])

    shapes = [(3, 2), (2,), (2, 4), (4,), (4, 1), (1,)]
    assert [v.shape for v in nested().variables] == shapes
    assert nested().output_shape == (None, 1) and nested().count_params() == 25


def test_a_subclassed_model_has_no_input_to_build_on():
    class Doubling(tf.keras.Model):
        def call(self, x):
            return 2 * x

    model = Doubling()
    model.build((None, 3))
    with pytest.raises(ValueError, match=r"Model\(x, model\(x\)\)"):
        tf.keras.Model(model.input, model.output)


@pytest.mark.parametrize("data", [X[:0], tf.data.Dataset.from_tensor_slices(X).batch(2).take(0)])
def test_predict_says_when_it_gets_no_data(data):
    with pytest.raises(ValueError, match="no data"):
        keras.Sequential([layers.Dense(2)]).predict(data)
