"""Random programs of ops, assigns, draws, branches and tapes, replayed and run eagerly."""

import io

import numpy as np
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
    "recomputed": tf.recompute_grad(lambda a, b: a * tf.nn.dropout(b * b, 0.25)),
}
pick = st.integers(0, 50)
simple = st.tuples(
    st.sampled_from([*OPS, "read", "read", "assign", "add to", "draw", "print"]), pick, pick
)
statements = st.recursive(
    simple,
    lambda inner: st.tuples(
        st.sampled_from(["if", "tape"]), pick, st.lists(inner, min_size=1, max_size=4)
    ),
    max_leaves=6,
)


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
        elif kind == "tape":
            with tf.GradientTape() as tape:
                tape.watch(a)
                execute(second, values, variables, log)
            values += tape.gradient(values[-1], [a, variable], None, "zero")
    return values[-3:]


@settings(max_examples=150)
@given(st.lists(statements, min_size=1, max_size=7), st.booleans())
def test_replays_equal_eager_calls(program, is_under_a_tape):
    def history(wrap):
        tf.random.set_seed(0)
        rng, log, seen = np.random.default_rng(0), io.StringIO(), []
        variables = [tf.Variable(rng.normal(size=(4, 4))) for _ in range(2)]
        f = wrap(lambda *inputs: execute(program, list(inputs), variables, log))
        for call in range(7):
            inputs = [tf.constant(rng.normal(size=shape)) for shape in [(4, 4), (4,), ()]]
            if is_under_a_tape and call == 4:
                with tf.GradientTape() as tape:
                    results = f(*inputs)
                seen += tape.gradient(results, variables, None, "zero")
            seen += f(*inputs)
        return log.getvalue(), seen + variables

    (printed, actual), (expected_text, expected) = history(tf.function), history(lambda f: f)
    assert printed == expected_text
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, 1e-9)
