"""Pipelines and summaries give what TensorFlow's do, or raise the same class of error."""

import inspect

import numpy as np
import pytest
import tensorflow

import eagerflow
from eagerflow import data, summary
from tests.data.test_summary import read

EXPRESSIONS = """
S(1)
S(())
S(([1, 2], [1]))
S([(1, 2), (3, 4)])
S({"b": [1.5, 2], "a": (np.eye(2), [True, False])}).batch(3)
S(np.ones((2, 3))).unbatch()
D.from_tensors(([1, 2], 3.0)).repeat(3).batch(2, True)
R()
R(1, 2, 0)
R(3.0)
R(9, 2, -3, output_type=tf.float32)
R(3).batch(0)
R(3).batch(2.0)
R(3).shuffle(0)
R(3).shuffle(-1)
R(5).shuffle(1)
R(5).shuffle(-2).reduce(np.int64(0), lambda a, b: a + b)
R(3).shard(0, 0)
R(3).shard(2, 2)
R(11).shard(3, 2)
R(3).repeat(-2).take(4)
R(3).repeat(0)
R(0).repeat()
R(3).take(-1)
R(3).skip(-1)
R(3).skip(5)
R(3).prefetch(-2)
R(3).cache().prefetch(-1).enumerate(5)
R(3).repeat().enumerate().cardinality()
R(3).filter(lambda x: x)
R(5).filter(lambda x: x % 2 == 0).take(2)
R(3).filter(lambda x: True).repeat().cardinality()
R(5).batch(2).unbatch()
R(5).batch(2, True).unbatch()
R(4).unbatch()
R(2).map(lambda x: [x, x])
R(2).map(lambda x: (x, [1, 2]))
R(2).map(lambda x: {"a": [x, x]})
R(2).map(lambda x: None)
R(5).batch(2).map(lambda x: tf.one_hot(x, 5))
R(3).map(lambda x: tf.range(x)).batch(2)
R(2).concatenate(R(3))
R(2).batch(2, True).concatenate(R(3).batch(3, True))
R(2).concatenate(S([1]))
R(2).concatenate(D.zip(R(1), R(1)))
D.zip()
D.zip(R(1))
D.zip(R(1), 3)
D.zip([R(1), R(2)])
D.zip({"a": R(3), "b": (R(9).repeat(), S([1.0, 2.0]))}).batch(2)
D.zip(datasets=(R(1), R(2).filter(lambda x: True)))
len(R(2).repeat())
len(R(7).batch(2))
iter(R(0)).get_next()
G(lambda: [1])
G([1], tf.int32)
G(lambda n: (i for i in range(n)), tf.int32, args=[3])
G(lambda: (x for x in [[1]]), tf.int32, [])
G(lambda: (x for x in [(1, [2])]), (tf.int32, tf.float32), ([], [None]))
G(lambda: (x for x in [1]), (tf.int32, tf.int32))
G(lambda: [1.5], output_signature=tf.TensorSpec([], tf.int32))
G(lambda: [[1, 2]], output_signature=[tf.TensorSpec([]), tf.TensorSpec([])])
R(3).reduce(0, lambda a, b: a + 1)
R(3).reduce(0, lambda a, b: b)
""".strip().splitlines()


def outcome(tf, dataset, expression):
    names = {"tf": tf, "np": np, "D": dataset, "R": dataset.range}
    names |= {"S": dataset.from_tensor_slices, "G": dataset.from_generator}
    try:
        result = eval(expression, names)
        if isinstance(result, dataset):
            specs = tf.nest.map_structure(lambda s: f"{s.shape} {s.dtype}", result.element_spec)
            result = specs, int(result.cardinality()), list(result.as_numpy_iterator())
        return tf.nest.map_structure(repr, result)
    except Exception as error:
        return type(error).__name__


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_expression(expression):
    theirs = outcome(tensorflow, tensorflow.data.Dataset, expression)
    assert outcome(eagerflow, data.Dataset, expression) == theirs


def test_signatures():
    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    for name in vars(data.Dataset):
        if not name.startswith("_") and name not in ("range", "element_spec"):
            ours, theirs = getattr(data.Dataset, name), getattr(tensorflow.data.Dataset, name)
            assert parameters(ours) == parameters(theirs)


@pytest.mark.filterwarnings("ignore")
def test_summaries(tmp_path):
    values = np.random.default_rng(0).normal(size=(2, 3, 4, 1)).astype(np.float32)
    logs = []
    for tf, module in [(eagerflow, summary), (tensorflow, tensorflow.summary)]:
        folder = str(tmp_path / tf.__name__)
        with module.create_file_writer(folder).as_default(step=2), tf.name_scope("in"):
            module.scalar("a scalar", 0.1)
            module.histogram("spread", values)
            module.histogram("constant", [3.0, 3.0], buckets=4)
            module.histogram("empty", [], step=5)
            module.text("text", ["a", "b"])
            module.image("image", values)
            with module.create_noop_writer().as_default():
                module.scalar("under noop", 1)
        logs.append(read(folder))
    ours, theirs = logs
    assert ours.keys() == theirs.keys()
    for tag, (plugin, [(step, value)]) in theirs.items():
        our_plugin, [(our_step, our_value)] = ours[tag]
        assert (our_plugin, our_step) == (plugin, step)
        if plugin == "histograms":
            np.testing.assert_allclose(our_value, value, atol=1e-12)
        elif plugin == "images":
            assert our_value[:2] == value[:2]
            for pngs in zip(our_value[2:], value[2:], strict=True):
                np.testing.assert_array_equal(*map(tensorflow.io.decode_png, pngs))
        else:
            assert our_value == value
