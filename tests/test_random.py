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
