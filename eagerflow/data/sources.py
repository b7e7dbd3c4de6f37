"""The stages that a pipeline starts from."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable

import numpy as np

from eagerflow import dtypes, errors
from eagerflow.core.shapes import TensorSpec
from eagerflow.core.tensor import Tensor, from_host
from eagerflow.data.elements import leaves, map_leaves
from eagerflow.data.stage import INFINITE_CARDINALITY, Cursor, Items, Stage, boxed
from eagerflow.nest import Structure

ENDLESS = 2**63 - 1


class _Table(Stage):
    """A source whose items are the numbers of its rows."""

    def __init__(self, length: int, *settings: int | str) -> None:
        super().__init__([], *settings)
        self.cardinality, self.tables = length, (length,)

    def produce(self, cursor: Cursor, count: int) -> Items:
        start, cursor.position = cursor.position, min(cursor.position + count, self.tables[0])
        return np.arange(start, cursor.position, dtype=np.int64)[:, None]


class Slices(_Table):
    """The rows of nested host arrays."""

    name = "slices"

    def __init__(self, arrays: Structure) -> None:
        flat = leaves(arrays)
        shapes = [array.shape for array in flat]
        if () in shapes or len({shape[0] for shape in shapes}) != 1:
            raise ValueError(f"Expected tensors with the same first dimension, got {shapes}.")
        kinds = ["x".join(map(str, [array.dtype.name, *array.shape])) for array in flat]
        super().__init__(shapes[0][0], *kinds)
        # Otherwise `take` would copy the whole array each time.
        self.arrays = map_leaves(np.ascontiguousarray, arrays)

    def gather(self, rows: np.ndarray) -> Structure:
        index = rows[..., 0]
        return map_leaves(lambda array: from_host(np.asarray(array.take(index, 0))), self.arrays)

    def infer_spec(self) -> Structure:
        return map_leaves(lambda array: TensorSpec(array.shape[1:], array.dtype), self.arrays)


class Range(_Table):
    """Evenly spaced integers, which are never stored."""

    name = "range"

    def __init__(self, start: int, stop: int, step: int, dtype: dtypes.DType) -> None:
        length = min(max(0, -((start - stop) // step)), ENDLESS)
        super().__init__(length, start, stop, step, dtype.name)
        self.start, self.step, self.dtype = start, step, dtype
        if stop == ENDLESS and step > 0:
            self.cardinality = INFINITE_CARDINALITY

    def gather(self, rows: np.ndarray) -> Structure:
        values = (self.start + rows * self.step)[..., 0]
        return from_host(values.astype(dtypes.numpy_dtype(self.dtype)))

    def infer_spec(self) -> Structure:
        return TensorSpec((), self.dtype)


class Generated(Stage):
    """What a Python iterable yields. `start` makes a new one for each pass."""

    name = "generator"

    def __init__(self, start: Callable[[], Iterable[Structure]], signature: Structure) -> None:
        super().__init__([])
        self.start, self.signature = start, signature

    def produce(self, cursor: Cursor, count: int) -> Items:
        if cursor.generator is None:
            cursor.generator = iter(self.start())
        return boxed(map(self._converted, itertools.islice(cursor.generator, count)))

    def _converted(self, value: Structure) -> Structure:
        def tensor(spec: TensorSpec, leaf: object) -> Tensor:
            if leaf is None:  # NumPy would make it NaN
                raise TypeError("None is not a tensor.")
            array = np.array(leaf, dtypes.numpy_dtype(spec.dtype), order="C")
            spec.shape.assert_is_compatible_with(array.shape)
            return from_host(array)

        try:
            return map_leaves(tensor, self.signature, value)
        except (TypeError, ValueError, OverflowError) as error:
            raise errors.InvalidArgumentError(
                f"The generator yielded {value!r:.200}, which is not a {self.signature}: {error}"
            ) from None

    def infer_spec(self) -> Structure:
        return self.signature
