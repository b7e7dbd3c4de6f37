"""`numpy_function` and `py_function`: once in each call, in order, and with right gradients."""

import io
import itertools
import re

import numpy as np
import pytest

import eagerflow as tf
from eagerflow.autodiff import grad, vmap
from tests.helpers import assert_close, in_threads
from tests.op_table import derivatives

both_kinds = pytest.mark.parametrize("kind", ["numpy_function", "py_function"])
both_replays = pytest.mark.parametrize("jit", [False, True])


def is_replayed(function):
    return bool(re.search("replayed [1-9]", function.explain()))


def padded(x):
    """Enough ops for a native call to pay."""
    for _ in range(32):
        x = tf.reverse(x, [0])
    return x


@both_kinds
@both_replays
def test_it_runs_once_in_order_with_the_present_values(kind, jit):
    count, log = tf.Variable(0.0), io.StringIO()

    def note(x):
        log.write(f"call {float(x[0])} {float(count)},")
        return x * 2

    @tf.function(jit_compile=jit)
    def step(x):
        count.assign_add(1.0)
        tf.print("before", output_stream=log, end=",")
        y = getattr(tf, kind)(note, [padded(x)], tf.float32)
        count.assign_add(1.0)
        getattr(tf, kind)(note, [tf.constant([9.0])], [])  # constant, and unused
        tf.print("after", output_stream=log, end=",")
        return y + 1

    assert [float(step(tf.fill([2], float(i)))[0]) for i in range(4)] == [1, 3, 5, 7]
    calls = [f"before,call {i}.0 {2 * i + 1}.0,call 9.0 {2 * i + 2}.0,after," for i in range(4)]
    assert log.getvalue() == "".join(calls)
    assert step.experimental_get_tracing_count() == 1
    assert ("stops for PrintV2, PyFunc" in step.explain()) == jit


@both_kinds
@both_replays
def test_branches_and_loops(kind, jit):
    calls = []

    def doubled(x):
        calls.append(float(x))
        return x * 2

    def call(x):
        return getattr(tf, kind)(doubled, [x], tf.float32)

    @tf.function(jit_compile=jit)
    def f(x, turns):
        y = tf.cond(x > 0, lambda: call(x), lambda: -x)
        return tf.while_loop(lambda i, y: i < turns, lambda i, y: (i + 1, call(y)), (0, y))[1]

    for size, (sign, turns) in enumerate(3 * [(-1, 0), (1, 2), (-1, 2), (1, 0)], 1):
        calls.clear()
        doublings = turns + (sign > 0)
        assert f(tf.constant(float(sign * size)), tf.constant(turns)) == size * 2**doublings
        assert calls == [size * 2**i for i in range(doublings)]
    assert f.experimental_get_tracing_count() == 4


def test_python_may_branch_on_a_result():
    turns = itertools.count()

    @tf.function
    def f():
        return 1.0 if tf.numpy_function(lambda: next(turns) % 2, [], tf.int32) else 0.0

    with pytest.warns(UserWarning, match="depends on PyFunc"):
        assert [f() for _ in range(4)] == [0, 1, 0, 1]


def training(wrap, kind, inner):
    """All that can be seen of some steps, with effects on both sides of two calls."""
    tf.random.set_seed(0)
    w, total, log = tf.Variable([1.0, 2.0]), tf.Variable(0.0), io.StringIO()
    other, optimizer, turns = tf.Variable(3.0), tf.optimizers.SGD(0.01), itertools.count()

    def first(x):
        log.write("first ")
        return x * 2

    def second(x):
        log.write("second ")
        return inner(x, next(turns), total, other)

    @wrap
    def step(x):
        before = total.assign_add(tf.random.uniform([])) + 0
        tf.print(total, output_stream=log)
        with tf.GradientTape() as tape:
            y = tf.py_function(first, [padded(x * w)], tf.float32)
            z = getattr(tf, kind)(second, [y], tf.float32)
            loss = tf.reduce_mean(tf.sin(z)) * tf.reduce_sum(y) + total
        gradients = tape.gradient(loss, [w, other], unconnected_gradients="zero")
        optimizer.apply(gradients, [w, other])
        return before, z, loss + tf.random.uniform([])

    results = [step(tf.constant([0.5, i / 8])) for i in range(9)]
    return [*tf.nest.flatten(results), w, total, other], log.getvalue(), step


def writing(x, turn, total, other):
    if turn % 4 == 3:
        total.assign(total * 0.5)
    return x


SURPRISES = {
    "none": lambda x, turn, total, other: x * turn,
    "a shape": lambda x, turn, total, other: x[: 1 + (turn % 4 != 3)],
    "a rank": lambda x, turn, total, other: x if turn % 4 == 3 else x[0],
    "ever other shapes": lambda x, turn, total, other: tf.tile(x, [turn + 1]),
    "another variable": lambda x, turn, total, other: x * other if turn % 4 == 3 else x,
    "a write": writing,
}


@both_kinds
@both_replays
@pytest.mark.parametrize("surprise", SURPRISES)
def test_a_replay_that_does_not_fit_repeats_no_effect(kind, jit, surprise):
    expected, expected_log, _ = training(lambda f: f, kind, SURPRISES[surprise])
    actual, log, step = training(tf.function(jit_compile=jit), kind, SURPRISES[surprise])
    assert log == expected_log
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        assert_close(ours, theirs, 1e-4)
    assert is_replayed(step) == (surprise != "ever other shapes")
    assert ("one native call" in step.explain()) == (jit and is_replayed(step))


def test_catching_up_on_another_way_is_an_error():
    sizes, flags = iter([1, 2]), [True]

    @tf.function
    def f():
        return tf.numpy_function(lambda: np.ones(next(sizes)), [], tf.float64) if flags else 0

    f()
    flags.clear()
    with pytest.raises(tf.errors.FailedPreconditionError, match="another way"):
        f()


@both_replays
def test_a_stateless_function_is_merged_and_guarded(jit):
    calls = []

    def squeezed(x):
        calls.append(1)
        return np.unique(x).squeeze()

    @tf.function(jit_compile=jit)
    def f(x):
        return sum(tf.numpy_function(squeezed, [x], tf.int32, stateful=False) for _ in range(2))

    for values in [1, 1], [1, 2], [3, 3], [4, 3]:
        calls.clear()
        assert f(tf.constant(values)).numpy().tolist() == (2 * squeezed(values)).tolist()
    calls.clear()
    assert f(tf.constant([5, 5])) == 10
    assert len(calls) == (1 if jit else 2)


def kinked(x, y):
    return (tf.sin(x) * y if x.numpy().sum() > 0 else x * x * y * y), tf.size(x)


def through_python(x, y):
    return tf.py_function(kinked, [x, y], [tf.float64, tf.int32])[0]


def test_two_orders_of_derivatives_in_a_batch():
    arrays = [np.array([[0.5, 1.0], [-2.0, 0.3]]), np.array([0.7, 1.2])]
    derivatives.check(vmap(through_python, (0, None)), arrays, 2, np.random.default_rng(0))


@both_replays
@pytest.mark.parametrize("outer", [derivatives.reverse, derivatives.forward])
@pytest.mark.parametrize("inner", [derivatives.reverse, derivatives.forward])
def test_two_orders_of_derivatives_are_replayed(jit, outer, inner):
    count = 3 if inner is derivatives.reverse else 4
    extra = count if outer is derivatives.forward else 2 if inner is derivatives.reverse else 1
    eager = outer(inner(through_python, 2), count)
    replayed, rng = tf.function(eager, jit_compile=jit), np.random.default_rng(0)
    for sign in 1, -1, 1:
        tensors = list(map(tf.constant, sign * rng.uniform(0.5, 1, (count + extra, 2))))
        for ours, theirs in zip(replayed(*tensors), eager(*tensors), strict=True):
            assert_close(ours, theirs, 1e-10)
    assert is_replayed(replayed)


def test_variables_get_their_gradients_in_a_batch_and_a_jacobian():
    w, xs = tf.Variable([2.0, 3.0]), tf.constant([[1.0, 2.0], [3.0, 4.0]])

    def f(x):
        return tf.py_function(lambda x: x * w * w, [x], tf.float32)

    def summed():
        with tf.GradientTape() as tape:
            y = vmap(f)(xs)
        return tape.gradient(y, w)

    def jacobian(x):
        with tf.GradientTape() as tape:
            y = f(x)
        return tape.jacobian(y, w)

    in_function, per_example = tf.function(summed), tf.function(vmap(jacobian))
    for _ in range(3):
        assert_close(summed(), [4, 6] * w.assign_add([1.0, 1.0]) * 2 - [8, 12])
        assert_close(in_function(), [4, 6] * w * 2)
        assert_close(per_example(xs), tf.linalg.diag(2 * xs * w))
    assert is_replayed(in_function) and is_replayed(per_example)


def test_a_layer_that_is_built_inside_gets_gradients():
    layer = tf.keras.layers.Dense(1, use_bias=False)

    @tf.function
    def f(x):
        with tf.GradientTape() as tape:
            y = tf.py_function(layer, [x], tf.float32)
        return tape.gradient(y, layer.kernel)

    assert [float(f(tf.fill([1, 1], x))[0, 0]) for x in (1.0, 2.0, 3.0)] == [1, 2, 3]


def test_a_tape_outside_or_a_closure_runs_eagerly():
    outside = tf.function(lambda x: padded(tf.py_function(tf.square, [x[None]], tf.float32))[0])
    with pytest.warns(UserWarning, match="Move the tape"):
        assert [grad(outside)(x) for x in (1.0, 2.0, 3.0)] == [2, 4, 6]

    closure = tf.function(grad(lambda x: tf.py_function(lambda: x * x, [], tf.float32)))
    with pytest.warns(UserWarning, match="was not given"):
        assert [closure(tf.constant(x)) for x in (1.0, 2.0, 3.0)] == [2, 4, 6]


@both_kinds
def test_in_a_map_and_a_batch(kind):
    @getattr(tf, kind)(Tout=[tf.int64, tf.float32])
    def counted(n):
        return np.arange(int(n)), 0.5

    batch, halves = tf.data.Dataset.range(4).map(counted).padded_batch(4).get_single_element()
    assert batch.numpy().tolist() == [[0, 0, 0], [0, 0, 0], [0, 1, 0], [0, 1, 2]]
    assert halves.numpy().tolist() == [0.5] * 4
    assert vmap(counted)(tf.constant([2, 2, 2]))[0].numpy().tolist() == [[0, 1]] * 3
    with pytest.raises(tf.errors.InvalidArgumentError, match="shapes that differ"):
        vmap(counted)(tf.constant([1, 2]))


def test_arrays_are_copied_both_ways():
    kept, x = np.zeros(2, np.float32), tf.ones([2])

    def careless(array):
        array += 1
        kept[:] += array
        return kept

    results = [tf.numpy_function(careless, [x], tf.float32) for _ in range(2)]
    assert [y.numpy().tolist() for y in [x, *results]] == [[1, 1], [2, 2], [4, 4]]


@both_replays
def test_an_error_arrives_after_one_call(jit):
    calls = []

    def check(x):
        calls.append(1)
        if x[0] < 0:
            raise ValueError("negative")

    f = tf.function(lambda x: tf.numpy_function(check, [padded(x)], []), jit_compile=jit)
    f(tf.ones([2]))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\(check\): ValueError: negative"):
        f(-tf.ones([2]))
    assert len(calls) == 2


def test_threads_replay_one_function():
    f = tf.function(grad(lambda x: tf.py_function(lambda x: x**3, [x], tf.float32)))

    def slopes():
        return [float(f(tf.constant(float(i)))) for i in range(40)]

    assert_close(np.array(in_threads(*[slopes] * 3)), [3 * np.arange(40) ** 2] * 3)


@pytest.mark.parametrize(("uses_both", "expected"), [(True, [-3, -300]), (False, [-3, 0])])
def test_gradients_reach_their_variables_when_a_later_callback_stops_the_replay(
    uses_both, expected
):
    v, u = tf.Variable(2.0), tf.Variable(3.0)

    def callback(a):
        if a[0] > 0:
            return a * v + 100 * a * u
        return 100 * a * u + a * v if uses_both else a * v

    @tf.function
    def f(x):
        with tf.GradientTape() as tape:
            y = tf.py_function(callback, [x], tf.float32)
        gradients = tape.gradient(y, [v, u], unconnected_gradients="zero")
        tf.numpy_function(np.unique, [x], tf.float32)
        return gradients

    assert f(tf.constant([1.0, 1.0])) == [2, 200]
    assert f(tf.constant([-1.0, -2.0])) == expected
