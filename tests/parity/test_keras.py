"""Each layer, loss and metric beside that of Keras: weights, values, state and gradients."""

import numpy as np
import pytest
import tensorflow

import eagerflow
from tests.helpers import assert_close, wide

pytestmark = pytest.mark.filterwarnings("ignore")
RNG = np.random.default_rng(0)
IMAGES, STEPS, ROWS = (RNG.normal(size=s).astype("f") for s in [(2, 7, 6, 4), (2, 5, 3), (4, 3)])
MASK = np.array([[0, 1, 1, 0, 1], [1, 1, 1, 0, 0]], bool)


def functional(keras):
    layers = keras.layers
    a, b = keras.Input((3,)), keras.Input((None, 3))
    shared, left = layers.Dense(3), layers.Dense(2)(a)
    right = layers.Dense(4)(shared(shared(layers.GRU(3)(b))))
    joined = layers.concatenate([layers.Dense(5)(a) * 2.0 - 1, right, shared(a)])
    return keras.Model([a, b], {"x": layers.Dense(1)(joined), "y": layers.Dense(6)(left)})


def subclassed(keras):
    class Block(keras.Model):
        def __init__(self):
            super().__init__()
            self.z = keras.layers.Dense(3, activity_regularizer="l1", kernel_regularizer="l2")
            self.parts = {"b": keras.layers.BatchNormalization(), "a": keras.layers.Dense(2)}
            self.count = self.add_weight(shape=(), trainable=False, initializer="zeros")
            self.gain = self.add_weight(shape=(2,), regularizer=keras.regularizers.L1L2(0.1, 0.2))
            self.mean, self.firsts, self.seconds = keras.metrics.Mean(), [], []
            for width in (4, 3):
                self.firsts.append(keras.layers.Dense(width))
                self.seconds.append(keras.layers.LayerNormalization())

        def call(self, x):
            self.count.assign_add(1.0)
            for first, second in zip(self.firsts, self.seconds, strict=True):
                x = second(first(x))
            self.add_loss(x[0, 0] * 2.0)
            return self.parts["a"](self.parts["b"](self.z(x))) * self.gain

    return Block()


LAYERS = [
    ("Dense(2, 'softmax')", "STEPS"),
    ("Dense(2, use_bias=False, activation='gelu', dtype='float64')", "ROWS"),
    ("Conv1D(2, 2, padding='causal', dilation_rate=2)", "STEPS"),
    ("Conv1D(2, 3, 2, 'same', activation='elu')", "STEPS"),
    ("Conv2D(3, (2, 3), (2, 1), 'same')", "IMAGES"),
    ("Conv2D(6, 2, groups=2)", "IMAGES"),
    ("Conv2DTranspose(3, 3, 2, 'same')", "IMAGES"),
    ("Conv2DTranspose(3, (4, 1), (2, 3))", "IMAGES"),
    ("Conv2DTranspose(3, 3, 2, 'same', output_padding=1)", "IMAGES"),
    ("Conv2DTranspose(3, 3, 2, output_padding=(0, 1))", "IMAGES"),
    ("MaxPool2D()", "IMAGES"),
    ("MaxPool1D(3, 2, 'same')", "STEPS"),
    ("AvgPool2D(3, 2, 'same', 'channels_first')", "IMAGES"),
    ("AvgPool1D(2)", "STEPS"),
    ("GlobalAvgPool2D('channels_first', True)", "IMAGES"),
    ("GlobalMaxPool2D()", "IMAGES"),
    ("GlobalMaxPool1D()", "STEPS"),
    ("GlobalAvgPool1D()", "STEPS, mask=MASK"),
    ("BatchNormalization(momentum=0.5)", "IMAGES, training=True"),
    ("BatchNormalization(1, scale=False)", "IMAGES, training=True"),
    ("BatchNormalization()", "ROWS"),
    ("BatchNormalization(trainable=False)", "ROWS, training=True"),
    ("LayerNormalization()", "STEPS"),
    ("LayerNormalization([1, 3], 1e-5, center=False)", "IMAGES"),
    ("Dropout(0.5)", "ROWS"),
    ("Embedding(5, 2)", "np.array([[0, 4, 4], [1, 2, 0]])"),
    ("Flatten('channels_first')", "IMAGES"),
    ("Reshape((-1, 5))", "STEPS"),
    ("ReLU(1.0, 0.1, 0.2)", "STEPS"),
    ("LeakyReLU()", "STEPS"),
    ("Softmax((1, 2))", "STEPS"),
    *[
        (f"Activation('{name}')", "STEPS")
        for name in eagerflow.keras.activations.__all__
        if name != "get"
    ],
    ("Lambda(lambda x, k: x * k, arguments={'k': 3})", "ROWS"),
    ("Add()", "[STEPS, ROWS[:2], STEPS]"),
    ("Multiply()", "[ROWS, ROWS]"),
    ("Concatenate(1)", "[STEPS, STEPS]"),
    ("LSTM(4)", "STEPS"),
    ("LSTM(3, return_sequences=True, return_state=True, go_backwards=True)", "STEPS, mask=MASK"),
    ("LSTM(3, 'relu', use_bias=False)", "STEPS, initial_state=[ROWS[:2], ROWS[2:]]"),
    ("LSTM(2, stateful=True)", "STEPS"),
    ("GRU(3, return_sequences=True)", "STEPS, mask=MASK, initial_state=[ROWS[:2]]"),
    ("GRU(4, reset_after=False, return_state=True)", "STEPS"),
    ("MultiHeadAttention(2, 4)", "STEPS, STEPS, use_causal_mask=True"),
    (
        "MultiHeadAttention(2, 3, 5, use_bias=False, output_shape=(2, 2))",
        "STEPS[:, :2], STEPS, STEPS * 2, attention_mask=MASK[:, None], "
        "return_attention_scores=True",
    ),
    (
        "MultiHeadAttention(1, 2)",
        "STEPS, STEPS, attention_mask=MASK[:, :, None], return_attention_scores=True",
    ),
    ("functional(keras)", "[ROWS[:2], STEPS]"),
    ("subclassed(keras)", "ROWS, training=True"),
    ("keras.Sequential([Input((3,)), Dense(2), BatchNormalization()])", "ROWS, training=True"),
]


def results_of(tf, make, arguments):
    names = {**globals(), **vars(tf.keras.layers), "keras": tf.keras}
    names |= {name: tf.constant(names[name]) for name in ("IMAGES", "STEPS", "ROWS", "MASK")}
    names["layer"] = layer = eval(make, names)
    eval(f"layer({arguments})", names)
    rng = np.random.default_rng(1)
    starts = [w for w in layer.get_weights() if w.ndim < 2 and "subclassed" not in make]
    layer.set_weights(
        [rng.uniform(0.1, 0.9, w.shape) - 0.5 * (w.ndim > 1) for w in layer.get_weights()]
    )
    getattr(layer, "reset_state", lambda: None)()
    sources = [names["IMAGES"], names["STEPS"], names["ROWS"], *layer.trainable_weights]
    for _ in range(2):
        with tf.GradientTape() as tape:
            tape.watch(sources[:3])
            outputs = tf.nest.flatten(eval(f"layer({arguments})", names))
            total = sum(tf.reduce_sum(tf.sin(y)) for y in outputs) + sum(layer.losses)
    gradients = [g for g in tape.gradient(total, sources) if g is not None]
    shapes = [np.array(w.shape) for w in starts]
    return [*outputs, total, *gradients, *layer.get_weights(), *shapes], [
        y.dtype.name for y in outputs
    ]


@pytest.mark.parametrize(("make", "arguments"), LAYERS)
def test_layer(make, arguments):
    (ours, our_dtypes), (theirs, dtypes) = (
        results_of(tf, make, arguments) for tf in (eagerflow, tensorflow)
    )
    assert our_dtypes == dtypes
    for actual, expected in zip(ours, theirs, strict=True):
        assert_close(actual, expected, 2e-5 * max(1, np.abs(wide(expected)).max(initial=0)))


SHARES = RNG.dirichlet(np.ones(3), 4).astype("f")
NUMBERS, BITS = np.array([0, 2, 1, 2]), (ROWS > 0.2).astype("f")
SCORES = [
    *[
        (name, "BITS, x")
        for name in """MeanSquaredError() MeanAbsoluteError('sum') MeanAbsolutePercentageError()
        MeanSquaredLogarithmicError() Huber(0.5,None) Hinge() CosineSimilarity()
        BinaryCrossentropy(True,0.1) mse""".split()
    ],
    ("MeanSquaredError()", "NUMBERS, x[:, :1]"),
    ("MeanSquaredError('mean_with_sample_weight')", "BITS, x, SHARES[:, 0]"),
    ("KLDivergence()", "SHARES, tf.nn.softmax(x)"),
    ("BinaryCrossentropy()", "BITS[:, 0], tf.sigmoid(x[:, :1]), SHARES[:, :1]"),
    ("BinaryCrossentropy()", "BITS, keras.activations.sigmoid(x * 40)"),
    ("CategoricalCrossentropy()", "SHARES, tf.sigmoid(x)"),
    ("CategoricalCrossentropy(True, 0.2, 0)", "tf.nn.softmax(BITS, 0), x"),
    ("SparseCategoricalCrossentropy()", "NUMBERS[:, None], keras.activations.softmax(x * 40)"),
    ("SparseCategoricalCrossentropy()", "NUMBERS, tf.nn.softmax(x * 40), 2.0"),
    ("SparseCategoricalCrossentropy(True, 2)", "NUMBERS, x, SHARES[:, 0]"),
    ("SparseCategoricalCrossentropy(True, label_smoothing=0.1)", "NUMBERS * 1.0, x"),
]


@pytest.mark.parametrize(("make", "arguments"), SCORES)
def test_loss(make, arguments):
    def results(tf):
        x = tf.constant(ROWS)
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = eval(
                f"keras.losses.{make}({arguments})", {**globals(), **locals(), "keras": tf.keras}
            )
        return loss, tape.gradient(loss, x)

    for actual, expected in zip(results(eagerflow), results(tensorflow), strict=True):
        assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("weights", [None, SHARES[:, 1]])
@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        ("Mean()", [ROWS[:, 0]]),
        ("Mean()", [ROWS]),
        ("Sum()", [ROWS]),
        ("Accuracy()", [NUMBERS, NUMBERS[::-1] % 2 * 2]),
        ("BinaryAccuracy(threshold=0.3)", [BITS, SHARES]),
        ("BinaryAccuracy()", [BITS[:, 0], SHARES[:, :1]]),
        ("CategoricalAccuracy()", [SHARES, ROWS]),
        ("SparseCategoricalAccuracy()", [NUMBERS[:, None], ROWS]),
        ("SparseTopKCategoricalAccuracy(2)", [NUMBERS, ROWS]),
        ("MeanAbsoluteError()", [BITS, ROWS]),
        ("RootMeanSquaredError()", [BITS, ROWS]),
        ("RootMeanSquaredError()", [NUMBERS, ROWS[:, 0]]),
        ("BinaryCrossentropy(from_logits=True)", [BITS, ROWS]),
        ("CategoricalCrossentropy()", [BITS, SHARES]),
        ("SparseCategoricalCrossentropy()", [NUMBERS, SHARES]),
        ("Precision(0.3)", [BITS[:, 0], SHARES[:, 0]]),
        ("Recall()", [BITS[:, 2], SHARES[:, 0]]),
    ],
)
def test_metric(make, arguments, weights):
    def results(tf):
        metric = eval(f"tf.keras.metrics.{make}")
        metric.update_state(*[x[:1] for x in arguments])
        found = [metric(*arguments, sample_weight=weights)]
        metric.reset_state()
        return [*found, metric.result()]

    assert_close(*[np.array(results(tf)) for tf in (eagerflow, tensorflow)], 1e-5)


@pytest.mark.parametrize(
    "name", [n for n in eagerflow.initializers.__all__ if n[0].isupper() and n != "Initializer"]
)
def test_initializer(name):
    shape = (300, 200) if name == "Identity" else (3, 3, 80, 100)
    ours, theirs = (wide(getattr(tf.initializers, name)()(shape)) for tf in (eagerflow, tensorflow))
    levels = [0.01, 0.2, 0.5, 0.8, 0.99]
    assert_close(np.quantile(ours, levels), np.quantile(theirs, levels), 0.1 * theirs.std())
