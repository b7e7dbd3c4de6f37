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


def module_tree(tf):
    class Node(tf.Module):
        def __init__(self, name, *children):
            super().__init__(name)
            self.children = list(children)
            self.grow()

        @tf.Module.with_name_scope
        def grow(self):
            self.weight = tf.Variable(1.0, name="weight")
            self.count = tf.Variable(0, trainable=False, name="count")

    shared = Node("shared")
    root = Node("root", Node("left", Node("deep", shared)), Node("right", shared, Node("leaf")))
    lists = root.submodules, root.variables, root.trainable_variables, root.non_trainable_variables
    return [[each.name for each in listed] for listed in lists]


def test_the_names_and_order_in_a_tree_of_modules():
    assert module_tree(eagerflow) == module_tree(tensorflow)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tf", [eagerflow, tensorflow], ids=["eagerflow", "tensorflow"])
def test_a_nontrivial_match(tf, tmp_path):
    path = tf.train.Checkpoint(a=tf.Variable(1.0), b=tf.Variable(2.0)).write(str(tmp_path / "c"))
    tf.train.Checkpoint(a=tf.Variable(0.0)).read(path).expect_partial().assert_nontrivial_match()
    with pytest.raises(AssertionError):
        tf.train.Checkpoint().read(path).expect_partial().assert_nontrivial_match()


# TensorFlow hides their keywords behind **kwargs.
WITH_KWARGS = {"nest.map_structure", "einsum", "linalg.einsum", "meshgrid", "print", "group"}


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
