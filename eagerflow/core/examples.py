"""Inside `vmap`, a function sees tensors with the shape of one example, which hold no value."""

from __future__ import annotations

import math
from typing import NoReturn, Self

from eagerflow.core.callers import is_being_shown
from eagerflow.core.interpreters import Interpreter
from eagerflow.core.tensor import Tensor


class BatchedValueError(TypeError):
    """Something needed one value, where each example has its own."""


class Example:
    """Takes the place of such a tensor's array. `whole` has all examples, along its first axis."""

    __slots__ = ("dtype", "ndim", "owner", "shape", "size", "whole")

    def __init__(self, whole: Tensor, owner: Interpreter) -> None:
        self.whole, self.owner, self.dtype = whole, owner, whole._array.dtype
        self.shape = whole._array.shape[1:]
        self.ndim, self.size = len(self.shape), math.prod(self.shape)

    def refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise BatchedValueError(
            f"This {self.dtype}{list(self.shape)} has a value for each example of vmap or "
            "vectorized_map, so neither Python nor anything outside that call can use it. Return "
            "it; branch with where, cond or while_loop; or loop with map_fn."
        )

    __array__ = __bool__ = __getitem__ = __len__ = refuse
    __complex__ = __float__ = __index__ = __int__ = refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self.refuse()

    def item(self) -> Self:
        return self if is_being_shown() else self.refuse()

    def __repr__(self) -> str:
        return f"<one of {self.whole._array.shape[0]} examples>"

    def __format__(self, spec: str) -> str:
        return repr(self)


def is_batched(x: object) -> bool:
    """Whether this is a tensor that has a value for each example."""
    return isinstance(x, Tensor) and type(x._array) is Example


def of_all_examples(x: Tensor) -> Tensor:
    """The tensor with a leading axis for each `vmap` that it is batched in."""
    while is_batched(x):
        x = x._array.whole
    return x
