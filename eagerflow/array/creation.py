"""New tensors: constants, ranges, and facts about shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from eagerflow import dtypes, errors
from eagerflow.array.casting import cast, stop_gradient
from eagerflow.array.shaping import broadcast_to, reshape
from eagerflow.core.conversion import as_int, as_ints, as_tensor
from eagerflow.core.derivatives import passthrough
from eagerflow.core.devices import Device, current_device
from eagerflow.core.float_errors import quietly
from eagerflow.core.interpreters import is_for_any_size, threads
from eagerflow.core.op import Op
from eagerflow.core.placement import off_the_host
from eagerflow.core.sparse_form import SparseForm
from eagerflow.core.tensor import Operand, Tensor, TensorLike, from_host, wrap
from eagerflow.dtypes import DType, DTypeLike, numpy_dtype
from eagerflow.kernels import Array, Shape


def _fill(value: Array, shape: tuple[int, ...]) -> Array:
    if value.ndim:
        raise ValueError("the value must be a scalar")
    result = np.empty(shape, value.dtype, like=value)
    result[...] = value
    return result


FILL: Op[Tensor, Shape] = Op(
    "Fill", _fill, [dtypes.ANY], [passthrough], linear=True, broadcasts=True, attrs=("shape",)
)
_LONGEST_SLICED_RANGE = 1 << 26
_RANGE_DTYPES = (dtypes.int32, dtypes.int64, dtypes.float32, dtypes.float64)


def filled(shape: tuple[int, ...], number: int, dtype: DType, device: Device) -> Tensor:
    """A constant tensor of zeros or ones."""
    try:
        array = device.backend.zeros(shape, numpy_dtype(dtype))
        if number:
            array.fill(number)
    except errors.KERNEL_ERRORS as error:
        raise errors.from_kernel_error(error, f"Fill({dtype.name}{list(shape)})") from None
    return wrap(array, device.kinds[array.dtype])


def _filled_like(input: TensorLike, number: int, dtype: DTypeLike | None) -> Tensor:
    x = as_tensor(input)
    dtype = x.dtype if dtype is None else dtypes.as_dtype(dtype)
    return filled(x._array.shape, number, dtype, threads.state.device or x._kind.device)


def _refuse_layout(layout: object) -> None:
    if layout is not None:
        raise errors.UnimplementedError("The argument `layout` needs DTensor, which is left out.")


def constant(
    value: TensorLike,
    dtype: DTypeLike | None = None,
    shape: TensorLike | None = None,
    name: str = "Const",
) -> Tensor:
    """`value` as a tensor. With `shape`, it is reshaped, or repeated if it is one number."""
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    tensor = as_tensor(value, dtype)
    if dtype is not None and tensor.dtype is not dtype:
        raise TypeError(f"Expected a tensor of dtype {dtype.name}, got {tensor._describe()}.")
    if isinstance(value, Operand) and (shape is not None or not isinstance(value, Tensor)):
        tensor = stop_gradient(tensor)  # as in TensorFlow
    if shape is None:
        return tensor
    dims = as_ints(shape)
    if math.prod(dims) == tensor._array.size:
        return reshape(tensor, dims)
    if tensor._array.size == 1:
        return fill(dims, reshape(tensor, ()))
    raise TypeError(f"A constant of shape {list(dims)} cannot hold {tensor._describe()}.")


def zeros(
    shape: TensorLike,
    dtype: DTypeLike = dtypes.float32,
    name: str | None = None,
    layout: None = None,
) -> Tensor:
    """A tensor of zeros."""
    _refuse_layout(layout)
    return filled(as_ints(shape), 0, dtypes.as_dtype(dtype), current_device())


def ones(
    shape: TensorLike,
    dtype: DTypeLike = dtypes.float32,
    name: str | None = None,
    layout: None = None,
) -> Tensor:
    """A tensor of ones."""
    _refuse_layout(layout)
    return filled(as_ints(shape), 1, dtypes.as_dtype(dtype), current_device())


def zeros_like(
    input: TensorLike, dtype: DTypeLike | None = None, name: str | None = None, layout: None = None
) -> Tensor:
    """Zeros in the shape of `input`."""
    _refuse_layout(layout)
    return _filled_like(input, 0, dtype)


def ones_like(
    input: TensorLike, dtype: DTypeLike | None = None, name: str | None = None, layout: None = None
) -> Tensor:
    """Ones in the shape of `input`."""
    _refuse_layout(layout)
    return _filled_like(input, 1, dtype)


def fill(
    dims: TensorLike, value: TensorLike, name: str | None = None, layout: None = None
) -> Tensor:
    """A tensor with the scalar `value` everywhere."""
    _refuse_layout(layout)
    return FILL.run((off_the_host(as_tensor(value)),), (as_ints(dims),))


def _arange(start: np.ndarray, limit: np.ndarray, delta: np.ndarray) -> np.ndarray:
    if start.ndim or limit.ndim or delta.ndim:
        raise ValueError("start, limit and delta must be scalars")
    if not ((delta > 0 and start <= limit) or (delta < 0 and start >= limit)):
        raise ValueError(f"steps of {delta} do not lead from {start} to {limit}")
    if start.dtype.kind in "iu":
        return np.arange(int(start), int(limit), int(delta), dtype=start.dtype)
    count = math.ceil(abs((limit - start) / delta))
    return (float(start) + np.arange(count) * float(delta)).astype(start.dtype)


def range(
    start: TensorLike,
    limit: TensorLike | None = None,
    delta: TensorLike = 1,
    dtype: DTypeLike | None = None,
    name: str = "range",
) -> Tensor:
    """The numbers from `start` up to, but without, `limit`. One argument is the limit."""
    if limit is None:
        start, limit = 0, start
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    bounds = [as_tensor(bound, dtype) for bound in (start, limit, delta)]
    if dtype is None:
        if any(bound.dtype not in _RANGE_DTYPES for bound in bounds):
            raise errors.InvalidArgumentError("Range: the bounds must be 32- or 64-bit numbers.")
        dtype = max((bound.dtype for bound in bounds), key=_RANGE_DTYPES.index)
    try:
        numbers = [cast(bound, dtype)._escape() for bound in bounds]
        first, last, step = numbers
        skips = is_for_any_size() and dtype.is_integer and abs(step) > 1
        if skips and abs(int(last) - int(first)) < _LONGEST_SLICED_RANGE:
            # A slice shows its step to an export, even where the range has just one element.
            return from_host(_arange(first, last, np.sign(step)))[:: abs(int(step))]
        return from_host(quietly(_arange, *numbers))
    except errors.KERNEL_ERRORS as error:
        raise errors.from_kernel_error(error, "Range") from None


def eye(
    num_rows: TensorLike,
    num_columns: TensorLike | None = None,
    batch_shape: TensorLike | None = None,
    dtype: DTypeLike = dtypes.float32,
    name: str | None = None,
) -> Tensor:
    """An identity matrix, or a batch of them."""
    rows = as_int(num_rows)
    columns = rows if num_columns is None else as_int(num_columns)
    matrix = zeros((rows, columns), dtype)
    np.fill_diagonal(matrix._array, 1)  # nobody has seen the tensor yet
    if batch_shape is None:
        return matrix
    return broadcast_to(matrix, (*as_ints(batch_shape), rows, columns))


def _dims(value: TensorLike) -> tuple[int, ...]:
    if isinstance(value, Operand | SparseForm) and value.shape.is_fully_defined():
        return tuple(value.shape)  # without reading a variable or building a dense tensor
    return as_tensor(value)._array.shape


def shape(input: TensorLike, out_type: DTypeLike | None = None, name: str | None = None) -> Tensor:
    """The shape of `input`, as a vector of int32 by default."""
    return constant(_dims(input), out_type or dtypes.int32)


def size(input: TensorLike, out_type: DTypeLike | None = None, name: str | None = None) -> Tensor:
    """The number of elements of `input`."""
    return constant(math.prod(_dims(input)), out_type or dtypes.int32)


def rank(input: TensorLike, name: str | None = None) -> Tensor:
    """The number of dimensions of `input`."""
    return constant(len(_dims(input)))


def shape_n(
    input: Sequence[TensorLike], out_type: DTypeLike = dtypes.int32, name: str | None = None
) -> list[Tensor]:
    """The shape of each tensor."""
    return [shape(each, out_type) for each in input]


def broadcast_dynamic_shape(shape_x: TensorLike, shape_y: TensorLike) -> Tensor:
    """The shape to which two shapes broadcast, as a vector."""
    sizes = as_ints(shape_x), as_ints(shape_y)
    dtype = next((x.dtype for x in (shape_x, shape_y) if isinstance(x, Operand)), dtypes.int32)
    try:
        return constant(np.broadcast_shapes(*sizes), dtype)
    except ValueError:
        raise errors.InvalidArgumentError(f"The shapes {sizes} do not broadcast.") from None
