"""Sums of sparse tensors, and functions of their values."""

from __future__ import annotations

from collections.abc import Callable

from eagerflow import dtypes, nest
from eagerflow.array.creation import ones_like, zeros_like
from eagerflow.array.gathering import gather, take
from eagerflow.array.joining import concat
from eagerflow.array.selecting import where
from eagerflow.core.conversion import as_axis, as_ints, as_tensor
from eagerflow.core.tensor import AxesLike, Tensor, TensorLike
from eagerflow.debugging import assert_equal
from eagerflow.errors import InvalidArgumentError
from eagerflow.nest import Structure
from eagerflow.sparse.conversion import to_dense
from eagerflow.sparse.ordering import along_axes, flat_indices, merged, summed_into
from eagerflow.sparse.tensor import SparseTensor, require_sparse


def _require_same_shape(op_name: str, a: SparseTensor, b: SparseTensor | Tensor) -> None:
    if a.shape != b.shape:
        raise InvalidArgumentError(
            f"{op_name}({a._describe()}, {b._describe()}): the shapes must be the same."
        )


def add(a: TensorLike, b: TensorLike, threshold: TensorLike = 0) -> SparseTensor | Tensor:
    """The sum of two tensors of one shape. It is sparse if both are, and then in row-major order.

    Where entries add up to less than `threshold` in magnitude, their sum is left out.
    """
    a, b = (a, b) if isinstance(a, SparseTensor) else (b, a)
    if not isinstance(a, SparseTensor):
        raise TypeError("sparse.add needs at least one SparseTensor. For dense ones, use tf.add.")
    keeps_all = isinstance(threshold, int | float) and threshold <= 0
    if not isinstance(b, SparseTensor):
        if not keeps_all:
            raise ValueError(
                "sparse.add: the sum with a dense tensor is dense, so has no threshold."
            )
        dense = as_tensor(b, a.dtype)
        _require_same_shape("SparseTensorDenseAdd", a, dense)
        return to_dense(a, validate_indices=False) + dense
    _require_same_shape("SparseAdd", a, b)
    indices, values = concat([a.indices, b.indices], 0), concat([a.values, b.values], 0)
    total, targets = merged(SparseTensor(indices, values, a._dense_shape))
    if keeps_all:
        return total
    terms = summed_into(len(total.values), targets, ones_like(targets))  # how many make each sum
    kept = where((terms == 1) | ~(abs(total.values) < threshold))[:, 0]
    return SparseTensor(gather(total.indices, kept), take(total.values, kept, 0), a._dense_shape)


def reduce_sum(
    sp_input: SparseTensor,
    axis: AxesLike = None,
    keepdims: bool | None = None,
    output_is_sparse: bool = False,
    name: str | None = None,
) -> SparseTensor | Tensor:
    """The sum over these axes, or over all. It is dense, unless `output_is_sparse`."""
    x = require_sparse(sp_input, "reduce_sum")
    if x.dtype is dtypes.bool:
        raise InvalidArgumentError(f"SparseReduceSum({x._describe()}): bools have no sum.")
    flat_indices(x)  # checks the coordinates that are dropped, too
    shape = x._dense_shape
    given = range(len(shape)) if axis is None else as_ints(axis)
    summed = {as_axis(each, len(shape), "SparseReduceSum") for each in given}
    if keepdims:
        is_kept = as_tensor([each not in summed for each in range(len(shape))], dtypes.bool)
        sizes = [1 if each in summed else size for each, size in enumerate(shape)]
        terms = SparseTensor(where(is_kept, x.indices, zeros_like(x.indices)), x.values, sizes)
    else:
        terms = along_axes(x, [each for each in range(len(shape)) if each not in summed])
    return merged(terms)[0] if output_is_sparse else to_dense(terms, validate_indices=False)


def map_values(
    op: Callable[..., TensorLike], *args: Structure, **kwargs: Structure
) -> SparseTensor:
    """Calls `op` with the values of each sparse argument, and gives its result their indices.

    The sparse arguments may be nested, and must all have the same shape and indices.
    """
    found = [x for x in nest.flatten((args, kwargs)) if isinstance(x, SparseTensor)]
    if not found:
        raise ValueError("sparse.map_values needs a SparseTensor among its arguments.")
    first, problem = found[0], "sparse.map_values: the arguments have different indices."
    for other in found[1:]:
        _require_same_shape("sparse.map_values", first, other)
        if other.indices.shape != first.indices.shape:
            raise InvalidArgumentError(problem)
        if other.indices is not first.indices:
            assert_equal(first.indices, other.indices, problem)
    args, kwargs = nest.map_structure(
        lambda x: x.values if isinstance(x, SparseTensor) else x, (args, kwargs)
    )
    return first.with_values(op(*args, **kwargs))
