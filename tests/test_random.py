import numpy as np
import pytest

import eagerflow as tf
from tests.helpers import FLOATS, assert_equal, in_threads, run_python, wide


def draws(seed=None):
    return [tf.random.normal([3], seed=seed).numpy().tolist() for _ in range(2)]


def test_seeds_repeat_a_sequence():
    tf.random.set_seed(1)
    first, with_op_seed = draws(), draws(seed=5)
    assert first[0] != first[1] and with_op_seed[0] != with_op_seed[1] and first != with_op_seed
    tf.random.set_seed(1)
    assert draws(seed=5) == with_op_seed and draws() == first
    tf.random.set_seed(2)
    assert draws() != first


def test_a_new_process_repeats_only_seeded_draws():
    script = (
        "import eagerflow as tf; print(*(float(tf.random.normal([], seed=s)) for s in (3, None)))"
    )
    first, second = run_python(script).split(), run_python(script).split()
    assert first[0] == second[0] and first[1] != second[1]


@pytest.mark.parametrize("dtype", FLOATS)
def test_ranges(dtype):
    uniform = tf.random.uniform([100_000], dtype=dtype)
    assert uniform.dtype == dtype and 0 <= wide(uniform).min() < wide(uniform).max() < 1
    assert 1.9 < np.abs(wide(tf.random.truncated_normal([10_000], dtype=dtype))).max() <= 2


def test_shuffle_permutes_rows():
    shuffled = tf.random.shuffle(tf.range(100), seed=1).numpy()
    assert_equal(np.sort(shuffled), np.arange(100))
    assert (shuffled != np.arange(100)).any()


def test_threads_never_get_the_same_numbers():
    results = in_threads(
        *[lambda: [float(tf.random.normal([], dtype="float64")) for _ in range(300)]] * 4
    )
    assert len(set(np.ravel(results))) == 1200


def test_one_op_seed_shuffles_features_and_labels_alike():
    tf.random.set_seed(1)
    assert_equal(tf.random.shuffle(tf.range(9.0), seed=3), tf.random.shuffle(tf.range(9), seed=3))


def test_stateless_draws_depend_on_the_seed_alone():
    seeds = [[1, 2], [2, 1], *tf.random.split([1, 2]), tf.random.fold_in([1, 2], 7)]
    first, second = (
        [float(tf.random.stateless_normal([], seed)) for seed in seeds] for _ in range(2)
    )
    assert first == second and len(set(first)) == 5
    with pytest.raises(tf.errors.InvalidArgumentError, match="two integers"):
        tf.random.stateless_uniform([], [1])


def test_generators():
    generator = tf.random.Generator.from_seed(1)
    first, saved = generator.normal([]), generator.state.read_value()
    twin, second = tf.random.Generator(generator), generator.uniform([])
    assert twin.uniform([]) == second == tf.random.Generator.from_state(saved).uniform([])
    children = [*generator.split(2), generator]
    assert len({float(each.truncated_normal([])) for each in children}) == 3
    generator.reset_from_seed(1)
    assert generator.normal([]) == first and generator.make_seeds(3).shape == [2, 3]


def test_dropout_keeps_the_mean_and_follows_its_noise_shape():
    dropped = wide(tf.nn.dropout(tf.ones([20_000, 3]), 0.25, [None, 1], seed=1))
    assert abs(dropped.mean() - 1) < 0.02 and abs((dropped == 0).mean() - 0.25) < 0.02
    assert (dropped == dropped[:, :1]).all()
