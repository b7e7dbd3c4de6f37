import numpy as np
import pytest

import eagerflow as tf
from eagerflow.autodiff import grad, hessian, hvp, jvp, value_and_grad, vjp
from tests.helpers import assert_close, assert_equal, gradient, listening, peak_bytes
from tests.op_table import derivatives

A = np.arange(6.0).reshape(2, 3)


def test_jacobian_for_nested_dense_sparse_and_unconnected_sources():
    x, table, unused = (
        tf.Variable([1.0, 2.0, 3.0]),
        tf.Variable([4.0, 5.0, 6.0]),
        tf.Variable([0.0]),
    )
    with tf.GradientTape(persistent=True) as tape:
        y = tf.linalg.matvec(A, x * x) + tf.gather(table, [2, 0])
    found = tape.jacobian(y, {"x": x, "others": [table, unused]})
    assert_equal(found["x"], A * [2, 4, 6])
    assert_equal(found["others"][0], [[0, 0, 1], [1, 0, 0]])
    assert found["others"][1] is None
    assert_equal(tape.jacobian(y, unused, "zero"), [[0], [0]])


@pytest.mark.parametrize("shape", [(), (0,), (2, 1, 2)])
def test_jacobian_shapes(shape):
    x = tf.Variable(tf.ones(shape))
    with tf.GradientTape() as tape:
        y = 3 * x
    assert_equal(tape.jacobian(y, x), 3 * np.eye(int(np.prod(shape))).reshape(shape * 2))
    with pytest.raises(RuntimeError):
        tape.jacobian(y, x)


def test_batch_jacobian_can_be_differentiated():
    x = tf.Variable([[1.0, 2.0], [3.0, 4.0]])
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            y = tf.stack([x[:, 0] * x[:, 1], x[:, 0] ** 3, x[:, 1]], 1)
        first = inner.batch_jacobian(y, x)
    assert_equal(first, [[[2, 1], [3, 0], [0, 1]], [[4, 3], [27, 0], [0, 1]]])
    assert_equal(outer.batch_jacobian(first, x)[1, :2], [[[0, 1], [1, 0]], [[18, 0], [0, 0]]])
    with pytest.raises(ValueError, match="batch"):
        inner.batch_jacobian(y[:1], x)


def test_working_memory_is_bounded_and_too_large_a_result_is_refused():
    x, huge = tf.Variable(tf.ones([500])), tf.Variable(tf.ones([10**7]))
    with tf.GradientTape(persistent=True) as tape:
        y, z = tf.reduce_sum(tf.sin(x[:, None] * tf.ones([20])), 1), huge * 2
    tape.gradient(y, x)  # this compiles the kernels
    assert peak_bytes(lambda: tape.jacobian(y, x)) < 500 * 500 * 4 + 6e6
    with (
        listening() as heard,
        pytest.raises(tf.errors.ResourceExhaustedError, match=r"372,529.0 GiB"),
    ):
        tape.jacobian(z, huge)
    assert heard.names == []


def f(x, y):
    return tf.reduce_sum(x**3) * y


def test_functional_forms():
    assert_equal(grad(f)([1.0, 2.0], 2.0), [6, 24])
    assert value_and_grad(f, argnums=(1,))(tf.constant([1.0, 2.0]), 2.0) == (18, (9,))
    assert grad(f, argnums=np.int64(1))(tf.constant([1.0, 2.0]), 2.0) == 9
    assert grad(f, argnums=tf.constant([1]))(tf.constant([1.0, 2.0]), 2.0) == (9,)
    assert grad(lambda p: (p["a"] * 3, "aux"), has_aux=True)({"a": 1.0, "b": 1.0}) == (
        {"a": 3, "b": 0},
        "aux",
    )
    assert grad(grad(grad(lambda x: x**4)))(2.0) == 48
    assert jvp(f, ([1.0, 2.0], 2.0), ([1.0, 0.0], 1.0)) == (18, 15)
    value, pull_back = vjp(lambda x, y: {"product": x * y}, 2.0, 3.0)
    assert value == {"product": 6} and pull_back({"product": 2}) == (6, 4) != pull_back(
        {"product": 1}
    )
    along_x, along_y = hvp(f, ([1.0, 2.0], 2.0), ([1.0, 0.0], 1.0))
    assert_equal([*along_x, along_y], [15, 12, 3])
    assert_equal(hessian(f)([1.0, 2.0], 2.0), [[12, 0], [0, 24]])
    (_, mixed), (_, last) = hessian(f, (0, 1))([1.0, 2.0], 2.0)
    assert_equal([*mixed, last], [3, 12, 0])


def test_an_argument_is_told_from_other_uses_of_its_value():
    w = tf.Variable(3.0)
    x = w.read_value()
    assert grad(lambda y: y * x)(x) == grad(tf.multiply)(x, x) == 3
    with pytest.warns(UserWarning, match="functional_call"):
        assert grad(lambda y: y * w)(w) == 3
    with tf.GradientTape() as tape:
        slope = grad(lambda y: y**3)(w)
    assert tape.gradient(slope, w) == 18


def test_misuse_of_the_functional_forms():
    with pytest.raises(ValueError, match="scalar"):
        grad(tf.sin)([1.0, 2.0])
    with pytest.raises(TypeError, match="floats"):
        grad(tf.square)(2)
    with pytest.raises(TypeError, match="argnums"):
        grad(tf.square, 1)(2.0)
    with pytest.raises(TypeError, match="argnums must be an integer"):
        grad(tf.square, None)(2.0)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (tf.norm, [0.0, 0.0], [0, 0]),
        (lambda x: tf.norm(x, 3), [0.0, 0.0], [0, 0]),
        (tf.math.reduce_std, [1.0, 1.0], [0, 0]),
        (tf.math.cumprod, [0.0, 2.0, 3.0], [9, 0, 0]),
        (tf.reduce_logsumexp, [1e4, -1e4], [1, 0]),
        (tf.reduce_logsumexp, [0.0, -np.inf], [1, 0]),
        (tf.nn.softplus, [1e4, -1e4], [1, 0]),
        (tf.nn.log_softmax, [1e4, -1e4], [-1, 1]),
        (tf.nn.elu, [1e4, -1e4, 0], [1, 0, 1]),
        (lambda x: tf.nn.weighted_cross_entropy_with_logits([1, 0], x, 2), [-1e4, 1e4], [-2, 1]),
        (lambda x: tf.math.xlogy(x, x), [0.0], [0]),
        (lambda x: tf.math.xdivy(x, x), [0.0], [0]),
        (lambda x: tf.math.multiply_no_nan(np.inf, x), [0.0], [0]),
    ],
)
def test_gradients_at_the_edges(function, x, expected):
    assert_equal(gradient(function, x), expected)


@pytest.mark.parametrize("unit", [1.0, 1j])
def test_the_determinant_of_a_singular_matrix_has_a_gradient(unit):
    assert_close(
        gradient(tf.linalg.det, unit * np.array([[1, 2], [3, 6]])),
        np.conj(unit) * np.array([[6, -3], [-2, 1]]),
    )


def test_higher_derivatives_at_the_edges():
    power = lambda x: x**4  # noqa: E731
    for expected in (0, 0, 0, 24, 0, 0):
        power = grad(power)
        assert power(0.0) == expected
    assert_equal(hessian(tf.reduce_prod)([2.0, 0.0]), [[0, 1], [1, 0]])
    for loss in (
        lambda x: tf.nn.sparse_softmax_cross_entropy_with_logits(0, x),
        lambda x: tf.nn.softmax_cross_entropy_with_logits([1, 0], x),
    ):
        assert_close(hessian(loss)([0.0, 0.0]), [[0.25, -0.25], [-0.25, 0.25]])
        assert_equal(hessian(loss)([1e4, -1e4]), np.zeros((2, 2)))
    assert hessian(lambda x: tf.nn.sigmoid_cross_entropy_with_logits(1.0, x))(0.0) == 0.25


@pytest.mark.parametrize(
    ("op_name", "function"),
    [
        ("Igamma", lambda x: tf.math.igamma(x, 1.0)),
        ("Svd", lambda x: tf.linalg.svd(x, full_matrices=True)[1]),
        ("Qr", lambda x: tf.linalg.qr(x, full_matrices=True).q),
    ],
)
def test_a_derivative_that_is_not_implemented_names_its_op(op_name, function):
    with pytest.raises(LookupError, match=op_name):
        gradient(function, [[1.0], [2.0], [3.0]])


@pytest.mark.parametrize("shape", [(4, 3), (3, 4)])
@pytest.mark.parametrize("unit", [0, 0.3j])
def test_pinv_that_drops_a_singular_value(shape, unit):
    rng = np.random.default_rng(0)
    x = np.eye(*shape) * [5.0, 4, 2, 0][: shape[1]] + (0.1 + unit) * rng.normal(size=shape)
    derivatives.check(lambda x: tf.linalg.pinv(x, 0.6), [x], 1, rng)
    with pytest.raises(LookupError, match="Pinv"):
        derivatives.check(lambda x: tf.linalg.pinv(x, 0.6), [x], 2, rng)


def test_a_singular_matrix_leaves_the_rest_of_its_batch_alone():
    found = gradient(lambda x: tf.linalg.slogdet(x)[1], [np.zeros((2, 2)), 2 * np.eye(2)])
    assert_equal(found, [np.full((2, 2), np.nan), np.eye(2) / 2])


def test_lstsq_keeps_small_singular_values():
    x = np.stack([np.ones(1000), np.linspace(0, 2e4, 1000)], 1).astype("float32")
    assert_close(tf.linalg.lstsq(x, 5 + x[:, 1:] / 1000, fast=False), [[5], [0.001]], 1e-4)


def test_tangents_need_the_keys_of_their_primals():
    with pytest.raises(ValueError, match="keys"):
        jvp(lambda p: p["a"], ({"a": 1.0},), ({"b": 1.0},))


def test_truncated_pinv_in_forward_mode_when_a_singular_vector_is_constant():
    x = np.array([[2.0, 1], [1, 2]])
    for matrix in (x, np.array([[3.0, 0, 0], [0, 0.5, -0.5], [0, -0.5, 0.5]])):
        derivatives.check(lambda a: tf.linalg.pinv(a, 0.5), [matrix], 1, np.random.default_rng(0))


def test_truncated_pinv_refuses_a_second_derivative_even_where_the_turning_term_is_zero():
    with pytest.raises(LookupError, match="Pinv"):
        hessian(lambda a: tf.linalg.pinv(a, 0.5)[0, 0])(np.diag([1.0, 0.4]))


@pytest.mark.parametrize("transform", [tf.autodiff.grad, tf.autodiff.value_and_grad])
def test_has_aux_without_a_pair_says_so(transform):
    with pytest.raises(TypeError, match="must return a pair"):
        transform(tf.square, has_aux=True)(2.0)
