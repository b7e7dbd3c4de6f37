"""The backward pass: one loop over a tape's records, from last to first.

Below, `g` is the gradient of the target with respect to an op's output, also called the upstream
gradient. Each derivative of the op turns `g` into the gradient for one input, and the gradients
that reach the same tensor are added. Every use of a tensor was recorded after the op that made it,
so that sum is complete by the time the loop gets to that op.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

from eagerflow.array.casting import conj, identity
from eagerflow.array.selecting import MaskedGradient
from eagerflow.autodiff import masks
from eagerflow.autodiff.masks import MaskedSum
from eagerflow.autodiff.recorder import TapeRecorder
from eagerflow.autodiff.records import BackwardPass, Kept, Record
from eagerflow.autodiff.sums import GradientSum
from eagerflow.core.composites import elementwise_composite, is_one_formula, recorded
from eagerflow.core.derivatives import (
    BY_COMPOSITE,
    Derivative,
    Gradient,
    Joint,
    PartialGradient,
    passthrough,
)
from eagerflow.core.interpreters import active
from eagerflow.core.op import AnyOp, Effect, Inputs, Op, outputs_of
from eagerflow.core.tensor import Tensor
from eagerflow.dtypes import FLOAT
from eagerflow.kernels import SMALL, Shape
from eagerflow.math.reductions import unbroadcast

Upstream: TypeAlias = Tensor | tuple[Tensor | None, ...]  # the gradient of an op's output
_Pending: TypeAlias = Gradient | PartialGradient | GradientSum | MaskedSum
Seeds: TypeAlias = Sequence[tuple[int, _Pending]]  # the id and the gradient of each target


def backward(
    tape: TapeRecorder, records: list[Record], kept: list[Kept], seeds: Seeds, sources: set[int]
) -> dict[int, Gradient]:
    """Returns, by id, the gradient of each source that the targets depend on.

    Args:
        records: Those of the tape, or some of them.
        kept: The values for each. This list is emptied along the way, so that each value is freed
            as soon as it has been used.
        seeds: The id of each target, and the gradient to start from there.
        sources: The ids whose gradients to return.
    """
    journal = tape.journal
    if journal is None and not active():
        return walk_back(tape, records, kept, seeds, sources)
    if journal is not None:  # a debug tape shows the intermediate gradients too
        sources = sources | depending_on(sources, records, tape.tracked)
    with BackwardPass(records, kept, tape.switches[0]):
        found = walk_back(tape, records, kept, seeds, sources)
    if journal is not None:
        journal.targets, journal.sources = [key for key, _ in seeds], sources
        journal.gradients = found
    return found


def walk_back(
    tape: TapeRecorder, records: list[Record], kept: list[Kept], seeds: Seeds, sources: set[int]
) -> dict[int, Gradient]:
    """The loop of `backward`, without telling other interpreters that a backward pass runs.

    It is one long function because a Python call for each record would slow down small ops.
    """
    tracked = tape.tracked
    # The ids of the tensors that depend on a source. Only their gradients are computed.
    needed = set(tracked) if tape.watched <= sources else depending_on(sources, records, tracked)
    # By id, what has reached a tensor so far: one gradient, or the `GradientSum` of several.
    pending: dict[Any, Any] = {}
    results: dict[int, Gradient] = {}
    need_masks: set[object] | None = None  # computed when the first `where` is met
    for target_id, seed in seeds:
        if target_id in pending:
            seed = _accumulated(
                pending[target_id],
                seed.total() if isinstance(seed, GradientSum | MaskedSum) else seed,
            )
        pending[target_id] = seed

    for op, input_ids, output_id, _ in reversed(records):
        args = kept.pop()

        # 1. Take the complete gradient of the op's output. Skip an op that has none.
        g = pending.pop(output_id, None)
        if g is None:
            # An op with several outputs lands here too: `pending` has each under its own id.
            if type(output_id) is not tuple or pending.keys().isdisjoint(output_id):
                continue
            g = tuple(
                [
                    _complete_gradient(pending.pop(each, None), each, sources, results)
                    for each in output_id
                ]
            )
            if needed.isdisjoint(input_ids):
                continue
            g = tuple([each if each is None else each._as_tensor() for each in g])
        elif type(g) is not Tensor or output_id in sources:
            g = _complete_gradient(g, cast(int, output_id), sources, results, op)
            if g is None or needed.isdisjoint(input_ids):
                continue
            if not (type(g) is Tensor or type(g) is MaskedGradient or _keeps_gradient_sparse(op)):
                g = g._as_tensor()

        # 2. A `where`, or an op in one of its branches, passes a mask on. See `masks.py`.
        if op.selects or type(g) is MaskedGradient:
            need_masks = masks.in_need_of_masks(records) if need_masks is None else need_masks
            wanted = [each in needed for each in input_ids]
            for input_id, found in zip(
                input_ids, _before_masking(op, g, wanted, args), strict=False
            ):
                if found is not None and input_id in needed:
                    mask = g.mask if type(g) is MaskedGradient else None
                    found = masks.passed_on(found, mask, tracked[input_id], input_id in need_masks)
                    pending[input_id] = _accumulated(pending.get(input_id), found)
            continue

        # 3. For any other op, get one derivative for each input.
        derivatives: Any = op.derivatives
        if type(derivatives) is Joint or (op.holomorphic and g._kind.dtype.is_complex):
            derivatives = _precomputed(op, g, [each in needed for each in input_ids], args)
            if op.hides_ops and masks.can_infer_masks():
                need_masks = masks.in_need_of_masks(records) if need_masks is None else need_masks
                derivatives = _with_masks(derivatives, [each in need_masks for each in input_ids])
        elif args and op.elementwise and g._array.size >= SMALL:
            derivatives = _each_in_one_pass(op, len(args))

        # 4. Apply each to `g`, undo broadcasting, and add the result to the input's gradient.
        position = -1  # counted by hand: `enumerate` or `zip` measurably slows down small ops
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
                    pending[input_id] = _accumulated(earlier, gradient)

    # What is still pending belongs to tensors that no recorded op made, such as variables.
    for source in sources.intersection(pending):
        g = pending[source]
        if type(g) is Tensor:
            results[source] = g
        else:
            _complete_gradient(g, source, sources, results)
    return results


def _keeps_gradient_sparse(op: AnyOp) -> bool:
    """Whether the op hands `g` on unchanged, as a variable's read does, so `g` can stay sparse."""
    derivatives = op.derivatives
    if op.broadcasts or isinstance(derivatives, Joint):
        return False
    return len(derivatives) > 0 and derivatives[0] is passthrough


def depending_on(sources: set[int], records: list[Record], tracked: dict[int, Shape]) -> set[int]:
    """The ids of the sources, and of all tensors that depend on them differentiably."""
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
    """The records that `target` depends on, and their values. A jacobian walks only these."""
    reached, positions = {target}, []
    for position in reversed(range(len(records))):
        _, input_ids, output_id, _ = records[position]
        if not reached.isdisjoint(output_id if type(output_id) is tuple else (output_id,)):
            reached.update(input_ids)
            positions.append(position)
    return [records[i] for i in positions[::-1]], [kept[i] for i in positions[::-1]]


def _accumulated(earlier: _Pending | None, gradient: Gradient | PartialGradient) -> _Pending:
    """Adds a gradient to what has reached a tensor so far. It may change `earlier` in place."""
    if earlier is None:
        return gradient
    if isinstance(earlier, MaskedGradient):
        earlier = MaskedSum(earlier)
    elif not isinstance(earlier, GradientSum | MaskedSum):
        earlier = GradientSum(earlier)
    earlier.add(gradient)
    return earlier


def _complete_gradient(
    gradient: _Pending | None,
    tensor_id: int,
    sources: set[int],
    results: dict[int, Gradient],
    maker: AnyOp | None = None,
) -> Gradient | PartialGradient | None:
    """Finishes the sum of a tensor's gradients, and stores it in `results` if that is a source.

    Returns the gradient in the form that `maker`, the op that made the tensor, can take: a mask or
    a partial gradient is kept where it can go further back, and made a whole tensor otherwise.
    """
    if isinstance(gradient, GradientSum | MaskedSum):
        gradient = gradient.total()
    is_source = tensor_id in sources
    if not isinstance(gradient, PartialGradient):
        if is_source and gradient is not None:
            results[tensor_id] = gradient
        return gradient
    if is_source:
        results[tensor_id] = gradient._as_tensor()
    if isinstance(gradient, MaskedGradient) and gradient.goes_on:
        return gradient
    # A partial gradient passes through a read, to be added to those of other reads.
    is_read = maker is not None and maker.effect is Effect.READ and _keeps_gradient_sparse(maker)
    if is_read and not is_source and not isinstance(gradient, MaskedGradient):
        return gradient
    return results[tensor_id] if is_source else gradient._as_tensor()


def _before_masking(
    op: AnyOp, g: Tensor | MaskedGradient, wanted: list[bool], args: Kept
) -> Sequence[Gradient | PartialGradient | None]:
    """The gradients for the inputs of a pointwise op, as if `g` had no mask."""
    if isinstance(g, Tensor):
        return _gradients_or_parts(op, g, wanted, args)
    # A user's gradient function may read any element, so it gets the mask applied.
    values = g._as_tensor() if op.has_user_gradient else g.values
    return masks.under(g.mask, _gradients_or_parts, op, values, wanted, args)


def _precomputed(op: AnyOp, g: Upstream, wanted: list[bool], args: Kept) -> list[Derivative | None]:
    """Computes all gradients now, and returns derivatives that just hand them over."""
    gradients = _gradients_or_parts(op, g, wanted, args) if any(wanted) else ()
    return [None if each is None else lambda *_, each=each: each for each in gradients]


def _with_masks(derivatives: list[Derivative | None], needs: list[bool]) -> list[Derivative | None]:
    """Wraps precomputed derivatives, so that the zeros in their results count as masked."""
    return [
        (lambda *_, each=each: masks.inferred(each()._as_tensor())) if each and is_needed else each
        for each, is_needed in zip(derivatives, needs, strict=False)
    ]


def input_gradients(
    op: AnyOp, g: Upstream, wanted: list[bool], args: Kept
) -> Sequence[Gradient | None]:
    """The gradient for each wanted input of an op, before broadcasting is undone."""
    gradients = _gradients_or_parts(op, g, wanted, args)
    return [each._as_tensor() if isinstance(each, PartialGradient) else each for each in gradients]


def _gradients_or_parts(
    op: AnyOp, g: Upstream, wanted: list[bool], args: Kept
) -> Sequence[Gradient | PartialGradient | None]:
    """`input_gradients`, but a result may still be a `PartialGradient`."""
    if op.derivatives is BY_COMPOSITE:
        return _composite_gradients(op, g, wanted, args)
    # TensorFlow's convention for complex numbers is g * conj(f'), which is conj(conj(g) * f').
    conjugate = False
    if op.holomorphic and isinstance(g, Tensor) and g._kind.dtype.is_complex:
        conjugate, g = True, conj(g)
    gradients: Sequence[Gradient | PartialGradient | None]
    if isinstance(op.derivatives, Joint):
        gradients = op.derivatives.function(g, wanted, *args)
    else:
        derivatives = op.derivatives
        if op.elementwise and not conjugate and cast(Tensor, g)._array.size >= SMALL:
            derivatives = _each_in_one_pass(op, len(args))
        gradients = [
            derivative(g, *args) if needed and derivative is not None else None
            for derivative, needed in zip(derivatives, wanted, strict=False)
        ]
    if conjugate:
        return [None if each is None else conj(each._as_tensor()) for each in gradients]
    return gradients


def _composite_gradients(
    op: AnyOp, g: Upstream, wanted: list[bool], args: Kept
) -> Sequence[Gradient | None]:
    """The gradients of an op that is defined in other ops, in the fastest way that is valid."""
    # `first_gradients` runs kernels that can be neither differentiated nor batched.
    is_transformed = any(each.differentiates or each.batches for each in active())
    if op.first_gradients is not None and not is_transformed:
        count = len(wanted)
        if found := op.first_gradients(g, wanted, args[:count], *args[count:]):
            return found
    if op.elementwise and (fused := _fused_gradients(op, tuple(wanted))):
        return [None if each is None else each.run(cast(Inputs, (g, *args))) for each in fused]
    return through_composite(op, g, wanted, args)


@functools.lru_cache(maxsize=1024)
def _each_in_one_pass(op: AnyOp, num_kept: int) -> list[Derivative | None]:
    """The derivatives of an elementwise op, each fused into one kernel where that is possible."""
    assert not isinstance(op.derivatives, Joint)
    return [_in_one_pass(op, each, num_kept) for each in op.derivatives]


def _in_one_pass(op: AnyOp, derivative: Derivative | None, num_kept: int) -> Derivative | None:
    """Fuses the ops of one derivative into one op, so that large arrays are read only once."""
    if derivative is None or derivative is passthrough:
        return derivative
    function, accepts = cast(Callable[..., Tensor], derivative), [FLOAT] * (1 + num_kept)
    try:
        program = recorded(function, accepts)
    except LookupError:  # it is not implemented, which matters only if it is needed
        return derivative
    if len(program.instructions) < 2 or not is_one_formula(program):
        return derivative
    fused = elementwise_composite(f"{op.name}Grad", function, accepts, is_builtin=False)
    return lambda *args: fused.run(args)


@functools.lru_cache(maxsize=1024)
def _fused_gradients(op: AnyOp, wanted: tuple[bool, ...]) -> list[Op[Tensor] | None] | None:
    """For an elementwise composite, the op for each wanted gradient; None if one has no formula."""

    def gradient(position: int, g: Tensor, *inputs: Tensor) -> Tensor | None:
        chosen = [each == position for each in range(len(inputs))]
        return cast(Tensor | None, through_composite(op, g, chosen, inputs)[position])

    accepts = [FLOAT, *op.accepts]
    ops: list[Op[Tensor] | None] = [None] * len(wanted)
    for position in itertools.compress(range(len(wanted)), wanted):
        function = cast(Callable[..., Tensor], functools.partial(gradient, position))
        if (program := recorded(function, accepts)).results:
            if not is_one_formula(program):
                return None
            name = f"{op.name}Grad"
            ops[position] = elementwise_composite(name, function, accepts, is_builtin=False)
    return ops


def through_composite(
    op: AnyOp, g: Upstream, wanted: list[bool], args: Kept
) -> list[Gradient | None]:
    """Runs the op again as its composite, under a tape, and differentiates that."""
    assert op.composite is not None
    # Each input gets its own id, or the gradients of a tensor that is passed twice would be mixed.
    inputs = [identity(cast(Tensor, x)) for x in args[: len(wanted)]]
    attrs = args[len(args) - len(op.attrs) :]
    with TapeRecorder() as tape:
        for x in itertools.compress(inputs, wanted):
            tape.watch(x)
        outputs = outputs_of(op.composite(*inputs, *attrs))
    weights = zip(outputs, g if isinstance(g, tuple) else (g,), strict=False)
    seeds = [(y._id, weight) for y, weight in weights if weight is not None]
    tape.is_spent = True
    found = walk_back(tape, tape.records, tape.kept, seeds, tape.watched)
    gradients = [found.get(x._id) for x in inputs]
    return [None if each is None else each._as_tensor() for each in gradients]
