"""`IndexedSlices`: the gradient of a gather, without its rows of zeros."""

from __future__ import annotations

import copy

from eagerflow import dtypes
from eagerflow.core.conversion import as_indices, as_ints, as_tensor
from eagerflow.core.sparse_form import SparseForm
from eagerflow.core.tensor import Convertible, Tensor, TensorLike


class IndexedSlices(SparseForm):
    """Some rows of a tensor that is zero elsewhere. Rows with the same index add up.

    An op that needs a dense tensor converts it to one, which needs `dense_shape`.
    """

    __slots__ = ()

    def __init__(
        self, values: TensorLike, indices: TensorLike, dense_shape: TensorLike | None = None
    ) -> None:
        # Numbers and arrays are converted when they are used: only then is their dtype known.
        self._values = as_tensor(values) if isinstance(values, Convertible) else copy.copy(values)
        self._indices = as_indices(indices)
        self._dense_shape = None if dense_shape is None else as_ints(dense_shape)

    @property
    def dense_shape(self) -> Tensor | None:
        """The shape of the whole tensor, as a tensor, or None."""
        return None if self._dense_shape is None else as_tensor(self._dense_shape, dtypes.int32)

    def _components(self) -> list[Tensor]:
        if (dense_shape := self.dense_shape) is None:
            return [self.values, self._indices]
        return [self.values, self._indices, dense_shape]

    def __repr__(self) -> str:
        return (
            f"IndexedSlices(indices={self._indices}, values={self.values}, "
            f"dense_shape={self._dense_shape})"
        )
