"""`define_op`, against closed forms and built-in ops."""

import copy
import functools
import gc
import pickle
import weakref

import numba
import numpy as np
import pytest
from scipy import sparse, special

import eagerflow as tf
from eagerflow.autodiff import grad, jvp
from tests.helpers import FLOATS, TOLERANCE, assert_close, assert_equal, gradient, wide

POINTS = np.array([0.5, 2.0, 8.0])


def cube_root_gradient(g, root, x):
    return g / (3 * root * root)


cube_root = tf.define_op(np.cbrt, cube_root_gradient)
hypot = tf.define_op(np.hypot, lambda g, r, x, y: (g * x / r, g * y / r))


def forward(f):
    return lambda x: jvp(f, (x,), (tf.ones_like(x),))[1]


def replayed(f, *args):
    """The result of a replay, which is checked to be one."""
    compiled = tf.function(f)
    compiled(*[x + 1 for x in args])
    result = compiled(*args)
    assert "replayed 1 times" in compiled.explain(), compiled.explain()
    return result


@pytest.mark.parametrize("dtype", FLOATS)
def test_value_and_slope_in_every_precision(dtype):
    x = tf.cast(POINTS, dtype)
    assert cube_root(x).dtype == dtype
    assert_close(cube_root(x), POINTS ** (1 / 3), TOLERANCE[dtype])
    assert_close(gradient(cube_root, x), POINTS ** (-2 / 3) / 3, TOLERANCE[dtype])


@pytest.mark.parametrize("elementwise", [False, True])
@pytest.mark.parametrize("modes", ["rrr", "fff", "rfr", "frf"])
def test_third_derivative_in_any_mix_of_modes(modes, elementwise):
    f = tf.define_op(np.cbrt, cube_root_gradient, elementwise=elementwise)
    for mode in modes:
        f = grad(f) if mode == "r" else forward(f)
    assert_close(f(tf.constant(2.0, tf.float64)), 10 / 27 * 2 ** (-8 / 3), 1e-12)


def test_a_gradient_may_call_its_own_op_with_other_static_arguments():
    bessel = tf.define_op(
        lambda order, x: special.jv(order, x),
        lambda g, y, x, order: g * (bessel(order - 1, x) - bessel(order + 1, x)) / 2,
        static_argnames="order",
    )
    x = tf.constant(1.3, tf.float64)
    assert_close(grad(grad(lambda x: bessel(2, x)))(x), special.jvp(2, 1.3, 2), 1e-12)


@pytest.mark.parametrize(
    "function",
    [numba.njit(lambda x: x * x * x), numba.vectorize(["f8(f8)"])(lambda x: x * x * x)],
    ids=["njit", "vectorize"],
)
def test_numba_functions(function):
    cube = tf.define_op(function, lambda g, y, x: 3 * g * x * x)
    assert_close(replayed(cube, tf.constant(POINTS)), POINTS**3, 1e-14)
    assert tf.test.check_gradients(cube, [tf.constant(POINTS)], order=2).verdict == "correct"


@pytest.mark.parametrize("other", [4, 4.0, np.float64(4), np.array([4.0]), [4.0]], ids=repr)
def test_numbers_and_arrays_take_the_precision_of_a_variable(other):
    v = tf.Variable([3.0])
    with tf.GradientTape() as tape:
        r = hypot(other, v)
    assert r.dtype == tf.float32
    assert_close(tape.gradient(r, v), [0.6])


def test_precision_without_tensors_and_with_two():
    assert hypot(3.0, 4).dtype == tf.float32
    assert_equal(hypot(0.1, np.zeros(1)), [0.1])
    with pytest.raises(TypeError, match=r"hypot\(float32\[\], float64\[\]\).*one precision"):
        hypot(tf.constant(3.0), tf.constant(4.0, tf.float64))


def test_gradients_are_summed_where_an_input_broadcasts():
    x, y = np.arange(1.0, 4.0)[:, None], np.arange(1.0, 5.0)
    r = np.hypot(x, y)
    dx, dy = gradient(hypot, x, y)
    assert_close(dx, (x / r).sum(1, keepdims=True))
    assert_close(dy, (y / r).sum(0))
    assert tf.test.check_gradients(hypot, [tf.constant(x), tf.constant(y)], order=2)


def test_integer_inputs_and_sparse_gradients():
    rows = tf.define_op(
        lambda table, ids: table[ids],
        lambda g, y, table, ids: (tf.IndexedSlices(g, ids, table.shape), None),
    )
    table = tf.Variable(np.eye(3))
    with tf.GradientTape() as tape:
        y = rows(table, [2, 2, 0])
    assert_equal(tape.gradient(y, table), [[1] * 3, [0] * 3, [2] * 3])


def test_complex_results():
    turn = tf.define_op(
        lambda x: np.exp(1j * x.astype(float)), lambda g, y, x: g * tf.math.conj(1j * y)
    )
    assert turn(tf.constant(1.0)).dtype == tf.complex64
    assert_close(gradient(lambda x: tf.math.real(turn(x)), POINTS), -np.sin(POINTS))


def softmax_gradient(g, y, x, axis):
    return y * (g - tf.reduce_sum(g * y, axis, keepdims=True))


def test_static_arguments_by_position_keyword_and_default():
    softmax = tf.define_op(special.softmax, softmax_gradient, static_argnames=["axis"])
    x = tf.constant(np.random.default_rng(0).normal(size=(2, 3)))
    assert_close(softmax(x, 0), tf.nn.softmax(x, 0))
    assert_close(softmax(x, axis=1), tf.nn.softmax(x, 1))
    assert_close(tf.reduce_sum(softmax(x)), 1)
    for f in (softmax, lambda x: softmax(x, 0), lambda x: softmax(x, axis=1)):
        assert tf.test.check_gradients(f, [x], order=2).verdict == "correct"
    assert_close(
        replayed(lambda x: softmax(x, 0) - softmax(x, 1), x), softmax(x, 0) - softmax(x, 1)
    )


def test_static_arrays_are_compared_by_value_and_kept_as_they_were():
    scale = tf.define_op(lambda x, by: x * by, lambda g, y, x, by: g * by, static_argnames="by")
    first, second = np.ones(2000), np.ones(2000)
    second[1000] = 5
    x = tf.ones(2000, tf.float64)
    assert_equal(replayed(lambda x: scale(x, second) - scale(x, first), x), second - first)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = scale(x, first)
    first[:] = 7
    assert_equal(tape.gradient(y, x), np.ones(2000))


@pytest.mark.parametrize("value", [range(1, 3), {1: [2], "a": 3}, sparse.dok_array((2, 2))])
def test_a_static_argument_arrives_as_it_is(value):
    seen = []
    op = tf.define_op(lambda x, option: (seen.append(option), x)[1], static_argnames="option")
    op(1.0, value)
    assert type(seen[0]) is type(value) and repr(seen[0]) == repr(value)


def test_a_python_zero_is_a_float():
    relu = tf.define_op(lambda x: max(x, 0), lambda g, y, x: g * tf.sign(y))
    assert relu(-1.0).dtype == tf.float32 and grad(relu)(-1.0) == 0


def test_forward_mode_refuses_a_gradient_that_takes_the_upstream_one_to_numpy(capsys):
    def centred(slope):
        return lambda: jvp(
            tf.define_op(lambda x: x - x.mean(), slope), ([1.0, 2.0],), ([1.0, 0.0],)
        )

    with pytest.raises(LookupError, match="made of ops"):
        centred(lambda g, y, x: g - np.mean(g))()
    assert_equal(centred(lambda g, y, x: print(g) or g - tf.reduce_mean(g))()[1], [0.5, -0.5])


def test_explain_names_the_op_that_returned_none():
    op, v = tf.define_op(np.hypot, lambda g, r, x, y: (g * x / r, None)), tf.Variable(2.0)
    with tf.GradientTape(debug=True) as tape:
        y = op(1.0, v)
    assert tape.gradient(y, v) is None
    assert "function of hypot" in str(tape.explain(y, v))


def test_several_outputs_of_which_one_is_unused():
    polar = tf.define_op(
        lambda r, angle: (r * np.cos(angle), r * np.sin(angle)),
        lambda g, out, r, angle: (
            (g[0] * out[0] + g[1] * out[1]) / r,
            g[1] * out[0] - g[0] * out[1],
        ),
        num_outputs=2,
    )
    r, angle = tf.constant(2.0, tf.float64), tf.constant(POINTS)
    dr, dangle = gradient(lambda r, angle: polar(r, angle)[1], r, angle)
    assert_close(dr, np.sin(POINTS).sum())
    assert_close(dangle, 2 * np.cos(POINTS))
    assert_close(replayed(polar, r, angle)[0], 2 * np.cos(POINTS))
    assert tf.test.check_gradients(polar, [r, angle], order=2).verdict == "correct"


def test_a_ufunc_knows_its_outputs():
    frexp = tf.define_op(np.frexp, lambda g, out, x: g[0] * out[0] / x)
    mantissa, exponent = frexp(12.0)
    assert (float(mantissa), int(exponent), exponent.dtype) == (0.75, 4, tf.int32)
    assert_close(gradient(lambda x: frexp(x)[0], 12.0), 1 / 16)


def test_a_training_step_replays():
    def train(wrap, root):
        w, optimizer = tf.Variable(POINTS), tf.keras.optimizers.SGD(0.5)

        @wrap
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum((root(w * x) - 1.5) ** 2)
            optimizer.apply_gradients([(tape.gradient(loss, w), w)])

        for i in range(6):
            step(tf.constant(1.0 + i, tf.float64))
        return w, step

    w, step = train(tf.function, cube_root)
    assert_close(w, train(lambda f: f, lambda x: x ** (1 / 3))[0], 1e-12)
    assert "= cbrt(" in step.explain() and step.experimental_get_tracing_count() <= 2


def test_a_shape_that_depends_on_values():
    def doubled(op):
        compiled = tf.function(lambda x: op(x) * 2.0 + 1.0)
        compiled(tf.constant([1.0, 2.0, 3.0]))
        return compiled(tf.constant([1.0, 1.0, 3.0]))

    assert_equal(doubled(tf.define_op(np.unique, shape_varies=True)), [3, 7])
    assert_equal(doubled(tf.define_op(np.unique)), [3, 7])  # it runs eagerly
    unique, count = tf.define_op(np.unique), tf.Variable(0)
    after_a_write = tf.function(lambda x: (count.assign_add(1), unique(x))[1])
    after_a_write(tf.constant([1.0, 2.0]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="shape_varies=True"):
        after_a_write(tf.constant([1.0, 1.0]))


def leaky(x, y, slope=0.1):
    x *= 2  # this makes a new value: the formula never sees an array
    return np.where(x > 0, x, slope * x) * y + np.where(y > 0, 1.0, 0.0)


def leaky_gradient(g, out, x, y, slope):
    factor = 2 * tf.where(x > 0, tf.ones_like(x), slope)
    return g * factor * y, g * factor * x


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rows", [0, 2, 3000])
def test_a_formula_on_small_and_large_arrays(dtype, rows):
    op = tf.define_op(leaky, leaky_gradient, static_argnames="slope", elementwise=True)
    rng = np.random.default_rng(0)
    x, y = tf.cast(rng.normal(size=(rows, 17)), dtype), tf.cast(rng.normal(size=17), dtype)
    before = wide(x)
    for slope in (0.1, 0.5):
        result = op(x, y, slope)
        assert result.dtype == dtype
        assert_close(result, leaky(wide(x), wide(y), slope), TOLERANCE[dtype])
    assert_equal(x, before)


def test_a_formula_fuses_with_its_neighbours():
    op = tf.define_op(leaky, leaky_gradient, static_argnames="slope", elementwise=True)
    x = tf.constant(np.random.default_rng(0).normal(size=20000))
    compiled = tf.function(lambda x: op(x + 1, x) * 3, jit_compile=True)
    compiled(-x)
    assert_close(compiled(x), leaky(wide(x) + 1, wide(x)) * 3, 1e-12)
    assert "became 1 steps" in compiled.explain() and "leaky(" in compiled.explain()
    assert tf.test.check_gradients(op, [x[:3], x[3:4]], order=2).verdict == "correct"


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (special.gamma, "gamma"),
        (special.log1p, "log1p"),
        (lambda x: x if x > 0 else -x, "np.where"),
        (lambda x: x - x.mean(), "mean"),
        (lambda x: x / np.asarray(x).sum(), "one element at a time"),
        (lambda x: x > 0, "must return floats"),
        (lambda x: (x > 0) + (x > 1), "truth values"),
        (lambda x: 1.0, "one value"),
        (lambda x: x, "nothing from its input 0"),
    ],
)
def test_what_is_no_formula(formula, message):
    with pytest.raises(TypeError, match=f"(?s)not an elementwise formula.*{message}"):
        tf.define_op(formula, elementwise=True)(POINTS)


@pytest.mark.parametrize("elementwise", [False, True])
def test_the_checker_names_a_wrong_one(elementwise):
    hasty = tf.define_op(
        np.cbrt, lambda g, y, x: g / (3 * y), name="hasty", elementwise=elementwise
    )
    report = tf.test.check_gradients(
        lambda x: tf.sin(cube_root(x) + hasty(x + 1)), [tf.constant(POINTS, tf.float32)]
    )
    assert (report.verdict, report.culprit.name) == ("wrong", "hasty")
    assert report.culprit.file == __file__


def test_the_checker_finds_a_gradient_that_is_withheld():
    partial = tf.define_op(np.multiply, lambda g, out, x, y: (g * y, None), name="partial")
    report = tf.test.check_gradients(lambda x: partial(x, tf.sin(x)), [tf.constant(POINTS)])
    assert (report.verdict, report.culprit.name) == ("wrong", "partial")


def test_defining_it_again_or_under_a_builtin_name():
    ops = [
        tf.define_op(lambda x, k=k: k * x, lambda g, y, x, k=k: k * g, name="Add") for k in (2, 3)
    ]
    x = tf.constant(1.0)
    assert_equal(replayed(lambda x: 10 * ops[0](x) + ops[1](x), x), 23)
    assert_equal([gradient(op, x) for op in ops], [2, 3])


def test_an_op_that_nobody_uses_is_freed():
    function = functools.partial(np.multiply, 2.0)
    assert_equal(tf.define_op(function)(1.0), 2)
    reference = weakref.ref(function)
    del function
    gc.collect()
    assert reference() is None


def test_a_model_with_one_can_be_copied():
    layer = tf.keras.layers.Activation(cube_root)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_close(gradient(other, 8.0), 1 / 12)


def add_in_place(x):
    x += 1
    return x


@pytest.mark.parametrize(
    "function", [add_in_place, numba.njit(add_in_place)], ids=["numpy", "numba"]
)
def test_a_write_to_an_input_is_an_error_and_changes_nothing(function):
    v = tf.Variable([1.0, np.nan])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"add_in_place.*wrote to its input 0"):
        tf.define_op(function)(v)
    assert_equal(v, [1, np.nan])
    assert_equal(tf.define_op(lambda x: x + 1)(v), [2, np.nan])


def test_a_ufunc_cannot_be_given_a_tensor_as_its_output():
    x = tf.constant([8.0])
    with pytest.raises(tf.errors.InvalidArgumentError, match="wrote to its input 1"):
        cube_root(x, x)
    assert_equal(x, [8])


def test_a_buffer_that_the_function_reuses():
    buffer = np.empty(3)
    double = tf.define_op(lambda x: np.multiply(x, 2, out=buffer))
    first, _ = double(POINTS), double(-POINTS)
    assert_equal(first, 2 * POINTS)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: None, "not None"),
        (lambda x: "text", "not str"),
        (lambda x: list(x), "not list"),
        (lambda x: (x, x), "num_outputs"),
        (tf.constant, "custom_gradient"),
        (tf.sin, "uses tensors or variables"),
        (lambda x: x.astype(object), "array of object"),
        (lambda x: np.ma.masked_less(x, 1), "not MaskedArray"),
    ],
)
def test_results_of_a_wrong_type(function, message):
    with pytest.raises(TypeError, match=f"op mine.*{message}"):
        tf.define_op(function, name="mine")(POINTS)


@pytest.mark.parametrize("elementwise", [False, True])
def test_a_variable_that_is_no_input_would_lose_its_gradient(elementwise):
    w = tf.Variable(2.0)
    with pytest.raises(TypeError, match="Pass them as inputs"):
        tf.define_op(lambda x: x * w.numpy(), elementwise=elementwise)(1.0)
    assert_equal(gradient(tf.square, 3.0), 6)


@pytest.mark.parametrize(
    ("slope", "error", "message"),
    [
        (None, LookupError, "hypot was defined without a gradient"),
        (lambda g, r, x, y: None, ValueError, "2 gradients, one for each input, not None"),
        (lambda g, r, x, y: g, ValueError, "2 gradients, one for each input, not 1"),
        (lambda g, r, x, y: (g[:1], g), ValueError, r"shape \(1,\) for an input of shape \(2,\)"),
    ],
)
def test_faulty_gradient_functions(slope, error, message):
    with pytest.raises(error, match=message):
        gradient(tf.define_op(np.hypot, slope), [1.0, 2.0], [3.0, 4.0])


def test_faulty_definitions_and_calls():
    roll = tf.define_op(np.roll, static_argnames=("shift", "axis"))
    assert_equal(roll(POINTS, 1), [8, 0.5, 2])
    for call, error, message in [
        (lambda: tf.define_op(3), TypeError, "takes a function"),
        (lambda: tf.define_op(np.roll, static_argnames="by"), ValueError, "no parameter 'by'"),
        (lambda: tf.define_op(np.modf, elementwise=True), ValueError, "one output"),
        (lambda: tf.define_op(np.sin, num_outputs=0), ValueError, "positive integer"),
        (lambda: tf.define_op(np.sin, num_outputs=2)(POINTS), TypeError, "tuple of 2"),
        (lambda: roll(POINTS), TypeError, "needs a value for 'shift'"),
        (lambda: roll(POINTS, 1, shift=1), TypeError, "two values for 'shift'"),
        (lambda: roll(POINTS, tf.constant(1)), TypeError, "'shift' of roll is static"),
        (lambda: roll(a=POINTS, shift=1), TypeError, "inputs by position"),
        (cube_root, TypeError, "at least one input"),
        (
            lambda: hypot([1.0] * 2, [1.0] * 3),
            tf.errors.InvalidArgumentError,
            r"hypot\(float32\[2\]",
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
