"""The backward pass: one loop over a tape's records, from last to first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from eagerflow.array.casting import conj
from eagerflow.autodiff.sums import GradientSum
from eagerflow.core.indexed_slices import IndexedSlices
from eagerflow.core.op import Derivative, Joint, Op, passthrough
from eagerflow.core.tensor import Tensor
from eagerflow.kernels import Shape
from eagerflow.math.reductions import unbroadcast

# The op, its inputs' ids, and its output's id and shape (tuples, unless it has just one).
Record = tuple[Op, tuple[int, ...], Any, Any]
Gradient = Tensor | IndexedSlices


def backward(
    records: list[Record],
    kept: list[tuple[Any, ...]],
    tracked: dict[int, Shape],
    watched: set[int],
    seeds: list[tuple[int, Gradient]],
    sources: set[int],
) -> dict[int, Gradient]:
    """The gradient for each source that has one.

    Args:
        records: In the order in which the ops ran, so each comes after those that it depends on.
        kept: For each record, what its derivatives need, then its attrs. This list is emptied
            along the way, so that each value is freed as soon as it has been used.
        tracked: The shape of each tensor that the tape follows.
        watched: The ids from which all of those stem.
        seeds: The id and the gradient of each target.
        sources: The ids whose gradients to return.
    """
    # No other gradient is computed.
    needed = set(tracked) if watched <= sources else depending_on(sources, records, tracked)
    pending: dict[int, Any] = {}
    results: dict[int, Gradient] = {}
    for target_id, seed in seeds:
        pending[target_id] = _plus(pending[target_id], seed) if target_id in pending else seed

    for op, input_ids, output_id, _ in reversed(records):
        args = kept.pop()
        g = pending.pop(output_id, None)
        if g is None:
            if type(output_id) is not tuple or pending.keys().isdisjoint(output_id):
                continue
            g = tuple(
                [_settle(pending.pop(each, None), each, sources, results) for each in output_id]
            )
            if needed.isdisjoint(input_ids):
                continue
            g = tuple([each if each is None else each._as_tensor() for each in g])
        elif type(g) is not Tensor or output_id in sources:
            g = _settle(g, output_id, sources, results)
            if needed.isdisjoint(input_ids):
                continue
            if op.broadcasts or op.derivatives != [passthrough]:
                g = g._as_tensor()

        derivatives = op.derivatives
        if type(derivatives) is Joint or (op.holomorphic and g._kind.dtype.is_complex):
            derivatives = _precomputed(op, g, [each in needed for each in input_ids], args)
        position = -1  # `enumerate` or `zip` here shows in the profile of small ops
        for derivative in derivatives:
            position += 1
            input_id = input_ids[position]
            if input_id in needed and derivative is not None:
                if derivative is passthrough:
                    gradient = g
                elif len(args) == 2:  # `*args` would take the call out of Python's fast path
                    gradient = derivative(g, args[0], args[1])
                elif len(args) == 1:
                    gradient = derivative(g, args[0])
                else:
                    gradient = derivative(g, *args)
                if op.broadcasts and gradient._array.shape != tracked[input_id]:
                    gradient = unbroadcast(gradient, tracked[input_id])
                if input_id not in pending:
                    pending[input_id] = gradient
                elif type(earlier := pending[input_id]) is GradientSum:
                    earlier.add(gradient)
                else:
                    pending[input_id] = _plus(earlier, gradient)

    for source in sources.intersection(pending):
        g = pending[source]
        results[source] = g.total() if type(g) is GradientSum else g
    return results


def depending_on(sources: set[int], records: list[Record], tracked: dict[int, Shape]) -> set[int]:
    """The ids of the tensors whose gradients could reach one of the sources."""
    needed = tracked.keys() & sources
    for op, input_ids, output_id, _ in records:
        if not needed.isdisjoint(input_ids) and op.derivatives:
            if output_id in tracked:
                needed.add(output_id)
            elif type(output_id) is tuple:
                needed.update(tracked.keys() & output_id)
    return needed


def leading_to(
    target: int, records: list[Record], kept: list[Any]
) -> tuple[list[Record], list[Any]]:
    """Only the records that `target` depends on, with their values: for many passes from it."""
    reached, positions = {target}, []
    for position in reversed(range(len(records))):
        _, input_ids, output_id, _ = records[position]
        if not reached.isdisjoint(output_id if type(output_id) is tuple else (output_id,)):
            reached.update(input_ids)
            positions.append(position)
    return [records[i] for i in positions[::-1]], [kept[i] for i in positions[::-1]]


def _plus(earlier: Any, gradient: Gradient) -> GradientSum:
    total = earlier if type(earlier) is GradientSum else GradientSum(earlier)
    total.add(gradient)
    return total


def _settle(gradient: Any, tensor_id: int, sources: set[int], results: dict[int, Gradient]) -> Any:
    """The complete gradient of a tensor, which is also a result if that is a source."""
    if type(gradient) is GradientSum:
        gradient = gradient.total()
    if tensor_id in sources and gradient is not None:
        results[tensor_id] = gradient
    return gradient


def _precomputed(op: Op, g: Any, wanted: list[bool], args: Any) -> list[Derivative | None]:
    gradients = input_gradients(op, g, wanted, args) if any(wanted) else ()
    return [None if each is None else lambda *_, each=each: each for each in gradients]


def input_gradients(op: Op, g: Any, wanted: list[bool], args: tuple[Any, ...]) -> Sequence[Any]:
    """The gradient for each wanted input of an op, before broadcasting is undone."""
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
