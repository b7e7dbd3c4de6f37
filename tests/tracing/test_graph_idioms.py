import time

import numpy as np
import pytest

import eagerflow as tf


@pytest.mark.parametrize("jit_compile", [False, True])
def test_each_replay_reads_the_clock_twice(jit_compile):
    @tf.function(jit_compile=jit_compile)
    def timed(x):
        start = tf.timestamp()
        y = tf.reduce_sum(tf.sin(x))
        return y, start, tf.timestamp()

    for _ in range(4):
        before = time.time()
        _, start, end = timed(tf.ones([500]))
        assert before <= float(start) < float(end) <= time.time()


def test_an_init_scope_is_not_replayed_or_differentiated():
    count, x = tf.Variable(0.0), tf.Variable(3.0)

    @tf.function
    def f():
        with tf.GradientTape() as tape:
            with tf.init_scope():
                count.assign_add(1.0)
                frozen = x * 2
            y = frozen * x
        return tape.gradient(y, x)

    assert [float(f()) for _ in range(3)] == [6, 6, 6] and float(count) == 1


def test_grouped_writes_are_replayed_in_order():
    v = tf.Variable(1.0)

    @tf.function
    def f():
        with tf.control_dependencies([v.assign_add(1.0), lambda: v.assign(v * 2)]):
            return tf.group(v.assign_add(1.0), tf.no_op())

    assert [f() for _ in range(3)] == [None] * 3 and float(v) == 29


def test_a_value_is_static_if_no_replay_changes_it():
    seen = []
    tf.function(lambda x: seen.extend(map(tf.get_static_value, [x + 1, tf.shape(x)])))(np.ones(2))
    assert seen[0] is None and seen[1].tolist() == [2]


def test_what_stores_a_program_points_to_export():
    with pytest.raises(AttributeError, match="to_onnx"):
        tf.saved_model.save(tf.Module(), "folder")
    for name in ("export", "save"):
        with pytest.raises(tf.errors.UnimplementedError, match="to_onnx"):
            getattr(tf.keras.Sequential(), name)("folder")
