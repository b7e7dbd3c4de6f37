"""Corner cases: both frameworks give the same value and dtype, or raise the same class of error."""

import inspect
import operator
from pathlib import Path

import numpy as np
import pytest
import tensorflow

import eagerflow
from tests.helpers import assert_close, gradient

EXPRESSIONS = (Path(__file__).parent / "expressions.txt").read_text().splitlines()


def outcome(tf, expression):
    names = {"tf": tf, "np": np, "c": tf.constant, "V": tf.Variable}
    names["grad"] = lambda f, *values: gradient(f, *values, module=tf)
    try:
        return tf.nest.flatten(eval(expression, names))
    except Exception as error:
        return [type(error).__name__]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_expression(expression):
    ours, theirs = outcome(eagerflow, expression), outcome(tensorflow, expression)
    assert len(ours) == len(theirs), (ours, theirs)
    for actual, expected in zip(ours, theirs, strict=True):
        if hasattr(expected, "dtype"):
            assert str(actual.dtype) == str(expected.dtype)
            assert_close(actual, expected, 1e-5)
        else:
            assert repr(actual) == repr(expected)


# TensorFlow hides their keywords behind **kwargs.
WITH_KWARGS = {"nest.map_structure", "einsum", "linalg.einsum", "meshgrid", "print"}


def shared_functions():
    for prefix in ("", "math.", "linalg.", "nn.", "random.", "nest.", "raw_ops.", "debugging."):
        ours, theirs = (
            operator.attrgetter(prefix[:-1])(tf) if prefix else tf for tf in (eagerflow, tensorflow)
        )
        for name in ours.__all__:
            if (
                inspect.isfunction(getattr(ours, name))
                and hasattr(theirs, name)
                and "Apply" not in name
            ):
                yield prefix + name


@pytest.mark.parametrize("name", sorted(set(shared_functions()) - WITH_KWARGS))
def test_signature(name):
    def parameters(tf):
        listed = inspect.signature(operator.attrgetter(name)(tf)).parameters.values()
        return [
            (p.name, "" if p.name == "name" else repr(p.default).replace("()", "[]"))
            for p in listed
        ]

    assert parameters(eagerflow) == parameters(tensorflow)
