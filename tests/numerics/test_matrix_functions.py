"""`eig`, `lu` and `sqrtm` where values repeat, on each path of their kernels, and on bad input."""

import numpy as np
import pytest
import scipy.linalg

import eagerflow as tf
from tests.helpers import assert_close, gradient, wide
from tests.op_table import derivatives


def normal(*shape, is_complex=False):
    real, imag = np.random.default_rng(sum(shape)).normal(size=(2, *shape))
    return real + 1j * imag if is_complex else real


def check(function, *arrays, order=1):
    derivatives.check(function, list(arrays), order, np.random.default_rng(0))


@pytest.mark.parametrize("is_complex", [False, True])
def test_the_derivative_of_eigenvectors_includes_their_phases(is_complex):
    check(tf.linalg.eig, normal(2, 4, 4, is_complex=is_complex), order=2)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_large_eigenproblems_in_single_precision(dtype):
    matrix = normal(2, 64, 64, is_complex=dtype == "complex64").astype(dtype)
    matrix[0] += matrix[0].T  # if it is real, so are its vectors
    values, vectors = tf.linalg.eig(matrix)
    assert values.dtype == vectors.dtype == tf.complex64
    values, vectors = wide(values), wide(vectors)
    assert_close(matrix @ vectors, vectors * values[:, None], 1e-4)
    assert_close(np.linalg.norm(vectors, axis=1), np.ones((2, 64)), 1e-5)
    assert_close(abs(vectors.real).max(1), abs(vectors).max(1))


def test_the_gradient_of_eigenvalues_that_repeat():
    basis = normal(4, 4)
    for matrix in (np.eye(4), basis @ np.diag([2.0, 2, 2, 1]) @ np.linalg.inv(basis)):
        slope = gradient(lambda x: tf.reduce_sum(tf.linalg.eigvals(x) ** 3), matrix)
        assert_close(slope, 3 * (matrix @ matrix).T, 1e-9)


def test_a_strict_tape_refuses_the_vectors_of_repeated_eigenvalues():
    def slope(matrix):
        x = tf.Variable(matrix)
        with tf.GradientTape(strict=True) as tape:
            y = abs(tf.linalg.eig(x)[1][0])
        return tape.gradient(y, x)

    assert slope([[0.0, 2], [-1, 0]]).numpy().any()  # only the real parts are equal
    with pytest.raises(Exception, match="repeated values"):
        slope([[1.0, 0], [0, 1]])


@pytest.mark.parametrize("size", [3, 7])  # one for each way to solve Sylvester's equation
def test_derivatives_of_the_root_need_no_eigenvectors(size):
    identity = np.eye(size)
    defective, turning = 2 * identity + np.eye(size, k=1), 3 * identity + normal(size, size) / 2
    check(tf.linalg.sqrtm, np.stack([identity, defective, turning]), order=2)
    check(tf.linalg.sqrtm, (1 + 1j) * defective)
    jacobian = tf.autodiff.jacobian(tf.linalg.sqrtm)(4 * identity)
    assert_close(jacobian, np.einsum("ik,jl->ijkl", identity, identity) / 4)
    with pytest.raises(tf.errors.InvalidArgumentError, match="singular matrix has no derivative"):
        gradient(tf.linalg.sqrtm, np.diag(np.arange(size, dtype=float)))


@pytest.mark.parametrize("size", [1, 2, 7])
def test_a_matrix_without_a_real_root_leaves_its_batch_alone(size):
    batch = np.stack([np.diag([x] * size) for x in (4, -1, np.nan, np.inf)])
    roots, slopes = wide(tf.linalg.sqrtm(batch)), wide(gradient(tf.linalg.sqrtm, batch))
    assert_close([roots[0], slopes[0]], [2 * np.eye(size), np.full((size, size), 0.25)])
    assert np.isnan(roots[1:]).all() and np.isnan(slopes[1:]).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_root_of_a_singular_covariance_is_real(dtype):
    factors = normal(20, 8, 3).astype(dtype)
    roots = wide(tf.linalg.sqrtm(factors @ factors.mT))
    assert_close(roots @ roots, factors @ factors.mT, 1000 * np.finfo(dtype).eps)


@pytest.mark.parametrize("shape", [(20, 3, 3), (2, 40, 40)])
def test_lu_of_many_and_of_large_matrices(shape):
    order, lower, upper = scipy.linalg.lu(normal(*shape), p_indices=True)
    for matrix in (normal(*shape), normal(*shape).astype(complex)):
        factors, rows = tf.linalg.lu(matrix)
        assert_close(factors, np.tril(lower, -1) + upper, 1e-10)
        assert (rows.numpy() == order.argsort(-1)).all()
    check(lambda x: tf.linalg.lu(x).lu, normal(*shape, is_complex=True))


def test_lu_solve_broadcasts_and_has_the_gradient_of_solve():
    a, b = normal(2, 1, 4, 4), normal(3, 4, 2)
    through_lu = gradient(lambda a, b: tf.linalg.lu_solve(*tf.linalg.lu(a), b) ** 2, a, b)
    tf.nest.map_structure(
        assert_close, through_lu, gradient(lambda *x: tf.linalg.solve(*x) ** 2, a, b)
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match="each row once"):
        tf.linalg.lu_matrix_inverse(np.eye(2), [1, 1], validate_args=True)


@pytest.mark.parametrize("shape", [(0, 0), (0, 2, 2), (2, 0, 0)])
def test_empty_matrices_have_gradients(shape):
    for function in (tf.linalg.eig, tf.linalg.sqrtm, lambda x: tf.linalg.lu(x).lu):
        assert gradient(function, np.zeros(shape)).shape == shape


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_roots_of_singular_matrices(dtype):
    tolerance = 3 * np.finfo(dtype).eps ** 0.5
    for size in (5, 9, 19):
        root = tf.linalg.sqrtm(np.ones((size, size), dtype))
        assert_close(root, np.full((size, size), size**-0.5), tolerance)
    x, y = normal(2, 10, 10, 64)
    products = ((x.mT @ x) @ (y.mT @ y) / 1000).astype(dtype)  # as in the Frechet distance
    roots = wide(tf.linalg.sqrtm(products))
    assert_close(roots @ roots, products, tolerance)
    assert np.isnan(wide(tf.linalg.sqrtm(np.array([[0, 1, 0], [0, 0, 0], [0, 0, 1]], dtype)))).all()
