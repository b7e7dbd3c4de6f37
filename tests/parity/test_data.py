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
R(1).get_single_element()
R(0).get_single_element()
R(1).repeat().get_single_element()
R(3).window(2)
R(3).window(0)
R(3).window(2, 0)
R(3).window(2, 1, 0)
R(3).repeat().window(2).cardinality()
S({"a": [1, 2], "b": ([[1.0], [2.0]],)}).window(2).element_spec["b"][0].element_spec.shape
[len(w) for w in R(5).window(2)]
R(5).window(2).map(lambda w: w.reduce(np.int64(0), tf.add))
R(5).window(2).map(lambda w: w.batch(2)).flat_map(lambda d: d)
R(5).window(2).concatenate(R(2).window(2)).flat_map(lambda w: w)
R(7).window(2).window(2).flat_map(lambda ws: ws.flat_map(lambda w: w.batch(2)))
R(5).enumerate().window(3, 1, 1, True).flat_map(lambda a, b: D.zip(a, b).batch(3, True))
S({"a": [1, 2, 3], "b": np.eye(3)}).window(2).flat_map(lambda w: D.zip(w).batch(2))
S(np.ones((2, 3, 4))).flat_map(S)
V.flat_map(S)
V.window(2).flat_map(lambda w: w.padded_batch(2))
R(5).interleave(lambda x: D.from_tensors(x).repeat(2))
R(5).interleave(R, 0)
R(5).interleave(R, 2, 0)
R(5).interleave(R, 2, num_parallel_calls=3)
R(5).interleave(R, 2, num_parallel_calls=0)
V.padded_batch(3)
V.padded_batch(3, 5, -1, True)
V.padded_batch(3, tf.TensorShape([None]), tf.constant(7))
V.padded_batch(3, tf.constant([-1], tf.int64))
V.padded_batch(2, 2)
V.padded_batch(2, [2, 2])
V.padded_batch(2, [-2])
V.padded_batch(2, [1.5])
V.padded_batch(2, padding_values=[1])
V.padded_batch(2, padding_values=1.5)
V.padded_batch(2, padding_values=np.int64(1))
V.padded_batch(0)
D.zip(V, {"a": V, "b": R(9)}).padded_batch(3, ([6], {"a": (None,), "b": []}))
D.zip(V, V).padded_batch(3, padding_values=9)
D.zip(V, V).padded_batch(2, [[None], [None]])
D.zip(V, V).padded_batch(2, ([None],))
R(1, 4).map(lambda n: tf.ones([n, 4 - n])).padded_batch(2)
S(np.ones((3, 2))).padded_batch(2)
S(np.ones((3, 2))).padded_batch(2, [3])
S(np.ones((3, 2))).padded_batch(2, [1])
G(lambda: [[1]], tf.int32).padded_batch(2)
R(3).window(2).padded_batch(2)
V.bucket_by_sequence_length(tf.size, [2, 4], [2, 3, 1])
V.bucket_by_sequence_length(tf.size, [2, 4], [2, 3, 1], drop_remainder=True)
V.bucket_by_sequence_length(tf.size, [3, 7], [2, 2, 2], None, -1, True)
V.bucket_by_sequence_length(tf.size, [3, 7], [2, 2, 2], [8], None, True)
V.bucket_by_sequence_length(tf.size, [1, 2, 3, 4], [2] * 5, no_padding=True)
V.bucket_by_sequence_length(tf.size, [3], [2, 2], no_padding=True)
V.bucket_by_sequence_length(tf.size, [3], [2])
R(11).group_by_window(lambda x: -x % 3, lambda k, w: w.batch(9), 3)
R(11).group_by_window(lambda x: x % 3, lambda k, w: w.map(lambda x: (k, x)), None, lambda k: k + 1)
R(3).group_by_window(lambda x: x, lambda k, w: w)
R(3).group_by_window(lambda x: x, lambda k, w: w, 0)
R(3).group_by_window(lambda x: x, lambda k, w: k, 2)
R(4).scan(np.int64(1), lambda s, x: (s + x, (s, x)))
R(3).scan(0, lambda s, x: (x, x))
R(3).scan(0, lambda s, x: s)
R(3).repeat().take_while(lambda x: x < 2)
R(3).take_while(lambda x: x)
""".strip().splitlines()


def describe(spec):
    return "a dataset" if hasattr(spec, "element_spec") else f"{spec.shape} {spec.dtype}"


def outcome(tf, dataset, expression):
    names = {"tf": tf, "np": np, "D": dataset, "R": dataset.range}
    names |= {"S": dataset.from_tensor_slices, "G": dataset.from_generator}
    lengths = [3, 1, 4, 0, 2, 3, 1]
    names["V"] = dataset.from_generator(lambda: ([n] * n for n in lengths), tf.int32, [None])
    try:
        result = eval(expression, names)
        if isinstance(result, dataset):
            specs = tf.nest.map_structure(describe, result.element_spec)
            result = specs, int(result.cardinality()), list(result.as_numpy_iterator())
        return tf.nest.map_structure(repr, result)
    except Exception as error:
        return type(error).__name__


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_expression(expression):
    theirs = outcome(tensorflow, tensorflow.data.Dataset, expression)
    assert outcome(eagerflow, data.Dataset, expression) == theirs


@pytest.mark.filterwarnings("ignore")
def test_the_order_of_windows_and_cycles():
    for size, shift, stride, drops in np.random.default_rng(0).integers(1, 5, (8, 4)).tolist():
        windows = f"R(9).window({size}, {shift}, {stride}, {drops > 2})"
        cycle = f"lambda x: R(x * 10, x * 10 + x * 3 % 5), {size}, {shift}, {[None, 1][drops % 2]}"
        for expression in (
            f"{windows}.cardinality(), list({windows}.flat_map(lambda w: w.batch(9)).map(tf.square)"
            ".as_numpy_iterator())",
            f"R(9).interleave({cycle}).batch({stride})",
        ):
            theirs = outcome(tensorflow, tensorflow.data.Dataset, expression)
            assert not isinstance(theirs, str)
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
