"""Indexing by arrays, against NumPy."""

import numpy as np
import pytest
from sklearn.model_selection import KFold, train_test_split

import eagerflow as tf

X = np.arange(120.0).reshape(4, 5, 3, 2)


def random_key(rng):
    shape, parts = [(), (2,), (3, 1), (2, 2)][rng.integers(1, 4)], []
    for length in X.shape[: rng.integers(1, 5)]:
        mask = np.arange(length) < 2
        choices = [
            rng.integers(-length, length, shape),
            rng.integers(0, length, 2).tolist(),
            rng.integers(0, length, 2).astype(np.uint8),
            int(rng.integers(-length, length)),
            rng.permutation(mask),
            slice(None),
            slice(length - 2, None, -1),
        ]
        parts += [None] * (rng.random() < 0.15) + [choices[rng.integers(len(choices))]]
    if rng.random() < 0.3:
        parts.insert(len(parts) if len(parts) < 4 else rng.integers(5), ...)
    return tuple(parts)


@pytest.mark.parametrize("make", [tf.constant, tf.Variable])
def test_values_and_gradients_are_numpys(make):
    rng, x, count = np.random.default_rng(0), make(X), 0
    for _ in range(400):
        key = random_key(rng)
        try:
            expected = X[key]
        except IndexError:
            with pytest.raises((tf.errors.InvalidArgumentError, ValueError)):
                x[key]
            continue
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = x[key]
        np.testing.assert_array_equal(y, expected, strict=True, err_msg=str(key))
        weights, gradient = rng.normal(size=np.shape(expected)), np.zeros(X.shape)
        np.add.at(gradient, key, weights)
        np.testing.assert_allclose(tf.convert_to_tensor(tape.gradient(y, x, weights)), gradient)
        count += 1
    assert count > 300


@pytest.mark.parametrize(
    "key",
    [
        np.array([3, -1, 3]),
        np.zeros(0, int),
        (..., [1, 0]),
        (slice(None), []),
        (range(4), [0, 1, 2, 3]),
        (X[..., 0, 0] > 40, ...),
        (slice(None), X[0, ..., 0] > 7),
        (slice(None), [0, 1], ..., [1, 2], slice(None)),
    ],
    ids=range(8),
)
def test_keys(key):
    np.testing.assert_array_equal(tf.constant(X)[key], X[key], strict=True)


def test_a_list_alone_is_a_tuple_as_in_tensorflow():
    np.testing.assert_array_equal(tf.constant(X)[[1, 2]], X[1, 2])


@pytest.mark.parametrize(
    ("key", "error"),
    [
        (np.array([4]), tf.errors.InvalidArgumentError),
        (np.array([-5]), tf.errors.InvalidArgumentError),
        (([0], [5]), tf.errors.InvalidArgumentError),
        (([0], [-6]), tf.errors.InvalidArgumentError),
        (([0], 0, 0, 0, 0), tf.errors.InvalidArgumentError),
        ((..., [0], ...), tf.errors.InvalidArgumentError),
        ((slice(None), [True, False]), ValueError),
        (np.array([0.0]), TypeError),
    ],
    ids=range(8),
)
def test_bad_keys(key, error):
    with pytest.raises(error):
        tf.constant(X)[key]


def test_rows_of_a_variable_have_a_sparse_gradient():
    table = tf.Variable(X)
    with tf.GradientTape() as tape:
        rows = table[tf.constant([2, -1])]
    assert tape.gradient(rows, table).indices.numpy().tolist() == [2, 3]


def test_one_recording_serves_all_indices():
    pick = tf.function(lambda x, rows, i: x[rows, i, rows % 3], jit_compile=True)
    for i, rows in enumerate(np.random.default_rng(0).integers(-4, 4, (4, 6))):
        np.testing.assert_array_equal(pick(X, rows, tf.constant(i)), X[rows, i, rows % 3])
    assert pick.experimental_get_tracing_count() == 1


def test_each_example_has_indices_of_its_own():
    rows = np.array([[0, 3], [-1, 2], [1, 1]])
    picked = tf.autodiff.vmap(lambda each: tf.constant(X)[:, each, each[0] % 3])(rows)
    np.testing.assert_array_equal(picked, [X[:, each, each[0] % 3] for each in rows])


def test_the_splitters_of_scikit_learn():
    ours, theirs = (train_test_split(x, random_state=0) for x in (tf.constant(X), X))
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(actual, expected)
    for train, _ in KFold(2).split(tf.constant(X)):
        np.testing.assert_array_equal(tf.constant(X)[train], X[train])
