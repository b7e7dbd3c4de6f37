"""General matrices and draws with parameters, against TensorFlow."""

import inspect
import operator

import numpy as np
import pytest
import tensorflow

import eagerflow
from tests.helpers import assert_close, gradient, wide

DTYPES = ["float32", "float64", "complex64", "complex128"]
NAMES = """linalg.eig linalg.eigvals linalg.lu linalg.lu_solve linalg.lu_reconstruct
linalg.lu_matrix_inverse linalg.sqrtm linalg.tensor_diag linalg.tensor_diag_part random.gamma
random.stateless_gamma random.poisson random.stateless_poisson random.get_global_generator
random.set_global_generator""".split()


def normal(dtype, *shape):
    real, imag = np.random.default_rng(sum(shape)).normal(size=(2, *shape))
    return (real + 1j * imag if "complex" in dtype else real).astype(dtype)


def outcome(tf, function):
    try:
        return tf.nest.flatten(function(tf))
    except Exception as error:
        return type(error).__name__


def assert_same(function, tolerance=1e-9):
    ours, theirs = function(eagerflow), function(tensorflow)
    for actual, expected in zip(*map(eagerflow.nest.flatten, (ours, theirs)), strict=True):
        assert actual.dtype.name == expected.dtype.name
        assert_close(actual, expected, tolerance)


def test_signatures():
    def described(tf, name):
        parameters = inspect.signature(operator.attrgetter(name)(tf)).parameters.values()
        return [(each.name, getattr(each.default, "name", each.default)) for each in parameters]

    for name in NAMES:
        assert described(eagerflow, name) == described(tensorflow, name)


@pytest.mark.parametrize("dtype", DTYPES)
def test_eig(dtype):
    """The order for a real matrix is an accident of the solver, and so are all phases."""
    for shape in [(1, 1), (9, 2, 2), (2, 3, 6, 6), (0, 2, 2)]:

        def results(tf, shape=shape):
            values, vectors = tf.linalg.eig(normal(dtype, *shape))
            assert_close(tf.linalg.eigvals(normal(dtype, *shape)), values, 1e-5)
            both = [values.numpy(), abs(vectors.numpy())]
            if "float" in dtype and shape[-1] > 2:
                order = both[0].argsort(-1)
                both = [np.sort(both[0], -1), np.take_along_axis(both[1], order[..., None, :], -1)]
            return both

        assert_same(results, 2000 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", DTYPES)
def test_lu_and_sqrtm(dtype):
    for shape in [(1, 1), (30, 3, 3), (2, 2, 5, 5), (40, 40), (0, 2, 2)]:

        def results(tf, shape=shape, size=shape[-1]):
            matrix = normal(dtype, *shape)
            factors = tf.linalg.lu(matrix, tf.int64)
            regular = tf.linalg.lu(matrix + 3 * size * np.eye(size, dtype=dtype)[::-1])
            root = tf.linalg.sqrtm(matrix / size + 3 * np.eye(size, dtype=dtype))
            if not matrix.size:
                return [*factors, root]
            solved = tf.linalg.lu_solve(*regular, normal(dtype, size, 2))
            inverse = tf.linalg.lu_matrix_inverse(*regular)
            return [*factors, root, solved, inverse, tf.linalg.lu_reconstruct(*regular)]

        assert_same(results, 2000 * np.finfo(dtype).eps)


def test_special_values():
    for function in [
        lambda tf: tf.linalg.sqrtm([[-1.0, 0], [0, 4]]),
        lambda tf: tf.linalg.sqrtm([[-1 + 0j, 0], [0, 4]]),
        lambda tf: tf.linalg.sqrtm([[0.0, 1], [-1, 0]]),
        lambda tf: tf.linalg.sqrtm([[1.0, 1], [1, 1]]),
        lambda tf: tf.linalg.sqrtm([[np.nan, 1], [1, 1]]),
        lambda tf: tf.linalg.tensor_diag([[1, 2, 3], [4, 5, 6]]),
        lambda tf: tf.linalg.tensor_diag(np.zeros((0, 2))),
        lambda tf: tf.linalg.tensor_diag_part(np.arange(36).reshape(2, 3, 2, 3)),
        lambda tf: tf.linalg.tensor_diag_part(1.0),
        lambda tf: tf.math.log(tf.random.gamma([2], [0.0, -1, np.nan, np.inf, 1e-30])),
        lambda tf: tf.math.log(tf.random.gamma([], 1.0, [0.0, -1])),
        lambda tf: tf.random.gamma([2], 1e-7, dtype=tf.float16) * 1e4,
        lambda tf: tf.random.poisson([2], [0.0, -1, 1e30]),
    ]:
        assert_same(function, 1e-6)


def test_shapes_and_dtypes_of_draws():
    for function in [
        lambda tf: tf.random.gamma([2], [[1.0], [2]], [1.0, 2, 3]),
        lambda tf: tf.random.gamma([], 1, dtype=tf.float64),
        lambda tf: tf.random.gamma([0], np.ones(2)),
        lambda tf: tf.random.stateless_gamma([2, 3], [1, 2], 1.0, [1.0, 2, 3]),
        lambda tf: tf.random.poisson([3, 1], [1, 2]),
        lambda tf: tf.random.poisson([], 2.0, tf.int64),
        lambda tf: tf.random.stateless_poisson([3, 2], [1, 2], [1.0, 2]),
    ]:
        assert_same(lambda tf, function=function: tf.zeros_like(function(tf)))


def test_the_gradients_of_gamma_at_our_own_draws():
    alpha, beta = np.array([0.05, 0.5, 3, 8, 30, 500]), np.full(6, 2.0)

    def draw(alpha, beta):
        return eagerflow.random.stateless_gamma([6], [1, 2], alpha, beta, "float64")

    x = wide(draw(alpha, beta))
    slope = wide(tensorflow.raw_ops.RandomGammaGrad(alpha=alpha, sample=x * beta))
    np.testing.assert_allclose(wide(gradient(draw, alpha, beta)), [slope / beta, -x / beta], 1e-8)


def test_errors():
    for function in [
        lambda tf: tf.linalg.eig(np.ones((2, 2), "float16")),
        lambda tf: tf.linalg.eig(np.ones((2, 2), "int32")),
        lambda tf: tf.linalg.eig(np.ones((2, 3))),
        lambda tf: tf.linalg.eig(np.array([[np.nan, 1], [0, 1]])),
        lambda tf: tf.linalg.lu([[1.0, 2], [2, 4]]),
        lambda tf: tf.linalg.lu([[np.nan, 2], [2, 4]]),
        lambda tf: tf.linalg.lu([[1.0, 2]]),
        lambda tf: tf.linalg.lu([[1]]),
        lambda tf: tf.linalg.lu([[1.0]], tf.int16),
        lambda tf: tf.linalg.lu_solve(np.eye(2), [0, 1], np.ones(2)),
        lambda tf: tf.linalg.lu_solve(np.eye(2), [0, 1], np.ones((3, 1))),
        lambda tf: tf.linalg.lu_reconstruct(np.eye(2), [0, 0]),
        lambda tf: tf.linalg.lu_reconstruct(np.eye(2), [0]),
        lambda tf: tf.linalg.lu_reconstruct(np.eye(2), [[0, 1]]),
        lambda tf: tf.linalg.sqrtm([1.0, 1]),
        lambda tf: tf.linalg.sqrtm([[1]]),
        lambda tf: tf.linalg.tensor_diag(1.0),
        lambda tf: tf.linalg.tensor_diag_part([1.0]),
        lambda tf: tf.linalg.tensor_diag_part([[1.0, 2]]),
        lambda tf: tf.random.gamma([2], [1.0, 2], [1.0, 2, 3]),
        lambda tf: tf.random.gamma([2], 1, dtype=tf.int32),
        lambda tf: tf.random.gamma([2], tf.constant(1, tf.float64)),
        lambda tf: tf.random.gamma([-1], 1.0),
        lambda tf: tf.random.stateless_gamma([2, 3], [1, 2], [1.0]),
        lambda tf: tf.random.stateless_gamma([2], [1, 2], [[1.0, 2]]),
        lambda tf: tf.random.stateless_gamma([2], [1], 1.0),
        lambda tf: tf.random.poisson([2], 1.0, tf.int16),
        lambda tf: tf.random.stateless_poisson([2], [1, 2], [1.0, 2, 3]),
    ]:
        ours, theirs = outcome(eagerflow, function), outcome(tensorflow, function)
        assert isinstance(theirs, str) and ours == theirs, inspect.getsource(function)
