"""`keras.random`, beside SciPy's laws."""

import keras
import numpy as np
import pytest
from keras import random
from scipy import stats

import eagerflow as tf

N = (20_000,)
LAWS = {
    "normal": (lambda seed: random.normal(N, 1, 2, seed=seed), stats.norm(1, 2)),
    "truncated_normal": (
        lambda seed: random.truncated_normal(N, 1, 2, seed=seed),
        stats.truncnorm(-2, 2, 1, 2),
    ),
    "uniform": (lambda seed: random.uniform(N, 1, 3, seed=seed), stats.uniform(1, 2)),
    "gamma": (lambda seed: random.gamma(N, 0.7, seed=seed), stats.gamma(0.7)),
    "beta": (lambda seed: random.beta(N, 0.7, 2, seed=seed), stats.beta(0.7, 2)),
    "binomial": (lambda seed: random.binomial(N, 37, 0.3, seed=seed), stats.binom(37, 0.3)),
    "randint": (lambda seed: random.randint(N, -2, 5, seed=seed), stats.randint(-2, 5)),
    "categorical": (
        lambda seed: random.categorical(np.log([[1.0, 3.0]]), *N, seed=seed)[0],
        stats.bernoulli(0.75),
    ),
    "dropout": (
        lambda seed: random.dropout(np.full(N, 0.75), 0.25, seed=seed),
        stats.bernoulli(0.75),
    ),
    "shuffle": (
        lambda seed: random.shuffle(np.arange(10**5), seed=seed)[: N[0]],
        stats.randint(0, 10**5),
    ),
}


def test_every_function_has_a_law():
    assert {name for name in dir(random) if name.islower() and name[0] != "_"} == set(LAWS)


@pytest.mark.parametrize("name", LAWS)
def test_law_and_seeds(name):
    draw, law = LAWS[name]
    sample, points = draw(3).numpy(), law.ppf(np.linspace(0.02, 0.98, 25))
    np.testing.assert_allclose((sample[:, None] <= points).mean(0), law.cdf(points), atol=0.015)
    assert (draw(3).numpy() == sample).all()
    first, second, replayed = random.SeedGenerator(1), random.SeedGenerator(1), tf.function(draw)
    eagerly = [draw(first).numpy() for _ in range(4)]
    assert (eagerly[2] != eagerly[3]).any()
    np.testing.assert_allclose([replayed(second) for _ in range(4)], eagerly, 1e-5, 1e-6)


def test_set_random_seed_repeats_a_model():
    def weights():
        keras.utils.set_random_seed(5)
        return keras.layers.Dense(3)(np.ones((1, 2))).numpy()

    assert (weights() == weights()).all()
