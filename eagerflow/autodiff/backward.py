"""The backward pass: one loop over a tape's records, from last to first."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias, cast

from eagerflow.array.casting import conj, identity
from eagerflow.autodiff.recorder import TapeRecorder
from eagerflow.autodiff.records import BackwardPass, Kept, Record
from eagerflow.autodiff.sums import GradientSum
from eagerflow.core.derivatives import BY_COMPOSITE, Derivative, Gradient, Joint, passthrough
from eagerflow.core.interpreters import active
from eagerflow.core.op import AnyOp, outputs_of
from eagerflow.core.tensor import Tensor
from eagerflow.kernels import Shape
from eagerflow.math.reductions import unbroadcast

Upstream: TypeAlias = Tensor | tuple[Tensor | None, ...]  # the gradient of an op's output
Seeds: TypeAlias = Sequence[tuple[int, Gradient]]  # the id and the gradient of each target


def backward(
    tape: TapeRecorder, records: list[Record], kept: list[Kept], seeds: Seeds, sources: set[int]
) -> dict[int, Gradient]:
    """The gradient for each source that has one.

    Args:
        records: Those of the tape, or some of them.
        kept: The values for each. This list is emptied along the way, so that each value is freed
            as soon as it has been used.
        sources: The ids whose gradients to return.
    """
    journal = tape.journal
    if journal is None and not active():
        return _walk_back(tape, records, kept, seeds, sources)
    if journal is not None:
        sources = sources | depending_on(sources, records, tape.tracked)
    with BackwardPass(records, kept, tape.switches[0]):
        found = _walk_back(tape, records, kept, seeds, sources)
    if journal is not None:
        journal.targets, journal.sources = [key for key, _ in seeds], sources
        journal.gradients = found
    return found


def _walk_back(
    tape: TapeRecorder, records: list[Record], kept: list[Kept], seeds: Seeds, sources: set[int]
) -> dict[int, Gradient]:
    tracked = tape.tracked
    # No other gradient is computed.
    needed = set(tracked) if tape.watched <= sources else depending_on(sources, records, tracked)
    # By id: a gradient, or the `GradientSum` of several. The tuple of several ids is never a key.
    pending: dict[Any, Any] = {}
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
            g = _settle(g, cast(int, output_id), sources, results)
            if g is None or needed.isdisjoint(input_ids):
                continue
            if not _keeps_gradient_sparse(op):
                g = g._as_tensor()

        derivatives = op.derivatives
        if isinstance(derivatives, Joint) or (op.holomorphic and g._kind.dtype.is_complex):
            derivatives = _precomputed(op, g, [each in needed for each in input_ids], args)
        position = -1  # `enumerate` or `zip` here shows in the profile of small ops
        for derivative in derivatives:
            position += 1
            input_id = input_ids[position]
            if input_id in needed and derivative is not None:
                if derivative is passthrough:
                    gradient: Any = g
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


def _keeps_gradient_sparse(op: AnyOp) -> bool:
    """Whether its gradient is that of its output, as for the read of a variable."""
    derivatives = op.derivatives
    if op.broadcasts or isinstance(derivatives, Joint):
        return False
    return len(derivatives) > 0 and derivatives[0] is passthrough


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
    target: int, records: list[Record], kept: list[Kept]
) -> tuple[list[Record], list[Kept]]:
    """Only the records that `target` depends on, with their values: for many passes from it."""
    reached, positions = {target}, []
    for position in reversed(range(len(records))):
        _, input_ids, output_id, _ = records[position]
        if not reached.isdisjoint(output_id if type(output_id) is tuple else (output_id,)):
            reached.update(input_ids)
            positions.append(position)
    return [records[i] for i in positions[::-1]], [kept[i] for i in positions[::-1]]


def _plus(earlier: Gradient | GradientSum, gradient: Gradient) -> GradientSum:
    total = earlier if isinstance(earlier, GradientSum) else GradientSum(earlier)
    total.add(gradient)
    return total


def _settle(
    gradient: Gradient | GradientSum | None,
    tensor_id: int,
    sources: set[int],
    results: dict[int, Gradient],
) -> Gradient | None:
    """The complete gradient of a tensor, which is also a result if that is a source."""
    if isinstance(gradient, GradientSum):
        gradient = gradient.total()
    if tensor_id in sources and gradient is not None:
        results[tensor_id] = gradient
    return gradient


def _precomputed(op: AnyOp, g: Upstream, wanted: list[bool], args: Kept) -> list[Derivative | None]:
    """Computes all gradients now, and returns derivatives that just hand them over."""
    gradients = input_gradients(op, g, wanted, args) if any(wanted) else ()
    return [None if each is None else lambda *_, each=each: each for each in gradients]


def input_gradients(
    op: AnyOp, g: Upstream, wanted: list[bool], args: Kept
) -> Sequence[Gradient | None]:
    """The gradient for each wanted input of an op, before broadcasting is undone."""
    if op.derivatives is BY_COMPOSITE:
        return _through_composite(op, g, wanted, args)
    # TensorFlow's convention for complex numbers is g * conj(f'), which is conj(conj(g) * f').
    conjugate = False
    if op.holomorphic and isinstance(g, Tensor) and g._kind.dtype.is_complex:
        conjugate, g = True, conj(g)
    if isinstance(op.derivatives, Joint):
        gradients = op.derivatives.function(g, wanted, *args)
    else:
        gradients = [
            derivative(g, *args) if needed and derivative is not None else None
            for derivative, needed in zip(op.derivatives, wanted, strict=False)
        ]
    return [conj(each) if conjugate and each is not None else each for each in gradients]


def _through_composite(
    op: AnyOp, g: Upstream, wanted: list[bool], args: Kept
) -> list[Gradient | None]:
    """Runs the op again as its composite, under a tape, and differentiates that."""
    assert op.composite is not None
    # New tensors, since one may be given for several inputs.
    inputs, attrs = [identity(cast(Tensor, x)) for x in args[: len(wanted)]], args[len(wanted) :]
    with TapeRecorder() as tape:
        for x in itertools.compress(inputs, wanted):
            tape.watch(x)
        outputs = outputs_of(op.composite(*inputs, *attrs))
    weights = zip(outputs, g if isinstance(g, tuple) else (g,), strict=True)
    seeds = [(y._id, weight) for y, weight in weights if weight is not None]
    tape.is_spent = True
    found = _walk_back(tape, tape.records, tape.kept, seeds, tape.watched)
    gradients = [found.get(x._id) for x in inputs]
    return [None if each is None else each._as_tensor() for each in gradients]
