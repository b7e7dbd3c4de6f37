"""What `IndexedSlices` and `SparseTensor` have in common."""

from __future__ import annotations

from typing import Self

from eagerflow import dtypes
from eagerflow.core.conversion import as_tensor
from eagerflow.core.shapes import TensorShape
from eagerflow.core.tensor import Convertible, Tensor, TensorLike
from eagerflow.kernels import Shape


class SparseForm(Convertible):
    """A tensor that is held as some values and their indices, and is zero elsewhere."""

    __slots__ = ("_dense_shape", "_indices", "_values")

    _dense_shape: Shape | None
    _indices: Tensor
    _values: TensorLike

    @property
    def values(self) -> Tensor:
        """The elements or rows that it holds."""
        return as_tensor(self._values)

    @property
    def indices(self) -> Tensor:
        """Where each of the values belongs."""
        return self._indices

    @property
    def shape(self) -> TensorShape:
        """The shape of the whole tensor."""
        return TensorShape(self._dense_shape)

    @property
    def dtype(self) -> dtypes.DType:
        """The type of the elements."""
        return self.values.dtype

    @property
    def device(self) -> str:
        """The name of the device that holds the values."""
        return self.values.device

    def _with_parts(self, values: Tensor, indices: Tensor) -> Self:
        """One of the same class and dense shape. Nothing is checked."""
        other = object.__new__(type(self))
        other._values, other._indices, other._dense_shape = values, indices, self._dense_shape
        return other

    def _with_values(self, values: Tensor) -> Self:
        return self._with_parts(values, self._indices)

    def __neg__(self) -> Self:
        return self._with_values(-self.values)
