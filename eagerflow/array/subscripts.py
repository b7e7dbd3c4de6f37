"""`tensor[key]`: slices, masks, and arrays of indices with NumPy's rules."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from eagerflow.array.casting import cast
from eagerflow.array.dynamic_slicing import SLICE_AT
from eagerflow.array.gathering import Gatherable, boolean_mask, gather, gather_nd, take
from eagerflow.array.joining import stack, unstack
from eagerflow.array.selecting import where
from eagerflow.array.shaping import broadcast_to, transpose
from eagerflow.array.slicing import STRIDED_SLICE, NotASlice, as_key, picks_several
from eagerflow.core.conversion import as_indices, as_tensor
from eagerflow.core.tensor import Subscript, Tensor, TensorLike
from eagerflow.dtypes import int64
from eagerflow.errors import InvalidArgumentError

_WHOLE = slice(None)


def is_mask(key: Subscript) -> bool:
    """Whether an index is a boolean tensor or array."""
    return getattr(key, "dtype", None) == np.bool_


def getitem(tensor: TensorLike, key: Subscript) -> Tensor:
    """`tensor[key]`."""
    if is_mask(key):
        return boolean_mask(tensor, _as_array(key))
    indices: list[Tensor] = []
    try:
        plain = as_key(key, indices)
    except NotASlice:
        pass
    else:
        if indices:
            return SLICE_AT.run((as_tensor(tensor), *indices), (plain,))
        return STRIDED_SLICE.run((as_tensor(tensor),), (plain,))
    return _by_arrays(tensor, list(key) if isinstance(key, tuple | list) else [key])


def _by_arrays(source: TensorLike, given: list[Subscript]) -> Tensor:
    """First the slices and integers are applied. Then the arrays gather from what is left."""
    x = source if isinstance(source, Gatherable) else as_tensor(source)
    shape = x._dims() if isinstance(x, Gatherable) else x._array.shape
    parts = _one_for_each_axis(given, shape)
    arrays: dict[int, Tensor] = {}  # by their axis, once the slices are applied
    slices: list[Subscript] = []
    axis, lengths = 0, iter(shape)
    for part in parts:
        length = 1 if part is None else next(lengths)
        if isinstance(part, Tensor) and picks_several(part):
            index = cast(part, int64)
            arrays[axis], part = where(index < 0, index + length, index), _WHOLE
        slices.append(part)
        axis += part is None or isinstance(part, slice)
    if not all(part is _WHOLE for part in slices):
        x = getitem(as_tensor(x), tuple(slices))

    # NumPy puts the arrays' axes first if a slice, None or `...` parts two arrays or integers.
    are_picks = [not (part is None or part is ... or isinstance(part, slice)) for part in given]
    first, count = are_picks.index(True), sum(are_picks)
    place = min(arrays) if all(are_picks[first : first + count]) else 0
    if list(arrays) == [place]:
        if isinstance(x, Gatherable):  # of a variable, this reads only those rows
            return gather(x, arrays[place], axis=place)
        return take(x, arrays[place], place)
    return _gathered(as_tensor(x), arrays, place)


def _one_for_each_axis(given: Sequence[Subscript], shape: Sequence[int]) -> list[Subscript]:
    """The parts, with whole slices for `...` and the rest, and coordinates for a mask."""
    parts: list[Subscript] = [_as_array(p) if picks_several(p) else p for p in given]
    widths = [p.ndim if isinstance(p, Tensor) and is_mask(p) else p is not None for p in parts]
    ellipses = sum(part is ... for part in parts)
    spare = len(shape) - sum(widths) + ellipses
    if spare < 0 or ellipses > 1:
        cause = "too many indices" if spare < 0 else "more than one `...`"
        raise InvalidArgumentError(f"There are {cause} for the shape {list(shape)}.")
    result: list[Subscript] = []
    for part in parts if ellipses else [*parts, ...]:
        if part is ...:
            result += [_WHOLE] * spare
        elif isinstance(part, Tensor) and is_mask(part):
            axis = sum(each is not None for each in result)
            if not part.ndim or part.shape != shape[axis : axis + part.ndim]:
                raise ValueError(
                    f"The mask {part._describe()} does not fit {list(shape)} at axis {axis}."
                )
            result += unstack(where(part), axis=1)
        else:
            result.append(part)
    return result


def _as_array(part: Subscript) -> Tensor:
    array = as_indices(part)  # type: ignore[arg-type]
    if not (array.dtype.is_integer or array.dtype.is_bool):
        raise TypeError(f"An array of indices holds integers or bools, not {array.dtype.name}.")
    return array


def _gathered(x: Tensor, arrays: dict[int, Tensor], place: int) -> Tensor:
    """The arrays, broadcast together, index their axes. Their own axes start at `place`."""
    shapes = [index._array.shape for index in arrays.values()]
    try:
        common = np.broadcast_shapes(*shapes)
    except ValueError:
        raise InvalidArgumentError(f"Indices of the shapes {shapes} do not broadcast.") from None
    vectors = stack([broadcast_to(index, common) for index in arrays.values()], -1)
    others = [axis for axis in range(x.ndim) if axis not in arrays]
    picked = gather_nd(transpose(x, [*arrays, *others]), vectors)
    rank = len(common)
    rest = range(rank, picked.ndim)
    return transpose(picked, [*rest[:place], *range(rank), *rest[place:]]) if place else picked
