import numpy as np
import pytest
import scipy.optimize

import eagerflow as tf
from eagerflow.optimizers import minimize_with_scipy
from tests.helpers import assert_close, assert_equal

START = np.array([-1.2, 1.0, 0.7])
DERIVATIVES = {
    **dict.fromkeys(("Nelder-Mead", "Powell", "COBYLA", "COBYQA"), ""),
    **dict.fromkeys(("L-BFGS-B", "BFGS", "CG", "TNC", "SLSQP"), "jac"),
    **dict.fromkeys(("Newton-CG", "trust-ncg", "trust-krylov", "trust-constr"), "jac hessp"),
    **dict.fromkeys(("dogleg", "trust-exact"), "jac hess"),
}


class Rosenbrock:
    """Of two variables. It notes each point that it is called at."""

    def __init__(self, start=START, fails_at=None, error=KeyboardInterrupt):
        self.variables = [tf.Variable(start[0]), tf.Variable(start[1:, None])]
        self.points, self.fails_at, self.error = [], fails_at, error

    def vector(self):
        return tf.concat([tf.reshape(each, [-1]) for each in self.variables], 0)

    def __call__(self):
        x = self.vector()
        self.points.append(x.numpy())
        if len(self.points) == self.fails_at:
            raise self.error
        return tf.reduce_sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@pytest.mark.parametrize("method", DERIVATIVES)
def test_each_method_goes_as_with_closed_forms(method):
    start, options = np.array([0.5, 0.1, -0.2]), {"maxfun" if method == "TNC" else "maxiter": 8}
    optimize = scipy.optimize
    exact = {
        "jac": optimize.rosen_der,
        "hessp": optimize.rosen_hess_prod,
        "hess": optimize.rosen_hess,
    }
    derivatives = {name: exact[name] for name in DERIVATIVES[method].split()}
    expected = optimize.minimize(
        optimize.rosen, start, method=method, options=options, **derivatives
    )
    loss = Rosenbrock(start)
    result = minimize_with_scipy(loss, loss.variables, method, options=options)
    assert_close(result.x, expected.x, 1e-5)
    assert_equal(loss.vector(), result.x)


@pytest.mark.parametrize("method", DERIVATIVES)
def test_a_callback_sees_each_iterate_and_can_stop_there(method):
    loss, seen = Rosenbrock(np.array([0.5, 0.1, -0.2])), []

    def callback(iterate):
        assert_equal(loss.vector(), iterate.x)
        assert_close(iterate.fun, scipy.optimize.rosen(iterate.x), 1e-12)
        seen.append(iterate)
        if len(seen) == 4:
            raise StopIteration

    result = minimize_with_scipy(loss, loss.variables, method, callback=callback)
    assert len(seen) == 4 and not result.success and result.fun == seen[-1].fun
    assert_equal(loss.vector(), seen[-1].x)
    assert (np.diff([each.fun for each in seen]) <= 0).all()


@pytest.mark.parametrize("method", ["L-BFGS-B", "CG", "TNC", "SLSQP", "trust-ncg", "Nelder-Mead"])
def test_an_interrupt_leaves_the_last_accepted_iterate(method):
    whole, iterates = Rosenbrock(), [START]

    def note(iterate):
        iterates.append(iterate.x)
        if len(iterates) > 13:
            raise StopIteration

    minimize_with_scipy(whole, whole.variables, method, callback=note)
    reached = []
    for calls in range(1, 14):
        loss = Rosenbrock(fails_at=calls, error=[KeyboardInterrupt, StopIteration][calls % 2])
        with pytest.raises(loss.error):
            minimize_with_scipy(loss, loss.variables, method)
        reached.append([(x == loss.vector().numpy()).all() for x in iterates].index(True))
    assert reached == sorted(reached) and reached[0] == 0 < reached[-1]


@pytest.mark.parametrize("method", ["L-BFGS-B", "BFGS", "CG", "SLSQP", "Newton-CG", "trust-ncg"])
def test_a_step_to_nan_or_infinity_is_taken_back(method):
    x = tf.Variable(0.3, dtype="float64")
    for loss in (lambda: 50 * x - tf.math.log(x), lambda: 50 * x - tf.math.log(tf.nn.relu(x))):
        x.assign(0.3)
        result = minimize_with_scipy(loss, x, method)
        assert result.fun == float(loss())
        assert_close(x, 0.02, 1e-4)
    result = minimize_with_scipy(lambda: tf.sqrt(x), x, method, options={"maxiter": 30})
    assert 0 < float(x) <= 0.021 and result.fun == float(tf.sqrt(x))


def test_the_loss_runs_once_at_each_point():
    for method in ("L-BFGS-B", "trust-ncg"):
        loss = Rosenbrock()
        result = minimize_with_scipy(loss, loss.variables, method, options={"maxiter": 3})
        assert len(loss.points) == len({x.tobytes() for x in loss.points}) == result.nfev


@pytest.mark.parametrize("method", ["L-BFGS-B", "TNC", "SLSQP"])
def test_bounds(method):
    a, b, c = tf.Variable(np.zeros((2, 2))), tf.Variable(np.zeros(2)), tf.Variable(np.float64(0))
    bounds = [(None, tf.constant([1.0, 2.0])), ([0, 4], [0, np.inf]), None]

    def loss():
        return sum(tf.reduce_sum((x - 3) ** 2) for x in (a, b, c))

    result = minimize_with_scipy(loss, [a, b, c], method, bounds=bounds)
    assert_close(result.x, [1, 2, 1, 2, 0, 4, 3], 1e-4)
    assert_close(a, [[1, 2], [1, 2]])


@pytest.mark.parametrize("method", ["L-BFGS-B", "trust-ncg"])
def test_mixed_dtypes_with_sparse_and_missing_gradients(method):
    table, z = tf.Variable(tf.zeros([3, 2]), trainable=False), tf.Variable([0j, 1j])
    half, unused = tf.Variable(0, dtype="bfloat16"), tf.Variable([7.0], name="unused")

    def loss():
        rows = tf.reduce_sum((tf.gather(table, [2, 0, 2]) - [[1.0], [5], [3]]) ** 2)
        error = z - (1 - 2j)
        squares = tf.cast(tf.reduce_sum(tf.math.real(error * tf.math.conj(error))), "float32")
        return rows + squares + (tf.cast(half, "float32") - 2) ** 2

    with pytest.warns(UserWarning, match="unused") as warned:
        result = minimize_with_scipy(loss, [table, z, half, unused], method, tol=1e-5)
    assert len(warned) == 1 and len(result.x) == 12
    assert_close(table, [[5, 5], [0, 0], [2, 2]], 0.01)
    assert_close(z, [1 - 2j] * 2, 0.01)
    assert_close([float(half), float(unused[0])], [2, 7], 0.01)


def test_a_physics_informed_network():
    """It solves u'' = -u with u(0) = 0 and u(2) = sin(2)."""
    rng, x = np.random.default_rng(0), tf.constant(np.linspace(0, 2, 20)[:, None])
    w, b, v = (tf.Variable(rng.normal(size=shape)) for shape in [(1, 6), (6,), (6, 1)])

    def u(x):
        return tf.tanh(x @ w + b) @ v

    @tf.function
    def loss():
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = u(x)
            slope = inner.gradient(y, x)
        residual = outer.gradient(slope, x) + y
        return tf.reduce_mean(residual**2) + y[0, 0] ** 2 + (y[-1, 0] - np.sin(2)) ** 2

    first = minimize_with_scipy(loss, [w, b, v], "trust-krylov", options={"maxiter": 5})
    result = minimize_with_scipy(loss, [w, b, v], tol=0, options={"maxiter": 200})
    assert pytest.approx(float(loss())) == result.fun < first.fun and "replayed" in loss.explain()
    assert_close(u(x), np.sin(x), 1e-3)


def test_bad_input_changes_nothing():
    x, z = tf.Variable([1.0, 2.0]), tf.Variable(1j)
    positive = tf.Variable(1.0, constraint=tf.abs)
    for error, message, changes in [
        (TypeError, "function without arguments", {"loss": tf.constant(1.0)}),
        (ValueError, "real scalar", {"loss": lambda: x}),
        (ValueError, "real scalar", {"loss": lambda: None}),
        (ValueError, "finite at the start", {"loss": lambda: tf.sqrt(-x[0])}),
        (ValueError, "no gradient for any", {"loss": lambda: x.numpy().sum()}),
        (TypeError, "variables of floats", {"variables": [x + 1]}),
        (TypeError, "variables of floats", {"variables": tf.Variable(1)}),
        (ValueError, "at least one", {"variables": []}),
        (ValueError, "only once", {"variables": [x, x]}),
        (ValueError, "constraint", {"variables": [x, positive]}),
        (ValueError, "one of", {"method": "Adam"}),
        (ValueError, "takes no bounds", {"method": "BFGS", "bounds": [(0, 1)]}),
        (ValueError, "2 bounds for 1", {"bounds": (0, 1)}),
        (ValueError, "broadcast to", {"bounds": [([0, 0, 0], None)]}),
        (ValueError, "low <= high", {"bounds": [(1, 0)]}),
        (ValueError, "complex", {"variables": z, "bounds": [(0, 1)]}),
    ]:
        with pytest.raises(error, match=message):
            minimize_with_scipy(**{"loss": lambda: tf.reduce_sum(x * x), "variables": x, **changes})
        assert_equal(x, [1, 2])


def test_trust_exact_steps_back_from_a_loss_that_is_not_finite():
    a = tf.Variable(np.float64(30))
    tf.optimizers.minimize_with_scipy(lambda: 100 * a - tf.math.log(a), a, "trust-exact")
    assert abs(float(a) - 0.01) < 1e-5


@pytest.mark.parametrize("method", ["COBYLA", "COBYQA", "L-BFGS-B", "SLSQP", "TNC"])
def test_a_callback_sees_the_places_that_bounds_fix(method):
    a, seen = tf.Variable(np.array([2.0, 4.0, 5.0])), []
    tf.optimizers.minimize_with_scipy(
        lambda: tf.reduce_sum((a - 1) ** 2),
        a,
        method,
        bounds=[([2, -9, -9], [2, 9, 9])],
        callback=lambda result: seen.append(result.x[0]),
    )
    assert set(seen) == {2} and np.allclose(a, [2, 1, 1], atol=1e-3)
