"""The stack of interpreters, through ones that are written here."""

import contextlib
import itertools
from collections import Counter

import numpy as np
import pytest

import eagerflow as tf
from eagerflow.core.interpreters import Interpreter, Recorder, active
from eagerflow.core.op import outputs_of
from tests.helpers import assert_close, assert_equal, gradient, in_threads


class OpCounter(Interpreter):
    """Counts the ops that reach it, and the elements that they make."""

    def __init__(self):
        self.ops, self.elements = Counter(), 0

    def process(self, op, inputs, attrs):
        output = op.run(inputs, attrs)
        self.ops[op.name] += 1
        self.elements += sum(y.shape.num_elements() for y in outputs_of(output))
        return output


class Names(Recorder):
    def __init__(self):
        self.names = []

    def record(self, op, inputs, output, attrs):
        self.names.append(op.name)


class Doubling(Interpreter):
    """Doubles what each sine gives."""

    def process(self, op, inputs, attrs):
        output = op.run(inputs, attrs)
        return output * 2.0 if op.name == "Sin" else output


def test_an_op_counter_sees_a_whole_training_step():
    w, optimizer = tf.Variable([1.0, 2.0, 3.0]), tf.optimizers.SGD(1.0)
    optimizer.build([w])
    with OpCounter() as counter:
        with tf.GradientTape() as tape:
            y = tf.sin(w)
        assert (counter.ops, counter.elements) == ({"ReadVariableOp": 1, "Sin": 1}, 6)
        optimizer.apply([tape.gradient(y, w)], [w])
    assert counter.ops["Cos"] == 1 and any("Apply" in name for name in counter.ops)
    assert_close(w, [1, 2, 3] - np.cos([1, 2, 3]))
    assert active() == ()


def test_an_op_counter_sees_the_ops_of_a_function_that_could_replay():
    compiled, x = tf.function(lambda x: tf.sin(x) * x), tf.constant(1.0)
    compiled(x)
    with OpCounter() as counter:
        assert_close(compiled(x), np.sin(1))
    assert counter.ops == {"Sin": 1, "Mul": 1}


def test_the_ops_that_one_runs_reach_only_those_below_it():
    with OpCounter() as below, Doubling(), OpCounter() as above:
        assert_close(tf.sin(1.0), 2 * np.sin(1))
    assert (above.ops, below.ops) == ({"Sin": 1}, {"Sin": 1, "Mul": 1})


def test_a_tape_differentiates_the_ops_that_reach_it():
    def doubled_sine(x):
        with Doubling():
            return tf.sin(x)

    assert_close(gradient(doubled_sine, 1.0), 2 * np.cos(1))
    with Doubling():
        assert_close(gradient(tf.sin, 1.0), np.cos(1))


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_a_recorder_sees_tangents_whenever_it_was_entered(order):
    x, names, tape = tf.constant(1.0), Names(), tf.GradientTape()
    accumulator = tf.autodiff.ForwardAccumulator(x, 1.0)
    with contextlib.ExitStack() as stack:
        for position in order:
            stack.enter_context((names, tape, accumulator, OpCounter())[position])
        tape.watch(x)
        tangent = accumulator.jvp(tf.sin(x))
    assert names.names == ["Sin", "Cos", "Mul"]
    assert_close(tape.gradient(tangent, x), -np.sin(1))


def test_the_flat_loop_records_what_passing_ops_down_does():
    def heard(other):
        with Names() as outer, other, Names() as inner:
            gradient(lambda x: tf.split(x * x, 2)[0], [1.0, 2.0])
        return outer.names, inner.names

    flat = heard(contextlib.nullcontext())
    assert flat == heard(Interpreter()) and flat[0] == flat[1] != []


def test_they_may_leave_in_any_order():
    first, second = OpCounter().__enter__(), OpCounter().__enter__()
    first.__exit__()
    tf.sin(1.0)
    second.__exit__()
    assert (first.ops, second.ops, active()) == ({}, {"Sin": 1}, ())


def test_one_may_be_entered_twice():
    with OpCounter() as counter:
        with counter:
            tf.sin(1.0)
        tf.cos(1.0)
    assert counter.ops == {"Sin": 2, "Cos": 1}


def test_an_error_leaves_the_stack_as_it_was():
    with OpCounter() as counter, Doubling() as doubling:
        with pytest.raises(tf.errors.InvalidArgumentError):
            tf.add([1, 2], [1, 2, 3])
        assert active() == (counter, doubling)


def test_each_thread_has_its_own():
    with Doubling():
        assert_equal(in_threads(lambda: tf.sin(1.0))[0] * 2, tf.sin(1.0))
