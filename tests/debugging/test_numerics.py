import numpy as np
import pytest

import eagerflow as tf
from tests.helpers import assert_equal, gradient, in_threads
from tests.op_table import ROWS
from tests.op_table.rows import arrays_of
from tests.op_table.test_ops import gradients_of


@pytest.fixture(autouse=True)
def checking():
    tf.debugging.enable_check_numerics()
    yield
    tf.debugging.disable_check_numerics()


def failure(function, *args):
    with pytest.raises(tf.errors.InvalidArgumentError) as caught:
        function(*args)
    return str(caught.value)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "complex64"])
def test_forward(dtype):
    text = failure(lambda: tf.exp(1 / tf.cast([0.0, 4.0], dtype)))
    assert text.startswith("RealDiv made 1 ") and "from 0 to 4" in text
    assert "tf.exp(1 / tf.cast" in text and "where" not in text


def test_backward_names_the_forward_line():
    def distance(x):
        return tf.sqrt(tf.reduce_sum(x * x))

    text = failure(gradient, distance, [0.0, 0.0])
    assert "in the backward pass of Sqrt, made 1 Inf" in text
    assert "return tf.sqrt(tf.reduce_sum(x * x))" in text and "where" not in text


def test_the_unused_branch_of_a_where():
    def inline(x):
        return tf.where(x > 0, tf.sqrt(x), 0.0)

    def named(x):
        root = 2 * tf.sqrt(x)
        return tf.where(x <= 0, 0.0, root)

    def beyond_the_mask(x):
        return tf.where(x > 0, tf.reshape(1 / (x + 1e-30), [2, 1])[:, 0], 0.0)

    def mended(x):
        return tf.where(x > 0, tf.sqrt(tf.where(x > 0, x, 1.0)), 0.0)

    for f in (inline, named):
        assert "safe = tf.where" in failure(gradient, f, [-1.0, 4.0])
        assert gradient(f, [0.0, 4.0])[0] == 0
    assert "unused branch" in failure(gradient, beyond_the_mask, [0.0, 4.0])
    text = failure(gradient, lambda x: tf.where(x < 1, tf.sqrt(x), x), [0.0, 4.0])
    assert "safe =" not in text and "backward pass of Sqrt" in text
    text = failure(gradient, lambda x: tf.where(x > 0, s := tf.sqrt(x), 0.0) + s, [0.0, 4.0])
    assert "safe =" not in text
    assert_equal(gradient(mended, [-1.0, 0.0, 4.0]), [0, 0, 0.25])


def test_bad_data_writes_and_hidden_ops():
    assert "came in with data" in failure(tf.sin, [np.nan])
    spoilt = tf.custom_gradient(lambda x: (x, lambda g: g.numpy() * np.nan))
    assert "the gradient function of <lambda>" in failure(gradient, spoilt, [1.0])
    w = tf.Variable([1.0], name="w")
    optimizer = tf.optimizers.Adam(epsilon=0.0)
    assert "made 1 NaN in variable 'w:0'" in failure(optimizer.apply, [tf.zeros([1])], [w])
    assert "Log made" in failure(gradient, tf.recompute_grad(lambda x: tf.sin(tf.math.log(x))), 0.0)


def test_it_is_for_one_thread_and_can_be_turned_off():
    assert np.isnan(in_threads(lambda: tf.sqrt(-1.0))[0])
    tf.debugging.enable_check_numerics()
    tf.debugging.disable_check_numerics()
    assert np.isnan(tf.sqrt(-1.0))


def test_no_false_alarm():
    assert_equal(gradient(tf.math.xlogy, 0.0, 0.0), [0, 0])
    assert_equal(gradient(tf.math.xdivy, 0.0, 0.0), [0, 0])
    assert gradient(tf.norm, [0.0, 0.0]).numpy().tolist() == [0, 0]
    alarms = []
    for name, row in ROWS.items():
        arrays = arrays_of(row, row.dtypes[-1])
        if row.has_gradient and all(np.isfinite(x).all() for x in arrays):
            try:
                gradients_of(row, arrays)
            except tf.errors.InvalidArgumentError:
                alarms.append(name)
    assert alarms == ["categorical"]  # it takes log(0) itself


def test_check_numerics():
    tf.debugging.disable_check_numerics()
    text = failure(tf.debugging.check_numerics, [np.inf, np.nan, 2.0], "logits")
    assert "logits" in text and "Tensor had Inf and NaN values" in text
    text = failure(gradient, lambda x: tf.sqrt(tf.debugging.check_numerics(x, "x")), 0.0)
    assert "The gradient is not finite: x" in text
