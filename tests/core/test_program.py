"""A recorded program runs again, under any interpreter."""

import dataclasses

import numpy as np
import pytest

import eagerflow as tf
from eagerflow.core.op import Op
from eagerflow.core.program import ProgramRecorder, attr_key
from tests.core.test_interpreters import OpCounter
from tests.helpers import assert_close, assert_equal, gradient


def recorded(function, *examples):
    with ProgramRecorder() as recorder:
        result = function(*[recorder.argument(tf.constant(each)) for each in examples])
    return recorder.program(tf.nest.flatten(result))


def repeat(x, body, times):
    for _ in range(times):
        (x,) = body.run(x)
    return x


REPEAT = Op("Repeat", None, (), attrs=("body", "times"), composite=repeat, is_builtin=False)


def test_under_tapes_accumulators_and_the_checker():
    w = tf.Variable(2.0)
    program = recorded(lambda x: tf.sin(w * x), 0.0)
    w.assign(3.0)
    x = tf.constant(0.5)
    with tf.GradientTape() as tape, tf.autodiff.ForwardAccumulator(x, 1.0) as accumulator:
        (y,) = program.run(x)
    assert_close(y, np.sin(1.5))
    assert_close(tape.gradient(y, w), 0.5 * np.cos(1.5))
    assert_close(accumulator.jvp(y), 3 * np.cos(1.5))
    assert tf.test.check_gradients(program.run, [x], order=2).verdict == "correct"


def test_a_recorded_training_step_trains():
    def trained(run_with):
        w, optimizer = tf.Variable([1.0, 2.0]), tf.optimizers.Adam(0.1)
        optimizer.build([w])

        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.nn.dropout(w * x, 0.5) ** 2)
            optimizer.apply([tape.gradient(loss, w)], [w])
            return loss

        tf.random.set_seed(1)
        tf.random.uniform([])  # this makes the stream, which a program would make anew each time
        run = run_with(step)
        for value in range(5):
            run(tf.constant(float(value)))
        tf.random.set_seed(None)
        return w

    eagerly = trained(lambda step: (step(tf.constant(1.0)), step)[1])
    assert_equal(trained(lambda step: recorded(step, 1.0).run), eagerly)
    assert not np.allclose(eagerly, [1, 2])


def test_an_op_may_hold_a_program():
    body = recorded(lambda x: x * x, 0.0)
    program = recorded(lambda x: REPEAT.run((x + 1.0,), (body, 2)), 0.0)
    x = tf.constant(1.0)
    assert_equal(gradient(lambda x: program.run(x)[0], x), 4 * 2**3)
    assert tf.test.check_gradients(program.run, [x], order=2).verdict == "correct"
    compiled = tf.function(program.run)
    assert_equal([compiled(x)[0], compiled(x + 1)[0]], [2**4, 3**4])
    assert "replayed 1 times" in compiled.explain() and "Repeat(" in compiled.explain()
    with OpCounter() as counter:
        REPEAT.run((tf.constant(2.0),), (body, 3))
    assert counter.ops == {"Repeat": 1}


def test_it_prints_with_named_attrs_and_inner_programs():
    w, body = tf.Variable([1.0, 2.0], name="w"), recorded(lambda x: x * x, 0.0)
    assert str(recorded(lambda x: tf.reduce_sum(x * w + 0.5), 0.0)).splitlines() == [
        "v0: float32[2] = ReadVariableOp('w:0')",
        "v1: float32[2] = Mul(arg0, v0)",
        "v2: float32[2] = AddV2(v1, 0.5)",
        "v3: float32[] = Sum(v2, axes=(0,), keepdims=False)",
        "return v3",
    ]
    assert str(recorded(lambda x: REPEAT.run((x,), (body, 2)), 0.0)).splitlines() == [
        "v0: float32[] = Repeat(arg0, times=2)",
        "  body:",
        "    v_0: float32[] = Mul(arg0, arg0)",
        "    return v_0",
        "return v0",
    ]


def test_other_shapes_and_dtypes_are_refused():
    program = recorded(tf.sin, [1.0, 2.0])
    for wrong in ([1.0], np.ones(2)):
        with pytest.raises(ValueError, match=r"A program for \(float32\[2\]\) got"):
            program.run(tf.constant(wrong))


def test_a_custom_gradient_does_not_use_the_values_of_the_recorded_call():
    square = tf.custom_gradient(lambda x: (x * x, lambda g: 2 * g * x))
    program = recorded(square, 1.0)
    assert_equal(program.run(tf.constant(3.0))[0], 9)
    with pytest.raises(LookupError, match="in a recorded program"):
        gradient(lambda x: program.run(x)[0], 3.0)


def test_attrs_are_compared_by_value():
    first, second = np.zeros(2000), np.zeros(2000)
    assert attr_key((first, [1, np.nan])) == attr_key((second, [1, np.nan]))
    second[1000] = 1
    different = [first, second, first.reshape(2, -1), first.astype(np.int64), 0, 0.0, -0.0, False]
    different += [(0,), [0], slice(0, 1), slice(0, 1.0), {"a": 1}, {"a": True}, None]
    settings = dataclasses.make_dataclass("Settings", ["scale"], frozen=True)
    assert attr_key(settings(1.0)) == attr_key(settings(1.0))
    different += [settings(0.0), settings(-0.0), *[np.ma.array([1, 2], mask=m) for m in np.eye(2)]]
    assert len(set(map(attr_key, different))) == len(different)
