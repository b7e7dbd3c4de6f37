"""`SparseTensor`: some elements of a tensor that is zero elsewhere."""

from __future__ import annotations

from typing import NoReturn, Self

import numpy as np

from eagerflow import dtypes
from eagerflow.array.gathering import GATHER_ND, gather
from eagerflow.array.shaping import reshape
from eagerflow.core.conversion import as_ints, as_tensor
from eagerflow.core.shapes import TensorShape
from eagerflow.core.sparse_form import SparseForm
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.errors import InvalidArgumentError
from eagerflow.kernels import Shape
from eagerflow.kernels.cpu.row_order import keep_orders


class SparseTensor(SparseForm):
    """A tensor of `dense_shape` that has `values[k]` at `indices[k]`, and is zero elsewhere.

    The indices are int64, of shape `[entries, rank]`. They may come in any order, and the values of
    a repeated one add up. Ops check their range. A variable among the arguments is read at once.
    """

    __slots__ = ()
    __array_ufunc__ = None  # so that `array * sparse` comes to `__rmul__`

    _dense_shape: Shape

    def __init__(self, indices: TensorLike, values: TensorLike, dense_shape: TensorLike) -> None:
        indices, values = as_tensor(indices, dtypes.int64), as_tensor(values)
        shape = as_ints(dense_shape)
        if indices.dtype is not dtypes.int64:
            raise TypeError(f"The indices must be int64, not {indices._describe()}. Use cast().")
        if values.ndim != 1 or indices._array.shape != (len(values), len(shape)):
            raise ValueError(
                f"A SparseTensor of {list(shape)} needs a vector of values and {len(shape)} "
                f"coordinates for each, not {values._describe()} and {indices._describe()}."
            )
        if min(shape, default=0) < 0:
            raise ValueError(f"The dense_shape {list(shape)} has a negative size.")
        self._indices, self._values, self._dense_shape = indices, values, shape
        self._keep_orders()

    @property
    def dense_shape(self) -> Tensor:
        """The shape of the whole tensor, as a vector of int64."""
        return as_tensor(np.array(self._dense_shape, np.int64))

    def get_shape(self) -> TensorShape:
        """The same as `shape`."""
        return self.shape

    def with_values(self, new_values: TensorLike) -> SparseTensor:
        """The same indices with other values, of any dtype."""
        return SparseTensor(self._indices, new_values, self._dense_shape)

    def _keep_orders(self) -> None:
        """Lets products sort these indices only once, for as long as their tensor lives."""
        if len(self._dense_shape) == 2 and type(self._indices._array) is np.ndarray:
            keep_orders(self._indices._array, self._indices)

    def _with_parts(self, values: Tensor, indices: Tensor) -> Self:
        other = super()._with_parts(values, indices)
        other._keep_orders()
        return other

    def _components(self) -> list[Tensor]:
        return [self._indices, self.values, self.dense_shape]

    def _describe(self) -> str:
        return f"sparse {self.dtype.name}{list(self._dense_shape)}"

    def _as_tensor(self) -> NoReturn:
        raise ValueError(
            f"This op takes dense tensors, not a SparseTensor ({self._describe()}). Use an op of "
            "tf.sparse, such as sparse_dense_matmul or map_values; write `sparse * dense` in that "
            "order; or convert it with tf.sparse.to_dense."
        )

    def __array__(self, dtype: object = None, copy: bool | None = None) -> NoReturn:
        raise TypeError("A SparseTensor is no array. Use tf.sparse.to_dense or tf.sparse.to_scipy.")

    def _under_entries(self, dense: TensorLike, op_name: str) -> Tensor:
        """The elements of a dense tensor at the indices. It broadcasts, without being repeated."""
        x = as_tensor(dense, self.dtype)
        added = len(self._dense_shape) - x.ndim
        sizes = {added + axis: size for axis, size in enumerate(x._array.shape) if size != 1}
        if added < 0 or any(self._dense_shape[axis] != size for axis, size in sizes.items()):
            raise InvalidArgumentError(
                f"{op_name}({self._describe()}, {x._describe()}): the dense operand must broadcast "
                "to the shape of the sparse one."
            )
        x = reshape(x, list(sizes.values()))
        return GATHER_ND.run((x, gather(self._indices, list(sizes), axis=1))) if sizes else x

    def __mul__(self, dense: TensorLike) -> SparseTensor:
        return self._with_values(self.values * self._under_entries(dense, "SparseDenseCwiseMul"))

    __rmul__ = __mul__

    def __truediv__(self, dense: TensorLike) -> SparseTensor:
        return self._with_values(self.values / self._under_entries(dense, "SparseDenseCwiseDiv"))

    def __reduce__(self) -> tuple[object, ...]:
        return SparseTensor, (self._indices, self._values, self._dense_shape)

    def __repr__(self) -> str:
        return (
            f"SparseTensor(indices={self._indices!s}, values={self._values!s}, "
            f"dense_shape={self._dense_shape})"
        )


def require_sparse(value: object, function: str) -> SparseTensor:
    """The value, if it is a `SparseTensor`."""
    if not isinstance(value, SparseTensor):
        raise TypeError(
            f"sparse.{function} needs a SparseTensor, not a {type(value).__name__}. Make one with "
            "tf.sparse.from_dense or tf.sparse.from_scipy."
        )
    return value
