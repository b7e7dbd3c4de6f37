"""A restored pipeline goes on as the unbroken one does."""

import collections

import numpy as np
import pytest

import eagerflow as tf
from eagerflow.data import Dataset
from tests.data.test_dataset import listed

Pair = collections.namedtuple("Pair", "a b")


def varied(x):
    return {"z": Pair(tf.range(x), tf.cast(x, tf.bfloat16)), "a": (x > 2,)}


PIPELINES = {
    "rows": lambda d: d.shuffle(4).repeat(3).batch(3),
    "whole": lambda d: d.shuffle(100).batch(2).repeat(3),
    "fixed": lambda d: d.shuffle(5, reshuffle_each_iteration=False).repeat(2),
    "selected": lambda d: d.repeat().shuffle(9).skip(2).shard(3, 1).take(8).enumerate(),
    "shared": lambda d: Dataset.zip((s := d.shuffle(3)), s).repeat(2),
    "cached": lambda d: d.shuffle(7).cache().shuffle(2).repeat(3),
    "elements": lambda d: d.shuffle(3).map(varied).cache().shuffle(3).repeat(2),
    "batches": lambda d: d.batch(3).shuffle(2).unbatch().filter(lambda x: x != 1).repeat(2),
    "joined": lambda d: d.shuffle(3).concatenate(d.shuffle(7)).repeat(2).prefetch(2),
}


def build(name):
    tf.random.set_seed(None)
    return PIPELINES[name](Dataset.range(7))


@pytest.mark.parametrize("name", PIPELINES)
def test_an_iterator_resumes_anywhere(name):
    dataset = build(name)
    iterator, elements = iter(dataset), []
    states = [iterator._saved_state()]
    for element in iterator:
        elements.append(repr(element))
        states.append(iterator._saved_state())
    states.append(iterator._saved_state())
    next_pass = listed(dataset)
    for position, state in enumerate(states):
        assert not any(array.dtype.kind in "OSU" for array in state.values())
        for _ in range(2):  # going on must not change the state that it came from
            resumed = iter(other := build(name))
            resumed._restorer(state)()
            assert list(map(repr, resumed)) == elements[position:]
        assert listed(other) == next_pass


@pytest.mark.parametrize("name", PIPELINES)
def test_a_dataset_resumes_between_passes(name):
    dataset, other = build(name), build(name)
    listed(dataset)
    other._restorer(dataset._saved_state())()
    assert [listed(other), listed(other)] == [listed(dataset), listed(dataset)]


def test_a_state_in_the_documented_format():
    state = {
        "pipeline": np.frombuffer(b"batch(2,0,shuffle(3,1,slices(int32x4)))", np.uint8),
        "1/shuffle": np.array([7, 1]),
        "0/cursor": np.array([0, 0, 0, 0]),
        "1/cursor": np.array([0, 1, 2, 99]),
        "1/held/rows": np.array([[3], [0]]),
        "2/cursor": np.array([1, 4, 0, 0]),
    }
    iterator = iter(Dataset.from_tensor_slices([10, 11, 12, 13]).shuffle(3).batch(2))
    iterator._restorer(state)()
    assert [batch.numpy().tolist() for batch in iterator] == [[13, 10]]


def started(name):
    iterator = iter(build(name))
    next(iterator)
    return iterator


def same(a, b):
    return a.keys() == b.keys() and all(np.array_equal(a[key], b[key]) for key in a)


@pytest.mark.parametrize("name", ["rows", "elements"])
def test_nothing_changes_before_the_commit_and_damage_is_refused(name):
    state, iterator = started(name)._saved_state(), started(name)
    before = iterator._saved_state()
    iterator._restorer(state)
    for key, array in state.items():
        without = {k: v for k, v in state.items() if k != key}
        changes = [array[:-1], array.astype(np.complex64), array[None]]
        for damaged in [without, *[{**state, key: change} for change in changes]]:
            with pytest.raises(ValueError):
                iterator._restorer(damaged)
    assert same(iterator._saved_state(), before)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"2/held/rows": np.full((4, 1), 7)}, "a row that the data lacks"),
        ({"2/shuffle": np.array([-1, 0])}, "negative"),
        ({"3/cursor": np.array([0, 8, 0, 0])}, "impossible"),
        ({"other": np.zeros(1)}, "do not belong"),
        ({"pipeline": np.frombuffer(b"map()", np.uint8)}, r"map\(\), but this one is batch"),
    ],
)
def test_the_cause_is_named(change, cause):
    with pytest.raises(ValueError, match=cause):
        started("rows")._restorer(started("rows")._saved_state() | change)


def test_a_generator_is_saved_only_between_passes():
    dataset = Dataset.from_generator(lambda: range(5), tf.int32).shuffle(2)
    dataset._restorer(dataset._saved_state())()
    with pytest.raises(tf.errors.FailedPreconditionError, match="from_generator"):
        iter(dataset)._saved_state()
