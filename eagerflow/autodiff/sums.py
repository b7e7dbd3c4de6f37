"""Adds up the gradients that reach one tensor."""

from __future__ import annotations

import math

from eagerflow import dtypes
from eagerflow.array.casting import cast, widened
from eagerflow.array.joining import concat
from eagerflow.array.selecting import MaskedGradient
from eagerflow.core.derivatives import Gradient, PartialGradient
from eagerflow.core.indexed_slices import IndexedSlices
from eagerflow.core.tensor import Tensor
from eagerflow.math.arithmetic import ADD_N

_BLOCK = 128  # so many terms are added up before their sum joins the rest
_SMALL = 1024  # a term with more elements is added at once
_ALWAYS_WAIT = 1 << 19  # partial gradients with fewer elements in all are not added up yet


class GradientSum:
    """A sum that stays accurate: 16-bit terms add up in float32, and long sums in blocks.

    Small terms wait, to be added in one op. Large ones are added at once, which frees them. The sum
    stays sparse if all its terms are.
    """

    __slots__ = ("_blocks", "_count", "_dense", "_dtype", "_parts", "_parts_size", "_sparse")

    def __init__(self, first: Gradient | PartialGradient) -> None:
        self._dtype = first.dtype
        self._dense: list[Tensor] = []
        self._count = 0  # the terms in the current block
        self._blocks: GradientSum | None = None  # the sum of the full blocks
        self._sparse: list[IndexedSlices] = []
        self._parts: list[PartialGradient] = []
        self._parts_size = 0
        self.add(first)

    def add(self, term: Gradient | PartialGradient) -> None:
        """Adds a term to the sum."""
        if not isinstance(term, Tensor):
            self._add_partial(term)
            return
        if term._kind.is_half:
            term = widened(term)
        dense = self._dense
        if dense and term._array.size > _SMALL:
            term = _sum([dense.pop(), term])
        dense.append(term)
        self._count += 1
        if self._count == _BLOCK:
            block, self._dense, self._count = _sum(dense), [], 0
            if self._blocks is None:
                self._blocks = GradientSum(block)
            else:
                self._blocks.add(block)

    def _add_partial(self, term: IndexedSlices | PartialGradient) -> None:
        if isinstance(term, IndexedSlices):
            self._sparse.append(term)
            return
        if isinstance(term, MaskedGradient):
            self.add(term._as_tensor())
            return
        # Parts wait until they take more memory than the whole, so their sums take linear time.
        is_full = self._parts_size > max(math.prod(term.shape), _ALWAYS_WAIT)
        if is_full or (self._parts and type(term) is not type(self._parts[0])):
            self._add_parts()
        self._parts.append(term)
        self._parts_size += term.size

    def _add_parts(self) -> None:
        parts, self._parts, self._parts_size = self._parts, [], 0
        self.add(parts[0].total(parts))

    def total(self) -> Gradient:
        """The sum of the terms."""
        if self._parts:
            self._add_parts()
        parts = self._dense[:]
        if self._blocks is not None:
            parts.append(self._blocks.total()._as_tensor())
        if self._sparse:
            slices = _joined(self._sparse)
            if not parts:
                return slices
            parts.append(cast(slices, parts[0].dtype)._as_tensor())
        return cast(_sum(parts), self._dtype)


def _sum(terms: list[Tensor]) -> Tensor:
    return ADD_N.run(tuple(terms)) if len(terms) > 1 else terms[0]


def _joined(terms: list[IndexedSlices]) -> IndexedSlices:
    """The sum of sparse gradients: all their rows, one after another."""
    indices = [term.indices for term in terms]
    if len({each.dtype for each in indices}) > 1:
        indices = [cast(each, dtypes.int64) for each in indices]
    values = concat([term.values for term in terms], 0)
    return IndexedSlices(values, concat(indices, 0), terms[0]._dense_shape)
