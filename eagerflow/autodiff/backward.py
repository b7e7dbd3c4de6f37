"""The backward pass: one loop over a tape's records, from last to first."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from eagerflow.array.casting import conj
from eagerflow.autodiff.sums import GradientSum
from eagerflow.core.indexed_slices import IndexedSlices
from eagerflow.core.op import Joint, Op, passthrough
from eagerflow.core.tensor import Tensor
from eagerflow.math.reductions import unbroadcast

Shape = tuple[int, ...]
# The op, its inputs' ids, and its output's id and shape (tuples, unless it has just one).
Record = tuple[Op, tuple[int, ...], Any, Any]


def depending_on(
    sources: Iterable[int], records: list[Record], tracked: dict[int, Any]
) -> set[int]:
    """The ids of the tensors whose gradients could reach one of the sources."""
    needed = {source for source in sources if source in tracked}
    for op, input_ids, output_id, _ in records:
        if not needed.isdisjoint(input_ids) and op.derivatives:
            if output_id in tracked:
                needed.add(output_id)
            elif type(output_id) is tuple:
                needed.update([each for each in output_id if each in tracked])
    return needed


def backward(
    records: list[Record],
    kept: Iterator[tuple[Any, ...]],
    tracked: dict[int, Any],
    needed: set[int],
    seeds: list[tuple[int, Tensor | IndexedSlices]],
    sources: set[int],
) -> dict[int, Tensor | IndexedSlices]:
    """The gradient for each source that has one.

    Args:
        records: In the order in which the ops ran, so each comes after those that it depends on.
        kept: What each record kept for its derivatives, followed by its attrs, from last to first.
        tracked: The shape of each tensor that the tape follows.
        needed: From `depending_on`. No other gradient is computed.
        seeds: The id and the gradient of each target.
        sources: The ids whose gradients to return.
    """
    pending: dict[int, Any] = {}
    results: dict[int, Tensor | IndexedSlices] = {}

    def collect(tensor_id: int, gradient: Any) -> None:
        earlier = pending[tensor_id]
        if type(earlier) is not GradientSum:
            earlier = pending[tensor_id] = GradientSum(earlier)
        earlier.add(gradient)

    def finish(tensor_id: int, sparse_is_fine: bool) -> Any:
        gradient = pending.pop(tensor_id, None)
        if gradient is None:
            return None
        if type(gradient) is GradientSum:
            gradient = gradient.total()
        if tensor_id in sources:
            results[tensor_id] = gradient
        return gradient if sparse_is_fine else gradient._as_tensor()

    for target_id, seed in seeds:
        if target_id in pending:
            collect(target_id, seed)
        else:
            pending[target_id] = seed

    for (op, input_ids, output_id, _), args in zip(reversed(records), kept, strict=True):
        g: Any = pending.get(output_id)
        if type(g) is Tensor and output_id not in sources:
            del pending[output_id]
        elif g is not None and not needed.isdisjoint(input_ids):
            g = finish(output_id, op.derivatives == [passthrough] and not op.broadcasts)
        elif type(output_id) is tuple and not pending.keys().isdisjoint(output_id):
            g = tuple([finish(each, False) for each in output_id])
        else:
            continue

        derivatives = op.derivatives
        if type(derivatives) is Joint or (op.holomorphic and g._kind.dtype.is_complex):
            gradients = all_gradients(op, g, [each in needed for each in input_ids], args)
            derivatives = [None if each is None else _constant(each) for each in gradients]
        for derivative, input_id in zip(derivatives, input_ids):  # noqa: B905 - there may be none
            if input_id in needed and derivative is not None:
                gradient = g if derivative is passthrough else derivative(g, *args)
                if op.broadcasts and gradient._array.shape != tracked[input_id]:
                    gradient = unbroadcast(gradient, tracked[input_id])
                if input_id in pending:
                    collect(input_id, gradient)
                else:
                    pending[input_id] = gradient

    for source in sources:
        finish(source, True)
    return results


def _constant(gradient: Any) -> Any:
    return lambda *args: gradient


def all_gradients(op: Op, g: Any, wanted: list[bool], args: tuple[Any, ...]) -> list[Any]:
    """The gradient for each wanted input of an op, before broadcasting is undone."""
    if not any(wanted):
        return []
    # TensorFlow's convention for complex numbers is g * conj(f'), which is conj(conj(g) * f').
    conjugate = op.holomorphic and g._kind.dtype.is_complex
    g = conj(g) if conjugate else g
    if type(op.derivatives) is Joint:
        gradients = op.derivatives.function(g, wanted, *args)
    else:
        gradients = [
            derivative(g, *args) if needed and derivative is not None else None
            for derivative, needed in zip(op.derivatives, wanted, strict=False)
        ]
    return [conj(each) if conjugate and each is not None else each for each in gradients]
