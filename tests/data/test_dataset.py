"""Pipelines against plain Python lists."""

import collections
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import eagerflow as tf
from eagerflow import data
from eagerflow.data import Dataset


def listed(dataset):
    return [tf.nest.map_structure(lambda x: x.tolist(), e) for e in dataset.as_numpy_iterator()]


STEPS = {
    "take": (lambda d, n: d.take(n), lambda xs, n: xs[:n]),
    "skip": (lambda d, n: d.skip(n), lambda xs, n: xs[n:]),
    "repeat": (lambda d, n: d.repeat(n % 3), lambda xs, n: xs * (n % 3)),
    "shard": (lambda d, n: d.shard(n + 1, n // 2), lambda xs, n: xs[n // 2 :: n + 1]),
    "cache": (lambda d, n: d.cache(), lambda xs, n: xs),
    "prefetch": (lambda d, n: d.prefetch(data.AUTOTUNE), lambda xs, n: xs),
    "map": (lambda d, n: d.map(lambda x: x + n), lambda xs, n: [x + n for x in xs]),
    "filter": (lambda d, n: d.filter(lambda x: x > n), lambda xs, n: [x for x in xs if x > n]),
    "rebatch": (lambda d, n: d.batch(n + 1).unbatch(), lambda xs, n: xs),
    "concatenate": (lambda d, n: d.concatenate(Dataset.range(n)), lambda xs, n: [*xs, *range(n)]),
    "zip": (
        lambda d, n: Dataset.zip(d, d.skip(n)).map(lambda a, b: a - b),
        lambda xs, n: [a - b for a, b in zip(xs, xs[n:], strict=False)],
    ),
}


@given(
    st.integers(0, 20),
    st.lists(st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 7)), max_size=5),
    st.integers(1, 6),
)
def test_any_pipeline_equals_its_list(length, steps, size):
    dataset, expected = Dataset.from_tensor_slices(np.arange(length)), list(range(length))
    for name, n in steps:
        dataset, expected = STEPS[name][0](dataset, n), STEPS[name][1](expected, n)
    batches = [expected[i : i + size] for i in range(0, len(expected), size)]
    assert listed(dataset.batch(size)) == batches
    assert listed(dataset) == expected
    assert int(dataset.cardinality()) in (len(expected), data.UNKNOWN_CARDINALITY)


def test_nested_elements():
    Pair = collections.namedtuple("Pair", "a b")
    dataset = Dataset.from_tensor_slices({"x": Pair([1, 2, 3], [[1.0], [2.0], [3.0]]), "n": None})
    for source in (dataset, dataset.map(lambda element: element)):
        batch = next(iter(source.batch(2)))
        assert batch["n"] is None and batch["x"].b.numpy().tolist() == [[1.0], [2.0]]
        specs = Pair(tf.TensorSpec([None], tf.int32), tf.TensorSpec([None, 1]))
        assert source.batch(2).element_spec == {"x": specs, "n": None}


def test_the_data_is_a_snapshot():
    array, variable = np.zeros(2), tf.Variable([0.0, 0.0])
    dataset = Dataset.from_tensor_slices((array, variable))
    array += 1
    variable.assign_add([1.0, 1.0])
    assert listed(dataset) == [(0, 0), (0, 0)]


def splitmix(seed, index):
    x = (seed + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return (x ^ x >> 31) >> 1


@pytest.mark.parametrize("size", [1, 2, 7, 49, 50, 99])
@pytest.mark.parametrize("batch", [1, 8, 64])
def test_shuffle_is_the_documented_buffer(size, batch):
    dataset = Dataset.range(50).shuffle(size)
    key = int(dataset._saved_state()["0/shuffle"][0])
    for epoch in range(2):
        seed, buffer, expected = splitmix(key, epoch), list(range(min(size, 50))), []
        for incoming in range(size, 50):
            slot = splitmix(seed, len(expected)) % size
            expected.append(buffer[slot])
            buffer[slot] = incoming
        slots = sorted(range(len(buffer)), key=lambda slot: splitmix(seed, len(expected) + slot))
        expected += [buffer[slot] for slot in slots]
        assert [x for xs in listed(dataset.batch(batch)) for x in xs] == expected


def test_shuffle_is_uniform():
    tf.random.set_seed(0)
    orders = listed(Dataset.range(4).shuffle(2).repeat(1600).batch(4))
    counts = collections.Counter(map(tuple, orders))
    assert len(counts) == 8 and all(150 < count < 250 for count in counts.values())


def test_shuffle_follows_its_seeds():
    def order(**options):
        return listed(Dataset.range(30).shuffle(30, **options).repeat(2))

    tf.random.set_seed(1)
    first, second, seeded = order(), order(), order(seed=3)
    tf.random.set_seed(1)
    assert order() == first != second and first[:30] != first[30:]
    assert order(seed=3) == seeded != order(seed=4)
    tf.random.set_seed(None)
    assert order(seed=3) == order(seed=3) != seeded and order() != order()
    fixed = order(reshuffle_each_iteration=False)
    assert fixed[:30] == fixed[30:] != list(range(30))


def test_no_python_runs_for_each_element():
    def calls(size):
        rows = Dataset.from_tensor_slices(np.zeros((20 * size, 2))).cache().shuffle(3 * size)
        dataset = rows.repeat().skip(size).shard(2, 1).enumerate().take(5 * size).batch(size)
        events = []
        sys.setprofile(lambda *event: events.append(None))
        try:
            assert sum(1 for _ in dataset) == 5
        finally:
            sys.setprofile(None)
        return len(events)

    calls(10)
    assert calls(1000) < 1.1 * calls(10)


def test_no_tape_sees_a_map():
    w, c = tf.Variable(2.0), tf.constant(3.0)
    with tf.GradientTape() as tape:
        tape.watch(c)
        a, b = next(iter(Dataset.from_tensors(1.0).map(lambda x: (x * w, c))))
        y = a * b * w
    by_w, by_c = tape.gradient(y, [w, c])
    assert float(by_w) == 6.0 and by_c is None


def test_element_spec_changes_no_result():
    def run(look):
        tf.random.set_seed(5)
        dataset = Dataset.range(9).shuffle(9).batch(4).map(lambda x: tf.random.shuffle(x)).cache()
        assert not look or dataset.element_spec == tf.TensorSpec([None], tf.int64)
        return listed(dataset)

    assert run(True) == run(False)


def test_a_cache_keeps_only_a_whole_pass():
    seen = []
    dataset = Dataset.range(3).map(lambda x: seen.append(int(x)) or {"x": x}).cache()
    listed(dataset.take(1))
    for element in dataset:
        element.clear()
    listed(dataset.map(lambda element: element.pop("x")))
    assert listed(dataset) == [{"x": 0}, {"x": 1}, {"x": 2}] and seen == [0, 0, 1, 2]


def test_ends():
    assert listed(Dataset.range(3).filter(lambda x: False).repeat()) == []
    iterator = iter(Dataset.range(1))
    assert int(iterator.get_next()) == 0
    with pytest.raises(tf.errors.OutOfRangeError):
        iterator.get_next()
    with pytest.raises(RuntimeError, match="StopIteration"):
        listed(Dataset.range(3).map(lambda x: next(iterator)))
    with pytest.raises(tf.errors.UnimplementedError, match="memory"):
        Dataset.range(1).cache("file")


def test_a_generator_may_reuse_its_array():
    def counting(limit):
        array = np.zeros(1)
        for array[0] in range(limit):
            yield array

    dataset = Dataset.from_generator(counting, args=[3], output_signature=tf.TensorSpec([1]))
    assert listed(dataset.repeat(2).batch(4)) == [[[0], [1], [2], [0]], [[1], [2]]]
    with pytest.raises(tf.errors.InvalidArgumentError, match="yielded"):
        listed(Dataset.from_generator(lambda: [[1, 2]], output_signature=tf.TensorSpec([1])))
