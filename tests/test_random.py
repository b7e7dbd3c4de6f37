import mpmath as mp
import numpy as np
import pytest
import scipy.stats

import eagerflow as tf
from eagerflow.random import streams
from eagerflow.random.gamma_slope import GAMMA_SLOPE
from tests.helpers import FLOATS, assert_close, assert_equal, gradient, in_threads, run_python, wide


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


def test_the_global_generator(monkeypatch):
    monkeypatch.setattr(streams, "_global_generator", [])
    draw = tf.function(lambda: tf.random.get_global_generator().normal([]))
    assert len({float(draw()) for _ in range(3)}) == 3 and "replayed 1" in draw.explain()
    first = tf.random.get_global_generator()
    state = first.state.numpy()
    tf.random.set_seed(1)
    assert tf.random.get_global_generator() is first and (first.state.numpy() == state).all()
    for seed in (1, 2):  # the second replaces a generator that a recording holds
        tf.random.set_global_generator(tf.random.Generator.from_seed(seed))
        twin = tf.random.Generator.from_seed(seed)
        assert all(draw() == twin.normal([]) for _ in range(3))
    with pytest.raises(TypeError, match="Generator"):
        tf.random.set_global_generator(1)


def test_gamma_and_poisson_follow_their_distributions():
    alphas, rates = [0.1, 1.0, 7.5, 1e6], [0.3, 12.0, 1e6, 1e17]
    numbers = wide(tf.random.stateless_gamma([20_000, 4], [1, 2], alphas, 2.0, "float64"))
    for alpha, column in zip(alphas, numbers.T, strict=True):
        assert scipy.stats.kstest(column, scipy.stats.gamma(alpha, scale=0.5).cdf).pvalue > 0.01
    counts = wide(tf.random.stateless_poisson([20_000, 4], [1, 2], np.array(rates), "int64"))
    standard = (counts - rates) / np.sqrt(rates)
    assert_close([standard.mean(0), standard.var(0)], [[0] * 4, [1] * 4], 0.03)
    assert abs((counts[:, 0] == 0).mean() - np.exp(-0.3)) < 0.01


def test_rates_whose_counts_do_not_fit():
    assert_equal(tf.random.poisson([], [-1.0, 0.0, np.inf, np.nan]), [0, 0, np.inf, np.nan])
    for rate, dtype in [(3e9, "int32"), (1e19, "int64"), (np.nan, "int64")]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=f"do not fit in {dtype}"):
            tf.random.poisson([], rate, dtype)


def tail(alpha, x, is_upper):
    return mp.gammainc(alpha, *((x, mp.inf) if is_upper else (0, x)), regularized=True)


def test_the_slope_of_gamma_in_each_expansion_and_at_their_borders():
    def exact(alpha, x):
        alpha, x = mp.mpf(alpha), mp.mpf(x)
        change = mp.diff(lambda a: tail(a, x, x > alpha), alpha, h=min(alpha, 1) * 1e-12)
        return abs(change) / mp.exp((alpha - 1) * mp.log(x) - x - mp.loggamma(alpha))

    cases = [
        (alpha, x)
        for alpha in (1e-10, 0.4, 5.1, 9.99, 10.1, 70.5)
        for x in (1e-200, 4.99, 5.01, 200, *alpha * np.array([0.367, 0.368, 1, 1.01, 2.71, 2.72]))
    ]
    with mp.workdps(40):
        expected = np.array([float(exact(*case)) for case in cases])
    slopes = GAMMA_SLOPE.run(tuple(map(tf.constant, np.transpose(cases))))
    np.testing.assert_allclose(wide(slopes), expected, 1e-12)


def derivatives_of_gamma(alpha, count):
    """A draw for each alpha, and its first derivatives."""

    def function(alpha):
        return tf.random.stateless_gamma(alpha.shape, [3, 4], alpha, dtype=alpha.dtype)

    def derivative(f):
        return tf.autodiff.grad(lambda alpha: tf.reduce_sum(f(alpha)))

    results = []
    for _ in range(count + 1):
        results.append(wide(function(alpha)))
        function = derivative(function)
    return np.transpose(results)


def test_three_derivatives_of_gamma_are_those_of_its_quantile():
    alphas = np.array([0.02, 0.7, 6.3, 6.4, 6.5, 40.5])
    found = derivatives_of_gamma(tf.constant(alphas), 3)
    assert (found[2:5, 0] > alphas[2:5]).any()  # so the continued fraction is among them
    for alpha, (x, *derivatives) in zip(alphas, found, strict=True):
        with mp.workdps(60):
            level, start = tail(alpha, x, False), mp.log(x)

            def quantile(a, level=level, start=start):
                near = start, start + 1e-9
                return mp.exp(mp.findroot(lambda y: tail(a, mp.exp(y), False) - level, near))

            expected = [float(mp.diff(quantile, alpha, n, h=mp.ldexp(1, -35))) for n in (1, 2, 3)]
        np.testing.assert_allclose(derivatives, expected, 1e-8)


def test_derivatives_of_gamma_for_a_huge_alpha():
    """Against the expansion `x = alpha + z * sqrt(alpha) + (z**2 - 1) / 3`."""
    alpha = np.array([1e8, 1e12, 1e30, 1e300])
    x, first, second = derivatives_of_gamma(tf.constant(alpha), 2).T
    z = (x - alpha) / alpha**0.5
    z -= (z**2 - 1) / 3 / alpha**0.5
    np.testing.assert_allclose(first, 1 + z / 2 / alpha**0.5, 1e-11)
    np.testing.assert_allclose(second[:2], -z[:2] / 4 / alpha[:2] ** 1.5, 1e-6)


@pytest.mark.parametrize("dtype", FLOATS)
def test_gamma_stays_positive_with_finite_gradients(dtype):
    alpha, beta = tf.constant([0, 1e-4, 3], dtype), tf.constant(2, dtype)

    def draw(alpha, beta):
        return tf.random.stateless_gamma([2000, 3], [1, 2], alpha, beta, dtype)

    assert draw(alpha, beta).dtype == dtype and wide(draw(alpha, beta)).min() > 0
    for_alpha, for_beta = gradient(lambda *both: tf.reduce_mean(draw(*both), 0), alpha, beta)
    assert np.isfinite(wide(for_alpha)).all() and for_alpha.dtype == dtype
    assert_close([wide(for_alpha)[2], wide(for_beta)], [1 / 2, -3 / 4], 0.02)  # of alpha / beta


def test_a_strict_tape_finds_no_fault_in_gamma():
    alpha = tf.Variable(2.0)
    with tf.GradientTape(strict=True) as tape:
        x = tf.random.gamma([], alpha)
    assert tape.gradient(x, alpha) > 0


def test_gamma_and_poisson_replay():
    def step(alpha):
        with tf.GradientTape() as tape:
            tape.watch(alpha)
            x = tf.random.gamma([2], alpha)
        return x, tape.gradient(x, alpha), tf.random.poisson([5], alpha)

    def steps(function):
        tf.random.set_seed(1)
        return [function(tf.constant([alpha, 2.0])) for alpha in (1.0, 0.3, 3.0, 50.0)]

    traced = tf.function(step, jit_compile=True)
    tf.nest.map_structure(assert_close, steps(traced), steps(step))
    assert "replayed 2" in traced.explain()


def test_each_example_draws_its_own_gamma_and_poisson():
    def example(alpha):
        x, slope = tf.autodiff.value_and_grad(lambda a: tf.random.gamma([], a))(alpha)
        return x, slope, tf.random.gamma([], 3.0), tf.random.poisson([], alpha)

    tf.random.set_seed(1)
    alphas = tf.constant([[2.0] * 3000, [9.0] * 3000])
    results = wide(tf.autodiff.vmap(tf.autodiff.vmap(example))(alphas))
    assert_close(results.mean(-1), [[2, 9], [1, 1], [3, 3], [2, 9]], 0.04)
    assert_close(results[[0, 2, 3]].var(-1), [[2, 9], [3, 3], [2, 9]], 0.1)
