"""`vmap` with the other transforms, state and control flow. The oracle is a loop."""

import itertools
import warnings

import numpy as np
import pytest

import eagerflow as tf
from eagerflow.autodiff import grad, hessian, jacobian, jvp, vmap
from tests.helpers import assert_close, assert_equal, listening, peak_bytes

layers = tf.keras.layers
X = np.random.default_rng(0).normal(size=(4, 3))


def looped(f):
    return lambda xs: tf.nest.map_structure(lambda *ys: tf.stack(ys), *map(f, tf.unstack(xs)))


def test_axes_and_structures():
    def f(pair, scale, *, offset):
        return {"sum": pair["a"] * scale + pair["b"] + offset, "scale": scale}

    mapped = vmap(f, ({"a": 0, "b": -1}, None), {"sum": 1, "scale": None})
    result = mapped({"a": X, "b": X.T}, 2.0, offset=1.0)
    assert_close(result["sum"], 3 * X.T + 1)
    assert result["scale"] == 2
    assert_close(vmap(tf.sin, np.int64(1))(X), np.sin(X.T))
    assert vmap(lambda x: x[:2])(X[:0]).shape == [0, 2]
    assert_equal(vmap(lambda x: 7)(X), [7] * 4)
    assert_close(tf.vectorized_map(lambda p: p[0] * p[1], (X, X[:1])), X * X[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vmap(tf.add)(X, X.T), "one size"),
        (lambda: vmap(tf.sin, None)(X), "axes to map"),
        (lambda: vmap(tf.sin, 2)(X), "no axis 2"),
        (lambda: vmap(tf.sin, (0, 0))(X), "do not fit"),
        (lambda: vmap(tf.sin, 0, None)(X), "differs between"),
    ],
)
def test_bad_axes(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "look", [bool, float, np.sin, lambda x: x.numpy(), lambda x: tf.zeros([tf.cast(x, tf.int32)])]
)
def test_python_never_follows_one_example(look):
    with pytest.raises(TypeError, match="each example"):
        vmap(look)(X[:, 0])


def test_a_batched_value_is_neither_written_nor_used_afterwards(capsys):
    v, kept = tf.Variable(X[0]), []
    with pytest.raises(TypeError, match="differs between the examples"):
        vmap(v.assign_add)(X)
    vmap(lambda x: kept.append(x) or print(x, repr(x[0])))(X)
    assert "one of 4 examples" in capsys.readouterr().out
    for use in (lambda x: x + 1, tf.reduce_sum, np.array, v.assign, lambda x: x[0], float, int):
        with pytest.raises((TypeError, tf.errors.InvalidArgumentError), match="each example"):
            use(kept[0])
    assert_equal(v, X[0])


def test_an_op_without_a_rule_loops_with_one_warning():
    cube = tf.define_op(lambda x: x**3, lambda g, y, x: 3 * g * x * x, name="Cube")
    with pytest.warns(UserWarning, match="Cube has no batching rule") as caught:
        assert_close(vmap(grad(lambda x: tf.reduce_sum(cube(x) + cube(x))))(X), 6 * X**2)
    assert [each.filename for each in caught] == [__file__]
    assert_close(tf.vectorized_map(cube, X, warn=False), X**3)
    with pytest.raises(ValueError, match="no batching rule"):
        tf.vectorized_map(cube, X, fallback_to_while_loop=False)


@tf.custom_gradient
def steeper_sine(x):
    y = tf.sin(x)
    return y, lambda g: 2 * g * tf.cos(x) + 0 * y


TRANSFORMS = {
    "grad": lambda f: grad(lambda x: tf.reduce_sum(tf.sin(f(x)))),
    "jvp": lambda f: lambda x: jvp(f, (x,), (tf.cos(x),))[1],
    "function": tf.function,
    "recompute": tf.recompute_grad,
    "map": None,
}


@pytest.mark.filterwarnings("ignore:.*custom or recomputed gradient")
@pytest.mark.parametrize("names", list(itertools.product(TRANSFORMS, repeat=3)), ids="-".join)
def test_transforms_nest_in_any_order(names):
    w = tf.Variable(np.array([0.5, -1.0]))

    def built(mapper):
        def f(x):
            return steeper_sine(x * w) * tf.reduce_sum(x * x)

        for name in names:
            f = (TRANSFORMS[name] or mapper)(f)
        return mapper(f)

    x = tf.constant(np.random.default_rng(0).normal(size=[2] * (names.count("map") + 2)))
    results = []
    for f in (built(vmap), built(looped)):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        results.append([y, f(x), f(x), *tape.gradient(y, [x, w])])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


MODELS = {
    "images": lambda: [
        layers.Reshape((3, 2, 1)),
        layers.Conv2D(2, 2, padding="same"),
        layers.MaxPool2D(2, 1),
        layers.BatchNormalization(),
    ],
    "tokens": lambda: [
        layers.Lambda(lambda x: tf.cast(abs(x) * 2, tf.int32)),
        layers.Embedding(9, 4),
        layers.LSTM(3, return_sequences=True),
        layers.GRU(3, return_sequences=True),
        layers.LayerNormalization(),
    ],
}


@pytest.mark.parametrize("name", MODELS)
def test_per_example_gradients_of_a_model_that_builds_itself(name):
    tf.random.set_seed(0)
    model = tf.keras.Sequential([*MODELS[name](), layers.Flatten(), layers.Dense(2)])

    def gradients(x):
        with tf.GradientTape() as tape:
            y = model(x[None]) ** 2
        return list(map(tf.convert_to_tensor, tape.gradient(y, model.trainable_variables)))

    x = tf.constant(np.hstack([X, X[::-1]]), tf.float32)
    for pair in zip(tf.vectorized_map(gradients, x), looped(gradients)(x), strict=True):
        assert_close(*pair, 1e-3)


def test_large_fused_ops():
    x = tf.constant(np.random.default_rng(0).normal(size=(2, 1, 100, 90)), tf.float32)
    attention, dense, lstm = (
        layers.MultiHeadAttention(2, 8),
        layers.Dense(90, "relu"),
        layers.LSTM(32),
    )
    slopes = grad(lambda x: tf.reduce_sum(lstm(attention(dense(x), x, use_causal_mask=True))))
    assert_close(vmap(slopes)(x), looped(slopes)(x), 1e-3)


def test_the_gradient_of_a_table_stays_sparse_outside():
    table, ids = tf.Variable(X), np.array([[0, 3], [3, 3]])
    with tf.GradientTape() as tape:
        y = vmap(lambda i: tf.gather(table, i))(ids)
    found = tape.gradient(y, table)
    assert isinstance(found, tf.IndexedSlices)
    assert_equal(tf.convert_to_tensor(found)[:, 0], [1, 0, 0, 3])


def test_each_example_has_its_own_index():
    for x in (tf.constant(X), tf.Variable(X)):
        assert_equal(
            vmap(lambda i, j, x=x: x[i, j])(np.array([0, -1]), np.array([2, 1])), X[[0, -1], [2, 1]]
        )
        assert_equal(
            vmap(lambda j, x=x: x[None, 1:, ..., j])(np.array([2, 0]))[:, 0], X[1:, [2, 0]].T
        )


def test_batched_indices_of_every_kind():
    long = tf.range(300)
    assert_equal(vmap(lambda i: long[i])(np.array([1, -2], np.int8)), [1, 298])
    picks = vmap(lambda rows: tf.constant(X)[rows, rows[0]])(np.array([[0, 1], [1, 0]]))
    assert_equal(picks, [X[[0, 1], 0], X[[1, 0], 1]])
    windows = vmap(lambda i: tf.slice(X, [i, 0], [2, -1]))
    assert_equal(windows(np.array([2, 0], np.int32)), [X[2:], X[:2]])
    with pytest.raises(tf.errors.InvalidArgumentError):
        windows(np.array([3, 0], np.int32))


def test_a_slice_of_a_variable_can_be_a_batched_predicate():
    flags = tf.Variable([True])

    def chosen(value):
        return tf.autodiff.functional_call(
            lambda: tf.cond(flags[0], lambda: 1, lambda: 2), flags, value
        )

    assert_equal(vmap(chosen)(np.array([[True], [False]])), [1, 2])


def test_each_example_draws_its_own_numbers():
    def draws(x):
        classes = tf.random.categorical(tf.zeros([1, 1000]) + 0 * x, 1)
        return tf.random.normal([2]), tf.nn.dropout(tf.ones([64]), 0.5), classes

    for f in (vmap(vmap(draws)), tf.function(vmap(vmap(draws)))):
        for _ in range(3):
            normal, kept, classes = f(tf.zeros([40, 50]))
            assert len(np.unique(normal)) > 3990 and abs(np.std(normal) - 1) < 0.1
            assert len(np.unique(np.reshape(kept, (-1, 64)), axis=0)) == 2000
            assert len(np.unique(classes)) > 700
    seeds = tf.random.split([1, 2], 3)
    for mapper in (vmap, looped):
        with warnings.catch_warnings(action="ignore"):
            found = mapper(lambda seed: tf.random.stateless_normal([2], seed))(seeds)
        assert_equal(found[1], tf.random.stateless_normal([2], seeds[1]))


def halved_until_small(x):
    return tf.while_loop(lambda n, x: abs(x) > 0.2, lambda n, x: (n + 1.0, x / 2), (0 * x, x))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: tf.cond(x > 0, lambda: tf.math.log(x), lambda: x * x),
        lambda x: tf.switch_case(tf.cast(x + 1, tf.int32), [lambda: x, lambda: x**2], lambda: -x),
        lambda x: tf.add_n(halved_until_small(x)),
    ],
    ids=["cond", "switch_case", "while_loop"],
)
def test_examples_take_their_own_branches(f):
    for g in (f, grad(f)):
        expected = looped(looped(g))(X)
        replayed = tf.function(vmap(vmap(g)))
        for found in (vmap(vmap(g))(X), replayed(X), replayed(X)):
            assert_close(found, expected)
    assert_close(grad(lambda x: tf.reduce_sum(vmap(vmap(f))(x)))(X), expected)


def test_no_write_in_a_branch_that_only_some_take():
    count = tf.Variable(0.0)
    with pytest.raises(TypeError, match="only some examples"):
        vmap(lambda x: tf.cond(x > 0, lambda: count.assign_add(1.0), lambda: count))(X[:, 0])
    assert count == 0


@pytest.mark.parametrize("chunk", [None, 1, 5])
def test_jacobians_in_chunks(chunk):
    x = tf.constant(X)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = tf.sin(x) @ X.T
    whole = np.einsum("ab,bd,cd->acbd", np.eye(4), np.cos(X), X)
    with listening() as heard:
        assert_close(tape.jacobian(y, x, parallel_iterations=chunk), whole)
    assert heard.names.count("Cos") == -(-16 // (chunk or 16))
    assert_close(tape.jacobian(y, x, parallel_iterations=chunk), whole)
    assert_close(
        tape.batch_jacobian(y, x, parallel_iterations=chunk), np.einsum("acad->acd", whole)
    )


def test_the_memory_of_a_jacobian_is_bounded():
    x = tf.ones([20])

    def f(x):
        return tf.reduce_sum(tf.sin(tf.tile(x[:, None], [1, 100_000])), 1)

    def attending(x):
        query = tf.tile(tf.reshape(x, (1, 5, 1, 4)), (1, 200, 1, 1))
        return tf.nn.dot_product_attention(query, query, query)[0, :5]

    recomputed = tf.recompute_grad
    for g in (f, recomputed(f), recomputed(recomputed(f)), attending, recomputed(attending)):
        jacobian(g)(x)  # compiles
        assert peak_bytes(lambda g=g: jacobian(g)(x)) < 60e6


@pytest.mark.parametrize("count", [1, 30])
def test_the_jacobian_of_a_function(count):
    calls, times = [], np.linspace(0, 1, count)

    def f(p, unused):
        calls.append(1)
        return {"y": p["a"][0] * tf.exp(p["a"][1] * times)}

    point = {"a": np.array([2.0, 0.5])}, 1.0
    with listening() as heard:
        by_p, by_unused = jacobian(f, (0, 1))(*point)["y"]
    assert_close(by_p["a"], np.stack([np.exp(times / 2), 2 * times * np.exp(times / 2)], 1))
    assert_equal(by_unused, np.zeros(count))
    assert len(calls) == 1 and len(heard.names) < 60


@pytest.mark.parametrize("count", [1, 30])
def test_a_jacobian_has_the_dtype_of_the_argument_in_both_modes(count):
    assert jacobian(lambda x: tf.cast(tf.tile(x, [count]), tf.float32))(X[0]).dtype == tf.float64


def test_hessians_of_a_batch():
    with warnings.catch_warnings(action="error"):
        found = vmap(hessian(lambda x: tf.reduce_sum(x) ** 3))(X)
    assert_close(found, 6 * X.sum(1)[:, None, None] * np.ones((3, 3)))


def test_a_formula_of_your_own_broadcasts_within_each_example():
    scaled = tf.define_op(lambda x, s: x * s, lambda g, y, x, s: (g * s, g * x), elementwise=True)
    x, s = X[:3], X[3]  # as many examples as elements, so a wrong axis would fit too
    assert_close(vmap(scaled)(x, s), x * s[:, None])
    assert_close(vmap(scaled, (None, 0))(x[0], s), x[0] * s[:, None])
    assert_close(grad(lambda s: tf.reduce_sum(vmap(scaled)(x, s)))(s), x.sum(1))


@pytest.mark.parametrize("debug", [False, True])
def test_an_outer_tape_can_pause_inside(debug):
    w, value = tf.Variable(2.0), tf.constant(3.0)

    def f(x):
        before = w * x
        with tape.stop_recording():
            constant = w * x
        return before * constant * w

    with tf.GradientTape(persistent=True, debug=debug) as tape:
        tape.watch(value)
        mapped, substituted = vmap(f)(tf.ones([3])), tf.autodiff.functional_call(f, w, value, 1.0)
    assert tape.gradient(mapped, w) == 24
    assert tape.gradient(substituted, [value, w]) == [18, None]
    with tf.GradientTape(debug=debug) as tape:
        mapped = vmap(lambda x: tape.reset() or w * x)(tf.ones([3]))
    assert tape.gradient(mapped, w) == 3


def test_a_tape_that_is_asked_on_the_wrong_side_says_so():
    w, x = tf.Variable(2.0), tf.ones([3])
    with tf.GradientTape(True) as tape, tf.autodiff.ForwardAccumulator(w, 1.0) as accumulator:
        for ask in (
            lambda x: tape.gradient(w * x, w),
            lambda x: tape.jacobian(w * x, w),
            lambda x: accumulator.jvp(w * x),
            tape.watch,
        ):
            with pytest.raises(TypeError, match="began outside vmap"):
                vmap(ask)(x)
        y = w * w
        assert_equal(vmap(lambda weight: tape.gradient(y, w, weight))(x), [4, 4, 4])

    def recorded(x):
        with inner:
            return w * x

    inner = tf.GradientTape()
    with pytest.raises(TypeError, match="recorded inside vmap"):
        inner.gradient(vmap(recorded)(x), w)
    with inner:  # now it is outside, so None is an answer
        assert inner.gradient(x, w) is None


def test_a_draw_that_loops_warns_once_for_its_line():
    with warnings.catch_warnings(record=True, action="default") as caught:
        for _ in range(3):
            vmap(tf.random.shuffle)(X)
    assert [each.filename for each in caught] == [__file__]
    with pytest.raises(ValueError, match="RandomPermutation has no batching rule"):
        tf.vectorized_map(tf.random.shuffle, X, fallback_to_while_loop=False)


@pytest.mark.parametrize(
    "backward",
    [
        lambda g: g * tf.reduce_max(tf.boolean_mask(g, g > 0)),
        lambda g: g * tf.reduce_max(tf.unique(g)[0]),
        lambda g: tf.cond(g[2] > 0, lambda: tf.debugging.check_numerics(g / g[2], ""), lambda: g),
    ],
)
def test_a_jacobian_goes_row_by_row_if_a_users_gradient_cannot_be_batched(backward):
    custom = tf.custom_gradient(lambda x: (x * 1, backward))
    own_op = tf.define_op(lambda x: x.copy(), lambda g, y, x: backward(g))
    for passed in custom, own_op:
        assert_equal(jacobian(lambda x, f=passed: tf.cumsum(f(x)))(X[0]), np.tri(3))


@pytest.mark.parametrize("chunk", [None, 2])
@pytest.mark.parametrize("wrap", [lambda f: f, tf.recompute_grad])
def test_a_custom_gradient_may_keep_what_a_jacobian_gives_it(wrap, chunk):
    seen = []
    passed = tf.custom_gradient(lambda x: (x * 1, lambda g: seen.append(g) or g))
    x = tf.ones([3])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.cumsum(wrap(passed)(x))
    assert_equal(tape.jacobian(y, x, parallel_iterations=chunk), np.tri(3))
    assert_equal([g.numpy() for g in seen], np.tri(3))


def test_the_checker_names_a_wrong_custom_gradient_inside():
    report = tf.test.check_gradients(vmap(steeper_sine), (X,))
    assert str(report).startswith("wrong") and "Culprit: steeper_sine" in str(report)


def test_state_that_is_made_on_first_use_is_shared():
    class Scale(layers.Layer):
        def build(self, shape):
            self.factors = tf.Variable(tf.random.normal(shape))

        def call(self, x):
            return x * self.factors

    layer = Scale()
    assert_close(vmap(layer)(X), X * layer.factors.numpy())
    tf.random.set_seed(0)  # the next draw makes a new stream
    noise = vmap(lambda x: tf.cond(x > 0, lambda: tf.random.normal([]), lambda: 0.0))(X[0])
    assert_equal(noise != 0, X[0] > 0)


def test_forward_mode_takes_a_custom_gradient_of_batched_zeros():
    product = tf.custom_gradient(lambda x, y: (x * y, lambda g: (g * y, 0 * x)))
    assert_close(vmap(lambda x: jvp(product, (x, x), (x, x))[1])(X), X * X)


def test_an_empty_batch_adds_nothing_to_a_gradient():
    assert grad(lambda w: w + tf.reduce_sum(vmap(lambda x: w / x)(tf.zeros([0]))))(2.0) == 1
