"""Makes sparse tensors, and converts them to and from dense ones and SciPy's."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from eagerflow import dtypes
from eagerflow.array.casting import widened
from eagerflow.array.creation import ones, ones_like
from eagerflow.array.gathering import GATHER_ND
from eagerflow.array.selecting import where
from eagerflow.array.shaping import reshape
from eagerflow.core.conversion import as_int, as_tensor
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import DTypeLike
from eagerflow.errors import InvalidArgumentError
from eagerflow.interrupts import imported
from eagerflow.sparse.ordering import flat_indices, summed_into
from eagerflow.sparse.tensor import SparseTensor, require_sparse

if TYPE_CHECKING:
    from scipy.sparse import coo_array, sparray, spmatrix


def eye(
    num_rows: TensorLike,
    num_columns: TensorLike | None = None,
    dtype: DTypeLike = dtypes.float32,
    name: str | None = None,
) -> SparseTensor:
    """A sparse identity matrix."""
    shape = as_int(num_rows), as_int(num_rows if num_columns is None else num_columns)
    diagonal = np.arange(min(shape))
    return SparseTensor(np.stack([diagonal, diagonal], 1), ones([len(diagonal)], dtype), shape)


def from_dense(tensor: TensorLike, name: str | None = None) -> SparseTensor:
    """The elements that are not zero, in row-major order."""
    x = as_tensor(tensor)
    indices = where(x)
    return SparseTensor(indices, GATHER_ND.run((x, indices)), x._array.shape)


def to_dense(
    sp_input: SparseTensor,
    default_value: TensorLike | None = None,
    validate_indices: bool = True,
    name: str | None = None,
) -> Tensor:
    """The whole tensor, with `default_value` or else zero where there is no entry.

    With `validate_indices`, the indices must be in row-major order, and none may repeat. Without
    it, the values of a repeated index add up. An index out of range raises either way.
    """
    x = require_sparse(sp_input, "to_dense")
    flat = flat_indices(x, bool(validate_indices))

    def placed(values: Tensor) -> Tensor:
        return reshape(summed_into(math.prod(x._dense_shape), flat, values), x._dense_shape)

    if default_value is None:
        return placed(x.values)
    default = as_tensor(default_value, x.dtype)
    if default.ndim:
        raise InvalidArgumentError(
            f"SparseToDense: default_value must be a scalar, not {default._describe()}."
        )
    return where(placed(ones_like(flat, dtypes.int32)) > 0, placed(x.values), default)


def from_scipy(matrix: sparray | spmatrix, dtype: DTypeLike | None = None) -> SparseTensor:
    """A copy of a sparse array or matrix of SciPy, in row-major order and with each index once."""
    scipy_sparse = imported("scipy.sparse")
    if not scipy_sparse.issparse(matrix):
        raise TypeError(f"from_scipy needs a sparse array of SciPy, not a {type(matrix).__name__}.")
    compressed = matrix.ndim == 2 and matrix.format != "coo"  # rows sort faster than coordinates
    entries = matrix.tocsr(copy=True) if compressed else matrix.tocoo(copy=True)
    entries.sum_duplicates()
    entries = entries.tocoo(copy=False)
    values = as_tensor(entries.data, None if dtype is None else dtypes.as_dtype(dtype))
    return SparseTensor(np.stack(entries.coords, 1), values, entries.shape)


def to_scipy(sp_input: SparseTensor) -> coo_array:
    """A copy of the entries, as SciPy's `coo_array`. It has no 16-bit floats, so gets float32."""
    x = require_sparse(sp_input, "to_scipy")
    parts = widened(x.values).numpy(), tuple(x.indices.numpy().T)
    return imported("scipy.sparse").coo_array(parts, x._dense_shape)
