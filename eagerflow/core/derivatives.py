"""How an op declares its derivatives, and what those need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self, TypeAlias

from eagerflow.core.indexed_slices import IndexedSlices
from eagerflow.core.tensor import Convertible, Tensor
from eagerflow.dtypes import DType
from eagerflow.kernels import Shape

Gradient: TypeAlias = Tensor | IndexedSlices
# `derivative(gradient of the output, *kept values, *attrs)` is the gradient of one input.
Derivative: TypeAlias = Callable[..., "Gradient | PartialGradient | None"]
# `keeps(inputs, output)` picks what the derivatives need. A tape holds on to nothing else.
# The output is a tensor or a tuple of them, as the op that names the function has it.
Keeps: TypeAlias = Callable[[tuple[Tensor, ...], Any], tuple[object, ...]]


class PartialGradient(Convertible):
    """A gradient in a form that is smaller than its tensor, such as that of a slice.

    A derivative may return one. The backward pass then adds many of them in one op, where each
    would have been a whole tensor.
    """

    __slots__ = ("shape", "values")

    def __init__(self, values: Tensor, shape: Shape) -> None:
        self.values, self.shape = values, shape

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    @property
    def size(self) -> int:
        """How many elements it holds."""
        return self.values._array.size

    @classmethod
    def total(cls, terms: Sequence[Self]) -> Tensor:
        """The sum of several gradients of this class, as a whole tensor."""
        raise NotImplementedError

    def added_to(self, total: Tensor) -> Tensor | None:
        """`total + self` in the dtype of `total`, or None if it has no fast way to that."""
        return None

    def _as_tensor(self) -> Tensor:
        return self.total([self])


class Joint:
    """One function for the gradients of all inputs, where their number varies or they share work.

    `function(gradient, wanted, *kept values, *attrs)` returns a gradient or None for each input.
    `wanted` has a bool for each.
    """

    __slots__ = ("function",)

    def __init__(
        self, function: Callable[..., Sequence[Gradient | PartialGradient | None]]
    ) -> None:
        self.function = function


Derivatives: TypeAlias = Sequence[Derivative | None] | Joint


def keep_nothing(inputs: tuple[Tensor, ...], output: object) -> tuple[()]:
    return ()


def keep_inputs(inputs: tuple[Tensor, ...], output: object) -> tuple[Tensor, ...]:
    return inputs


def keep_output(inputs: tuple[Tensor, ...], output: object) -> tuple[object]:
    return (output,)


def keep_all(inputs: tuple[Tensor, ...], output: object) -> tuple[object, ...]:
    return *inputs, output


def keep_shape(inputs: tuple[Tensor, ...], output: object) -> tuple[Shape]:
    return (inputs[0]._array.shape,)


def keep_indices(inputs: tuple[Tensor, ...], output: object) -> tuple[Shape, Tensor]:
    """The shape of the first input, and the second input."""
    return inputs[0]._array.shape, inputs[1]


def passthrough(gradient: Gradient, *attrs: object) -> Gradient:
    """The derivative of an input that reaches the output unchanged."""
    return gradient


def not_implemented(what: str) -> Callable[..., NoReturn]:
    """A derivative that raises `LookupError`, for one that exists but is not implemented."""

    def refuse(*args: object) -> NoReturn:
        raise LookupError(f"The gradient of {what} is not implemented.")

    return refuse


# The derivatives of an op that declares a composite and none of its own. The backward pass
# recognises this object, and differentiates the composite.
BY_COMPOSITE = Joint(not_implemented("a composite op"))
