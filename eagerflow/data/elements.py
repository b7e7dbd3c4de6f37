"""Elements: tensors, nested in tuples and dicts. A list is a tensor, and None stays None.

A dataset, such as a window, may stand in the place of a tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from eagerflow import nest
from eagerflow.core.conversion import as_tensor
from eagerflow.core.tensor import Tensor, TensorLike, wrap
from eagerflow.interrupts import imported
from eagerflow.nest import Structure

if TYPE_CHECKING:
    from eagerflow.data.stage import Stage


class DatasetBase:
    """All that the stages know of `Dataset`, which is built on them."""

    _stage: Stage


def as_dataset(stage: Stage) -> DatasetBase:
    """The `Dataset` of a stage's elements."""
    return imported("eagerflow.data.dataset").Dataset(stage)


def map_leaves(
    function: Callable[..., Structure], first: Structure, *others: Structure
) -> Structure:
    """Calls `function` on the matching leaves. `first` gives the structure."""
    if isinstance(first, tuple):
        if not all(isinstance(other, tuple) and len(other) == len(first) for other in others):
            raise TypeError(f"Expected a tuple of length {len(first)} in each of {others!r:.200}.")
        parts = [map_leaves(function, *matching) for matching in zip(first, *others, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else tuple(parts)
    if isinstance(first, Mapping):
        if not all(isinstance(other, Mapping) and other.keys() == first.keys() for other in others):
            raise TypeError(f"Expected the keys {list(first)} in each of {others!r:.200}.")
        return {key: map_leaves(function, first[key], *[o[key] for o in others]) for key in first}
    return None if first is None else function(first, *others)


def leaves(element: Structure) -> list[Structure]:
    """The leaves other than None, a dict's in the order of its sorted keys."""
    return [leaf for leaf in nest.flatten(element) if leaf is not None]


def copied(element: Structure) -> Structure:
    """The element with new dicts: a cache may hold the old ones, which the user may change."""
    return map_leaves(lambda leaf: leaf, element)


def as_element(value: Structure) -> Structure:
    """`value` with a new tensor for each leaf, so that no tape can be watching it."""

    def detached(leaf: TensorLike | DatasetBase) -> Tensor | DatasetBase:
        if isinstance(leaf, DatasetBase):
            return leaf
        tensor = as_tensor(leaf)
        return wrap(tensor._array, tensor._kind)

    return map_leaves(detached, value)


def next_state(state: Structure, result: Structure) -> Structure:
    """What the function of `reduce` or `scan` gave, with the structure and dtypes of the state."""

    def like(old: Tensor, new: TensorLike) -> Tensor:
        if (new := as_tensor(new, old.dtype)).dtype is not old.dtype:
            raise TypeError(f"The state is {old.dtype.name}, but became {new.dtype.name}.")
        return new

    is_listed = isinstance(result, list) and isinstance(state, tuple)
    return map_leaves(like, state, tuple(result) if is_listed else result)


def call(function: Callable[..., Structure], element: Structure) -> Structure:
    """A plain tuple is spread over the arguments; a named one is not."""
    element = copied(element)
    try:
        return function(*element) if type(element) is tuple else function(element)
    except StopIteration as error:  # it would be mistaken for the end of the dataset
        raise RuntimeError("A function in the pipeline raised StopIteration.") from error
