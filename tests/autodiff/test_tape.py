import gc
import sys
import tracemalloc
import weakref

import numpy as np
import pytest

import eagerflow as tf
from tests.helpers import (
    address,
    assert_close,
    assert_equal,
    gradient,
    in_threads,
    listening,
    peak_bytes,
)


def names(tape):
    return [operation.name for operation in tape.operations()]


def test_every_use_reads_and_the_gradients_add_up():
    w = tf.Variable([3.0])
    with tf.GradientTape() as tape:
        y = w * w + tf.exp(0.0)
    assert_equal(tape.gradient(y, w), [6])
    first, second, product, _ = tape.operations()
    assert names(tape) == ["ReadVariableOp", "ReadVariableOp", "Mul", "AddV2"]
    assert first.inputs == second.inputs and product.inputs == first.outputs + second.outputs
    assert product.output_shapes == ((1,),)


def test_what_is_watched():
    a, b, frozen, x = tf.Variable(2.0), tf.Variable(3.0), tf.Variable(5.0, False), tf.constant(7.0)
    with tf.GradientTape() as automatic, tf.GradientTape(watch_accessed_variables=False) as manual:
        manual.watch({"some": [frozen, x], "more": b})
        y = b * a * frozen * x
    assert [v.ref() for v in automatic.watched_variables()] == [a.ref(), b.ref()]
    assert [v.ref() for v in manual.watched_variables()] == [b.ref(), frozen.ref()]
    assert automatic.gradient(y, [a, b, frozen, x]) == [105, 70, None, None]
    assert manual.gradient(y, [a, b, frozen, x]) == [None, 70, 42, 30]


def test_a_raw_read_passes_its_gradient_to_the_handle():
    w = tf.Variable(3.0)
    with tf.GradientTape() as tape:
        tape.watch(w)
        y = tf.raw_ops.ReadVariableOp(resource=w.handle, dtype=tf.float32) ** 2
    assert tape.gradient(y, [w, w.handle]) == [6, 6]


def test_structures_weights_and_unconnected_sources():
    w, unused = tf.Variable([1.0, 2.0]), tf.Variable(tf.ones([2, 2], tf.float64))
    with tf.GradientTape(persistent=True) as tape:
        y = w * 3
        z = y * y
    found = tape.gradient(
        {"y": y, "z": z}, {"w": w, "rest": (y, unused)}, {"y": np.array([10, 20]), "z": None}
    )
    assert_equal(found["rest"][0], [16, 32])
    assert_equal(found["w"], [48, 96])
    assert found["rest"][1] is None
    zero = tape.gradient(z, unused, unconnected_gradients=tf.UnconnectedGradients.ZERO)
    assert zero.dtype == tf.float64 and zero.numpy().tolist() == [[0, 0], [0, 0]]
    assert_equal(tape.gradient([y, y], w), [6, 6])
    assert_equal(tape.gradient(w, w), [1, 1])
    for bad in ([1.0], 1.0, tf.ones([2], tf.float64), [tf.ones([2])] * 2):
        with pytest.raises(ValueError):
            tape.gradient(y, w, bad)


def test_misuse():
    w, tape = tf.Variable(1.0), tf.GradientTape()
    with pytest.raises(RuntimeError, match="recorded nothing"):
        tape.gradient(w, w)
    with tape:
        y = w * 2
        with pytest.raises(ValueError, match="already"), tape:
            pass
        with pytest.raises(ValueError, match="tensors and variables"):
            tape.watch(1.0)
        with pytest.warns(UserWarning, match="int32"):
            tape.watch(tf.constant(1))
    with pytest.raises(TypeError, match="source"):
        tape.gradient(y, [w, None])
    with pytest.raises(ValueError, match="sometimes"):
        tape.gradient(y, w, unconnected_gradients="sometimes")
    assert tape.gradient(y, w) == 2
    with pytest.raises(RuntimeError, match="persistent=True"):
        tape.gradient(y, w)


def test_stop_recording_and_reset():
    w = tf.Variable(3.0)
    with tf.GradientTape() as outer, tf.GradientTape() as tape:
        forgotten = w * 100
        tape.reset()
        with tape.stop_recording():
            constant = w * w
        y = constant * w + forgotten
    assert (tape.gradient(y, w), outer.gradient(y, w)) == (9, 127)


def test_nested_tapes_to_any_order():
    def derivative(f):
        return lambda x: gradient(f, x)

    f = tf.sin
    for order in range(1, 7):
        f = derivative(f)
        assert_close(f(np.float64(0.3)), np.sin(0.3 + order * np.pi / 2), 1e-12)


def test_one_persistent_tape_records_its_own_gradients():
    x = tf.Variable(2.0)
    with tf.GradientTape(persistent=True) as tape:
        slope = tape.gradient(x * x * x, x)
    assert (slope, tape.gradient(slope, x)) == (12, 12)


def test_an_inner_gradient_does_not_confuse_the_outer_one():
    assert gradient(lambda x: x * gradient(lambda y: x + y, x + 0), 1.0) == 1


def test_gather_gives_indexed_slices_until_a_dense_gradient_joins():
    table = tf.Variable(tf.ones([4, 2]))
    with tf.GradientTape(persistent=True) as tape:
        rows = tf.gather(table, [[3, 0]]), table.sparse_read(tf.constant([3], tf.int64)) * 2
        whole = table * 10
    sparse = tape.gradient(rows, table)
    assert sorted(sparse.indices.numpy()) == [0, 3, 3] and sparse.dense_shape.numpy().tolist() == [
        4,
        2,
    ]
    assert_equal(sparse, [[1, 1], [0, 0], [0, 0], [3, 3]])
    assert_equal(tape.gradient([rows, whole], table).numpy()[:, 0], [11, 10, 10, 13])


def test_second_derivatives_through_partial_reads():
    table = tf.Variable([1.0, 2.0, 3.0])
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            y = [tf.gather(table, [2, 2]) ** 3, table[0] ** 2, tf.gather(table[None], [1], axis=1)]
        slope = inner.gradient(y, table)
    assert_equal(slope, [2, 1, 54])
    assert_equal(outer.gradient(slope, table), [2, 0, 36])


def test_each_thread_has_its_own_tapes():
    w = tf.Variable(2.0)

    def slopes(k):
        return {float(gradient(lambda x: x * w * k, 1.0)) for _ in range(200)}

    with tf.GradientTape() as tape:
        assert in_threads(lambda: slopes(1), lambda: slopes(5)) == [{2}, {10}]
    assert names(tape) == []


def test_no_gradient_is_computed_that_was_not_asked_for():
    a, b, x = (tf.Variable(tf.ones([2, 2])) for _ in range(3))
    with tf.GradientTape() as tape:
        y = tf.sin(x) @ a @ b
        tf.exp(a)
    with listening() as heard:
        tape.gradient(y, b)
    assert heard.names == ["MatMul"]


def test_a_missing_derivative_is_an_error_only_if_it_is_needed():
    x, w = tf.Variable([1.0, 1.0]), tf.Variable(2.0)
    with tf.GradientTape(persistent=True) as tape:
        y = tf.unique(x).y * w
    assert tape.gradient(y, w) == 1
    with pytest.raises(LookupError, match="Unique"):
        tape.gradient(y, x)


def test_a_tape_keeps_only_what_derivatives_need_and_then_nothing():
    w = tf.Variable([1.0])
    with tf.GradientTape() as tape:
        shifted = w + 1
        activated = tf.tanh(shifted)
        dead_end = tf.exp(w)
        y = activated + 1
    refs = [weakref.ref(each._array) for each in (shifted, activated, dead_end)]
    del shifted, activated, dead_end
    assert [ref() is not None for ref in refs] == [False, True, True]
    tape.gradient(y, w)
    assert [ref() for ref in refs] == [None] * 3


def test_backward_frees_values_as_it_passes_them():
    size, depth = 400_000, 20
    weights = [tf.Variable(tf.ones([size // 4])) for _ in range(depth)]

    def step():
        with tf.GradientTape() as tape:
            y = tf.zeros([size // 4])
            for w in weights:
                y = tf.tanh(y + w)
        return tape.gradient(y, weights)

    step()
    assert (
        peak_bytes(step) < (depth + 5) * size
    )  # activations and gradients together are twice that


def training_step(weights, optimizer, x):
    with tf.GradientTape() as tape:
        logits = tf.nn.relu(x @ weights[0] + weights[1]) @ weights[2]
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits([0, 1, 2], logits))
    grads = tape.gradient(loss, weights)
    optimizer.apply_gradients(zip(grads, weights, strict=True))
    return tape, loss, grads


@pytest.fixture
def model():
    weights = [tf.Variable(tf.random.normal(shape, seed=1)) for shape in ([4, 8], [8], [8, 3])]
    arguments = weights, tf.optimizers.Adam(), tf.random.normal([3, 4], seed=2)
    training_step(*arguments)
    return arguments


def test_the_usual_loop_copies_no_weights(model):
    variables = [*model[0], *model[1].variables]
    buffers = [weakref.ref(variable.handle._array.buffer) for variable in variables]
    still_bound = [training_step(*model) for _ in range(3)]
    assert [buffer().ctypes.data for buffer in buffers] == list(map(address, variables))
    assert still_bound[-1][1] < still_bound[0][1]


def test_memory_is_flat_without_the_cycle_collector(model):
    gc.disable()
    tracemalloc.start()
    try:
        used = []
        for steps in (2000, 10_000):  # the first fill Python's free lists
            for _ in range(steps):
                training_step(*model)
            used.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
        gc.enable()
    assert used[1] - used[0] < 10_000  # a byte a step


def test_a_chain_of_a_million_ops():
    def chain(x):
        y = x
        for _ in range(1_000_000):
            y = y + x
        return y * 0.1

    assert_close(gradient(chain, 1.0), 100_000.1, 1e-5)


def test_python_calls_per_op_stay_few():
    x, w = tf.ones([16]), tf.Variable(tf.ones([16]))

    def count_calls(length):
        events = []
        sys.setprofile(lambda frame, event, arg: events.append(event))
        try:
            with tf.GradientTape() as tape:
                y = x
                for _ in range(length):
                    y = tf.tanh(y * w)
            tape.gradient(y, w)
        finally:
            sys.setprofile(None)
        return events.count("call")

    count_calls(1)
    assert (
        count_calls(110) - count_calls(10)
    ) / 100 <= 28  # for a read, two ops and their gradients


@pytest.mark.parametrize(
    ("function", "values", "expected"),
    [
        (tf.maximum, [1.0, 1.0], [1, 0]),
        (tf.minimum, [1.0, 1.0], [1, 0]),
        (tf.nn.relu, [0.0], 0),
        (tf.abs, [0.0], 0),
        (tf.reduce_max, [[2.0, 1.0, 2.0]], [0.5, 0, 0.5]),
        (lambda x: tf.clip_by_value(x, 1, 2), [[0.0, 1, 2, 3]], [0, 1, 1, 0]),
        (lambda x: x**0, [0.0], 0),
        (tf.pow, [0.0, 2.0], [0, 0]),
        (lambda x: tf.nn.sigmoid_cross_entropy_with_logits(0.25, x), [0.0], 0.25),
        (
            lambda x: tf.nn.sparse_softmax_cross_entropy_with_logits([1], x),
            [[[1e4, -1e4]]],
            [[1, -1]],
        ),
        (lambda x: tf.nn.softmax_cross_entropy_with_logits([0, 1], x), [[1e4, -1e4]], [1, -1]),
        (lambda x: tf.clip_by_norm(x, 1), [[0.0, 0.0]], [1, 1]),
        (tf.sigmoid, [[-1e4, 1e4]], [0, 0]),
    ],
)
def test_ties_kinks_and_extremes(function, values, expected):
    assert_equal(tf.convert_to_tensor(gradient(function, *values)), expected)


def test_what_links_tensors_and_what_does_not():
    w = tf.Variable([1.0], shape=[None])
    with tf.GradientTape(persistent=True) as tape:
        detached, x = tf.constant(w) * w, w * 1
        joined = tf.concat([x], 0)
        both = joined + x
        longer = w.assign([1.0, 2.0]) * 1
    assert (tape.gradient(detached, w), tape.gradient(both, joined)) == (1, 1)
    with pytest.raises(tf.errors.InvalidArgumentError, match="same shape"):
        tape.gradient([x, longer], w)
