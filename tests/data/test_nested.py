"""Windows, groups, inner datasets and padding: their elements, checkpoints, Ctrl-C and threads."""

import copy
import json
import subprocess
import sys

import numpy as np
import pytest

import eagerflow as tf
from eagerflow.data import Dataset
from tests.data.test_dataset import listed
from tests.data.test_iterators import Interrupter, despite_ctrl_c, numbers
from tests.helpers import in_threads


def test_sliding_windows():
    x = np.arange(12.0).reshape(6, 2)
    windows = Dataset.from_tensor_slices({"x": x, "t": (np.arange(6),)}).window(3, 1, 1, True)
    batches = windows.flat_map(lambda w: Dataset.zip(w).batch(3, drop_remainder=True))
    assert len(windows) == 4
    assert listed(batches) == [
        {"x": x[i : i + 3].tolist(), "t": ([i, i + 1, i + 2],)} for i in range(4)
    ]
    assert batches.element_spec["x"] == tf.TensorSpec([3, 2], tf.float64)


def test_sequences_from_a_generator():
    signature = tf.TensorSpec([None], tf.int32), tf.TensorSpec([], tf.bool)
    source = Dataset.from_generator(
        lambda: (([n] * n, n > 1) for n in (1, 3, 0)), output_signature=signature
    )
    assert listed(source.padded_batch(2, padding_values=(-1, None))) == [
        ([[1, -1, -1], [3, 3, 3]], [False, True]),
        ([[]], [False]),
    ]


def test_sizes_that_a_map_may_vary_are_not_guessed():
    pairs = Dataset.range(1, 4).map(lambda n: (tf.range(n), tf.ones([2])))
    assert [spec.shape.as_list() for spec in pairs.padded_batch(2).element_spec] == [[None] * 2] * 2

    def buckets(**options):
        return pairs.bucket_by_sequence_length(
            lambda x, y: len(x), [6], [3, 3], pad_to_bucket_boundary=True, **options
        )

    with pytest.raises(ValueError, match="Give padded_shapes"):
        list(buckets())
    batch = buckets(padded_shapes=([None], [2])).get_single_element()
    assert [x.shape for x in batch] == [(3, 5), (3, 2)]


def test_a_length_beyond_the_boundaries_cannot_be_padded_to_one():
    rows = Dataset.from_tensors([1, 2, 3])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"3 is below none of \[3\]"):
        list(rows.bucket_by_sequence_length(len, [3], [2, 2], pad_to_bucket_boundary=True))


def test_windows_are_not_tensors():
    windows = Dataset.range(4).window(2)
    for use in windows.as_numpy_iterator, windows.unbatch, lambda: windows.batch(2):
        with pytest.raises(TypeError, match="flat_map"):
            use()
    with pytest.raises(TypeError, match="must return a Dataset"):
        list(Dataset.range(2).flat_map(lambda x: x))


def noisy(x):
    shift, noise = tf.random.normal([]), tf.numpy_function(np.random.rand, [2], tf.float32)
    return Dataset.from_tensor_slices(noise).map(lambda y: y + shift)


def with_captured(d, f):
    sources = [Dataset.range(3).shuffle(3).map(f), Dataset.range(10, 13).shuffle(3)]
    return d.take(4).flat_map(lambda i: sources[int(i) % 2])


def sequences(d, f):
    return d.shuffle(3).map(lambda x: {"x": tf.range(f(x)), "n": x})


PIPELINES = {
    "windows": lambda d, f: d.map(f).window(3, 1, 2).flat_map(lambda w: w.map(f).batch(2)),
    "skipping": lambda d, f: d.map(f).window(2, 3).shuffle(2).flat_map(lambda w: w).repeat(2),
    "windows of windows": lambda d, f: (
        d.window(2).window(2).cache().flat_map(lambda ws: ws.flat_map(lambda w: w.map(f)))
    ),
    "tuples": lambda d, f: (
        d.map(f).enumerate().window(3, 2).interleave(lambda i, x: Dataset.zip(i, x).shuffle(3), 2)
    ),
    "blocks": lambda d, f: d.interleave(lambda n: Dataset.range(n % 4).map(f), 3, 2).batch(2),
    "default cycle": lambda d, f: d.take(4).interleave(lambda n: Dataset.range(f(n))),
    "captured": with_captured,
    "padded": lambda d, f: sequences(d, f).padded_batch(3).repeat(2),
    "buckets": lambda d, f: sequences(d.repeat(2), f).bucket_by_sequence_length(
        lambda e: e["n"], [2, 5], [3, 4, 3]
    ),
    "groups": lambda d, f: d.group_by_window(lambda x: f(x) % 3, lambda k, w: w.map(f), 2).batch(2),
    "scan": lambda d, f: d.scan(np.int64(0), lambda s, x: (s + f(x), s)).take_while(
        lambda s: f(s) < 12
    ),
}


def build(name, function=lambda x: x, seed=None):
    tf.random.set_seed(seed)
    return PIPELINES[name](Dataset.range(7), function)


@pytest.mark.parametrize("name", PIPELINES)
def test_an_iterator_resumes_anywhere(name):
    iterator, elements = iter(dataset := build(name)), []
    states = [iterator._saved_state()]
    for element in iterator:
        elements += numbers([element])
        states.append(iterator._saved_state())
    next_pass = listed(dataset)
    for position, state in enumerate(states):
        resumed = iter(other := build(name))
        resumed._restorer(state)()
        resumed._restorer(resumed._saved_state())()
        assert numbers(resumed) == elements[position:]
        assert listed(other) == next_pass


@pytest.mark.parametrize("name", PIPELINES)
def test_a_dataset_resumes_between_passes_and_its_spec_changes_nothing(name):
    dataset, other = build(name), build(name)
    listed(dataset)
    other._restorer(dataset._saved_state())()
    assert other.element_spec is not None
    assert listed(other) == listed(dataset)


def test_a_restore_repeats_the_draws_and_no_effect_of_the_function():
    calls = tf.Variable(0)

    def counted(x):
        calls.assign_add(1)
        return noisy(x)

    first, second = [iter(Dataset.range(2).interleave(counted, 2)) for _ in range(2)]
    next(first), next(first)
    second._restorer(first._saved_state())()
    assert calls == 2
    assert numbers(second) == numbers(first)


RESUME = """
import json, sys
import eagerflow as tf
from tests.data.test_nested import PIPELINES, build, numbers
iterators = {name: iter(build(name)) for name in PIPELINES}
tf.train.Checkpoint(iterators=iterators).restore(sys.argv[1]).assert_consumed()
print(json.dumps([numbers(each) for each in iterators.values()]))
"""


def test_a_checkpoint_resumes_in_a_new_process(tmp_path):
    iterators = {name: iter(build(name)) for name in PIPELINES}
    for each in iterators.values():
        next(each), next(each)
    path = tf.train.Checkpoint(iterators=iterators).write(tmp_path / "c")
    printed = subprocess.check_output([sys.executable, "-c", RESUME, str(path)], text=True)
    assert printed.strip() == json.dumps([numbers(each) for each in iterators.values()])


def test_the_cycle_of_another_machine_is_kept(monkeypatch):
    def on(cores):
        monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores), raising=False)
        return iter(Dataset.range(3).interleave(lambda x: Dataset.from_tensors(x).repeat(2)))

    resumed = on(1)
    resumed._restorer(on(3)._saved_state())()
    assert numbers(resumed) == [0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize("name", ["tuples", "buckets", "scan"])
def test_damage_is_refused(name):
    iterator = iter(build(name))
    next(iterator)
    state = iterator._saved_state()
    for key, array in state.items():
        without = {k: v for k, v in state.items() if k != key}
        for damaged in without, {**state, key: array[:-1]}:
            with pytest.raises(ValueError):
                iterator._restorer(damaged)


def test_what_cannot_be_resumed_says_why():
    sizes = iter(range(2, 9))
    changing = iter(Dataset.range(2).flat_map(lambda x: Dataset.range(next(sizes))))
    mapped = iter(Dataset.range(1, 3).map(Dataset.range).flat_map(lambda d: d))
    next(changing), next(mapped)
    with pytest.raises(ValueError, match="must make the same dataset"):
        changing._restorer(changing._saved_state())
    with pytest.raises(tf.errors.FailedPreconditionError, match="not of map"):
        mapped._saved_state()


@pytest.mark.parametrize("name", PIPELINES)
def test_an_interrupted_next_is_taken_back(name):
    counter = Interrupter(0)
    expected = numbers(build(name, counter, seed=0))
    for call in range(1, 1 - counter.calls_left):
        assert despite_ctrl_c(build(name, Interrupter(call), seed=0)) == expected


def test_a_window_does_not_bridge_what_a_generator_lost():
    source = Dataset.from_generator(lambda: range(5), tf.int32, []).map(Interrupter(3))
    with pytest.raises(tf.errors.FailedPreconditionError, match="new pass"):
        despite_ctrl_c(source.window(2, 1).flat_map(lambda w: w.batch(2)))


def test_threads_and_copies():
    windows = Dataset.range(600).window(5).interleave(lambda w: w, 3, 2)
    iterator = iter(windows.group_by_window(lambda x: x % 4, lambda key, group: group, 7))
    first = int(next(iterator))
    copied = copy.deepcopy(iterator)
    shares = in_threads(*[lambda: numbers(iterator)] * 4)
    found = sorted(x for share in shares for x in share)
    assert found == sorted(numbers(copied)) == sorted(set(range(600)) - {first})


def test_a_seeded_inner_shuffle_resumes_whatever_the_global_seed(tmp_path):
    def start():
        inner = tf.data.Dataset.range(6)
        return iter(tf.data.Dataset.range(3).flat_map(lambda _: inner.shuffle(6, seed=3)))

    tf.random.set_seed(1)
    next(first := start())
    path = tf.train.Checkpoint(iterator=first).write(tmp_path / "saved")
    rest = list(map(int, first))
    tf.random.set_seed(None)
    tf.train.Checkpoint(iterator=(second := start())).read(path)
    assert list(map(int, second)) == rest
