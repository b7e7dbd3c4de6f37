"""Branches, loops and tensor indices stay in the replay, and give what Python's own give."""

import functools
import io
import re
import signal
import threading

import numpy as np
import pytest

import eagerflow as tf
from eagerflow.kernels.native import plan
from tests.helpers import assert_close, assert_equal, in_threads

X = tf.constant([1.0, 2.0, 4.0])


@pytest.fixture(params=[False, True], ids=["op by op", "compiled"])
def function(request):
    return tf.function(jit_compile=request.param)


def assert_replayed(f, recordings=1):
    text = f.explain()
    assert f.experimental_get_tracing_count() == recordings and "eagerly" not in text, text
    assert re.search("replayed [1-9]", text), text


def both_ways(function, make, calls):
    """Compares `make()`'s function and state with their eager twins. Returns the function."""
    histories = []
    for wrap in (lambda f: f, function):
        tf.random.set_seed(0)
        tf.random.uniform([])
        python_function, state = make()
        f = wrap(python_function)
        results = [f(*map(tf.constant, args)) for args in calls]
        histories.append(tf.nest.flatten([results, state, tf.random.uniform([])]))
    for ours, theirs in zip(*histories, strict=True):
        assert_close(ours, theirs, 1e-5)
    return f


def test_a_branch_after_draws_and_writes(function):
    def make():
        position, accepted = tf.Variable(X), tf.Variable(0)

        def step():
            proposal = position + tf.random.normal([3])

            def accept():
                accepted.assign_add(1)
                return position.assign(proposal + tf.random.normal([3]))

            return tf.cond(tf.random.uniform([]) < 0.5, accept, lambda: position) + 0

        return step, [position, accepted]

    assert_replayed(both_ways(function, make, [()] * 12))


def test_a_branch_that_is_not_taken_neither_raises_nor_acts(function):
    log, count = io.StringIO(), tf.Variable(0)

    @function
    def f(i, matrix):
        def risky():
            count.assign_add(6 // (7 - i))
            tf.print("taken", output_stream=log)
            tf.debugging.assert_less(i, 3)
            return X[i] + tf.gather(X, i) + tf.linalg.cholesky(matrix)[0, 0]

        return tf.cond(i < 3, risky, lambda: -1.0)

    calls = [(7, [[-1.0]]), (1, [[4.0]]), (5, [[0.0]]), (2, [[9.0]])]
    assert [float(f(*map(tf.constant, each))) for each in calls] == [-1, 6, -1, 11]
    assert (count, log.getvalue()) == (2, "taken\ntaken\n")
    assert_replayed(f)
    with pytest.raises(tf.errors.InvalidArgumentError):
        f(tf.constant(-1), tf.constant([[1.0]]))
    assert (count, log.getvalue().count("taken")) == (2, 3)


def test_a_variable_of_the_other_branch_gets_zeros(function):
    a, b, unused = tf.Variable(2.0), tf.Variable(3.0), tf.Variable(1.0)

    @function
    def slopes(p):
        with tf.GradientTape() as tape:
            y = tf.cond(p, lambda: a * a, lambda: b * b * b)
        return tape.gradient(y, [a, b, unused])

    for p in (True, False, True):
        assert slopes(tf.constant(p)) == ([4, 0, None] if p else [0, 27, None])
    assert_replayed(slopes)


def test_a_branch_returns_the_value_that_a_variable_had(function):
    v = tf.Variable(1.0)

    @function
    def f(p):
        old = tf.cond(p, lambda: v, lambda: -v)
        v.assign_add(1.0)
        return old

    assert [float(f(tf.constant(p))) for p in (True, True, False, True)] == [1, 2, -3, 4]


def test_an_optimizer_in_a_branch(function):
    def make():
        layer, optimizer, calls = tf.keras.layers.Dense(2), tf.optimizers.Adam(0.1), tf.Variable(0)

        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(layer(x) ** 2)

            def update():
                optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)

            tf.cond(calls.assign_add(1) % 3 == 0, update, lambda: None)
            return loss

        layer.build([None, 3])
        return step, [layer.weights, optimizer.iterations]

    both_ways(function, make, [([[1.0, 2.0, 3.0]],)] * 13)


def test_a_layer_of_the_other_branch_is_built_when_it_is_due(function):
    def make():
        first, second = tf.keras.layers.Dense(2), tf.keras.layers.Dense(2)
        return lambda p: tf.cond(p, lambda: second(X[None]), lambda: first(X[None])), []

    both_ways(function, make, [(p,) for p in (False, False, False, True, True, False, True)])


def test_switch_case(function):
    def make():
        v = tf.Variable(0.0)
        branches = {k: lambda k=k: v.assign_add(k) * X[k % 3] for k in (0, 1, 2, 5, 6)}
        return lambda i: tf.switch_case(i, branches, default=lambda: v * 100), [v]

    assert_replayed(both_ways(function, make, [(i,) for i in (1, 0, 6, 3, -1, 5, 2, 9)]))


def collatz(n):
    def step(n, count):
        return tf.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

    return tf.while_loop(lambda n, _: n != 1, step, (n, 0))[1]


@pytest.mark.parametrize("first", [1, 6])
def test_a_loop_with_a_varying_count(function, first):
    f = function(collatz)
    assert [int(f(tf.constant(n))) for n in (first, 27, 1, 97)] == [8 * (first == 6), 111, 0, 118]
    assert_replayed(f)


def test_a_long_loop_is_not_unrolled(function):
    calls = []

    def body(i, x):
        calls.append(i.dtype)
        return i + 1, x + 1

    f = function(lambda x: tf.while_loop(lambda i, _: i < 5000, body, (0, x))[1])
    assert [float(f(tf.constant(x))) for x in (0.0, 1.0)] == [5000, 5001]
    assert calls == [tf.int32] and len(f.explain().splitlines()) < 20


def test_effects_swaps_and_a_limit_in_a_loop(function):
    def make():
        total = tf.Variable(0.0)

        def body(a, b):
            before = total.read_value()
            total.assign_add(tf.random.uniform([]) + a[0])
            return b, a[::-1] + before

        def f(limit):
            return tf.while_loop(lambda a, b: True, body, (X, -X), maximum_iterations=limit)

        return f, [total]

    assert_replayed(both_ways(function, make, [(n,) for n in (3, 0, 1, 6)]))


def power(x, n):
    return tf.while_loop(lambda i, y: i < n, lambda i, y: (i + 1, y * x), (0, tf.ones_like(x)))[1]


def test_derivatives_of_any_order_through_a_loop(function):
    third = function(tf.autodiff.grad(tf.autodiff.grad(tf.autodiff.grad(power))))
    for n in (5, 0, 2, 9, 40, 41, 3, 300):
        expected = n * (n - 1) * (n - 2) * 1.01 ** (n - 3)
        assert_close(third(np.float64(1.01), tf.constant(n)), expected, 1e-10)
    assert_replayed(third, 3)  # it has made room for more turns twice


def test_an_inner_loop_whose_state_a_tape_follows_only_from_the_second_turn(function):
    def f(x):
        body = lambda i, y: (i + 1, power(y, 2) + x)  # noqa: E731
        return tf.while_loop(lambda i, _: i < 3, body, (0, 0.0))[1]

    slope = function(tf.autodiff.grad(f))
    for x in (1.0, 2.0):
        assert slope(tf.constant(x)) == 2 * (x * x + x) * (2 * x + 1) + 1


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_map_and_fold_with_gradients(function, reverse):
    def make():
        w, table = (
            tf.Variable([[0.5, -0.2], [0.1, 0.3]]),
            tf.Variable(tf.reshape(tf.range(8.0), [4, 2])),
        )

        def cell(state, pair):
            return tf.tanh(tf.linalg.matvec(w, state) + pair[0] * tf.gather(table, pair[1]) / 8)

        def f(xs, tokens):
            with tf.GradientTape() as tape:
                tape.watch(xs)
                states = tf.scan(cell, (xs, tokens), xs[0], reverse=reverse)
                sums = tf.scan(tf.add, states, reverse=reverse)
                mapped = tf.map_fn(
                    lambda row: tf.cond(row[0] > 0.5, lambda: row**2, lambda: -row), sums
                )
                loss = tf.reduce_sum(tf.foldl(lambda a, b: a * 0.5 + b, mapped))
            return loss, [tf.convert_to_tensor(g) for g in tape.gradient(loss, [xs, w, table])]

        return f, []

    rng = np.random.default_rng(0)
    calls = [(rng.normal(size=(6, 2)).astype("f"), rng.integers(0, 4, 6)) for _ in range(4)]
    f = both_ways(function, make, calls)
    assert_replayed(f)
    assert f.explain().count("While(") == 8


def doubled(x, size):
    def body(i, array):
        return i + 1, array.write(i, array.read(i - 1) * 2)

    array = tf.TensorArray(x.dtype, size).write(0, x)
    return tf.while_loop(lambda i, _: i < size, body, (1, array))[1].stack()


def test_a_tensor_array_in_a_loop(function):
    @function
    def f(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = doubled(x, 5)
        return y, tape.gradient(y, x)

    for x in (X, -X):
        assert_equal(f(x)[0], np.outer([1, 2, 4, 8, 16], x))
        assert_equal(f(x)[1], [31] * 3)
    assert_replayed(f)


def test_a_loop_over_slices_copies_no_whole_tensor_in_a_turn(monkeypatch):
    @tf.function(jit_compile=True)
    def f(xs):
        def body(i, array):
            return i + 1, array.write(i, tf.tanh(xs[i]))

        with tf.GradientTape() as tape:
            tape.watch(xs)
            ys = tf.while_loop(lambda i, _: i < 500, body, (0, tf.TensorArray(xs.dtype, 500)))[
                1
            ].stack()
        return tape.gradient(ys, xs)

    xs = tf.random.normal([500, 40])
    f(xs)
    sizes, launch = [], plan.Plan.launch

    def noting(self, kernel, args):
        if any(type(each) is plan.Jump and not each.target for each in self.commands):  # in a loop
            sizes.extend([np.prod(x.shape) for x in args if isinstance(x, plan.Place)])
        launch(self, kernel, args)

    monkeypatch.setattr(plan.Plan, "launch", noting)
    assert_close(f(xs), 1 - np.tanh(xs) ** 2)
    assert max(sizes) == 40


def test_a_tensor_array_is_a_value(function):
    @function
    def f(x, p):
        empty = tf.TensorArray(tf.float32, 2)
        first, second = empty.write(0, x), empty.write(0, -x)
        chosen = tf.cond(p, lambda: first.write(1, x * 5), lambda: first)
        dropped = tf.TensorArray(tf.float32, 2)
        dropped.write(0, x)  # as eagerly, this changes the array itself
        dropped.write(1, x * 2)
        return [each.stack() for each in (first, second, chosen, dropped)]

    for p in (False, True, False):
        assert_equal(f(X[0], tf.constant(p)), [[1, 0], [-1, 0], [1, 5 * p], [1, 2]])
    assert_replayed(f)


def test_a_cache_at_a_tensor_index(function):
    def make():
        cache = tf.Variable(tf.zeros([2, 4, 3]))

        def step(i, j):
            with tf.GradientTape() as tape:
                old = cache[:, i - 1, ..., None] * X[j] + cache[j % 2, i, 1:][0]
            cache[:, i].assign(old[..., 0] + X)
            return old, tape.gradient(old, cache)

        return step, [cache]

    f = both_ways(function, make, [(i, np.int64(j)) for i, j in [(0, 0), (1, 2), (-2, -1), (3, 1)]])
    assert_replayed(f)
    with pytest.raises(tf.errors.InvalidArgumentError, match="4 is out of bounds"):
        f(tf.constant(4), tf.constant(0, tf.int64))


def test_an_error_in_a_late_turn_leaves_the_earlier_writes(function):
    total = tf.Variable(0.0)

    def body(i):
        total.assign_add(X[i])
        return i + 1

    f = function(lambda n: tf.while_loop(lambda i: i < n, body, [0]))
    f(tf.constant(2)), f(tf.constant(3))
    with pytest.raises(tf.errors.InvalidArgumentError, match="3 is out of bounds"):
        f(tf.constant(5))
    assert total == 3 + 7 + 7


def test_python_branches_after_a_draw_and_after_a_step(function):
    def make():
        w, average, log = tf.Variable(X), tf.Variable(X), io.StringIO()
        optimizer = tf.optimizers.Adam(0.1)
        optimizer.build([w])

        def step():
            tf.print("step", output_stream=log)
            optimizer.apply([w * 2], [w])
            if optimizer.iterations % 4 == 0:
                average.assign(w)
            is_exploring = tf.random.uniform([]) < 0.3
            return tf.random.normal([]) if is_exploring else w[0] + average[0]

        logs.append(log)
        return step, [w, average, optimizer.variables]

    logs = []
    f = both_ways(function, make, [()] * 60)
    assert_replayed(f, 4)
    assert logs[1].getvalue() == "step\n" * 60 and "forecast of Variable" not in f.explain()


def test_a_python_branch_on_the_weights_after_a_step(function):
    def make():
        w, optimizer = tf.Variable(X), tf.optimizers.SGD(0.2, 0.9)
        optimizer.build([w])

        def step():
            optimizer.apply([w * 1], [w])
            if w[0] < 0:
                w.assign(-w)

        return step, [w, optimizer.variables]

    assert_replayed(both_ways(function, make, [()] * 25), 2)


def test_threads_share_a_python_branch_after_a_write(function):
    count, even = tf.Variable(0), tf.Variable(0)

    @function
    def f():
        value = count.assign_add(1) + 0
        if value % 2 == 0:
            even.assign_add(value % 2 + 1)
        return value

    seen = [int(f()), int(f())]
    for values in in_threads(*[lambda: [int(f()) for _ in range(200)]] * 3):
        seen += values
    # Another thread may add between a write and the read after it, so two can see one value.
    assert (count, even) == (602, sum(value % 2 == 0 for value in seen))


def test_what_cannot_be_a_body_is_unrolled(function):
    scales, kept = [2.0, 3.0, 5.0], []

    @tf.custom_gradient
    def steeper(x):
        return x, lambda g: g * 2 * x

    def body_that(does):
        def f(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                kept.clear()
                y = tf.while_loop(
                    lambda i, _: i < 3, lambda i, y: (i + 1, does(i, y, tape)), (0, x)
                )[1]
                y = tf.reduce_sum(y) + sum(map(tf.reduce_sum, kept))
            kept.clear()
            return y, tape.gradient(y, x)

        return lambda: (f, [])

    def unrecorded(i, y, tape):
        with tape.stop_recording():
            factor = y * 1
        return y * factor

    for does in [
        lambda i, y, _: y * scales[i],
        lambda i, y, _: tf.concat([y, y * y], 0),
        lambda i, y, _: kept.append(y) or y * y,
        lambda i, y, _: steeper(y * 1.5),
        unrecorded,
    ]:
        f = both_ways(function, body_that(does), [([1.5],), ([0.5],), ([-1.0],)])
        assert_replayed(f)
        assert "While" not in f.explain() and "Guard" not in f.explain()


def test_a_tensor_from_a_branch_that_did_not_run_has_no_value():
    kept = []
    f = tf.function(lambda p, x: tf.cond(p, lambda: x, lambda: kept.append(x * 2) or x))
    f(tf.constant(True), X)
    with pytest.raises(TypeError, match="did not run"):
        kept[0] + 1


def test_the_mask_of_a_where_passes_a_branch(function):
    @function
    @tf.autodiff.grad
    def slope(x):
        root = tf.cond(x[0] > 0, lambda: tf.sqrt(x), lambda: x)
        return tf.reduce_sum(tf.where(x > 0, root, 0.0))

    for _ in range(2):
        assert_equal(slope(tf.constant([4.0, -1.0])), [0.25, 0])


def test_a_gradient_over_very_many_turns_stays_accurate():
    w = tf.Variable(1.0)

    @tf.function(jit_compile=True)
    def slope():
        with tf.GradientTape() as tape:
            y = tf.foldl(lambda total, x: total + w * x, tf.fill([20_000], 0.1), 0.0)
        return tape.gradient(y, w)

    assert_close([slope(), slope()], [2000, 2000], 1e-6)


def repeated(n, body, start):
    return tf.while_loop(lambda i, _: i < n, lambda i, s: (i + 1, body(s)), (0, start))[1]


def slope_of(f):
    def slope(x, *others):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x, *others)
        return tape.gradient(y, x, unconnected_gradients="zero")

    return slope


def test_an_error_that_is_caught_in_a_later_turn_is_not_frozen(function):
    @function
    def inverses(matrices):
        try:
            return tf.map_fn(tf.linalg.inv, matrices)
        except tf.errors.InvalidArgumentError:
            return tf.zeros_like(matrices)

    with pytest.warns(UserWarning, match="caught an error of a loop"):
        assert_equal(inverses(tf.constant([[[1.0]], [[0.0]]])), [[[0]], [[0]]])
    assert_equal(inverses(tf.constant([[[1.0]], [[2.0]]])), [[[1]], [[0.5]]])


@pytest.mark.parametrize("use", [lambda total: tf.range(20.0)[total], lambda total: float(total)])
def test_a_constant_loop_in_a_branch_that_was_not_due_takes_all_its_turns(function, use):
    def total():
        return tf.convert_to_tensor(use(tf.foldl(tf.add, tf.constant([1, 2, 3, 4]))))

    f = function(lambda p: tf.cond(p, total, lambda: tf.constant(-1.0)))
    assert [float(f(tf.constant(p))) for p in (False, True, False, True)] == [-1, 10, -1, 10]


def test_what_a_loop_of_no_turns_would_compute_spoils_nothing(function):
    def mean(x, n):
        count = tf.cast(n, tf.float32)
        return repeated(n, lambda s: s + x / count, x)

    calls = [(4.0, 2), (4.0, 0), (1.0, 0)]
    assert_replayed(both_ways(function, lambda: (slope_of(mean), []), calls))
    second = slope_of(slope_of(lambda x, n: mean(x * x, n)))
    assert_replayed(both_ways(function, lambda: (second, []), calls))

    def make():
        count = tf.Variable(0.0)
        return lambda n: repeated(n, lambda s: s + tf.gather(X, 5), count.assign_add(1) + 0), count

    assert_replayed(both_ways(function, make, [(0,)] * 3))


def test_the_mask_of_a_where_leaves_a_branch_a_loop_and_a_call(function):
    x = tf.constant([-1.0, 0.0, 4.0])

    def long_enough(x, y):
        return sum([tf.where(x > 0, y, 0.0) for _ in range(8)]) / 8

    def through_a_branch(x):
        y = tf.math.log(x)
        return tf.cond(x[2] > 0, lambda: tf.where(x > 0, y, 0.0), lambda: x)

    def through_a_loop(x):
        y = tf.math.log(x)
        return repeated(1, lambda s: tf.where(x > 0, y, s), tf.zeros(3))

    call = function(long_enough)
    slopes = [function(slope_of(f)) for f in (through_a_branch, through_a_loop)]
    for slope in [*slopes, slope_of(lambda x: call(x, tf.math.log(x)))]:
        for _ in range(3):
            assert_equal(slope(x), [0, 0, 0.25])


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("is_in_both", [False, True])
def test_a_constant_that_a_branch_computes_and_python_caches(function, first, is_in_both):
    def make():
        scale, count = functools.cache(lambda: tf.ones(3) * 2), tf.Variable(0)

        def f(x, p):
            count.assign_add(1)
            y = tf.cond(p, lambda: x * scale(), lambda: x + scale() if is_in_both else x)
            return y + scale()

        return f, count

    both_ways(function, make, [(X, p) for p in (first, first, not first, not first, first)])


def test_a_replay_of_any_recording_makes_a_kept_tensor_stale(function):
    kept = {}
    f = function(lambda x: kept.update(last=x * 2))
    for x in ([1.0], [1.0, 2.0], [5.0]):
        f(tf.constant(x))
    with pytest.raises(TypeError, match="was kept from a call"):
        kept["last"].numpy()


def test_a_complex128_variable(function):
    v = tf.Variable(np.array([1j]))
    f = function(lambda x: (v.read_value(), v.assign_add(x)))
    assert [complex(f(np.array([1j]))[0][0]) for _ in range(4)] == [1j, 2j, 3j, 4j]


def test_ctrl_c_stops_a_loop_beside_writes_that_belong_together(function, monkeypatch):
    monkeypatch.setattr("eagerflow.interrupts._MOST_SECONDS_IN_A_LOOP", 0.01)
    w, optimizer = tf.Variable(1.0, constraint=tf.abs), tf.optimizers.SGD(0.1)
    f = function(lambda n: optimizer.apply([repeated(n, tf.sin, 1.0)], [w]))
    for _ in range(4):
        f(tf.constant(2))
    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        f(tf.constant(2**31 - 1))
    assert int(optimizer.iterations) == 4


@pytest.mark.parametrize("branches", [[], (), {}])
def test_switch_case_needs_a_branch_or_a_default(branches):
    assert tf.switch_case(0, branches, default=lambda: 7) == 7
    with pytest.raises(ValueError, match="at least one"):
        tf.switch_case(0, branches)


def test_map_fn_over_nothing_takes_its_shapes_from_the_signature():
    signature = tf.TensorSpec([3, 2], tf.int32), tf.TensorSpec([None]), tf.float64
    results = tf.map_fn(pytest.fail, tf.zeros([0, 3]), fn_output_signature=signature)
    assert [y.shape for y in results] == [(0, 3, 2), (0,), (0,)]
    assert [y.dtype for y in results] == [tf.int32, tf.float32, tf.float64]
