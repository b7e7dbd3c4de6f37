"""`numpy_function` and `py_function` give what TensorFlow's do inside a `function`."""

import inspect

import numpy as np
import pytest
import tensorflow

import eagerflow
from tests.helpers import assert_close

EXPRESSIONS = """
F(np.sqrt, [[4.0, 9.0]], tf.float32)
F(lambda: np.float32(1.5), [], [tf.float32])
F(lambda x, y: (y, x), [1, [2.0]], (tf.float32, tf.int32))
F(lambda x: [x], [True], tf.bool)
F(Tout=tf.int32)(lambda x, y: x + y)(1, 2)
F(lambda x: x, [1.0])
F(lambda x: x, Tout=tf.float32)
F(inp=[1.0], Tout=tf.float32)
F(lambda x: x, 1.0, tf.float32)
F(3, [], tf.float32)
F(lambda x: (x, x), [1.0], [tf.float32] * 3)
F(lambda: None, [], tf.float32)
F(lambda x: x, [1.0], tf.int32)
F(lambda: int("a"), [], tf.int32)
""".strip().splitlines()


def outcome(tf, kind, expression):
    names = {"tf": tf, "np": np, "F": getattr(tf, kind)}
    try:
        result = tf.function(lambda: eval(expression, names), autograph=False)()
    except Exception as error:
        return type(error).__name__
    return tf.nest.map_structure(lambda y: repr(y.numpy()), result)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["numpy_function", "py_function"])
def test_expressions_and_signatures(kind):
    for expression in EXPRESSIONS:
        assert outcome(eagerflow, kind, expression) == outcome(tensorflow, kind, expression)
    ours, theirs = [inspect.signature(getattr(tf, kind)) for tf in (eagerflow, tensorflow)]
    for pair in zip(ours.parameters.values(), theirs.parameters.values(), strict=True):
        assert len({(each.name, each.default) for each in pair}) == 1


@pytest.mark.filterwarnings("ignore")
def test_gradients_follow_the_way_of_each_call():
    def slopes(tf):
        def huber(x, limit):
            return x * x if abs(x.numpy()) <= limit else limit * (2 * abs(x) - limit)

        @tf.function(autograph=False)
        def both(x, limit):
            with tf.GradientTape() as tape:
                tape.watch([x, limit])
                y = tf.py_function(huber, [x, limit], tf.float32)
            return tape.gradient(y, [x, limit])

        return np.array([both(tf.constant(x), tf.constant(1.5)) for x in (1.0, -3.0, 0.5, 2.0)])

    assert_close(slopes(eagerflow), slopes(tensorflow))
