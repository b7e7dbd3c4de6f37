"""Decompositions of general matrices, and draws with parameters."""

import numpy as np
import scipy.linalg
import scipy.stats

from eagerflow.random import draws
from eagerflow.random.gamma_slope import GAMMA_SLOPE
from tests.op_table.linalg import LAPACK, regular
from tests.op_table.rows import positive, real, row

DOUBLE = ["float64", "complex128"]


def eig_in(tf, x):
    """Functions that depend on neither the order of the values nor the phases of the vectors."""
    values, vectors = tf.linalg.eig(x)
    return tf.reduce_sum(values**3), tf.matmul(vectors * values, vectors, adjoint_b=True)


def eig_reference(x):
    values, vectors = scipy.linalg.eig(x)
    return (values**3).sum(), (vectors * values) @ vectors.conj().T


def lu_reference(x):
    order, lower, upper = scipy.linalg.lu(x, p_indices=True)
    return np.tril(lower, -1) + upper, order.argsort(-1)


def from_factors(tf, factors, rhs):
    order = tf.constant([2, 0, 1])
    return tf.linalg.lu_reconstruct(factors, order), tf.linalg.lu_solve(factors, order, rhs)


def from_factors_reference(factors, rhs):
    matrix = ((np.tril(factors, -1) + np.eye(3)) @ np.triu(factors))[[1, 2, 0]]
    return matrix, np.linalg.solve(matrix, rhs)


row(
    "eig", eig_in, eig_reference, real(3, 3) / 4 + [[0, 1, 0], [-1, 0, 0], [0, 0, 2]], dtypes=DOUBLE
)
row(
    "linalg.lu",
    None,
    lu_reference,
    regular(3, 3)[[1, 2, 0]],
    dtypes=LAPACK,
    unlike_tensorflow="no gradient",
)
row("lu_solve", from_factors, from_factors_reference, regular(3, 3), real(3, 1), dtypes=DOUBLE[:1])
row("linalg.sqrtm", None, scipy.linalg.sqrtm, regular(2, 3, 3), dtypes=LAPACK[:2])
row(
    "linalg.sqrtm complex",
    None,
    scipy.linalg.sqrtm,
    regular(3, 3),
    dtypes=LAPACK[2:],
    unlike_tensorflow="its gradient is wrong",
)
row(
    "tensor_diag",
    lambda tf, x: tf.linalg.tensor_diag(tf.linalg.tensor_diag_part(x)),
    lambda x: x * np.eye(2)[:, None, :, None],
    real(2, 1, 2, 1),
    dtypes=DOUBLE[:1],
)

SEED = np.array([1, 2])
# Only for a large alpha does a fixed seed keep its quantile, so that finite differences apply.
LARGE = 1e5


def gamma_in(tf, x):
    sample = tf.random.stateless_gamma([2], SEED, LARGE * x, dtype=x.dtype)
    return (sample - LARGE * x) / LARGE**0.5


def slope_reference(alpha, x):
    """By a difference of the sixth order in alpha."""
    step = 3e-3 * alpha**0.5
    above = [scipy.stats.gamma.sf(x, alpha + k * step) for k in (-3, -2, -1, 1, 2, 3)]
    return np.dot([-1, 9, -45, 45, -9, 1], above) / (60 * step * scipy.stats.gamma.pdf(x, alpha))


row(
    "stateless_gamma",
    gamma_in,
    lambda x: (draws._generator(SEED).standard_gamma(LARGE * x) - LARGE * x) / LARGE**0.5,
    positive(2),
    dtypes=DOUBLE[:1],
    unlike_tensorflow="other numbers",
    is_cpus_draw=True,
)
row(
    "slope of gamma",
    lambda tf, *both: tf.cast(
        GAMMA_SLOPE.run(tuple(tf.cast(x, tf.float64) for x in both)), both[0].dtype
    ),
    slope_reference,
    [1.5, 3.0, 20.0],  # one in each expansion
    [0.7, 7.0, 23.0],
    dtypes=DOUBLE[:1],
    unlike_tensorflow="it is not public",
)
row(
    "stateless_poisson",
    lambda tf, rate: tf.random.stateless_poisson([3, 2], SEED, rate),
    lambda rate: draws._generator(SEED).poisson(rate, (3, 2)),
    [0.5, 30.0],
    dtypes=DOUBLE[:1],
    has_gradient=False,
    unlike_tensorflow="other numbers",
    is_cpus_draw=True,
)
