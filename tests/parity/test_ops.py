"""The op table, run in TensorFlow: equal dtypes, values and gradients."""

import numpy as np
import pytest
import tensorflow

import eagerflow
from tests.helpers import TOLERANCE, assert_close, wide
from tests.op_table import CASES, ROWS
from tests.op_table.rows import arrays_of


def run(tf, row, dtype):
    tensors = [tf.constant(array) for array in arrays_of(row, dtype)]
    floats = [x for x in tensors if x.dtype.is_floating or x.dtype.is_complex]
    with tf.GradientTape() as tape:
        tape.watch(floats)
        outputs = tf.nest.flatten(row.function(tf, *tensors))
    if not (floats and row.has_gradient and dtype in ("float64", "complex128")):
        return outputs
    targets = [y for y in outputs if y.dtype.is_floating or y.dtype.is_complex]
    weights = [np.exp(1j * np.arange(y.shape.num_elements())).reshape(y.shape) for y in targets]
    weights = [w if y.dtype.is_complex else w.real for w, y in zip(weights, targets, strict=True)]
    weights = [tf.cast(w, y.dtype) for w, y in zip(weights, targets, strict=True)]
    return outputs + tape.gradient(targets, floats, weights, "zero")


@pytest.mark.parametrize(("name", "dtype"), [c for c in CASES if not ROWS[c[0]].unlike_tensorflow])
def test_row(name, dtype):
    ours = run(eagerflow, ROWS[name], dtype)
    try:
        theirs = run(tensorflow, ROWS[name], dtype)
    except tensorflow.errors.NotFoundError:
        assert dtype.endswith("16")
        pytest.skip("TensorFlow has no kernel for this dtype")
    for actual, expected in zip(ours, theirs, strict=True):
        assert actual.dtype.name == expected.dtype.name
        assert hasattr(actual, "indices") == hasattr(expected, "indices")
        assert_close(actual, wide(expected), 4 * TOLERANCE.get(dtype, 1e-10))
