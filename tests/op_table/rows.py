"""What a row of the op table is, and how its sample inputs are made."""

import itertools
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import eagerflow as tf
from tests.helpers import FLOATS, numpy_dtype

WIDE = ["float32", "float64"]
WITH_COMPLEX = [*FLOATS, "complex128"]
ROWS = {}
_seeds = itertools.count()


class Row(NamedTuple):
    function: Callable  # of eagerflow or TensorFlow, and tensors
    reference: Callable  # of double precision arrays
    inputs: tuple  # floats take each of `dtypes` and are differentiated; the rest stay as they are
    dtypes: list
    has_gradient: bool
    unlike_tensorflow: str  # why TensorFlow is no oracle for this row
    is_cpus_draw: bool  # a GPU draws other numbers: see tests/cuda/test_draws.py


def row(
    name,
    function,
    reference,
    *inputs,
    dtypes=FLOATS,
    has_gradient=True,
    unlike_tensorflow="",
    is_cpus_draw=False,
):
    """`function` may be None where `name` is that of a public function."""
    if function is None:
        path = operator.attrgetter(name.split()[0])

        def function(tf, *tensors):
            return path(tf)(*tensors)

    assert name not in ROWS
    inputs = tuple(np.asarray(each) for each in inputs)
    ROWS[name] = Row(
        function, reference, inputs, dtypes, has_gradient, unlike_tensorflow, is_cpus_draw
    )


def between(low, high, *shape):
    return np.random.default_rng(next(_seeds)).uniform(low, high, shape)


def real(*shape):
    """Away from 0, and from each other: on no kink, and no tie even in bfloat16 if they are few."""
    rng, size = np.random.default_rng(next(_seeds)), int(np.prod(shape))
    magnitudes = 0.3 + 1.6 * (rng.permutation(size) + rng.uniform(0.3, 0.7, size)) / max(size, 1)
    return (magnitudes * rng.choice([-1, 1], size)).reshape(shape)


def positive(*shape):
    return between(0.5, 2, *shape)


def ints(*values):
    return np.array(values, np.int32)


def arrays_of(row, dtype):
    """The inputs, rounded to `dtype`."""

    def convert(x):
        if x.dtype.kind != "f":
            return x
        twisted = x + 0.3j * np.cos(7 * x) if "complex" in dtype else x
        return np.asarray(twisted).astype(numpy_dtype(dtype))

    return [convert(x) for x in row.inputs]


def is_inexact(array):
    return array.dtype.kind in "fcV"  # V is bfloat16


def of_floats(row, arrays):
    """The row's function of its float inputs alone, and those."""

    def function(*floats):
        remaining = iter(floats)
        tensors = [next(remaining) if is_inexact(x) else tf.constant(x) for x in arrays]
        outputs = tf.nest.flatten(row.function(tf, *tensors))
        return [y for y in outputs if y.dtype.is_floating or y.dtype.is_complex]

    return function, [x for x in arrays if is_inexact(x)]
