"""What TensorFlow programs use to order and place ops in a graph, with its eager meaning."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from eagerflow import nest
from eagerflow.core.examples import may_differ
from eagerflow.core.interpreters import active, only
from eagerflow.core.placement import Placement
from eagerflow.core.tensor import Tensor
from eagerflow.interrupts import block
from eagerflow.variables.variable import Variable


def group(*inputs: nest.Structure, name: str | None = None) -> None:
    """Returns None. The ops that made the inputs have run, and a replay repeats every effect."""


def no_op(name: str | None = None) -> None:
    """Does nothing."""


@block
def control_dependencies(control_inputs: Iterable[object] | None) -> Iterator[None]:
    """Calls any functions among the inputs, and then the block. Effects always keep their order."""
    for each in control_inputs or ():
        if callable(each):
            each()
    yield


@block
def init_scope() -> Iterator[None]:
    """Hides the block's ops from tapes. In a `function` they run at recording, not in replays."""
    with only(each for each in active() if isinstance(each, Placement)):
        yield


def get_static_value(tensor: object, partial: bool = False) -> np.ndarray | object | None:
    """A tensor's NumPy value. None for a variable, or where a replay or a batch has other values.

    Anything else is returned as it is. `partial` changes nothing: a value is known whole or not.
    """
    if isinstance(tensor, Variable):
        return None
    if not isinstance(tensor, Tensor):
        return tensor
    return None if may_differ(tensor) else tensor.numpy()
