"""Sparse tensors, against the dense ones that they stand for."""

import numpy as np

from tests.op_table.rows import WIDE, real, row

# Out of order, with a repeat, and with an empty row.
INDICES, SHAPE = np.array([[2, 1], [0, 3], [2, 0], [0, 3], [0, 1]]), (3, 4)


def dense(indices, values):
    whole = np.zeros(SHAPE, values.dtype)
    np.add.at(whole, tuple(indices.T), values)
    return whole


def product(tf, indices, values, x, **options):
    return tf.sparse.sparse_dense_matmul(tf.SparseTensor(indices, values, SHAPE), x, **options)


def gradient_of_values(tf, x, g):
    values = tf.ones([len(INDICES)], x.dtype)
    with tf.GradientTape() as tape:
        tape.watch(values)
        y = product(tf, INDICES, values, x)
    return tape.gradient(y, values, g)


row(
    "sparse.sparse_dense_matmul",
    product,
    lambda indices, values, x: dense(indices, values) @ x,
    INDICES,
    real(5),
    real(4, 2),
    dtypes=["float16", *WIDE],
)
row(
    "sparse.sparse_dense_matmul of adjoints",
    lambda tf, values, x: product(tf, INDICES, values, x, adjoint_a=True, adjoint_b=True),
    lambda values, x: (x @ dense(INDICES, values)).conj().T,
    real(5),
    real(2, 3),
    dtypes=["complex128"],
)
row(
    "sparse.sparse_dense_matmul gradient",
    gradient_of_values,
    lambda x, g: (g @ x.T)[tuple(INDICES.T)],
    real(4, 2),
    real(3, 2),
    dtypes=WIDE,
    unlike_tensorflow="its second derivatives are IndexedSlices",
)
row(
    "sparse.to_dense of a transpose",
    lambda tf, *parts: tf.sparse.to_dense(tf.sparse.transpose(tf.SparseTensor(*parts, SHAPE))),
    lambda indices, values: dense(indices, values).T,
    INDICES[:3],
    real(3),
    dtypes=WIDE,
)
