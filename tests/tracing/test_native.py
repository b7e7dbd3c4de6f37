"""Compiled replays: when they begin, what they leave to Python, and what they must not break."""

import os
import signal
import sys
import threading

import numpy as np
import pytest

import eagerflow as tf
from eagerflow.keras import layers
from eagerflow.kernels.cpu import compiler
from tests.helpers import address, assert_close, assert_equal, in_threads, peak_bytes

compiled = tf.function(jit_compile=True)
RNG = np.random.default_rng(0)


def assert_native(f, in_python=""):
    text = f.explain()
    assert "one native call" in text and ("stops for" in text) == bool(in_python), text
    assert in_python in text


def replayed(python_function, *args):
    f = compiled(python_function)
    f(*args)
    result = f(*args)
    assert_native(f)
    return result


def training_step(model, optimizer):
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.sin(model(x, training=True)))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    return step


def test_a_step_calls_little_python_and_allocates_no_array():
    model = tf.keras.Sequential([layers.Dense(200, "tanh") for _ in range(12)])
    step, x = compiled(training_step(model, tf.optimizers.Adam())), tf.ones([50, 200])
    for _ in range(4):
        step(x)
    place, calls = address(model.weights[0]), []
    sys.setprofile(
        lambda frame, event, _: calls.append(frame.f_code.co_name) if event == "call" else None
    )
    try:
        step(x)
    finally:
        sys.setprofile(None)
    assert len(calls) < 30, calls
    assert peak_bytes(lambda: step(x)) < 20_000 and address(model.weights[0]) == place


class Attention(layers.Layer):
    def __init__(self):
        super().__init__()
        self.inner = layers.MultiHeadAttention(2, 8, dropout=0.1)

    def call(self, x):
        return self.inner(x, x, use_causal_mask=True)


FILTERS = RNG.normal(size=(3, 3, 18, 1)).astype("f")
MODELS = {
    "images": lambda: [
        layers.Conv2D(17, 3, padding="same"),
        layers.BatchNormalization(),
        layers.Conv2D(18, 3, activation="gelu"),
        layers.Lambda(lambda x: tf.nn.depthwise_conv2d(x, FILTERS, [1, 2, 2, 1], "SAME")),
        layers.MaxPool2D(),
        layers.Conv2D(5, 1),
    ],
    "sequences": lambda: [
        layers.Reshape((-1, 51)),
        layers.LSTM(20, return_sequences=True),
        Attention(),
        layers.LayerNormalization(),
        layers.GRU(33),
        layers.Dense(300, "softmax"),
    ],
}


@pytest.mark.parametrize("name", MODELS)
def test_large_kernels_are_native_too(name):
    batches = RNG.normal(size=(5, 9, 19, 17, 3)).astype("f")

    def train(wrap):
        tf.random.set_seed(0)
        model = tf.keras.Sequential(MODELS[name]())
        step = wrap(training_step(model, tf.optimizers.SGD(0.1, 0.9, global_clipnorm=1.0)))
        return step, [*map(step, batches), *model.weights]

    (step, actual), (_, expected) = train(compiled), train(lambda f: f)
    assert_native(step)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_draws_have_the_eager_bits(dtype):
    def draws(seed):
        kinds = tf.random.stateless_normal, tf.random.stateless_uniform
        return [draw(shape, seed, dtype=dtype) for draw in kinds for shape in ([], [7], [301, 200])]

    f = compiled(draws)
    for seed in ([0, 0], [1, 2], [-5, 2**62], [2**40, -1]):
        for ours, theirs in zip(f(np.array(seed)), draws(seed=np.array(seed)), strict=True):
            assert_equal(ours, theirs)
    assert_native(f)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64"])
def test_integer_arithmetic_at_the_extremes(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    edges = np.array([low, high, 1, 2, 7, *([-1, -7] if low else [])], dtype)
    x, y = np.repeat(edges, len(edges)), np.tile(np.where(edges == 0, 3, edges), len(edges))

    def f(x, y):
        return [
            x + y,
            x - y,
            x * y,
            x // y,
            x % y,
            tf.maximum(x, y),
            x < y,
            tf.where(x == y, x, ~y),
        ]

    for ours, theirs in zip(replayed(f, x, y), f(tf.constant(x), tf.constant(y)), strict=True):
        assert_equal(ours, theirs)


@pytest.mark.parametrize("flips", [(False, False), (True, False), (False, True), (True, True)])
def test_small_products(flips):
    sizes = [(1, 1, 1), (1, 70, 9), (9, 70, 1), (5, 3, 2), (13, 17, 67), (2, 3000, 3), (3, 0, 2)]
    pairs = [(RNG.normal(size=(2, m, k)), RNG.normal(size=(k, n))) for m, k, n in sizes]
    pairs += [(a[0], b) for a, b in pairs]
    given = [
        [x.mT.copy() if flip else x for x, flip in zip(pair, flips, strict=True)] for pair in pairs
    ]
    results = replayed(lambda pairs: [tf.matmul(a, b, *flips) for a, b in pairs], given)
    for result, (a, b) in zip(results, pairs, strict=True):
        assert_close(result, a @ b, 1e-12)


def test_an_op_without_a_native_kernel_runs_in_python_inside_a_loop():
    kept = []
    halved = tf.define_op(lambda x: kept.append(x) or x / 2, name="Halved")

    def f(x):
        return tf.foldl(lambda y, k: tf.linalg.inv(halved(y + k) + tf.eye(2)) @ x, tf.range(3.0), x)

    g, x = compiled(f), tf.constant([[2.0, 1.0], [0.5, 3.0]])
    g(x + 1)
    kept.clear()
    assert_close(g(x), f(x))
    assert_native(g, "Halved, MatrixInverse")
    assert_close(kept[:3], kept[3:])


def test_a_value_that_a_kernel_does_not_expect_goes_to_python():
    norm = layers.LayerNormalization()
    f, x = compiled(lambda x: norm(x) * 2 + 1), RNG.normal(size=(3, 5)).astype("f")
    for scale in (1, 1, 1, 1e30, 1):
        assert_close(f(x * scale), norm(x * scale) * 2 + 1, 1e-5)
    assert_native(f)


def test_strided_arguments_and_views_as_results():
    def f(x):
        y = x * 2
        return x, x[1:], tf.transpose(y), y[::-1, 1], tf.broadcast_to(y[0], [40, 40, 3]), X[1:]

    X = tf.range(3.0)
    g = compiled(f)
    arguments = [tf.transpose(tf.reshape(tf.range(k, k + 12.0), [3, 4])) for k in (0.0, 1.0, 2.0)]
    for results, x in zip(list(map(g, arguments)), arguments, strict=True):
        for ours, theirs in zip(results, f(x), strict=True):
            assert_equal(ours, theirs)


def test_threads_share_a_compiled_function():
    total, w = tf.Variable(0.0), tf.Variable(tf.eye(100))

    @compiled
    def f(x):
        total.assign_add(1.0)
        return tf.tanh(tf.tanh(x @ w) @ w)

    g = compiled(lambda x: tf.tanh(tf.tanh(x @ w) @ w))
    xs = [tf.fill([60, 100], k / 4) for k in range(4)]
    results = in_threads(*[lambda x=x: [each(x) for each in [f, g] * 50] for x in xs])
    for x, each in zip(xs, results, strict=True):
        assert_close(np.array(each), np.tile(np.tanh(np.tanh(x)), (100, 1, 1)), 1e-5)
    assert total == 200


def test_ctrl_c_stops_an_endless_loop_which_holds_no_gil():
    count = tf.Variable(0, dtype=tf.int64)

    def body(i):
        count.assign_add(1)
        return i + 1

    f = compiled(lambda n: tf.while_loop(lambda i: i != n, body, [np.int64(0)]))
    f(np.int64(1)), f(np.int64(2))
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        f(np.int64(-1))
    before = int(count)
    in_threads(lambda: f(np.int64(5)))  # the lock is free
    assert before > 1000 and count == before + 5


def test_a_variable_that_changes_shape_or_is_destroyed_is_noticed():
    v = tf.Variable([1.0], shape=[None])
    f = compiled(lambda: v.assign_add(tf.ones_like(v)) * 2)
    for size in (1, 1000, 3):
        v.assign(tf.zeros([size]))
        assert_equal([f(), f(), f()], np.outer([2, 4, 6], np.ones(size)))
    tf.raw_ops.DestroyResourceOp(resource=v.handle)
    with pytest.raises(tf.errors.FailedPreconditionError):
        f()


def test_a_steady_function_is_compiled_soon_and_a_rare_shape_never():
    steady, changing = tf.function(lambda x: x * x + 1), tf.function(lambda x: x * x + 1)
    for call in range(30):
        steady(tf.ones([3]))
        assert ("native" in steady.explain()) == (call > 20)
        for size in (3, 4):
            changing(tf.ones([size]))
    assert "native" not in changing.explain()


def test_lengths_share_their_kernels():
    step = compiled(training_step(tf.keras.Sequential([layers.GRU(8)]), tf.optimizers.SGD()))

    def compilations(lengths):
        before = compiler.compile_kernel.cache_info().misses
        for length in lengths * 3:
            step(tf.ones([16, length, 4]))
        return compiler.compile_kernel.cache_info().misses - before

    compilations(list(range(1, 30)))  # products and sums have a few kernels each, by size
    assert compilations(list(range(30, 40))) == 0
