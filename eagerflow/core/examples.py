"""Inside `vmap`, a function sees tensors with the shape of one example, which hold no value."""

from __future__ import annotations

from typing import NoReturn

from eagerflow.core.interpreters import Interpreter, is_varying
from eagerflow.core.no_value import NoValue
from eagerflow.core.tensor import Tensor

_ONE_FOR_EACH = (
    "has a value for each example of vmap or vectorized_map, so neither Python nor anything "
    "outside that call can use it. Return it; branch with where, cond or while_loop; or loop with "
    "map_fn."
)


class BatchedValueError(TypeError):
    """Something needed one value, where each example has its own."""


class Example(NoValue):
    """Takes the place of such a tensor's array. `whole` has all examples, along its first axis."""

    __slots__ = ("owner", "whole")

    def __init__(self, whole: Tensor, owner: Interpreter) -> None:
        super().__init__(whole._array.shape[1:], whole._array.dtype, _ONE_FOR_EACH)
        self.whole, self.owner = whole, owner

    def refuse(self) -> NoReturn:
        raise BatchedValueError(f"This {self.dtype}{list(self.shape)} {self.reason}")

    def __repr__(self) -> str:
        return f"<one of {self.whole._array.shape[0]} examples>"


def is_batched(x: object) -> bool:
    """Whether this is a tensor that has a value for each example."""
    return isinstance(x, Tensor) and type(x._array) is Example


def may_differ(x: Tensor) -> bool:
    """Whether a replay, or another example of `vmap`, may have another value in its place."""
    return is_batched(x) or is_varying(x)


def of_all_examples(x: Tensor) -> Tensor:
    """The tensor with a leading axis for each `vmap` that it is batched in."""
    while is_batched(x):
        x = x._array.whole
    return x
