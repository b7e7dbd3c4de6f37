"""What a branch returns or a loop carries, as tensors and a frame around them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from eagerflow import nest
from eagerflow.core.conversion import as_tensor
from eagerflow.core.no_value import twin
from eagerflow.core.program import Spec
from eagerflow.core.resource import is_handle
from eagerflow.core.tensor import Tensor
from eagerflow.nest import Structure
from eagerflow.tensor_array import TensorArray
from eagerflow.variables.variable import Variable

_CONVERTED = int | float | complex | np.ndarray | np.number | np.bool_ | Variable


def as_results(result: Structure) -> Structure:
    """As in TensorFlow, numbers, arrays and variables come back as tensors."""
    if type(result) is Tensor or result is None:
        return result
    return nest.map_structure(lambda y: as_tensor(y) if isinstance(y, _CONVERTED) else y, result)


class Flat(NamedTuple):
    """A leaf is a tensor, or something that both sides of a branch must share, such as None.

    The leaf of a `TensorArray` is its elements, stacked. While it knows no shape for those, the
    leaf is the array itself: it is blank.
    """

    frame: Structure  # with None for each tensor, and each array emptied
    leaves: list[object]

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    def packed(self, tensors: Sequence[Tensor]) -> Structure:
        """The value, with these in place of its own tensors."""
        remaining, leaves = iter(tensors), []
        for slot, leaf in zip(nest.flatten(self.frame), self.leaves, strict=True):
            if isinstance(leaf, Tensor):
                leaf = next(remaining) if slot is None else slot._holding(next(remaining))
            leaves.append(leaf)
        return nest.pack_sequence_as(self.frame, leaves)

    def value(self) -> Structure:
        """The nested value that was flattened."""
        return self.packed(self.tensors)

    def with_blanks_as(self, other: Flat) -> Flat:
        """Each blank array becomes zeros, of the shape that the other value has found for it."""
        leaves = [
            twin(mine._stacked(theirs._array.shape[1:]))
            if isinstance(mine, TensorArray) and mine._is_blank() and isinstance(theirs, Tensor)
            else mine
            for mine, theirs in zip(self.leaves, other.leaves, strict=False)
        ]
        return Flat(self.frame, leaves + self.leaves[len(leaves) :])

    def is_like(self, other: Flat) -> bool:
        """Whether the two differ only in the values of their tensors."""
        try:
            nest.assert_same_structure(self.frame, other.frame, check_types=False)
        except (TypeError, ValueError):
            return False
        slots = zip(nest.flatten(self.frame), nest.flatten(other.frame), strict=True)
        return all(type(x) is type(y) for x, y in slots) and all(
            map(_are_alike, self.leaves, other.leaves)
        )


def _are_alike(x: object, y: object) -> bool:
    if isinstance(x, Tensor) and isinstance(y, Tensor):
        return Spec.of(x) == Spec.of(y) and not is_handle(x)
    return x is y and (x is None or isinstance(x, str | bytes))


def flattened(value: Structure) -> Flat:
    """Splits a value into its frame and its leaves. The leaves are twins of its tensors."""
    value, slots, leaves = as_results(value), [], []
    for leaf in nest.flatten(value):
        is_array = isinstance(leaf, TensorArray)
        slots.append(leaf._holding(None) if is_array else None)
        if is_array and leaf._can_be_stacked():
            leaf = leaf._stacked()
        leaves.append(twin(leaf) if isinstance(leaf, Tensor) else leaf)
    return Flat(nest.pack_sequence_as(value, slots), leaves)
