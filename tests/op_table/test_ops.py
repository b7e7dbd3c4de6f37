import numpy as np
import pytest

import eagerflow as tf
from eagerflow.core.op import OPS
from tests.helpers import TOLERANCE, assert_close, listening, wide
from tests.op_table import CASES, ROWS, derivatives
from tests.op_table.rows import arrays_of, is_inexact, of_floats

DOUBLE = [(name, dtype) for name, dtype in CASES if dtype in ("float64", "complex128")]


def strided(array):
    """The same values as a view that is contiguous in no axis."""
    if not array.ndim:
        return tf.constant(array)
    padded = np.stack([array.T, array.T], -1)
    return tf.transpose(tf.constant(padded)[..., 1])


def gradients_of(row, arrays):
    function, floats = of_floats(row, arrays)
    tensors = [tf.constant(x) for x in floats]
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        outputs = function(*tensors)
    weights = [tf.cast(np.cos(np.arange(tf.size(y))).reshape(y.shape), y.dtype) for y in outputs]
    return tensors, tape.gradient(outputs, tensors, weights)


@pytest.mark.parametrize("as_tensor", [tf.constant, strided])
@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_value(name, dtype, as_tensor):
    row = ROWS[name]
    if row.is_cpus_draw and tf.test.is_gpu_available():
        pytest.skip("a GPU draws other numbers")
    arrays = arrays_of(row, dtype)
    actual = tf.nest.flatten(row.function(tf, *map(as_tensor, arrays)))
    with np.errstate(all="ignore"):
        expected = row.reference(*[wide(x) if is_inexact(x) else x for x in arrays])
    for result, reference in zip(actual, tf.nest.flatten(expected), strict=True):
        assert_close(result, reference, TOLERANCE.get(dtype, 1e-10))
        if result.dtype.is_floating and any(map(is_inexact, arrays)) and "cast" not in name:
            assert result.dtype == tf.as_dtype(dtype).real_dtype


@pytest.mark.parametrize(("name", "dtype"), [c for c in DOUBLE if ROWS[c[0]].has_gradient])
def test_two_orders_of_derivatives_in_all_mode_pairs(name, dtype):
    function, floats = of_floats(ROWS[name], arrays_of(ROWS[name], dtype))
    if floats:
        derivatives.check(function, floats, 2, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("name", "dtype"), [c for c in CASES if c not in DOUBLE and ROWS[c[0]].has_gradient]
)
def test_gradients_in_lower_precision(name, dtype):
    arrays = arrays_of(ROWS[name], dtype)
    tensors, gradients = gradients_of(ROWS[name], arrays)
    _, exact = gradients_of(ROWS[name], [wide(x) if is_inexact(x) else x for x in arrays])
    for tensor, gradient, expected in zip(tensors, gradients, exact, strict=True):
        assert gradient.dtype == tensor.dtype
        scale = np.abs(wide(expected)).max(initial=1)
        assert_close(wide(gradient) / scale, wide(expected) / scale, 3 * TOLERANCE[dtype])


@pytest.mark.parametrize(("name", "dtype"), [c for c in DOUBLE if ROWS[c[0]].has_gradient is False])
def test_no_gradient(name, dtype):
    tensors, gradients = gradients_of(ROWS[name], arrays_of(ROWS[name], dtype))
    assert gradients == [None] * len(tensors)


def test_every_op_has_a_row():
    with listening() as heard:
        for row in ROWS.values():
            gradients_of(row, arrays_of(row, row.dtypes[-1]))
    # The first three are in tests/cuda, and the collectives are in tests/distributed. The rest
    # matter only to replays, and are in tests/tracing.
    elsewhere = {"Copy", "Unfold", "Fold"}
    elsewhere |= {"Allgather", "Allreduce", "AllreduceGradients", "Broadcast"}
    elsewhere |= {"fused", "MarkLossesStale", "MutexLock", "ShapeGuard", "Timestamp", "ValueGuard"}
    elsewhere |= {"Uninterrupted"}  # in tests/interrupts
    assert set(OPS) - elsewhere - set(heard.names) == set()
