"""Random programs of ops, assigns, draws, branches, loops and tapes, replayed and run eagerly."""

import contextlib
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import eagerflow as tf
from tests.helpers import assert_close

OPS = {
    "add": tf.add,
    "mul": lambda a, b: a * tf.sin(b),
    "fusable": lambda a, b: a / (1.0 + b * b) - 0.5,
    "where": lambda a, b: tf.where(a > b + 0.123, a, -b),
    "sum": lambda a, b: tf.reduce_sum(a) - b,
    "view": lambda a, b: tf.reshape(tf.transpose(a), a.shape),
    "product": lambda a, b: tf.tanh(tf.broadcast_to(a, [4, 4]) @ tf.broadcast_to(b, [4, 4])),
    "truth": lambda a, b: tf.cast(tf.cast(tf.nn.relu(a - 0.1), tf.bool) | (b > 0.2), a.dtype) * b,
    "stop": lambda a, b: tf.stop_gradient(a) + b,
    "mask": lambda a, b: (
        tf.reduce_sum(tf.boolean_mask(tf.reshape(a, [-1]), tf.reshape(a, [-1]) > 0.1)) + b
    ),
    "numpy": lambda a, b: b + float(np.sign(a.numpy().sum() + 0.123)),
    "index": lambda a, b: a * tf.broadcast_to(b, [4, 4])[tf.cast(tf.reduce_sum(a) > 0.3, tf.int32)],
    "recomputed": tf.recompute_grad(lambda a, b: a * tf.nn.dropout(b * b, 0.25)),
}
pick = st.integers(0, 50)
simple = st.tuples(
    st.sampled_from([*OPS, "read", "read", "assign", "add to", "draw", "print"]), pick, pick
)
statements = st.recursive(
    simple,
    lambda inner: st.tuples(
        st.sampled_from(["if", "tape", "tape", "cond", "cond", "while", "count", "scan"]),
        pick,
        st.lists(inner, min_size=1, max_size=4),
    ),
    max_leaves=6,
)


def with_a_body(kind, program, a, values, variables, log):
    """The state of a loop is a matrix. Its body also sees all values from before."""

    def body(state, program=program):
        results = execute(program, [*values, state], variables, log)
        return tf.sin(state * 0.5 + results[-1] + results[-2])

    start = tf.broadcast_to(a, [4, 4])
    if kind == "cond":
        branches = lambda: body(start), lambda: body(-start, program[1:])
        return [tf.cond(tf.reduce_sum(a) > 0.123, *branches)]
    if kind == "scan":
        return [tf.reduce_sum(tf.scan(lambda state, row: body(state + row), start, start), 0)]
    limit = 3 if kind == "count" else tf.reduce_sum(tf.cast(start[0] > 0.123, tf.int32))
    return [tf.while_loop(lambda i, _: i < limit, lambda i, x: (i + 1, body(x)), (0, start))[1]]


def execute(program, values, variables, log):
    for kind, first, second in program:
        a, variable = values[first % len(values)], variables[first % 2]
        b = values[~(second % len(values))] if isinstance(second, int) else None
        if kind in OPS:
            values.append(OPS[kind](a, b))
        elif kind == "read":
            values.append(variable * b)
        elif kind in ("assign", "add to"):
            write = variable.assign if kind == "assign" else variable.assign_add
            write(tf.broadcast_to(tf.cos(b), [4, 4]))
        elif kind == "draw":
            values.append(tf.random.uniform([4], dtype=tf.float64))
        elif kind == "print":
            tf.print(tf.size(a), output_stream=log)
        elif kind == "if" and tf.reduce_sum(a) > 0.123:
            execute(second, values, variables, log)
        elif kind in ("cond", "while", "count", "scan"):
            values += with_a_body(kind, second, a, values, variables, log)
        elif kind == "tape":
            with tf.GradientTape() as tape:
                tape.watch(a)
                execute(second, values, variables, log)
            values += tape.gradient(values[-1], [a, variable], None, "zero")
    return values[-3:]


@pytest.mark.filterwarnings("ignore:The function <lambda> runs eagerly")
@pytest.mark.parametrize(
    ("is_compiled", "count"), [(False, 200), pytest.param(True, 40, marks=pytest.mark.slow)]
)
def test_replays_equal_eager_calls(is_compiled, count):
    programs = st.lists(statements, min_size=1, max_size=7)
    outside = st.sampled_from([None, "tape", "tapes", "accumulator"])
    settings(max_examples=count)(given(programs, outside, st.just(is_compiled))(check))()


def differentiated(how, f, inputs, variables):
    sources = [*inputs, *variables]
    if how == "accumulator":
        with tf.autodiff.ForwardAccumulator(sources, list(map(tf.cos, sources))) as accumulator:
            results = f(*inputs)
        return accumulator.jvp(results, "zero")
    with tf.GradientTape() as outer:
        outer.watch(inputs if how == "tapes" else [])
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            results = f(*inputs)
        with contextlib.nullcontext() if how == "tapes" else outer.stop_recording():
            gradients = tape.gradient(results, sources, None, "zero")
    return gradients + outer.gradient(gradients, sources, None, "zero")


def check(program, outside, is_compiled):
    def history(wrap):
        tf.random.set_seed(0)
        rng, log, seen = np.random.default_rng(0), io.StringIO(), []
        variables = [tf.Variable(rng.normal(size=(4, 4))) for _ in range(2)]
        f = wrap(lambda *inputs: execute(program, list(inputs), variables, log))
        for call in range(7):
            inputs = [tf.constant(rng.normal(size=shape)) for shape in [(4, 4), (4,), ()]]
            if outside and call > 2:
                seen += differentiated(outside, f, inputs, variables)
            seen += f(*inputs)
        return log.getvalue(), seen + variables

    printed, actual = history(tf.function(jit_compile=is_compiled))
    expected_text, expected = history(lambda f: f)
    assert printed == expected_text
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, 1e-9)
