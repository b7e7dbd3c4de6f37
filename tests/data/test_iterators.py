"""Iterators under threads, Ctrl-C and very long chains of stages."""

import copy
import functools

import pytest

import eagerflow as tf
from eagerflow.data import Dataset
from tests.helpers import in_threads


def numbers(elements):
    return [tf.nest.map_structure(lambda x: x.numpy().tolist(), each) for each in elements]


def test_threads_share_an_iterator():
    batches = iter(Dataset.range(20_000).shuffle(500, seed=0).batch(16))
    shares = in_threads(*[lambda: numbers(batches)] * 4)
    assert sorted(x for share in shares for batch in share for x in batch) == list(range(20_000))


def test_a_copy_of_an_iterator_goes_on_from_the_same_place():
    first = iter(Dataset.range(4))
    next(first)
    assert numbers(copy.deepcopy(first)) == numbers(first) == [1, 2, 3]


LINKS = {
    "append": (lambda d, i: d.concatenate(Dataset.range(i, i + 1)), lambda x, i: [*x, i]),
    "prepend": (lambda d, i: Dataset.range(i, i + 1).concatenate(d), lambda x, i: [i, *x]),
    "map": (lambda d, i: d.map(lambda x: x + 1), lambda x, i: [each + 1 for each in x]),
    "select": (lambda d, i: d.skip(0).take(9).repeat(1).cache().shuffle(1), lambda x, i: x),
    "window": (
        lambda d, i: d.concatenate(Dataset.range(i, i + 1)).skip(1).batch(2).unbatch(),
        lambda x, i: [*x[1:], i],
    ),
}


@pytest.mark.parametrize("name", LINKS)
def test_long_chains(tmp_path, name):
    link, on_list = LINKS[name]
    links = range(300 if name in ("select", "window") else 1100)  # more stages than Python nests
    dataset = functools.reduce(link, links, Dataset.range(3))
    expected = functools.reduce(on_list, links, [0, 1, 2])
    first, second = iter(dataset), iter(dataset)
    assert next(first) == expected[0]
    path = tf.train.Checkpoint(elements=first).write(tmp_path / "c")
    tf.train.Checkpoint(elements=second).restore(path).assert_consumed()
    assert numbers(second) == expected[1:]
    assert name == "map" or dataset.element_spec == tf.TensorSpec((), tf.int64)


class Interrupter:
    """The identity, except that Ctrl-C strikes in one of its calls."""

    def __init__(self, call):
        self.calls_left = call

    def __call__(self, x):
        self.calls_left -= 1
        if self.calls_left == 0:
            raise KeyboardInterrupt
        return x


def despite_ctrl_c(dataset):
    found, elements = [], iter(dataset)
    with pytest.raises(KeyboardInterrupt):
        found.extend(elements)
    return numbers([*found, *elements])


@pytest.mark.parametrize("call", range(1, 25))
def test_an_interrupted_next_is_taken_back(call):
    def pipeline(function):
        features = Dataset.range(12).shuffle(3, seed=1).map(function)
        pairs = Dataset.zip(Dataset.range(12), features).batch(5).unbatch().cache()
        return pairs.shuffle(4, seed=2).repeat(2).map(lambda i, x: (i, function(x))).batch(7)

    tf.random.set_seed(0)
    assert despite_ctrl_c(pipeline(Interrupter(call))) == numbers(pipeline(lambda x: x))


def test_a_generator_cannot_be_rewound():
    source = Dataset.from_generator(lambda: range(4), tf.int32)
    assert despite_ctrl_c(source.map(Interrupter(1))) == [0, 1, 2, 3]  # it starts again
    assert despite_ctrl_c(source.map(Interrupter(2))) == [0, 2, 3]
    cached = source.map(Interrupter(2)).cache()
    with pytest.raises(tf.errors.FailedPreconditionError, match="new pass"):
        despite_ctrl_c(cached)
    assert numbers(cached) == [0, 1, 2, 3]


def test_an_element_that_raises_is_skipped():
    elements = iter(Dataset.range(3).map(lambda x: 6 // int(x)))
    with pytest.raises(ZeroDivisionError):
        next(elements)
    assert numbers(elements) == [6, 3]
