"""Adds up the gradients that reach one tensor."""

from __future__ import annotations

import functools

from eagerflow import dtypes
from eagerflow.array.casting import cast
from eagerflow.array.joining import concat
from eagerflow.core.indexed_slices import IndexedSlices
from eagerflow.core.tensor import Tensor
from eagerflow.kernels.precision import BLOCK
from eagerflow.math.arithmetic import add


class GradientSum:
    """A sum that stays accurate: 16-bit terms add up in float32, and long sums in blocks.

    It stays sparse if all its terms are.
    """

    __slots__ = ("_blocks", "_count", "_dense", "_dtype", "_sparse")

    def __init__(self, first: Tensor | IndexedSlices) -> None:
        self._dtype = first.dtype
        self._dense: Tensor | None = None
        self._count = 0
        self._blocks: GradientSum | None = None
        self._sparse: list[IndexedSlices] = []
        self.add(first)

    def add(self, term: Tensor | IndexedSlices) -> None:
        """Takes one more term."""
        if isinstance(term, IndexedSlices):
            self._sparse.append(term)
            return
        wide = cast(term, dtypes.float32) if term._kind.is_half else term
        self._dense = dense = wide if self._dense is None else add(self._dense, wide)
        self._count += 1
        if self._count == BLOCK:
            self._dense, self._count = None, 0
            if self._blocks is None:
                self._blocks = GradientSum(dense)
            else:
                self._blocks.add(dense)

    def total(self) -> Tensor | IndexedSlices:
        """The sum of the terms."""
        parts = [] if self._dense is None else [self._dense]
        if self._blocks is not None:
            parts.append(self._blocks.total()._as_tensor())
        if self._sparse:
            slices = _joined(self._sparse)
            if not parts:
                return slices
            parts.append(cast(slices, parts[0].dtype)._as_tensor())
        return cast(functools.reduce(add, parts), self._dtype)


def _joined(terms: list[IndexedSlices]) -> IndexedSlices:
    indices = [term.indices for term in terms]
    if len({each.dtype for each in indices}) > 1:
        indices = [cast(each, dtypes.int64) for each in indices]
    values = concat([term.values for term in terms], 0)
    return IndexedSlices(values, concat(indices, 0), terms[0]._dense_shape)
