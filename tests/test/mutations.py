"""Breaks each op's derivative in turn, inside a longer function. Seeded."""

import functools
import itertools
import zlib
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

import eagerflow as tf
from eagerflow.autodiff.backward import through_composite
from eagerflow.autodiff.tape import GradientTape
from eagerflow.core.derivatives import BY_COMPOSITE, Joint
from eagerflow.core.op import OPS
from tests.helpers import wide
from tests.op_table import ROWS, derivatives
from tests.op_table.rows import arrays_of, of_floats

KINDS = ["sign", "factor", "dropped", "transposed"]


class Case(NamedTuple):
    op_name: str
    kind: str
    position: int  # of the input whose derivative is broken
    function: Callable  # of its inputs, to a scalar
    arrays: list  # float32 if the checked function is to close over them as variables

    @property
    def closes_over(self):
        return self.arrays[0].real.dtype == np.float32


def altered(gradient, kind):
    if gradient is None:
        return None
    gradient = tf.convert_to_tensor(gradient)
    if kind == "transposed":  # with the shape kept; for a vector, reversed
        swapped = tf.transpose(gradient) if gradient.ndim != 1 else gradient[::-1]
        return tf.reshape(swapped, gradient.shape)
    return gradient * {"sign": -1.0, "factor": 1.01, "dropped": 0.0}[kind]


@contextmanager
def broken(case):
    op = OPS[case.op_name]
    intact = op.derivatives
    if isinstance(intact, Joint):

        def joint(*args):
            if intact is BY_COMPOSITE:
                gradients = through_composite(op, args[0], args[1], args[2:])
            else:
                gradients = list(intact.function(*args))
            place = case.position % len(gradients)
            gradients[place] = altered(gradients[place], case.kind)
            return gradients

        op.derivatives = Joint(joint)
    else:
        op.derivatives = list(intact)
        op.derivatives[case.position] = lambda *a: altered(intact[case.position](*a), case.kind)
    try:
        yield
    finally:
        op.derivatives = intact


def longer(function):
    """Other ops before and after. They leave the inputs where the row put them."""

    def whole(*inputs):
        outputs = function(*[(x * 3.0 + tf.sin(x * 0.0)) / 3.0 for x in inputs])
        total = 0.0
        for y in map(tf.convert_to_tensor, outputs):
            y = tf.math.real(y) + tf.math.imag(y) * 0.7 if y.dtype.is_complex else y
            weights = np.cos(1 + 2.3 * np.arange(y.shape.num_elements())).reshape(y.shape)
            total += tf.reduce_sum(tf.cast(tf.asinh(y) * weights + 0.5 * y, tf.float64))
        return total + tf.cast(tf.reduce_sum(tf.math.real(inputs[0])), tf.float64)

    return whole


# No row differentiates through these, with several values.
READS = {
    "Fill": lambda v: [tf.fill([2, 2], v[0, 1])],
    "ReadVariableOp": lambda v: [v * 2.0],
    "ResourceGather": lambda v: [tf.gather(v, [2, 0, 2])],
    "ResourceStridedSlice": lambda v: [v[1:]],
}


def recorded_ops(function, arrays):
    tensors = list(map(tf.constant, arrays))
    with GradientTape() as tape:
        tape.watch(tensors)
        function(*tensors)
    tracked = tape._recorder.tracked
    return {
        (op.name, position)
        for op, inputs, _, _ in tape._recorder.records
        for position, key in enumerate(inputs)
        if key in tracked and op.derivatives and OPS.get(op.name) is op
        if (position < 2 if isinstance(op.derivatives, Joint) else op.derivatives[position])
    }


def slopes_of(function):
    """Some ops run only in a backward pass."""

    def slopes(*inputs):
        weights = [tf.cos(y) for y in derivatives.outputs_of(function, inputs)]
        return derivatives.reverse(function, len(inputs))(*inputs, *weights)

    return slopes


def keeps_its_value(case):
    """Not so if the function has a tape inside, and its value comes from that derivative."""
    intact = case.function(*map(tf.constant, case.arrays))
    with broken(case):
        return case.function(*map(tf.constant, case.arrays)) == intact


@functools.cache
def hosts():
    """For each input of each op, a function of a row that uses it, and its inputs."""
    found = {}
    for depth, dtype in itertools.product(range(3), ["float64", "complex128"]):
        for row in [row for row in ROWS.values() if dtype in row.dtypes]:
            function, arrays = of_floats(row, arrays_of(row, dtype))
            is_small = 2 <= sum(x.size for x in arrays) <= 200
            if row.has_gradient and is_small:
                for _ in range(depth):
                    function = slopes_of(function)
                for name, position in recorded_ops(function, arrays) - found.keys():
                    if keeps_its_value(Case(name, "sign", position, longer(function), arrays)):
                        found[name, position] = longer(function), arrays
    return found


def gradient_of(case):
    variables = list(map(tf.Variable, map(wide, case.arrays)))
    with GradientTape() as tape:
        total = case.function(*variables)
    return np.concatenate([wide(g).ravel() for g in tape.gradient(total, variables, None, "zero")])


def changes_the_gradient(case):
    intact = gradient_of(case)
    with broken(case):
        return not np.allclose(gradient_of(case), intact, rtol=1e-9, atol=1e-12)


def cases():
    for (op_name, position), (function, arrays) in sorted(hosts().items()):
        first = zlib.crc32(f"{op_name}{position}".encode())
        for index, kind in enumerate(KINDS):
            narrow = [x.astype(np.complex64 if x.dtype.kind == "c" else np.float32) for x in arrays]
            yield Case(op_name, kind, position, function, narrow if (first + index) % 2 else arrays)
    table = np.random.default_rng(0).normal(size=(3, 3)).astype(np.float32)
    for op_name, read in READS.items():
        for kind in KINDS:
            yield Case(
                op_name, kind, 0, lambda v, read=read: longer(lambda x: [x])(*read(v)), [table]
            )


def check(case):
    if case.closes_over:
        variables = list(map(tf.Variable, case.arrays))
        return tf.test.check_gradients(lambda: case.function(*variables))
    return tf.test.check_gradients(case.function, case.arrays)


def names_the_op(report, case):
    name = report.culprit.name.split()[0] if report.culprit else None
    return name == case.op_name or (case.op_name == "CustomGradient" and name not in {*OPS, None})


# The first six need a second device or rank, four only raise LookupError, and the rest are made of
# other ops, inside an optimizer or a replay.
NEVER_BROKEN = {
    "Copy",
    "Unfold",
    "Fold",
    "Allreduce",
    "Allgather",
    "AllreduceGradients",
    "Unique",
    "PinvTruncationGrad",
    "DotProductAttentionGrad",
    "RecurrentSequenceGrad",
    "GradientNorm",
    "fused",
}
