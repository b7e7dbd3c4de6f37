"""`tf.sparse`, beside TensorFlow's: signatures, results, gradients and errors."""

import inspect
import itertools

import numpy as np
import pytest
import tensorflow

import eagerflow
from tests.helpers import assert_close

BOTH = eagerflow, tensorflow


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def evaluate(tf, expression):
    """The result, as tensors; and a function that gives its gradients."""
    leaves = {name: tf.constant(normal(*shape)) for name, shape in SHAPES.items()}
    with tf.GradientTape() as tape:
        tape.watch(list(leaves.values()))
        names = leaves | {"tf": tf, "np": np, "S": tf.SparseTensor}
        names |= {
            name: getattr(tf.sparse, name)
            for name in eagerflow.sparse.__all__
            if "scipy" not in name
        }
        names |= {name: eval(source, names) for name, source in SPARSE.items()}
        result = eval(expression, names)
        is_sparse = isinstance(result, tf.SparseTensor)
        y = result.values if is_sparse else tf.convert_to_tensor(result)
        loss = tf.reduce_sum(tf.sin(y)) if y.dtype.is_floating else None
    parts = [y, result.indices, result.dense_shape] if is_sparse else [y]
    return parts, lambda: tape.gradient(loss, list(leaves.values()), unconnected_gradients="zero")


SHAPES = {"u": (4,), "v": (3,), "x": (3, 4), "y": (4, 2)}
SPARSE = {
    "a": "S([[0, 1], [0, 3], [2, 0], [2, 1]], u, [3, 4])",
    "b": "S([[0, 3], [1, 1], [2, 1]], v, [3, 4])",
    "shuffled": "S([[2, 1], [0, 3], [2, 0], [0, 1]], u, [3, 4])",
    "repeating": "S([[2, 1], [0, 3], [2, 1], [0, 1]], u, [3, 4])",
    "cube": "S([[0, 1, 2], [1, 0, 0], [1, 2, 0], [1, 2, 3]], u, [2, 3, 4])",
    "empty": "S(np.zeros((0, 2), np.int64), u[:0], [3, 4])",
}
WITH_GRADIENTS = """
a.with_values(u * 2)
to_dense(a)
to_dense(cube, v[0])
to_dense(shuffled, validate_indices=False)
to_dense(empty)
from_dense(tf.nn.relu(x))
from_dense(tf.nn.relu(u))
reorder(shuffled)
transpose(shuffled)
transpose(cube)
transpose(cube, [1, 2, 0])
add(a, b)
add(a, empty)
add(a, x)
add(x, repeating)
reduce_sum(a)
reduce_sum(repeating, 0)
reduce_sum(cube, [0, -1])
reduce_sum(cube, 1, keepdims=True)
map_values(tf.exp, shuffled)
map_values(lambda p, scale, q: p * q * scale, a, 2.0, q=reorder(shuffled))
a * x
shuffled * u
a / v[:, None]
cube * x
cube / x[:1]
sparse_dense_matmul(repeating, y)
sparse_dense_matmul(shuffled, x, adjoint_a=True)
sparse_dense_matmul(repeating, x, adjoint_b=True)
sparse_dense_matmul(a, tf.transpose(x), True, True)
sparse_dense_matmul(tf.transpose(x), repeating)
sparse_dense_matmul(x, repeating, adjoint_a=True)
sparse_dense_matmul(x, repeating, adjoint_b=True)
sparse_dense_matmul(y, repeating, True, True)
sparse_dense_matmul(empty, y)
""".strip().splitlines()
VALUES_ONLY = """
[a.shape.as_list(), a.get_shape().as_list()]
tf.is_tensor(a) and a.dtype == tf.float64
a.with_values([1, 2, 3, 4])
S(np.array([[1]], np.int32), tf.Variable([1.0]), tf.constant([2], tf.int64))
eye(3)
eye(2, 3, tf.int32)
eye(tf.constant(3), 2, tf.float64)
eye(0)
from_dense([[True, False], [False, True]])
to_dense(from_dense([[True, False], [False, True]]))
to_dense(from_dense([[0, 3], [0, 0]]), -1)
to_dense(from_dense([0j, 2j]))
from_dense([0.0, np.nan, -0.0])
a * 2.0
add(a, a * -1.0)
add(a, a * -1.0, threshold=0.1)
add(a, b, threshold=1.0)
add(a, b, threshold=tf.constant(9.0, tf.float64))
add(empty, empty)
reduce_sum(a, [])
reduce_sum(empty, 1)
reduce_sum(repeating, 1, output_is_sparse=True)
reduce_sum(cube, [0, 2], keepdims=True, output_is_sparse=True)
reduce_sum(a, output_is_sparse=True)
from_dense([3, 0]) / 2
sparse_dense_matmul(eye(2, dtype=tf.int32), [[1], [2]])
tf.nest.flatten(a, expand_composites=True)[0]
""".strip().splitlines()
ERRORS = """
S([[0, 1]], [1.0, 2.0], [2, 2])
S([0, 1], [1.0, 2.0], [2])
S([[0, 1]], [1.0], [2])
S([[0, 1]], [[1.0]], [2, 2])
S(tf.constant([[0, 1]]), [1.0], [2, 2])
a.with_values(v)
to_dense(shuffled)
to_dense(reorder(repeating))
to_dense(S([[2, 0]], [1.0], [2, 3]), validate_indices=False)
to_dense(a, u)
to_dense(x)
from_dense(3.0)
reorder(x)
add(x, x)
add(a, u)
add(a, transpose(a))
reduce_sum(a, 2)
map_values(tf.exp, x)
map_values(tf.add, a, shuffled)
map_values(tf.add, a, transpose(a))
a * v
a * x[None]
sparse_dense_matmul(a, x)
sparse_dense_matmul(a, u)
sparse_dense_matmul(cube, y)
sparse_dense_matmul(a, tf.ones([4, 1]))
sparse_dense_matmul(x, y)
sparse_dense_matmul(S([[0, 4]], u[:1], [3, 4]), y)
tf.exp(a)
tf.matmul(a, y)
""".strip().splitlines()


def test_signatures():
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(x.name, x.kind, getattr(x.default, "name", x.default)) for x in found]

    for name in set(eagerflow.sparse.__all__) - {"from_scipy", "to_scipy"}:
        ours, theirs = [parameters(getattr(tf.sparse, name)) for tf in BOTH]
        assert ours == theirs


@pytest.mark.parametrize("expression", WITH_GRADIENTS + VALUES_ONLY)
def test_results(expression):
    (ours, our_gradients), (theirs, their_gradients) = [evaluate(tf, expression) for tf in BOTH]
    if expression in WITH_GRADIENTS:
        ours, theirs = ours + our_gradients(), theirs + their_gradients()
    for actual, expected in zip(ours, theirs, strict=True):
        assert actual.dtype.name == expected.dtype.name
        assert_close(actual, expected, 1e-12)


@pytest.mark.parametrize("expression", ERRORS)
def test_errors(expression):
    names = []
    for tf in BOTH:
        with pytest.raises((TypeError, ValueError, tf.errors.OpError)) as caught:
            evaluate(tf, expression)
        names.append(caught.type.__name__)
    assert names[0] == names[1]


def test_complex_adjoints():
    values, x = normal(3) + 1j * normal(3)[::-1], normal(2, 2) + 1j * normal(2, 2).T
    indices, whole = [[1, 0], [0, 1], [1, 1]], np.array([[0, values[1]], [values[0], values[2]]])
    for adjoints in itertools.product([False, True], repeat=2):
        ours, theirs = [tf.SparseTensor(indices, values, [2, 2]) for tf in BOTH]
        expected = tensorflow.sparse.sparse_dense_matmul(theirs, x, *adjoints)
        assert_close(eagerflow.sparse.sparse_dense_matmul(ours, x, *adjoints), expected, 1e-12)
        # With the sparse one second, TensorFlow's result is the conjugate of the product.
        expected = tensorflow.matmul(x, whole, False, False, *adjoints)
        assert_close(eagerflow.sparse.sparse_dense_matmul(x, ours, *adjoints), expected, 1e-12)
