"""Rows for the ops that call Python."""

import numpy as np

from tests.op_table.rows import real, row

row(
    "numpy_function",
    lambda tf, x: tf.numpy_function(np.cumsum, [x], x.dtype),
    np.cumsum,
    real(2, 2),
    dtypes=["float64"],
    has_gradient=False,
)
row(
    "py_function",
    lambda tf, x, y: tf.py_function(lambda a, b: tf.sin(a) * b, [x, y], x.dtype),
    lambda x, y: np.sin(x) * y,
    real(2),
    real(2),
    dtypes=["float64"],
)
