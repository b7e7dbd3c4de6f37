"""`tensor[key]` with NumPy's rules, and the functions that spell out slice notation."""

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
from eagerflow.core.conversion import as_indices, as_ints, as_tensor
from eagerflow.core.examples import BatchedValueError
from eagerflow.core.tensor import Operand, Subscript, Tensor, TensorLike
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
    """`source[key]` for a key with index arrays: it slices first, and then gathers."""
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
    """Expands a key to one part for each axis: `...` to whole slices, a mask to coordinates."""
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
    """Indexes some axes of `x` with arrays, which broadcast. The arrays' axes start at `place`."""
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


def slice_by_size(
    input_: TensorLike, begin: TensorLike, size: TensorLike, name: str | None = None
) -> Tensor:
    """The block that starts at `begin` and has `size`, where -1 means up to the end."""
    x, sizes = as_tensor(input_), as_ints(size)
    try:
        starts = as_ints(begin)
    except BatchedValueError:
        if as_tensor(begin).shape != [x.ndim] or len(sizes) != x.ndim or min(sizes) < -1:
            raise
        return _from_batched_starts(x, cast(begin, int64), sizes)
    shape, key = x._array.shape, []
    for start, count, length in zip(starts, sizes, shape, strict=False):
        stop = length if count == -1 else start + count
        if 0 <= start <= stop <= length:
            key.append(slice(start, stop))
    if not len(key) == len(starts) == len(sizes) == len(shape):
        raise InvalidArgumentError(
            f"Slice({x._describe()}): no block has begin {list(starts)} and size {list(sizes)}."
        )
    return STRIDED_SLICE.run((x,), (tuple(key),))


def _from_batched_starts(x: Tensor, starts: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """Inside `vmap`, each example gathers its own block. A size of -1 needs a start of 0."""
    for axis, count in enumerate(sizes):
        # With -1, a start other than 0 leads beyond the end, and the gather raises.
        offsets = np.arange(x.shape[axis] if count == -1 else count)
        x = take(x, starts[axis] + as_tensor(offsets), axis)
    return x


def strided_slice(
    input_: TensorLike,
    begin: TensorLike,
    end: TensorLike,
    strides: TensorLike | None = None,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    var: Operand | None = None,
    name: str | None = None,
) -> Tensor:
    """`input_[begin[0]:end[0]:strides[0], ...]`.

    Bit `i` of a mask changes part `i` of that key: `begin_mask` and `end_mask` leave out that
    bound, `ellipsis_mask` makes it `...`, `new_axis_mask` makes it None, and `shrink_axis_mask`
    makes it the integer `begin[i]`. Given a variable `var`, it slices that in place of `input_`,
    and the result has `assign`.
    """
    starts, stops = as_ints(begin), as_ints(end)
    steps = (1,) * len(starts) if strides is None else as_ints(strides)
    if not len(starts) == len(stops) == len(steps):
        raise InvalidArgumentError("StridedSlice: begin, end and strides differ in length.")
    key: list[Subscript] = []
    for position, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        bit = 1 << position
        if ellipsis_mask & bit:
            key.append(...)
        elif new_axis_mask & bit:
            key.append(None)
        elif shrink_axis_mask & bit:
            key.append(start)
        else:
            first = None if begin_mask & bit else start
            key.append(slice(first, None if end_mask & bit else stop, step))
    return (as_tensor(input_) if var is None else var)[tuple(key)]
