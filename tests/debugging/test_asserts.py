import numpy as np
import pytest

import eagerflow as tf
from tests.helpers import listening


def test_a_failed_assertion_shows_where_and_what():
    with pytest.raises(tf.errors.InvalidArgumentError) as caught:
        tf.debugging.assert_less([1, 5, 7], 5, message="too big")
    assert caught.value.message.splitlines() == [
        "too big",
        "Condition x < y did not hold.",
        "It fails first at [[1], [2]].",
        "x: [5, 7]",
        "y: [5]",
    ]


def test_print(capsys):
    with listening() as heard:
        tf.print("loss", tf.constant(0.5), {"w": tf.range(10)}, tf.Variable([True]), 3, sep="; ")
    assert capsys.readouterr().err == "loss; 0.5; {'w': [0 1 2 ... 7 8 9]}; [1]; 3\n"
    assert heard.names[-1] == "PrintV2"


def test_name_scope():
    with tf.name_scope("model"), tf.name_scope("layer") as scope:
        assert (scope, tf.Variable(1, name="w").name) == ("model/layer/", "model/layer/w:0")
    assert tf.Variable(1).name == "Variable:0"


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64"])
@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_nothing_is_near_to_a_value_that_is_not_finite(bad, dtype):
    one, other = tf.constant(1.0, dtype), tf.constant(bad, dtype)
    tf.debugging.assert_near(one, one)
    for pair in (one, other), (other, one), (other, other):
        with pytest.raises(tf.errors.InvalidArgumentError, match="x near y"):
            tf.debugging.assert_near(*pair)


@pytest.mark.parametrize(
    "as_sizes", [list, np.array, tf.constant, tf.TensorShape, lambda s: list(map(tf.constant, s))]
)
def test_assert_shapes_takes_sizes_in_any_form(as_sizes):
    x = tf.ones([2, 3])
    tf.debugging.assert_shapes([(x, as_sizes([2, 3]))])
    for tensor, sizes in (x, [2, 4]), (x, [3]), (x[0, 0], [0]):
        with pytest.raises(ValueError, match="Expected the shape"):
            tf.debugging.assert_shapes([(tensor, as_sizes(sizes))], data=x)


@pytest.mark.parametrize("value", [1, True])
def test_assert_near_needs_floats(value):
    with pytest.raises(ValueError, match="needs floats"):
        tf.debugging.assert_near(value, value)
