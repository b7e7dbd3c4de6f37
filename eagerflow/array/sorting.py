"""Ops that order, search and count elements."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from eagerflow import dtypes
from eagerflow.core.conversion import as_tensor
from eagerflow.core.op import Op, not_implemented
from eagerflow.core.tensor import Tensor, Value
from eagerflow.kernels import Array


class Unique(NamedTuple):
    """The distinct values `y`, and for each input element its position `idx` among them."""

    y: Tensor
    idx: Tensor


def _unique(x: Array, dtype: dtypes.DType) -> tuple[Array, Array]:
    if x.ndim != 1:
        raise ValueError("the input must be a vector")
    _, first, groups = np.unique(x, return_index=True, return_inverse=True, equal_nan=False)
    order = np.argsort(first)
    return x[first[order]], np.argsort(order)[groups].astype(dtypes.numpy_dtype(dtype))


UNIQUE = Op(
    "Unique", _unique, [dtypes.REAL | dtypes.BOOL], [not_implemented("Unique")], widens=True
)


def unique(x: Value, out_idx: Any = dtypes.int32, name: str | None = None) -> Unique:
    """The distinct values of a vector, in the order in which they first appear."""
    return Unique(*UNIQUE.run((as_tensor(x),), (dtypes.as_dtype(out_idx),)))
