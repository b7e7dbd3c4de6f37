"""What is computed from a dynamic size is right at other sizes; and so are branches and loops."""

import math

import numpy as np
import pytest

import eagerflow as tf
from eagerflow.export import probing
from tests.export.runtime import check, normal, run, spec

WEIGHT = tf.Variable(0.5)
OF_A_LENGTH = {
    "numbers": lambda x, n: [x / n, x * (1 / n), x * n**-0.5, x * math.sqrt(3 * n), 2 * n + 1],
    "shapes": lambda x, n: [tf.shape(x), tf.size(x), tf.zeros([n, 2 * n]), tf.fill([n], n)],
    "ranges": lambda x, n: [tf.range(n), tf.range(n, 0, -1), np.arange(n, dtype="float32") / n],
    "masks": lambda x, n: [
        tf.eye(n),
        np.triu(np.full((n, n), -np.inf, "float32"), 1),
        tf.linalg.band_part(tf.ones([n, n]), -1, 0),
        tf.sequence_mask([1, 8], n),
    ],
    "slices": lambda x, n: [x[: n // 2], x[n // 2 :], x[n - 1], x[::-2], tf.roll(x, 1, 0)],
    "padding": lambda x, n: [
        tf.reshape(tf.pad(x, [[0, -n % 4], [0, 0]], constant_values=2), [-1, 4, 3]),
        tf.pad(x, [[2, 1], [0, 0]], "REFLECT"),
        tf.pad(x, [[1, 2], [0, 0]], "SYMMETRIC"),
    ],
    "others": lambda x, n: [
        tf.tile(x, [2, n]),
        tf.sort(x, 0),
        tf.one_hot(tf.argmax(x), n),
        tf.math.l2_normalize(x, 1),
        tf.clip_by_norm(x, 2.0),
        tf.math.reduce_std(x, 0),
        tf.einsum("ij,kj->ik", x, x),
        tf.math.unsorted_segment_sum(x, tf.range(n) // 2, n),
    ],
    "loops": lambda x, n: [
        tf.map_fn(tf.sort, x),
        tf.scan(lambda total, row: 0.5 * total + row, x, tf.zeros(3)),
        tf.cond(tf.shape(x)[0] > 8, lambda: x + n * WEIGHT, lambda: -x),
    ],
}


@pytest.mark.parametrize("name", OF_A_LENGTH)
def test_what_is_made_of_a_length(name, tmp_path):
    def f(x):
        return OF_A_LENGTH[name](x, x.shape[0])

    check(tmp_path, f, [spec(None, 3)], normal(6, 3), normal(11, 3), normal(50, 3))


def test_two_lengths(tmp_path):
    def f(x, y):
        n, m = len(x), len(y)
        sees = np.tri(n, n + m, m, dtype=bool)
        return tf.reshape(x[:, None] * y, [n * m]) / (n + m), tf.where(
            sees, tf.concat([y, x], 0), 0
        )

    calls = (normal(6), normal(9)), (normal(10), normal(1))
    session = check(tmp_path, f, [spec(None), spec(None)], *calls)
    assert [x.shape for x in session.get_inputs()] == [["x_axis_0"], ["y_axis_0"]]


def test_axes_that_must_be_equal_are_checked_when_it_runs(tmp_path):
    def f(x, y):
        return tf.reduce_sum(x * y) / len(x)

    session = check(tmp_path, f, [spec(None), spec(None)], (normal(9), normal(9)))
    with pytest.raises(Exception, match="y_axis_0 must equal x_axis_0"):
        run(session, normal(1), normal(9))


def test_a_function_that_takes_only_multiples(tmp_path):
    def f(x):
        return tf.reduce_max(tf.reshape(x, [len(x) // 16, 16]), 1)

    check(tmp_path, f, [spec(None)], normal(80), normal(16))


def test_a_cut_beyond_all_recorded_sizes(tmp_path):
    def f(x):
        last = x[-20_000:]
        return last / len(last) + tf.range(len(last), dtype=tf.float32)

    check(tmp_path, f, [spec(None)], normal(9), normal(20_500))


LIMIT, WIDE = 4096, tf.Variable(normal(3, 20_000))
WITH_A_LIMIT = {
    "a cut": lambda x, n: [(y := x[: tf.minimum(n, LIMIT)]) / len(y), tf.range(n)],
    "a cut from the end": lambda x, n: [tf.reduce_sum(x[-LIMIT:], 1), tf.range(n)],
    "padding": lambda x, n: tf.pad(x, [[0, tf.maximum(LIMIT - n, 0)], [0, 0]]),
    "a table": lambda x, n: (y := WIDE[0, :LIMIT][:n]) / len(y),
    "only a length": lambda x, n: [tf.ones_like(x[-LIMIT:]), tf.range(len(x[LIMIT:]))],
    "a literal": lambda x, n: (y := x[4096:, 0]) + tf.range(len(y), dtype=tf.float32),
    "a step": lambda x, n: [(y := x[::LIMIT]) / len(y), tf.range(0, n, LIMIT), tf.range(n, 0, -70)],
    "a fraction": lambda x, n: x[tf.cast(tf.cast(n, tf.float32) * 0.0002, tf.int32) :],
    "after a stride": lambda x, n: (y := x[::4][-1024:]) / len(y),
    "half of it": lambda x, n: tf.ones([tf.minimum(n // 2, LIMIT // 2)]),
}


@pytest.mark.parametrize("name", WITH_A_LIMIT)
def test_both_sides_of_a_far_limit(name, tmp_path):
    def f(x):
        return WITH_A_LIMIT[name](x, tf.shape(x)[0])

    check(tmp_path, f, [spec(None, 3)], normal(9, 3), normal(LIMIT, 3), normal(5000, 3))


def costly(x):
    """The export would try no size above 17 for this."""
    return tf.reduce_mean(tf.tile(x[:, :1, None], [1, 20, 1]) * WIDE[0], [1, 2])


def test_a_costly_model_behind_a_cut(tmp_path):
    def f(x):
        return costly(x[: tf.minimum(tf.shape(x)[0], 40)]), tf.range(len(x))

    check(tmp_path, f, [spec(None, 3)], normal(9, 3), normal(45, 3))


def test_a_costly_model_that_pads_to_a_multiple(tmp_path):
    def f(x):
        n = tf.shape(x)[0]
        return costly(tf.pad(x, [[0, -n % 32], [0, 0]]))[:n]

    check(tmp_path, f, [spec(None, 3)], normal(9, 3), normal(40, 3), normal(96, 3))


@pytest.mark.parametrize(
    "cut", [lambda x: x[-(2**30) :], lambda x: x[: tf.minimum(tf.shape(x)[0], 2**30)]]
)
def test_a_limit_that_no_input_reaches_does_no_harm(cut, tmp_path):
    check(tmp_path, lambda x: cut(x) * 2, [spec(None)], normal(5000))


@pytest.mark.parametrize("name", ["a cut", "a cut from the end", "padding", "a table"])
def test_the_model_fails_beyond_a_limit_that_was_too_costly_to_try(name, tmp_path, monkeypatch):
    def f(x):
        return WITH_A_LIMIT[name](x, tf.shape(x)[0])

    monkeypatch.setattr(probing, "_MOST_WORK", 0)
    session = check(tmp_path, f, [spec(None, 3)], normal(LIMIT, 3))
    with pytest.raises(Exception, match=r"line \d+ of test_sizes.py passes a limit"):
        run(session, normal(LIMIT + 1, 3))


def test_backward_slices_that_start_outside_the_axis(tmp_path):
    def f(x):
        return x[-2::-1], x[:, -9::-1], x[7:-9:-2], x[len(x) - 3 : 0 : -1]

    check(tmp_path, f, [spec(None, 4)], normal(1, 4), normal(2, 4), normal(12, 4))


def test_a_harmless_short_cut_for_a_length_of_one(tmp_path):
    def f(x):
        return x[0] if len(x) == 1 else tf.reduce_mean(x, 0)

    check(tmp_path, f, [spec(None, 2)], normal(1, 2), normal(9, 2))


def test_a_fold_that_starts_from_the_first_row(tmp_path):
    def f(x):
        return tf.foldl(lambda total, row: 0.5 * total + row, x)

    check(tmp_path, f, [spec(None, 2)], normal(1, 2), normal(9, 2))


def test_branches_and_loops_follow_the_values(tmp_path):
    @tf.function
    def collatz_steps(n):
        def turn(n, steps):
            return tf.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), steps + 1

        return tf.while_loop(lambda n, steps: n > 1, turn, (n, 0))[1]

    session = check(tmp_path, collatz_steps, [spec(dtype=tf.int32)])
    assert [run(session, np.int32(n))[0] for n in (1, 6, 27)] == [0, 8, 111]


def test_a_tensor_array_of_dynamic_length(tmp_path):
    def f(x):
        def turn(i, total, array):
            return i + 1, total + x[i], array.write(i, total * tf.cast(len(x), x.dtype))

        start = 0, tf.zeros(2), tf.TensorArray(x.dtype, len(x))
        return tf.while_loop(lambda i, *_: i < tf.shape(x)[0], turn, start)[2].stack()

    check(tmp_path, f, [spec(None, 2)], normal(9, 2), normal(1, 2))


def test_a_graph_with_any_number_of_edges(tmp_path):
    def f(edges, weights, features):
        matrix = tf.SparseTensor(edges, weights, [len(features)] * 2)
        return tf.sparse.sparse_dense_matmul(matrix, features)

    call = np.array([[0, 5], [0, 1], [4, 4], [5, 0], [5, 2], [5, 3]]), normal(6), normal(9, 2)
    check(tmp_path, f, [spec(None, 2, dtype=tf.int64), spec(None), spec(None, 2)], call)


def test_a_gradient_as_an_output(tmp_path):
    w = tf.Variable(normal(3, 4))

    def force(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            energy = tf.reduce_sum(tf.tanh(x @ w)[:, 1:] ** 2)
        return -tape.gradient(energy, x)

    check(tmp_path, force, [spec(None, 3)], normal(9, 3))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: tf.sin(x) if len(x) == 100 else tf.cos(x),
        lambda x: tf.sin(x) if len(x) == 300 else tf.cos(x),
        lambda x: tf.sin(x) if len(x) > 3000 else tf.cos(x),
        lambda x: tf.sin(x) if len(x) in (50, 60) else tf.cos(x),
        lambda x: tf.sin(x) if len(x) in {50, 60} else tf.cos(x),
    ],
)
def test_a_branch_on_a_size_that_the_code_names_is_refused(f, tmp_path):
    with pytest.raises(tf.errors.UnimplementedError, match="Python depends on a dynamic size"):
        tf.export.to_onnx(f, [spec(None)], tmp_path / "model.onnx")
