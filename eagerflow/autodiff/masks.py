"""Keeps the unused branch of a `where` from putting NaN into gradients.

Take `where(x > 0, sqrt(x), 0)` at `x = 0`. The plain chain rule sends a gradient of 0 into the
unused branch, and multiplies it by the slope of `sqrt`, which is infinite: `0 * inf` is NaN. So
`where` passes the whole gradient back instead, together with a mask of the places that count. The
other places are set to zero later: when the gradient leaves the pointwise ops, or is added to one
with another mask.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar, TypeVarTuple

from eagerflow.array.selecting import Mask, MaskedGradient
from eagerflow.array.shaping import reshape
from eagerflow.autodiff.records import Record
from eagerflow.autodiff.sums import GradientSum
from eagerflow.core.derivatives import Gradient, Joint, PartialGradient, passthrough
from eagerflow.core.interpreters import Marker, active
from eagerflow.core.op import AnyOp
from eagerflow.core.tensor import Tensor
from eagerflow.kernels import Shape
from eagerflow.math.comparisons import logical_and, logical_not, logical_or
from eagerflow.math.reductions import reduce_all, reduce_any, unbroadcast

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")


class UnderMask(Marker):
    """Tells other interpreters, such as the NaN checker, to ignore the places that are masked."""

    takes_programs = True

    def __init__(self, mask: Mask) -> None:
        self.mask = mask


def under(mask: Mask, function: Callable[[*_Arguments], _Result], *args: *_Arguments) -> _Result:
    """Calls `function(*args)`, which works on gradients that still await this mask."""
    if not active():
        return function(*args)
    with UnderMask(mask):
        return function(*args)


def in_need_of_masks(records: Sequence[Record]) -> set[object]:
    """The ids of the tensors whose gradients must keep their masks unapplied.

    These are the results of pointwise ops whose slope may not be finite, and of the pointwise ops
    that follow those. For any other tensor, plain zeros do no harm.
    """
    found: set[object] = set()
    for op, input_ids, output_id, _ in records:
        if op.pointwise and not (has_finite_slopes(op) and found.isdisjoint(input_ids)):
            found.add(output_id)
    return found


def has_finite_slopes(op: AnyOp) -> bool:
    """Whether a gradient of zero stays zero, whatever the op's inputs were."""
    slopes = op.derivatives
    return op.linear or (not isinstance(slopes, Joint) and set(slopes) <= {passthrough})


def can_infer_masks() -> bool:
    """Whether a gradient's zeros may count as masked. Not if it is itself differentiated."""
    return not any(each.differentiates for each in active())


def inferred(g: Tensor) -> MaskedGradient:
    """`g` with its zeros masked. A real mask cannot cross a recorded branch, loop or call."""
    return MaskedGradient(g, Mask(g != 0, True), goes_on=True)


def _inverse(mask: Mask) -> Mask:
    return Mask(mask.condition, not mask.keeps)


def _both(a: Mask, b: Mask) -> Mask:
    """Keeps the places that each of two masks keeps."""
    if a.key == b.key:
        return a
    if not (a.keeps or b.keeps):
        return Mask(logical_or(a.condition, b.condition), False)
    first, second = [
        each.condition if each.keeps else logical_not(each.condition) for each in (a, b)
    ]
    return Mask(logical_and(first, second), True)


def _either(a: Mask, b: Mask) -> Mask:
    """Keeps the places that at least one of two masks keeps."""
    return _inverse(_both(_inverse(a), _inverse(b)))


def _summed_to(mask: Mask, shape: Shape) -> Mask:
    """The mask of a gradient that was summed to `shape`. It keeps each sum that has a kept term."""
    condition, sizes = mask.condition, mask.condition._array.shape
    extra = len(sizes) - len(shape)
    summed = [
        i for i, size in enumerate(sizes) if size != 1 and (i < extra or shape[i - extra] == 1)
    ]
    if summed:
        condition = (reduce_any if mask.keeps else reduce_all)(condition, summed, keepdims=True)
    if extra > 0:
        condition = reshape(condition, condition._array.shape[extra:])
    return Mask(condition, mask.keeps)


def passed_on(
    gradient: Gradient | PartialGradient, mask: Mask | None, shape: Shape, needs_mask: bool
) -> Tensor | MaskedGradient:
    """Gives a derivative's result the mask of the upstream gradient, and the input's `shape`.

    Summing over broadcast axes mixes places, so the mask is applied before such a sum.
    """
    if isinstance(gradient, MaskedGradient):
        mask = gradient.mask if mask is None else _both(mask, gradient.mask)
        gradient = gradient.values
    gradient = gradient._as_tensor()
    if mask is None:
        return gradient if gradient._array.shape == shape else unbroadcast(gradient, shape)
    if gradient._array.shape == shape:
        return MaskedGradient(gradient, mask, needs_mask)
    total = unbroadcast(mask.applied(gradient), shape)
    return MaskedGradient(total, _summed_to(mask, shape), True) if needs_mask else total


class MaskedSum:
    """A sum that starts with a masked gradient. If all its terms are masked, so is the total."""

    def __init__(self, first: MaskedGradient) -> None:
        # The latest terms share a mask, which has not been applied to them.
        self._mask, self._latest = first.mask, GradientSum(first.values)
        self._earlier: GradientSum | None = None
        self._earlier_masks: list[Mask] = []
        self._goes_on = first.goes_on

    def add(self, term: Gradient | PartialGradient) -> None:
        """Adds a term to the sum."""
        if not isinstance(term, MaskedGradient):
            self._goes_on = False
            self._add_earlier(term)
        elif term.mask.key == self._mask.key:
            under(self._mask, self._latest.add, term.values)
        else:
            self._add_earlier(self._mask.applied(self._latest_total()))
            self._earlier_masks.append(self._mask)
            self._mask, self._latest = term.mask, GradientSum(term.values)

    def _add_earlier(self, term: Gradient | PartialGradient) -> None:
        if self._earlier is None:
            self._earlier = GradientSum(term)
        else:
            self._earlier.add(term)

    def _latest_total(self) -> Tensor:
        return under(self._mask, self._latest.total)._as_tensor()

    def total(self) -> Tensor | MaskedGradient:
        """The sum of the terms. It can be asked for only once."""
        if self._earlier is None:
            return MaskedGradient(self._latest_total(), self._mask, self._goes_on)
        self._earlier.add(self._mask.applied(self._latest_total()))
        total = self._earlier.total()._as_tensor()
        keys = {mask.key for mask in self._earlier_masks}
        if not self._goes_on or _inverse(self._mask).key in keys:
            return total
        return MaskedGradient(
            total, functools.reduce(_either, self._earlier_masks, self._mask), True
        )
