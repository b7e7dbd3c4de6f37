import contextlib
import copy
import dataclasses
import gc
import re
import weakref

import numpy as np
import pytest

import eagerflow as tf
from eagerflow.core import tensor as tensors
from tests.helpers import address, assert_close, assert_equal, in_threads, peak_bytes

X = tf.constant([1.0, 2.0])


def test_the_key_has_structure_shapes_dtypes_values_and_variables():
    f = tf.function(lambda x, k=1: tf.nest.flatten(x)[0] * k)
    v, w = tf.Variable(X), tf.Variable(-X)
    calls = [(X,), (X[:1],), (tf.cast(X, tf.float64),), ([X],), ({"a": X},), (v,), (w,)]
    calls += [(X, 2), (X, 2.0), (X, 0.0), (X, -0.0), (X, float("nan"))]
    for args in calls * 3:
        assert f(*args).numpy().tobytes() == f.python_function(*args).numpy().tobytes()
    assert f.experimental_get_tracing_count() == len(calls)
    assert_equal(f(np.array([3, 4], "f")), [3, 4])
    assert f.experimental_get_tracing_count() == len(calls)
    assert "float32[2] became float32[1]" in f.explain() and "2 became 2.0" in f.explain()


def test_arguments_that_were_the_same_or_captured_stay_apart():
    f = tf.function(lambda a, b: a - 2 * b + X)
    assert_equal(f(X, X), [0, 0])
    assert_equal(f(X * 10, X * 3), [5, 10])


def test_python_is_frozen_but_print_is_replayed(capsys):
    scale, calls = np.array(2.0), []

    @tf.function(jit_compile=True, reduce_retracing=True)
    def f(x):
        calls.append(1)
        tf.print("plain")
        tf.print(x[0])
        return x * scale, 3, None, "text"

    f(X)
    scale += 1
    assert [np.asarray(each).tolist() for each in f(X + 1)] == [[4, 6], 3, None, "text"]
    assert (len(calls), capsys.readouterr().err) == (1, "plain\n1\nplain\n2\n")
    tf.config.run_functions_eagerly(True)
    try:
        assert_equal(f(X)[0], [3, 6])
    finally:
        tf.config.run_functions_eagerly(False)


def test_methods_lazy_variables_and_nesting():
    class Counter(tf.Module):
        total = None

        @tf.function(input_signature=[tf.TensorSpec([None])])
        def add(self, x):
            if self.total is None:
                self.total = tf.Variable(100.0)
            return self.total.assign_add(tf.function(tf.reduce_sum)(x))

    a, b = Counter(), Counter()
    assert [float(each.add(x=[1, 2])) for each in (a, a, a, b)] == [103, 106, 109, 103]
    assert "discarded, because it made a variable" in a.add.explain()
    assert (copy.deepcopy(a).add([1]), a.total, Counter().add([5])) == (110, 109, 105)
    for wrong in ([[1.0]], tf.constant([1])):
        with pytest.raises(TypeError, match="input_signature"):
            a.add(wrong)
    gone = weakref.ref(a.total.handle._array)
    del a
    gc.collect()
    assert gone() is None


def test_a_value_that_keeps_changing_is_warned_of_once():
    changing = tf.function(lambda x: x * x.numpy())
    with pytest.warns(UserWarning, match=r"x\.numpy\(\)|keeps changing.*tf\.cond") as warned:
        assert [float(changing(tf.constant(x + 0.0))) for x in range(20)] == [
            x * x for x in range(20)
        ]
    assert [each.filename for each in warned] == [__file__]
    assert "keeps changing" in changing.explain()


def test_indices_are_checked_with_each_effect_once():
    count = tf.Variable(0)

    @tf.function
    def f(i):
        count.assign_add(1)
        tf.gather(X, i)
        count.assign_add(10)

    @tf.function
    def catching(i):
        try:
            return tf.gather(X, i)
        except tf.errors.InvalidArgumentError:
            return -1.0

    f(tf.constant(0)), f(tf.constant(1))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"Gather.*2 is not in"):
        f(tf.constant(2))
    assert count == 23
    assert [float(catching(tf.constant(i))) for i in (0, 1, 5, 0)] == [1, 2, -1, 1]


@pytest.mark.filterwarnings("ignore:The function .* runs eagerly")
def test_what_ops_do_not_show_is_never_replayed(tmp_path):
    @dataclasses.dataclass
    class Box:
        x: tf.Tensor

    numbers, box, w = iter(tf.data.Dataset.range(9)), Box(X), tf.Variable(1.0)
    take, unbox, boxed = (
        tf.function(lambda: next(numbers)),
        tf.function(lambda b: b.x),
        tf.function(Box),
    )
    tape = tf.GradientTape()
    slope, squared = tf.function(lambda: tape.gradient(y, w)), tf.function(lambda: tape_inside())
    path = (checkpoint := tf.train.Checkpoint(w=w)).write(tmp_path / "c")
    restored = tf.function(lambda: (checkpoint.restore(path), w + 0)[1])

    def tape_inside():
        with tape:
            return w * w

    for i in range(1, 5):
        box.x = X * i
        assert (take(), unbox(box)[0], boxed(X * i).x[0]) == (i - 1, i, i)
        w.assign(i)
        y = squared()
        assert slope() == 2 * i and restored() == 1


def test_seeds_and_shapes_of_variables_are_noticed():
    draw, v = tf.function(lambda: tf.random.normal([])), tf.Variable([1.0], shape=[None])
    mean = tf.function(lambda: tf.reduce_sum(v) / len(v.read_value()))
    for size in range(1, 4):
        tf.random.set_seed(size)
        expected = [float(tf.random.normal([])) for _ in range(4)]
        tf.random.set_seed(size)
        assert [float(draw()) for _ in range(4)] == expected
        v.assign([2.0] * size)
        assert mean() == mean() == 2


def test_gradients_of_any_order_flow_through_a_call():
    w = tf.Variable([0.5, 0.7])
    f = tf.function(lambda x: tf.sin(x * w) * x)
    f(X), f(X)
    tf.test.assert_gradients(f, [X], order=2)


def test_added_losses_cannot_be_read_stale():
    layer = tf.keras.layers.Dense(1, activity_regularizer="l2")
    f = tf.function(layer)
    for _ in range(4):
        f(X[None])
        with pytest.raises(RuntimeError, match="inside a `function`"):
            _ = layer.losses
        layer(X[None])
        assert len(layer.losses) == 1


def test_an_inherited_training_flag_is_part_of_the_key():
    dropout = tf.keras.layers.Dropout(0.5)
    model = tf.keras.layers.Lambda(tf.function(lambda x: dropout(x)))
    flags = [True, True, True, False, False, True]
    assert [not np.all(model(tf.ones([100]), training=each)) for each in flags] == flags


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_fused_casts(dtype):
    f = tf.function(
        lambda x: tf.cast(tf.cast(x, tf.bool), dtype) + tf.cast(x > 1, dtype), jit_compile=True
    )
    for _ in range(2):
        assert_equal(f(tf.constant([0, 5, -2, np.nan], dtype)), [0, 2, 1, 1])


def test_a_tensor_passed_twice_is_two_under_a_tape_too():
    @tf.function
    def slope(a, b):
        with tf.GradientTape() as tape:
            tape.watch(a)
            y = a * b
        return tape.gradient(y, a)

    with tf.GradientTape():
        assert_equal(slope(X, X), X)


def test_an_error_in_the_first_write_can_be_caught():
    w = tf.Variable([0.0])

    @tf.function
    def add(i):
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            w.scatter_nd_add(i, [1.0])

    for i in (0, 0, 7, 0):
        add(tf.constant([[i]]))
    assert w == 3 and "replayed 2 times" in add.explain()


def test_threads():
    total, made = tf.Variable(0.0), []

    @tf.function
    def f(x):
        if not made:
            made.append(tf.Variable(2.0))
        total.assign_add(1.0)
        return tf.tanh(x * made[0] + 1.0) * x

    results = in_threads(*[lambda k=k: [f(X * k) for _ in range(200)] for k in range(4)])
    for k, each in enumerate(results):
        assert_close(np.array(each), np.tile(np.tanh(X * k * 2 + 1) * X * k, (200, 1)))
    assert total == 800 and len(made) == 1


def test_a_replay_holds_the_lock_of_an_optimizer_that_asks_for_one():
    w, optimizer = tf.Variable(tf.zeros([20000])), tf.optimizers.SGD(1.0, use_locking=True)
    optimizer.build([w])
    step = tf.function(lambda: optimizer.apply([-tf.ones([20000])], [w]))
    in_threads(*[lambda: [step() for _ in range(200)]] * 3)
    assert optimizer.iterations == 600 and set(w.numpy()) == {600}
    assert "MutexLock" in step.explain()


def test_the_cache_is_bounded():
    f = tf.function(lambda x, k: x + k)
    with pytest.warns(UserWarning, match="256 kinds of arguments. Pass numbers as tensors"):
        assert [float(f(X, k)[0]) for k in range(1000)] == list(range(1, 1001))
    assert len(f._entries) == 256 and f.experimental_get_tracing_count() < 300


def test_the_program_is_optimised_and_makes_no_tensors():
    w, optimizer = tf.Variable(tf.ones([1 << 18])), tf.optimizers.SGD()

    @tf.function(jit_compile=True)
    def step(x):
        tf.sin(x)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.tanh(w * x) * tf.tanh(w * x) * tf.sqrt(4.0))
        optimizer.apply([tape.gradient(loss, w)], [w])
        return loss

    x = tf.ones(w.shape)
    step(x), step(x), step(x)
    text, place, first = step.explain(), address(w), next(tensors.ids)
    assert (
        len(re.findall(r" Tanh\b", text)) == text.count("ReadVariableOp") == 1 and "fused(" in text
    )
    assert "Sin" not in text and "Sqrt" not in text
    step(x)
    assert next(tensors.ids) == first + 2 and address(w) == place
    assert peak_bytes(lambda: step(x)) < 2.2 * 4 * len(x)


def test_making_variables_in_every_call_is_warned_of():
    f = tf.function(lambda x: tf.Variable(2.0, name="fresh") * x)
    with pytest.warns(UserWarning, match="'fresh:0'.* in every call") as warned:
        for _ in range(8):
            assert_equal(f(X), X * 2)
    assert [each.filename for each in warned] == [__file__]


def test_setting_the_seed_is_named_and_not_the_variable_that_it_makes():
    def draw():
        tf.random.set_seed(3)
        return tf.random.normal([2])

    f = tf.function(draw)
    with pytest.warns(UserWarning, match=r"draw runs eagerly.*set_seed\(3\).*outside the function"):
        for _ in range(8):
            assert_equal(f(), draw())
    assert "It runs eagerly: it sets the global seed" in f.explain()
    assert f.experimental_get_tracing_count() == 3


def test_a_complex_constant_is_shown_whole():
    f = tf.function(lambda z: z * (1 + 2j))
    f(tf.constant([1j]))
    assert "(arg0, 1+2j)" in f.explain()


def test_a_tensor_that_python_kept_is_not_used_stale():
    class Model(tf.Module):
        @tf.function
        def __call__(self, x):
            self.last, self.fixed = x * 2, X * 2
            return self.last

    model = Model()
    first = model(X)
    assert_equal(model.last, [2, 4])
    model(X + 1)
    for use in (lambda x: x + 1, np.array, tf.reduce_sum, bool):
        with pytest.raises(TypeError, match="kept from a call of a `function`"):
            use(model.last)
    assert "no value" in repr(model.last)
    assert_equal([first, model.fixed], [[2, 4], [2, 4]])


@pytest.mark.parametrize("is_compiled", [False, True])
def test_arguments_are_not_kept_alive(is_compiled):
    f = tf.function(lambda model, v: model(X[None]) * v, jit_compile=is_compiled)
    model, v = tf.keras.layers.Dense(1), tf.Variable(2.0)
    for _ in range(3):
        f(model, v)
    references = [weakref.ref(x) for x in (model, model.kernel.handle._array, v.handle._array)]
    del model
    gc.collect()
    assert not f._entries
    del v
    assert [each() for each in references] == [None] * 3


@pytest.mark.parametrize("kind", [set, frozenset])
def test_sets_of_equal_numbers_of_other_types_share_no_recording(kind):
    f = tf.function(lambda numbers: tf.constant(list(numbers)))
    found = [f(kind([x])).dtype for x in (1, 1.0, True) * 2]
    assert found == [tf.int32, tf.float32, tf.bool] * 2
    assert f.experimental_get_tracing_count() == 3
