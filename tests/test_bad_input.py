"""Odd arguments give a value or a clear error, never one from deep inside."""

import numpy as np
import pytest

import eagerflow as tf
from eagerflow.keras import metrics
from tests.helpers import assert_close


@pytest.mark.parametrize("name", ["sum", "prod", "max", "min", "mean"])
@pytest.mark.parametrize("dtype", ["uint8", "uint64", "int8", "float32"])
def test_segment_ids_of_other_dtypes(name, dtype):
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"is {dtype}, not one of int32"):
        getattr(tf.math, f"segment_{name}")([1.0, 2.0], tf.constant([0, 1], dtype))


def test_pinv():
    with pytest.raises(TypeError, match="needs floats"):
        tf.linalg.pinv([[1, 2], [3, 4]])
    with pytest.raises(tf.errors.InvalidArgumentError, match="needs floats"):
        tf.linalg.lstsq([[1]], [[1]], fast=False)
    stacked = np.array([np.diag([1.0, 0.25])] * 2)
    with pytest.raises(ValueError, match="one for each matrix"):
        tf.linalg.pinv(stacked, [0.1] * 3)
    assert_close(tf.linalg.pinv(stacked[0], [0.1, 0.5]), [np.diag([1, 4]), np.diag([1, 0])])
    slopes = tf.autodiff.grad(lambda a: tf.reduce_sum(tf.linalg.pinv(a, [0.1, 0.2])))(stacked[0])
    assert_close(slopes, -2 * np.outer([1, 4], [1, 4]))
    assert_close(tf.linalg.pinv(stacked, [0.1, 0.5]), [np.diag([1, 4]), np.diag([1, 0])])


@pytest.mark.parametrize("kind", ["categorical", "sparse_categorical", "sparse_top_k_categorical"])
def test_the_accuracy_of_a_scalar(kind):
    with pytest.raises(ValueError, match="a score for each class"):
        getattr(metrics, f"{kind}_accuracy")(1, 0.8)


def test_int16_indices():
    ids = tf.constant([1, 0, 1], tf.int16)
    assert_close(tf.math.unsorted_segment_sum([1.0, 2.0, 4.0], ids, 2), [2, 5])
    assert_close(tf.gather_nd([[1.0, 2.0], [3.0, 4.0]], ids[None, :2]), [3])


@pytest.mark.parametrize(
    "call",
    [
        lambda dtype: tf.unique([1.0, 2.0], dtype).idx,
        lambda dtype: tf.unique_with_counts([1.0, 2.0], dtype).idx,
        lambda dtype: tf.math.top_k([2.0, 1.0], 2, index_type=dtype).indices,
        lambda dtype: tf.searchsorted([1.0, 2.0], [0.5, 1.5], out_type=dtype),
        lambda dtype: tf.argmax([[2.0, 1.0], [1.0, 2.0]], output_type=dtype),
    ],
)
def test_indices_are_of_an_integer_type(call):
    assert call(tf.int64).numpy().tolist() == [0, 1]
    with pytest.raises(tf.errors.InvalidArgumentError, match="an integer type"):
        call(tf.float16)


@pytest.mark.parametrize("size", [-2, np.int64(-2), [2, 3]])
def test_the_batch_size_of_an_average_loss(size):
    with pytest.raises(tf.errors.InvalidArgumentError, match="global_batch_size must be"):
        tf.nn.compute_average_loss([1.0, 2.0], global_batch_size=size)


def test_arguments_that_are_too_short_or_too_long():
    with pytest.raises(ValueError, match="data_format must be"):
        tf.nn.bias_add([[1.0]], [1.0], "")
    with pytest.raises(ValueError, match="at least one tensor"):
        tf.einsum("ij")
    with pytest.raises(tf.errors.InvalidArgumentError, match="does not fit"):
        tf.nn.dropout([1.0, 2.0], 0.5, noise_shape=[None, None])


def test_a_tensor_array_of_negative_size_is_empty():
    assert tf.TensorArray(tf.float32, -1).size() == 0
