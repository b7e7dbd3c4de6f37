"""Each row of the op table exports and gives eagerflow's values, or raises the clear error."""

import numpy as np
import pytest

import eagerflow as tf
from tests.export.runtime import assert_same, session_of
from tests.op_table import ROWS
from tests.op_table.rows import arrays_of


def is_exported(row, dtype, path):
    def function(*tensors):
        return row.function(tf, *tensors)

    arrays = arrays_of(row, dtype)
    try:
        tf.export.to_onnx(function, [tf.TensorSpec(x.shape, x.dtype) for x in arrays], path)
    except tf.errors.UnimplementedError as error:
        assert "cannot be exported, because" in str(error) and ".py:" in str(error)
        return False
    except tf.errors.InvalidArgumentError as error:  # such as for indices that must not repeat
        assert "made-up inputs" in error.__notes__[0]
        return False
    assert_same(session_of(path), function, *arrays, tolerance=2e-5 if dtype == "float32" else 1e-9)
    return True


@pytest.mark.parametrize(("dtype", "least"), [("float32", 0.6), ("float64", 0.5)])
def test_the_op_table(dtype, least, tmp_path):
    outcomes, failures = {}, []
    for name, row in ROWS.items():
        if dtype in row.dtypes and not any(x.dtype.kind == "c" for x in row.inputs):
            try:
                outcomes[name] = is_exported(row, dtype, tmp_path / "row.onnx")
            except Exception as error:
                failures.append(f"{name}: {error!r:.400}")
    assert not failures, "\n".join(failures)
    assert np.mean(list(outcomes.values())) > least


def integer_ops(x, y):
    return [
        *(x + y, x - y, x * y, x // y, x % y, tf.maximum(x, y), tf.minimum(x, y), tf.abs(x)),
        *(x < y, x >= y, x != y, x & y, x ^ y, ~x, tf.where(x > y, x, y), tf.nn.relu(x)),
        *(tf.reduce_sum(x), tf.reduce_mean(x), tf.reduce_max(x), tf.argmax(x), tf.cumsum(x)),
        *(tf.sort(x), tf.pad(x, [[1, 2]]), x[None] @ y[:, None], tf.cast(x, tf.bool), x / y),
    ]


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64", "uint8", "uint32"])
def test_integers(dtype, tmp_path):
    x, y = np.array([[-7, 7, 100, 0, -100], [2, -2, 100, 3, 7]]).astype(dtype)
    tf.export.to_onnx(integer_ops, [tf.TensorSpec([5], dtype)] * 2, tmp_path / "m.onnx")
    assert_same(session_of(tmp_path / "m.onnx"), integer_ops, x, y)


def test_extreme_floats(tmp_path):
    def f(x):
        functions = tf.math.log1p, tf.math.expm1, tf.math.softplus, tf.math.is_finite, tf.nn.elu
        return [g(x) for g in functions], tf.argmax(x), tf.norm(x[:5]), x % 3.0

    x = np.array([1e-12, -1e-7, 0, 80, 1e30, np.nan, np.inf, -np.inf], np.float32)
    tf.export.to_onnx(f, [tf.TensorSpec([8])], tmp_path / "m.onnx")
    actual = session_of(tmp_path / "m.onnx").run(None, {"x": x})
    for ours, theirs in zip(actual, tf.nest.flatten(f(tf.constant(x))), strict=True):
        np.testing.assert_allclose(ours, theirs.numpy(), rtol=1e-5)
