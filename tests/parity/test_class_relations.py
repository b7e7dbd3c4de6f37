"""`isinstance` picks the same layers, metrics and so on as in Keras."""

import inspect
import itertools
import operator

import pytest
from tensorflow import keras

import eagerflow as ef

NAMESPACES = "layers metrics losses initializers regularizers optimizers optimizers.schedules"


@pytest.mark.parametrize("namespace", NAMESPACES.split())
def test_subclasses_are_those_of_keras(namespace):
    ours, theirs = map(operator.attrgetter(namespace), (ef.keras, keras))
    names = [n for n in ours.__all__ if inspect.isclass(getattr(theirs, n, None))]

    def relations(module):
        pairs = itertools.permutations(names, 2)
        return {(a, b) for a, b in pairs if issubclass(getattr(module, a), getattr(module, b))}

    assert relations(theirs)
    assert relations(ours) == relations(theirs)
