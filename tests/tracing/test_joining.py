"""Elementwise work inside products, reductions and writes. The oracle is NumPy in float64."""

import numpy as np
import pytest

import eagerflow as tf
from tests.helpers import address, assert_close

RNG = np.random.default_rng(0)


def check(function, reference, shapes, joined, dtype="float32"):
    """Also with transposed arguments. `joined` is the op that must be there, or None for none."""
    f = tf.function(function, jit_compile=True)
    for turn in range(3):
        arrays = [RNG.normal(size=shape).astype(dtype) for shape in shapes]
        tensors = [tf.transpose(x.T.copy()) if turn == 2 else tf.constant(x) for x in arrays]
        expected = tf.nest.flatten(reference(*[x.astype(float) for x in arrays]))
        for actual, value in zip(tf.nest.flatten(f(*tensors)), expected, strict=True):
            assert actual.shape == value.shape
            scale = np.abs(value).max() or 1
            tolerance = 1e-5 if dtype == "float32" else 1e-12
            assert_close(np.asarray(actual, float) / scale, value / scale, tolerance)
    text = f.explain()
    assert "one native call" in text and "stops for" not in text, text
    assert joined in text if joined else "fused_" not in text, text


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("sizes", [(131, 70, 203), (301, 900, 37), (50, 40, 1500)])
def test_after_a_product(sizes, dtype):
    def function(tanh, x, w, bias, scale, residual):
        hidden = tanh((x @ w) * 0.1 + bias) * scale
        return hidden + residual, hidden * hidden

    rows, depth, width = sizes
    check(
        lambda *args: function(tf.tanh, *args),
        lambda *args: function(np.tanh, *args),
        [(rows, depth), (depth, width), (width,), (rows, 1), (rows, width)],
        "fused_product",
        dtype,
    )


@pytest.mark.parametrize(
    ("function", "reference", "shapes", "joined"),
    [
        (
            lambda a, b: tf.sin(tf.matmul(a, b, True, True) / 9),
            lambda a, b: np.sin(a.T @ b.T / 9),
            [(90, 110), (120, 90)],
            "fused_product",
        ),
        (lambda a: a @ a > 1e9, lambda a: (a @ a > 1e9) * 1.0, [(100, 100)], "fused_product"),
        (  # a result must not take the place of a factor
            lambda a: (b := a + 1) @ b + b,
            lambda a: (b := a + 1) @ b + b,
            [(400, 400)],
            "fused_product",
        ),
        (
            lambda a, b, c: tf.reshape(a @ b, [5, 20, 130]) * c,
            lambda a, b, c: (a @ b).reshape(5, 20, 130) * c,
            [(100, 60), (60, 130), (130,)],
            "fused_product",
        ),
        (  # `c` would need a copy
            lambda a, b, c: tf.reshape(a @ b, [5, 20, 130]) * c,
            lambda a, b, c: (a @ b).reshape(5, 20, 130) * c,
            [(100, 60), (60, 130), (20, 130)],
            None,
        ),
        (lambda a: (y := a @ a, y * 2), lambda a: (y := a @ a, y * 2), [(100, 100)], None),
        (lambda a, c: a @ a * c, lambda a, c: a @ a * c, [(100, 100), (2, 1, 1)], None),
    ],
)
def test_other_products(function, reference, shapes, joined):
    check(function, reference, shapes, joined)


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize(
    ("shape", "other", "axis", "is_joined"),
    [
        ((70, 333), (70, 333), None, True),
        ((3, 9001), (3, 1), 1, True),
        ((1100, 37), (37,), 0, True),
        ((4, 9, 33, 21), (4, 1, 1, 21), (1, 2), True),
        ((20, 30, 40), (), (0, 2), False),
        ((20, 30, 40), (20, 1, 40), (0, 1), False),
    ],
)
def test_before_a_reduction(name, shape, other, axis, is_joined):
    def function(reduce, x, y):
        difference = x - y
        # The lanes beyond the end of a row get 1, which must not count.
        return reduce(1 - difference * difference, axis, keepdims=name == "max"), difference

    check(
        lambda *args: function(getattr(tf, f"reduce_{name}"), *args),
        lambda *args: function(getattr(np, name), *args),
        [shape, other],
        "fused_reduction" if is_joined else None,
    )


def test_a_reduction_after_a_reshape():
    check(
        lambda x: tf.reduce_sum(tf.reshape(x * x, [-1, 50]), 1),
        lambda x: (x * x).reshape(-1, 50).sum(1),
        [(10, 20, 50)],
        "fused_reduction",
        "float64",
    )


def test_a_reduced_array_is_never_stored():
    f = tf.function(lambda x, y: tf.reduce_sum((x - y) ** 2), jit_compile=True)
    x, y = tf.ones([1000, 1000]), tf.zeros([1000, 1000])
    f(x, y)
    f(x, y)
    assert f(x, y) == 1e6
    assert sum(len(each) for each in f._account.arenas.spare) < 10_000


def test_an_optimizer_written_by_hand():
    w, m, v = [tf.Variable(np.ones((100, 100))) for _ in range(3)]

    @tf.function(jit_compile=True)
    def step(g):
        m.assign(0.9 * m + 0.1 * g)
        v.assign_add(0.01 * (g * g - v))
        change = 0.1 * m / tf.sqrt(v)
        w.assign_sub(change)
        return change

    weight, first, second = np.ones((3, 100, 100))
    for _ in range(4):
        g, place = RNG.normal(size=(100, 100)), address(w)
        first, second = 0.9 * first + 0.1 * g, 0.99 * second + 0.01 * g * g
        weight = weight - 0.1 * first / np.sqrt(second)
        assert_close(step(g), 0.1 * first / np.sqrt(second))
        assert_close(w, weight)
        assert address(w) == place
    assert "one native call of 3 kernels" in step.explain()


@pytest.mark.parametrize(
    "change",
    [
        lambda old, transpose: old * 2 + transpose(old),
        lambda old, transpose: old - old[0],
        lambda old, transpose: old[::-1] * 3,
    ],
)
def test_a_write_that_reads_other_places_of_its_variable(change):
    value = RNG.normal(size=(100, 100))
    w = tf.Variable(value)

    @tf.function(jit_compile=True)
    def step():
        old = w.read_value()
        w.assign(change(w.read_value(), tf.transpose))
        return old

    for _ in range(3):
        kept = w.read_value()
        assert_close(step(), value)
        assert_close(kept, value)
        value = change(value, np.transpose)
        assert_close(w, value)
    assert "fused_write" in step.explain()


def test_in_a_loop():
    w, x = tf.Variable(np.eye(100) / 2), RNG.normal(size=(100, 100))

    @tf.function(jit_compile=True)
    def run(x, turns):
        def turn(i, x, total):
            x = tf.tanh(x @ w)
            w.assign_add(w * 0.01)
            return i + 1, x, total + tf.reduce_sum(tf.transpose(x) ** 2)

        return tf.while_loop(lambda i, *_: i < turns, turn, (0, x, np.float64(0)))[2]

    scale = 0.5
    for turns in (2, 3, 4):
        state, total = x, 0
        for _ in range(turns):
            state, scale = np.tanh(state * scale), scale * 1.01
            total += (state**2).sum()
        assert_close(run(x, tf.constant(turns)), total)
    assert "fused_write" in run.explain() and "fused_reduction" in run.explain()
