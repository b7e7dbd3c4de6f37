"""Random numbers on the GPU: the CPU's where they can be, and otherwise of the right law."""

import numpy as np
import pytest
from scipy import stats

import eagerflow as tf
from tests.helpers import FLOATS, assert_equal, wide

SEED, COUNT = [3, 7], 20000
LIKE_THE_CPU = {
    **{
        f"{dtype} {shape}": lambda shape=shape, dtype=dtype: tf.random.uniform(shape, dtype=dtype)
        for dtype in FLOATS
        for shape in ([], [0, 2], [3, 5], [20001])
    },
    **{
        f"{dtype} to {high}": lambda low=low, high=high, dtype=dtype: tf.random.uniform(
            [999], low, high, dtype
        )
        for dtype, low, high in [
            ("int32", 5, 6),
            ("int32", -3, 50000),
            ("int32", -(2**31), 5),
            ("int32", None, None),
            ("int64", 0, 2**32),
            ("int64", -7, 2**32),
            ("int64", -(2**63), 2**62),
            ("uint8", 3, 200),
            ("int16", -20000, 20000),
        ]
    },
    "dropout": lambda: tf.nn.dropout(tf.ones([50, 9]), 0.5),
    "categorical": lambda: tf.random.categorical([[0.0, -np.inf, 1.0], [2.0, 0.0, 0.0]], 300),
    "a generator": lambda: tf.random.Generator.from_seed(1).split(9)[8].uniform([40]),
    "a seed on the GPU": lambda: tf.random.stateless_uniform([40], tf.constant(SEED, tf.int64)),
}


@pytest.mark.parametrize("name", LIKE_THE_CPU)
def test_the_same_numbers_as_on_the_cpu(name):
    def drawn(device):
        tf.random.set_seed(0)
        with tf.device(device):
            return LIKE_THE_CPU[name]()

    expected = drawn("/CPU:0")
    for device in None, "/GPU:0":
        actual = drawn(device)
        assert "GPU" in actual.device and "CPU" in expected.device
        assert actual.numpy().tobytes() == expected.numpy().tobytes()


@pytest.mark.parametrize("device", [None, "/GPU:0"])
def test_a_draw_is_one_launch(machine, device):
    with tf.device(device):
        for draw in tf.random.uniform, tf.random.normal, tf.random.truncated_normal:
            with machine.counting() as counts:
                draw([300, 7], dtype=tf.bfloat16)
            assert counts == {"launches": 1}


@pytest.mark.parametrize(
    ("draw", "law"),
    [
        (lambda: tf.random.stateless_normal([COUNT], SEED), stats.norm()),
        (lambda: tf.random.stateless_normal([COUNT], SEED, dtype=tf.float64), stats.norm()),
        (lambda: tf.random.stateless_truncated_normal([COUNT], SEED), stats.truncnorm(-2, 2)),
        *[
            (
                lambda a=a: tf.random.stateless_gamma([COUNT], SEED, a, dtype="float64"),
                stats.gamma(a),
            )
            for a in (0.05, 1.0, 3.5, 1e12)
        ],
    ],
)
def test_continuous_laws(draw, law):
    x = wide(draw())
    assert stats.kstest(x, law.cdf).pvalue > 0.001
    assert all(abs(stats.spearmanr(x[:-lag], x[lag:])[0]) < 0.03 for lag in (1, 256, 768))
    assert_equal(draw(), x)


@pytest.mark.parametrize("rate", [0.3, 9.9, 10.0, 150.0, 1e7, 1e12])
def test_poisson_counts(rate):
    x = wide(tf.random.stateless_poisson([COUNT], SEED, np.float64(rate), tf.int64))
    law = stats.poisson(rate)
    spread = law.cdf(x - 1) + np.random.default_rng(0).random(COUNT) * (law.cdf(x) - law.cdf(x - 1))
    assert stats.kstest(spread, "uniform").pvalue > 0.001


def test_parameters_at_the_edges():
    edges = np.array([-1, 0, np.inf, np.nan])
    for draw in tf.random.stateless_gamma, tf.random.stateless_poisson:
        with tf.device("/CPU:0"):
            expected = draw([4], SEED, edges, dtype=tf.float64)
        assert_equal(draw([4], SEED, edges, dtype=tf.float64), expected)


def test_a_shuffle_is_a_permutation():
    x = tf.random.shuffle(tf.range(3000), seed=1).numpy()
    assert sorted(x) == list(range(3000)) and abs(stats.spearmanr(x, np.arange(3000))[0]) < 0.1
