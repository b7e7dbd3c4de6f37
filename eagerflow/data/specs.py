"""What `element_spec` is made of, and how it is guessed where the user's code decides."""

from __future__ import annotations

from collections.abc import Iterator

from eagerflow.core.shapes import ShapeLike, TensorShape, TensorSpec
from eagerflow.core.tensor import Tensor
from eagerflow.data.elements import DatasetBase, leaves, map_leaves
from eagerflow.data.stage import Cursor, Stage
from eagerflow.data.undo import UndoLog
from eagerflow.interrupts import block
from eagerflow.nest import Structure
from eagerflow.random import streams


class DatasetSpec:
    """Describes a dataset that is part of an element, such as a window."""

    def __init__(self, element_spec: Structure, dataset_shape: ShapeLike = ()) -> None:
        if TensorShape(dataset_shape).rank != 0:
            raise ValueError(f"There are no arrays of datasets, so no shape {dataset_shape}.")
        self.element_spec = element_spec

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DatasetSpec) and self.element_spec == other.element_spec

    def __hash__(self) -> int:
        return hash(tuple(leaves(self.element_spec)))

    def __repr__(self) -> str:
        return f"DatasetSpec({self.element_spec!r}, TensorShape([]))"


def spec_of(leaf: Tensor | DatasetBase) -> TensorSpec | DatasetSpec:
    """The exact spec of a tensor or of a dataset."""
    if isinstance(leaf, DatasetBase):
        return DatasetSpec(leaf._stage.spec())
    return TensorSpec(leaf.shape, leaf.dtype)


def common_spec(first: Structure, second: Structure) -> Structure:
    """The closest specs that fit the elements of both."""

    def common(a: TensorSpec | DatasetSpec, b: object) -> TensorSpec | DatasetSpec:
        if isinstance(a, DatasetSpec) and isinstance(b, DatasetSpec):
            return DatasetSpec(common_spec(a.element_spec, b.element_spec))
        if not (isinstance(a, TensorSpec) and isinstance(b, TensorSpec) and a.dtype is b.dtype):
            raise TypeError(f"Cannot concatenate datasets of {a} and of {b}.")
        if a.shape.rank is None or a.shape.rank != b.shape.rank:
            return TensorSpec(None, a.dtype)
        sizes = zip(a.shape, b.shape, strict=True)
        return TensorSpec([m if m == n else None for m, n in sizes], a.dtype)

    return map_leaves(common, first, second)


def unknown_sizes(specs: Structure, element: Structure) -> set[tuple[int, int]]:
    """Each axis that the specs leave open, with its size in this element."""
    return {
        (axis, size)
        for spec, x in zip(leaves(specs), leaves(element), strict=False)
        if isinstance(x, Tensor)
        for axis, size in enumerate(x.shape)
        if spec.shape[axis] is None
    }


@block
def trial(root: Stage) -> Iterator[None]:
    """After the block, shuffles, caches and random streams are as they were."""
    stages, stack = [], [root]
    while stack:
        stages.append((stage := stack.pop(), dict(vars(stage))))
        stack += [*stage.inputs, *stage.captured]
    try:
        with streams.set_aside():
            yield
    finally:
        for stage, attributes in stages:
            vars(stage).update(attributes)


class NoElementsError(ValueError):
    """There is no element from which to guess the spec of a stage."""


def first_inputs(stage: Stage, most: int) -> Iterator[Structure]:
    """The first elements that a stage gets, one at a time. Use it inside `trial`."""
    cursor = Cursor.start(stage.inputs[0], UndoLog())
    for _ in range(most):
        yield from cursor.elements(1)
