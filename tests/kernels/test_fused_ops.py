"""Ops with kernels of their own for the value and the gradient, against the same in plain ops."""

import functools

import numpy as np
import pytest

import eagerflow as tf
from eagerflow.keras import layers
from eagerflow.kernels.caches import cached_arrays
from eagerflow.math.products import ProductGradient
from eagerflow.nn.attention import ATTENTION
from eagerflow.nn.recurrent import SEQUENCE
from tests.helpers import assert_close, assert_equal, gradient, listening, peak_bytes
from tests.kernels.test_random_layouts import sampled


def value_and_gradients(function, inputs, sources):
    with tf.GradientTape() as tape:
        tape.watch(sources)
        outputs = [y for y in tf.nest.flatten(function(*inputs)) if y.dtype.is_floating]
    weights = [np.cos(np.arange(y.shape.num_elements())).reshape(y.shape) for y in outputs]
    return [*outputs, *tape.gradient(outputs, sources, weights)]


def assert_like_its_composite(op, arrays, attrs, differentiated):
    inputs = tuple(map(tf.constant, arrays))
    sources = [inputs[position] for position in differentiated]
    with listening() as heard:
        actual = value_and_gradients(lambda *xs: op.run(xs, attrs), inputs, sources)
    assert f"{op.name}Grad" in heard.names
    expected = value_and_gradients(lambda *xs: op.composite(*xs, *attrs), inputs, sources)
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, 1e-4 if inputs[0].dtype == tf.float32 else 1e-11)


@sampled
def test_attention(sample):
    batch, heads, length, count = [
        sample.choice(each) for each in ([1, 3], [1, 4], [1, 25, 70], [1, 48, 131])
    ]
    depth, value_depth = sample.choice([(16, 16), (5, 7), (70, 70)])
    scores, absent = (batch, heads, length, count), np.zeros((), sample.dtype)
    other = tuple([sample.choice([1, size]) for size in scores])
    extras = sample.choice(
        [
            (absent, False, absent),
            (sample.array(other), sample.array(other) > 0, sample.array(scores)),
        ]
    )
    shapes = [
        (batch, n, heads, d) for n, d in [(length, depth), (count, depth), (count, value_depth)]
    ]
    attrs = 0.3, sample.choice([False, True])
    assert_like_its_composite(ATTENTION, [*map(sample.array, shapes), *extras], attrs, [0, 1, 2])


@sampled
def test_recurrent_sequences(sample):
    batch, length, units = (
        sample.choice([1, 7, 24]),
        sample.choice([1, 6]),
        sample.choice([3, 64, 75]),
    )
    states = [sample.array((batch, units)) for _ in range(sample.choice([1, 2]))]
    width = (2 + len(states)) * units
    weights = sample.array((units, width)) / units**0.5
    arrays = [sample.array((batch, length, width)), weights, sample.array((width,))]
    arrays += [sample.array((batch, length)) > -0.7, *states]
    assert_like_its_composite(SEQUENCE, arrays, (), [0, 1, 2, *range(4, len(arrays))])


@pytest.mark.parametrize("cell", [layers.LSTM, layers.GRU])
@pytest.mark.parametrize(
    "options",
    [{"return_sequences": True}, {"go_backwards": True, "return_state": True, "use_bias": False}],
)
def test_a_recurrent_layer_in_one_op_and_step_by_step(cell, options):
    rng = np.random.default_rng(0)
    x, mask = tf.constant(rng.normal(size=(12, 20, 3))), rng.random((12, 20)) < 0.6
    mask[0] = False
    fused = cell(16, bias_initializer="random_normal", dtype="float64", **options)
    plain = cell(16, lambda x: tf.tanh(x), dtype="float64", **options)
    fused(x), plain(x), plain.set_weights(fused.get_weights())
    first = [state + 0.5 for state in fused.get_initial_state(12)]
    results = []
    for layer in (fused, plain):
        with listening() as heard:
            call = lambda x, layer=layer: layer(x, initial_state=first, mask=mask)  # noqa: E731
            results.append(value_and_gradients(call, [x], [x, *first, *layer.weights]))
        assert (SEQUENCE.name in heard.names) == (layer is fused)
    for pair in zip(*results, strict=True):
        assert_close(*pair, 1e-11)


def test_attention_layers_drop_out_the_same_weights_in_one_op():
    x = tf.random.stateless_normal([3, 40, 8], [0, 0])
    fused, plain = [layers.MultiHeadAttention(2, 4, dropout=0.3, seed=1) for _ in range(2)]
    fused(x, x), plain(x, x), plain.set_weights(fused.get_weights())
    expected, _ = plain(x, x, training=True, use_causal_mask=True, return_attention_scores=True)
    assert_close(fused(x, x, training=True, use_causal_mask=True), expected, 1e-5)


def test_one_set_of_queries_may_attend_to_a_whole_batch():
    layer, x = layers.MultiHeadAttention(2, 4), tf.random.stateless_normal([3, 80, 8], [0, 0])
    mask = x[:, None, :, 0] > 0
    expected = layer(tf.repeat(x[:1], 3, 0), x, attention_mask=mask)
    assert_close(layer(x[:1], x, attention_mask=mask), expected, 1e-5)
    expected = layer(x[:1], tf.repeat(x[:1], 3, 0), attention_mask=mask)
    assert_close(layer(x[:1], x[:1], attention_mask=mask), expected, 1e-5)
    with pytest.raises(tf.errors.InvalidArgumentError):
        layer(x, x, x[:, :70])


@pytest.mark.parametrize("length", [4, 100])
@pytest.mark.parametrize("mask", [None, True])
def test_the_lowest_bias_lets_no_query_see_the_future(length, mask):
    ones, bias = np.ones((1, length, 1, 1), np.float32), np.zeros(length, np.float32)
    bias[0] = np.finfo(np.float32).min

    def first_output(value, bias):
        return tf.nn.dot_product_attention(ones, ones, value, bias, mask, is_causal=True)[0, 0]

    assert_equal(first_output(ones.cumsum(1), bias), [[1]])
    assert_equal(gradient(first_output, ones, bias)[0][0, :, 0, 0], np.eye(length)[0])


def test_the_memory_of_attention_is_linear_in_the_length():
    x = np.ones((1, 3000, 1, 8), np.float32)

    def step():
        gradient(lambda x: tf.nn.dot_product_attention(x, x, x, is_causal=True), x)

    step()
    assert peak_bytes(step) < 3000 * 3000 * 4 / 10


def test_operands_of_attention_that_do_not_fit():
    x = tf.ones([1, 4, 2, 8])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"float32\[1, 3, 2, 8\]"):
        tf.nn.dot_product_attention(x, x, x[:, :3])
    with pytest.raises(tf.errors.InvalidArgumentError, match="does not broadcast"):
        tf.nn.dot_product_attention(x, x, x, mask=tf.ones([3, 4], tf.bool))


@pytest.mark.parametrize(
    "function",
    [
        tf.nn.gelu,
        tf.nn.silu,
        tf.nn.selu,
        tf.nn.elu,
        tf.nn.softplus,
        tf.nn.leaky_relu,
        tf.sin,
        lambda x: x**3,
    ],
)
def test_an_activation_is_one_op_forward_and_one_backward(function):
    with listening() as heard:
        gradient(function, np.ones(20_000, np.float32))
    assert len(heard.names) == 2, heard.names


def test_the_gradients_of_many_slices_add_into_one_buffer():
    x = np.arange(600.0).reshape(2, 300)
    with listening() as heard:
        found = gradient(lambda x: [x[:, t] * x[:, t // 2] for t in range(300)], x)
    assert sum("Slice" in name and name != "StridedSlice" for name in heard.names) == 1
    expected = np.repeat(x[:, :150], 2, 1)
    expected[:, :150] += x[:, ::2] + x[:, 1::2]
    assert_equal(found, expected)


@pytest.mark.parametrize("activation", [None, "relu", "tanh"])
def test_a_large_dense_layer_is_one_op(activation):
    x = tf.constant(np.random.default_rng(0).normal(size=(7, 50, 90)))
    layer = layers.Dense(70, activation, bias_initializer="random_normal", dtype="float64")
    with listening() as heard:
        layer(x)
    assert {"MatMul", "AddV2", "Relu"}.isdisjoint(heard.names[heard.names.index("Reshape") :])
    sources = [x, *layer.trainable_variables]
    actual = value_and_gradients(layer, [x], sources)
    in_ops = value_and_gradients(
        lambda x: layer.activation(x @ layer.kernel + layer.bias), [x], sources
    )
    for pair in zip(actual, in_ops, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("transposed", [False, True])
def test_the_uses_of_one_matrix_make_one_product_in_the_backward_pass(transposed, monkeypatch):
    rng = np.random.default_rng(0)
    w, xs, gs = tf.Variable(rng.normal(size=(120, 120))), *rng.normal(size=(2, 30, 4, 120))
    with tf.GradientTape() as tape:
        terms = [tf.matmul(x, w, transpose_b=transposed) * g for x, g in zip(xs, gs, strict=True)]
        loss = tf.reduce_sum(terms) + tf.reduce_sum(w.read_value()[3]) + tf.reduce_sum(w)
    joined, total = [], ProductGradient.total
    monkeypatch.setattr(
        ProductGradient, "total", lambda _, terms: joined.append(len(terms)) or total(terms)
    )
    expected = np.einsum("tbi,tbj->ji" if transposed else "tbi,tbj->ij", xs, gs) + 1
    expected[3] += 1
    assert_close(tape.gradient(loss, w), expected)
    assert joined == [30]


def test_index_tables_are_cached_up_to_a_number_of_bytes():
    table = cached_arrays(lambda size: np.ones(size, np.uint8))
    assert table(10) is table(10)
    assert peak_bytes(lambda: [len(table(2_000_000 + i)) for i in range(100)]) < 20 << 20


def test_attention_with_one_bias_and_mask_for_all_keys():
    rng = np.random.default_rng(0)
    x, keeps = rng.normal(size=(1, 1500, 1, 4)).astype("f"), rng.random((1500, 1)) < 0.5
    attend = functools.partial(tf.nn.dot_product_attention, x, x, x, x[0, :, :, 0], keeps)
    assert_close(
        attend(), tf.nn.dot_product_attention(x, x, x) * keeps[..., None].astype("f"), 1e-4
    )
    assert peak_bytes(attend) < 1500**2 / 2


@pytest.mark.parametrize("length", [5, 100])
def test_scores_of_16_bit_attention_do_not_overflow(length):
    x = tf.fill([1, length, 1, 8], np.float16(200))
    assert np.all(tf.nn.dot_product_attention(x, x, x) == 200)
