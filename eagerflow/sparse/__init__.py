"""Sparse tensors, and their products with dense ones."""

from eagerflow.namespaces import explain_missing_names
from eagerflow.sparse.arithmetic import add, map_values, reduce_sum
from eagerflow.sparse.conversion import eye, from_dense, from_scipy, to_dense, to_scipy
from eagerflow.sparse.ordering import reorder, transpose
from eagerflow.sparse.products import sparse_dense_matmul
from eagerflow.sparse.tensor import SparseTensor

__all__ = [
    "SparseTensor",
    "add",
    "eye",
    "from_dense",
    "from_scipy",
    "map_values",
    "reduce_sum",
    "reorder",
    "sparse_dense_matmul",
    "to_dense",
    "to_scipy",
    "transpose",
]

explain_missing_names(__name__)
