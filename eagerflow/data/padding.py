"""The stages that make batches of elements with different shapes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from eagerflow import dtypes, errors
from eagerflow.array.joining import stack
from eagerflow.core.conversion import as_int, as_tensor
from eagerflow.core.shapes import TensorShape, TensorSpec
from eagerflow.core.tensor import Tensor, TensorLike, from_host
from eagerflow.data.elements import leaves, map_leaves
from eagerflow.data.grouping import Groups, one_integer
from eagerflow.data.stage import Cursor, Items, Reading, Stage, boxed
from eagerflow.data.transforms import Batch
from eagerflow.nest import Structure


@dataclass(frozen=True)
class _Rule:
    """How one leaf is padded. A size of None stands for the largest in the batch."""

    sizes: list[int | None]
    fill: np.ndarray


def _sizes_in(padded_shape: Structure) -> list[int | None]:
    if isinstance(padded_shape, TensorShape):
        return list(padded_shape.as_list())
    is_listed = isinstance(padded_shape, list | tuple) or np.ndim(padded_shape)
    given = padded_shape if is_listed else [padded_shape]
    sizes = [-1 if size is None else as_int(size) for size in given]
    if min(sizes, default=0) < -1:
        raise ValueError(f"A padded size is None, -1 or at least 0, which {sizes} are not.")
    return [None if size == -1 else size for size in sizes]


def _fill_for(value: TensorLike | None, dtype: dtypes.DType) -> np.ndarray:
    if value is None:
        return np.zeros((), dtypes.numpy_dtype(dtype))
    tensor = as_tensor(value, None if hasattr(value, "dtype") else dtype)
    if tensor.ndim:
        raise ValueError(f"A padding value must be a scalar, not {tensor._describe()}.")
    if tensor.dtype is not dtype:
        raise TypeError(f"A padding value of {tensor.dtype.name} cannot pad {dtype.name}.")
    return tensor._peek()


def _rule_for(like: Tensor | TensorSpec, padded_shape: Structure, value: Structure) -> _Rule:
    if not isinstance(like, Tensor | TensorSpec):
        raise TypeError("Datasets cannot be padded. Use flat_map to turn windows into tensors.")
    rank = like.shape.rank
    if padded_shape is None and rank is None:
        raise ValueError("Elements of unknown rank need padded_shapes.")
    sizes = [None] * len(like.shape) if padded_shape is None else _sizes_in(padded_shape)
    if rank not in (None, len(sizes)):
        raise ValueError(f"The padded shape {sizes} does not fit elements of shape {like.shape}.")
    return _Rule(list(sizes), _fill_for(value, like.dtype))


def _padded(rule: _Rule, *tensors: Tensor) -> Tensor:
    arrays = [x._peek() for x in tensors]
    if any(x.ndim != len(rule.sizes) or x.dtype != rule.fill.dtype for x in arrays):
        kinds = sorted({x._describe() for x in tensors})
        raise errors.InvalidArgumentError(f"A batch needs one rank and dtype, not {kinds}.")
    largest = [max(sizes) for sizes in zip(*[x.shape for x in arrays], strict=True)]
    shape = [most if size is None else size for size, most in zip(rule.sizes, largest, strict=True)]
    if any(most > size for most, size in zip(largest, shape, strict=True)):
        raise errors.DataLossError(f"Elements of up to {largest} cannot be padded to {shape}.")
    batch = np.full([len(arrays), *shape], rule.fill, rule.fill.dtype)
    for row, array in enumerate(arrays):
        batch[row, ...][tuple(map(slice, array.shape))] = array
    return from_host(batch)


class Padding:
    """The user's `padded_shapes` and `padding_values`, for the elements of `source`."""

    def __init__(self, source: Stage, shapes: Structure, values: Structure) -> None:
        self.source, self.shapes, self.values = source, shapes, values
        if source.has_static_spec:
            map_leaves(self._require_room, source.spec(), self.rules(source.spec()))

    @staticmethod
    def _require_room(spec: TensorSpec, rule: _Rule) -> None:
        for known, size in zip(spec.shape.dims or (), rule.sizes, strict=False):
            if known is not None and size is not None and size < known:
                raise ValueError(f"Elements of shape {spec.shape} do not fit into {rule.sizes}.")

    def rules(self, like: Structure) -> Structure:
        """A rule for each leaf of an element, or of its spec."""
        shapes, values = self.shapes, self.values
        if shapes is None:
            shapes = map_leaves(lambda _: None, like)
        if not isinstance(values, tuple | Mapping):  # one for all
            values = map_leaves(lambda _: self.values, like)
        for name, given in ("padded_shapes", shapes), ("padding_values", values):
            try:
                map_leaves(lambda *_: None, like, given)
            except TypeError as error:
                cls = ValueError if isinstance(given, tuple | Mapping) else TypeError
                raise cls(f"{name} must be nested as the elements are. {error}") from None
        return map_leaves(_rule_for, like, shapes, values)

    def spec(self, batch_size: int | None) -> Structure:
        """The spec of a padded batch."""

        def batched(spec: TensorSpec, rule: _Rule) -> TensorSpec:
            # A spec that comes from trying one element does not show which sizes vary.
            is_guessed = not self.source.has_static_spec and spec.shape.is_fully_defined()
            sizes = rule.sizes if self.shapes is not None or is_guessed else list(spec.shape)
            return TensorSpec([batch_size, *sizes], spec.dtype)

        return map_leaves(batched, self.source.spec(), self.rules(self.source.spec()))


class PaddedBatch(Batch):
    name = "padded_batch"

    def __init__(self, padding: Padding, size: int, drops: bool) -> None:
        super().__init__(padding.source, size, drops)
        self.padding = padding

    def _batch_of(self, items: Items) -> Structure:
        elements = self.inputs[0].elements(items)
        return map_leaves(_padded, self.padding.rules(elements[0]), *elements)

    def infer_spec(self) -> Structure:
        return self.padding.spec(self.size if self.drops else None)


class Buckets(Stage):
    """Batches elements of similar lengths. Without `padding`, it only stacks them."""

    name = "buckets"

    def __init__(
        self,
        source: Stage,
        length_of: Callable[..., TensorLike],
        boundaries: Sequence[int],
        sizes: Sequence[int],
        padding: Padding | None,
        pads_to_boundary: bool,
        drops: bool,
    ) -> None:
        groups = Groups(source, self._bucket_for, lambda key: sizes[int(key)])
        super().__init__([groups], *boundaries, *sizes, int(drops))
        self.length_of, self.boundaries, self.sizes = length_of, boundaries, sizes
        self.padding, self.pads_to_boundary, self.drops = padding, pads_to_boundary, drops
        self.has_datasets = False

    def _bucket_for(self, *parts: Structure) -> int:
        length = one_integer(self.length_of(*parts), "element_length_func")
        for number, boundary in enumerate(self.boundaries):
            if length < boundary:
                return number
        if self.pads_to_boundary:
            raise errors.InvalidArgumentError(
                f"With pad_to_bucket_boundary, each length must be below a boundary. {length} is "
                f"below none of {self.boundaries}."
            )
        return len(self.boundaries)

    def read(self, cursor: Cursor, count: int) -> Reading:
        batches: list[Structure] = []
        while len(batches) < count and len(item := (yield cursor.inputs[0], 1)):
            [(key, group)] = item
            if not self.drops or len(group) == self.sizes[int(key)]:
                batches.append(self._batch_of(int(key), group._stage.items))
        return boxed(batches)

    def _batch_of(self, number: int, elements: Items) -> Structure:
        if self.padding is None:
            return map_leaves(lambda *parts: stack(parts), *elements)
        rules = self.padding.rules(elements[0])
        if self.pads_to_boundary:
            longest = self.boundaries[number] - 1

            def to_boundary(rule: _Rule, sizes: Sequence[int | None]) -> _Rule:
                return _Rule([longest if size is None else size for size in sizes], rule.fill)

            rules = map_leaves(to_boundary, rules, self._open_shapes(self.padding, rules))
        return map_leaves(_padded, rules, *elements)

    @staticmethod
    def _open_shapes(padding: Padding, rules: Structure) -> Structure:
        """For each leaf, its sizes, with None for those that go up to the boundary."""
        if padding.shapes is None and padding.source.has_static_spec:
            return map_leaves(lambda spec: list(spec.shape), padding.source.spec())
        if padding.shapes is None and sum([len(rule.sizes) for rule in leaves(rules)]) > 1:
            raise ValueError(
                "After a map, it is unknown which axes pad_to_bucket_boundary should pad. Give "
                "padded_shapes, with None for each of those."
            )
        return map_leaves(lambda rule: rule.sizes, rules)

    def infer_spec(self) -> Structure:
        if self.padding is not None:
            return self.padding.spec(None)
        _, group = self.inputs[0].spec()
        return map_leaves(
            lambda spec: TensorSpec(TensorShape([None]) + spec.shape, spec.dtype),
            group.element_spec,
        )
