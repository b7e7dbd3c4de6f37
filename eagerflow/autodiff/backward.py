"""The backward pass: one loop over a tape's records, from last to first."""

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
    """The gradient for each source that has one.

    Args:
        records: Those of the tape, or some of them.
        kept: The values for each. This list is emptied along the way, so that each value is freed
            as soon as it has been used.
        sources: The ids whose gradients to return.
    """
    journal = tape.journal
    if journal is None and not active():
        return walk_back(tape, records, kept, seeds, sources)
    if journal is not None:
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
    """`backward`, of which no interpreter is told."""
    tracked = tape.tracked
    # No other gradient is computed.
    needed = set(tracked) if tape.watched <= sources else depending_on(sources, records, tracked)
    # By id: a gradient, or the `GradientSum` of several. The tuple of several ids is never a key.
    pending: dict[Any, Any] = {}
    results: dict[int, Gradient] = {}
    need_masks: set[object] | None = None  # found at the first `where`
    for target_id, seed in seeds:
        if target_id in pending:
            seed = _plus(
                pending[target_id],
                seed.total() if isinstance(seed, GradientSum | MaskedSum) else seed,
            )
        pending[target_id] = seed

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
            g = _settle(g, cast(int, output_id), sources, results, op)
            if g is None or needed.isdisjoint(input_ids):
                continue
            if not (type(g) is Tensor or type(g) is MaskedGradient or _keeps_gradient_sparse(op)):
                g = g._as_tensor()

        if op.selects or type(g) is MaskedGradient:
            need_masks = masks.in_need_of_masks(records) if need_masks is None else need_masks
            wanted = [each in needed for each in input_ids]
            for input_id, found in zip(
                input_ids, _before_masking(op, g, wanted, args), strict=False
            ):
                if found is not None and input_id in needed:
                    mask = g.mask if type(g) is MaskedGradient else None
                    found = masks.passed_on(found, mask, tracked[input_id], input_id in need_masks)
                    pending[input_id] = _plus(pending.get(input_id), found)
            continue

        derivatives: Any = op.derivatives
        if type(derivatives) is Joint or (op.holomorphic and g._kind.dtype.is_complex):
            derivatives = _precomputed(op, g, [each in needed for each in input_ids], args)
            if op.hides_ops and masks.can_infer_masks():
                need_masks = masks.in_need_of_masks(records) if need_masks is None else need_masks
                derivatives = _with_masks(derivatives, [each in need_masks for each in input_ids])
        elif args and op.elementwise and g._array.size >= SMALL:
            derivatives = _each_in_one_pass(op, len(args))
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
        if type(g) is Tensor:
            results[source] = g
        else:
            _settle(g, source, sources, results)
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


def _plus(earlier: _Pending | None, gradient: Gradient | PartialGradient) -> _Pending:
    if earlier is None:
        return gradient
    if isinstance(earlier, MaskedGradient):
        earlier = MaskedSum(earlier)
    elif not isinstance(earlier, GradientSum | MaskedSum):
        earlier = GradientSum(earlier)
    earlier.add(gradient)
    return earlier


def _settle(
    gradient: _Pending | None,
    tensor_id: int,
    sources: set[int],
    results: dict[int, Gradient],
    maker: AnyOp | None = None,
) -> Gradient | PartialGradient | None:
    """The complete gradient of a tensor, for its `maker`. It is also a result, for a source."""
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
    values = g._as_tensor() if op.has_user_gradient else g.values  # it may look at all of them
    return masks.under(g.mask, _gradients_or_parts, op, values, wanted, args)


def _precomputed(op: AnyOp, g: Upstream, wanted: list[bool], args: Kept) -> list[Derivative | None]:
    """Computes all gradients now, and returns derivatives that just hand them over."""
    gradients = _gradients_or_parts(op, g, wanted, args) if any(wanted) else ()
    return [None if each is None else lambda *_, each=each: each for each in gradients]


def _with_masks(derivatives: list[Derivative | None], needs: list[bool]) -> list[Derivative | None]:
    """Precomputed derivatives whose zeros, where needed, do not meet the slopes of earlier ops."""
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
    assert not isinstance(op.derivatives, Joint)
    return [_in_one_pass(op, each, num_kept) for each in op.derivatives]


def _in_one_pass(op: AnyOp, derivative: Derivative | None, num_kept: int) -> Derivative | None:
    """The derivative of an elementwise op as one op, if it is several that have formulas."""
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
    # New tensors, since one may be given for several inputs.
    inputs, attrs = (
        [identity(cast(Tensor, x)) for x in args[: len(wanted)]],
        args[len(args) - len(op.attrs) :],
    )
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
