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
