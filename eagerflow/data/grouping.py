"""The stages that collect elements into small datasets: windows, and groups with one key."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from eagerflow import dtypes, errors, nest
from eagerflow.core.conversion import as_tensor
from eagerflow.core.shapes import TensorSpec
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.data.elements import DatasetBase, as_dataset, call, map_leaves
from eagerflow.data.ordering import discard
from eagerflow.data.specs import DatasetSpec, common_spec, spec_of
from eagerflow.data.stage import UNKNOWN_CARDINALITY, Cursor, Items, Reading, Stage, boxed
from eagerflow.data.undo import Bucket
from eagerflow.nest import Structure


class Listed(Stage):
    """The elements of one window or group. They came from `origin`, or from its leaf `leaf`."""

    name = "listed"

    def __init__(
        self, elements: Sequence[Structure], origin: Stage | None = None, leaf: int | None = None
    ) -> None:
        super().__init__([], len(elements))
        self.items, self.cardinality = boxed(elements), len(elements)
        self._origin, self._leaf = origin, leaf
        self.has_static_spec = origin is not None and origin.has_static_spec

    def produce(self, cursor: Cursor, count: int) -> Items:
        items = self.items[cursor.position : cursor.position + count]
        cursor.position += len(items)
        return items

    def infer_spec(self) -> Structure:
        if self._origin is None:  # it was restored from a checkpoint
            return functools.reduce(common_spec, [map_leaves(spec_of, x) for x in self.items])
        spec = self._origin.spec()
        return spec if self._leaf is None else nest.flatten(spec)[self._leaf]


class Window(Stage):
    name = "window"
    needs_every_item = True

    def __init__(self, source: Stage, size: int, shift: int, stride: int, drops: bool) -> None:
        super().__init__([source], size, shift, stride, int(drops))
        self.shift, self.stride, self.tables, self.has_datasets = shift, stride, (), True
        self.span = (size - 1) * stride + 1  # from a window's first element to its last
        self.fewest = self.span if drops else 1
        if self.cardinality > 0:
            self.cardinality = len(range(0, self.cardinality - self.fewest + 1, shift))

    def read(self, cursor: Cursor, count: int) -> Reading:
        source, windows = cursor.inputs[0], list[Structure]()
        while len(windows) < count:
            yield from discard(source, cursor.position)
            cursor.position = 0
            incoming = source.stage.elements((yield source, self.span - len(cursor.held[0])))
            buffer = np.concatenate([cursor.held[0], boxed(incoming)])
            if len(buffer) < self.fewest:
                cursor.held = [self.nothing()]
                break
            cursor.held = [buffer[self.shift :]]
            cursor.position = max(0, self.shift - len(buffer))
            windows.append(self._datasets(*buffer[:: self.stride]))
        return boxed(windows)

    def _datasets(self, first: Structure, *others: Structure) -> Structure:
        """A dataset for each leaf of the elements."""

        def column(head: Structure, leaf: int, *rest: Structure) -> DatasetBase:
            return as_dataset(Listed([head, *rest], self.inputs[0], leaf))

        numbers = nest.pack_sequence_as(first, range(len(nest.flatten(first))))
        return map_leaves(column, first, numbers, *others)

    def infer_spec(self) -> Structure:
        return map_leaves(DatasetSpec, self.inputs[0].spec())


def one_integer(value: TensorLike, function_name: str) -> int:
    """What a function of the user's returned, which must be an integer."""
    tensor = as_tensor(value, dtypes.int64)
    if tensor.ndim or not tensor.dtype.is_integer:
        raise ValueError(f"{function_name} must return one integer, not {tensor._describe()}.")
    return int(tensor)


class Groups(Stage):
    """Yields a key and a dataset whenever a bucket is full. At the end, the rest follow by key."""

    name = "groups"

    def __init__(
        self,
        source: Stage,
        key_of: Callable[..., TensorLike],
        size_for: Callable[[Tensor], TensorLike],
    ) -> None:
        super().__init__([source])
        self.key_of, self.size_for = key_of, size_for
        self.cardinality, self.tables, self.has_datasets = UNKNOWN_CARDINALITY, (), True

    def read(self, cursor: Cursor, count: int) -> Reading:
        source, groups = cursor.inputs[0], list[Structure]()
        while len(groups) < count and len(item := (yield source, 1)):
            [element] = source.stage.elements(item)
            key = one_integer(call(self.key_of, element), "key_func")
            cursor.log.before_changing_bucket(cursor, key)
            if key not in cursor.buckets:
                cursor.buckets[key] = Bucket(self._size(key), [])
            size, elements = cursor.buckets[key]
            elements.append(element)
            if len(elements) >= size:
                groups.append(self._group(key, cursor.buckets.pop(key)))
        if source.ended and cursor.buckets:
            rest = [self._group(key, cursor.buckets[key]) for key in sorted(cursor.buckets)]
            cursor.held, cursor.buckets = [boxed(rest)], {}
        missing, [held] = count - len(groups), cursor.held
        cursor.held = [held[missing:]]
        return boxed([*groups, *held[:missing]])

    def _size(self, key: int) -> int:
        size = one_integer(call(self.size_for, as_tensor(key, dtypes.int64)), "window_size_func")
        if size < 1:
            raise errors.InvalidArgumentError(
                f"The size of a group must be at least 1, not {size}."
            )
        return size

    def _group(self, key: int, bucket: Bucket) -> Structure:
        return as_tensor(key, dtypes.int64), as_dataset(Listed(bucket.elements, self.inputs[0]))

    def infer_spec(self) -> Structure:
        return TensorSpec((), dtypes.int64), DatasetSpec(self.inputs[0].spec())
