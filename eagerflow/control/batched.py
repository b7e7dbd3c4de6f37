"""Inside `vmap`, all examples run what any of them should, and each keeps its own results."""

from __future__ import annotations

from typing import cast

from eagerflow import dtypes, nest
from eagerflow.array import casting
from eagerflow.array.gathering import take
from eagerflow.array.selecting import where
from eagerflow.array.shaping import reshape
from eagerflow.core.conversion import as_tensor, as_tensors
from eagerflow.core.examples import BatchedValueError, Example, is_batched, of_all_examples
from eagerflow.core.interpreters import Interpreter, active
from eagerflow.core.op import AnyOp, Attrs, Effect, Inputs, Output
from eagerflow.core.tensor import Convertible, Tensor, TensorLike, ids
from eagerflow.math.reductions import argmax, reduce_any
from eagerflow.nest import Structure
from eagerflow.tensor_array import TensorArray


def as_predicate(pred: TensorLike) -> Tensor:
    """The predicate as a bool scalar."""
    tensor = as_tensor(pred)
    is_ready = tensor.dtype is dtypes.bool and not tensor.ndim
    return tensor if is_ready else reshape(casting.cast(tensor, dtypes.bool), ())


def batched_or_none(pred: TensorLike) -> Tensor | None:
    """The predicate, if it differs between examples."""
    if any(each.batches for each in active()) and isinstance(pred, Convertible):
        tensor = as_tensor(pred)
        return as_predicate(tensor) if is_batched(tensor) else None
    return None


def holds_for_any(pred: Tensor) -> bool:
    """Whether the predicate is true for at least one example."""
    return bool(reduce_any(of_all_examples(pred)))


class OnlyFor(Interpreter):
    """Runs code for all examples, though only those where `pred` holds should run it.

    The others borrow the inputs of one that should. So they neither fail nor make a NaN, which
    would reach the gradients of shared weights.
    """

    batches = True

    def __init__(self, pred: Tensor) -> None:
        self._pred, self._start = pred, next(ids)
        self._replaced: dict[int, Tensor] = {}

    def process(self, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
        if op.writes and op.effect is not Effect.DRAW:
            raise BatchedValueError(
                f"{op.name} would write a variable in a branch that only some examples of vmap or "
                "vectorized_map take."
            )
        return op.run(tuple(map(self._safe, inputs)), attrs)

    def _safe(self, x: Tensor) -> Tensor:
        choice = cast(Example, self._pred._array)
        if x._id > self._start or not is_batched(x) or x._array.owner is not choice.owner:
            return x
        if x._id not in self._replaced:
            borrowed = take(x._array.whole, argmax(casting.cast(choice.whole, dtypes.int32)), 0)
            self._replaced[x._id] = where(self._pred, x, casting.stop_gradient(borrowed))
        return self._replaced[x._id]


def for_each_example(pred: Tensor, if_true: Structure, if_false: Structure) -> Structure:
    """Gives each example `if_true` where its `pred` holds, and `if_false` elsewhere."""

    def chosen(x: Structure, y: Structure) -> Structure:
        if x is y and not isinstance(x, TensorArray):
            return x
        if isinstance(x, TensorArray):
            shape = x._stacked()._array.shape[1:] if x._can_be_stacked() else None
            return x if x is y else x._holding(where(pred, x._stacked(), y._stacked(shape)))
        are_numbers = isinstance(x, int | float) and isinstance(y, int | float)
        x, y = as_tensor([x, y]) if are_numbers else as_tensors((x, y))
        if x.shape != y.shape:
            raise ValueError(
                "Where examples take different branches, the results must be alike, not "
                f"{x._describe()} and {y._describe()}."
            )
        return where(pred, x, y)

    return nest.map_structure(chosen, if_true, if_false, check_types=False)
