"""The product of a sparse and a dense matrix.

It is linear in the values and in the dense matrix. Its gradient for the matrix is the product with
the transpose, and that for the values is a sampled product, whose gradients are products again.
"""

from __future__ import annotations

from collections.abc import Callable

from eagerflow.array.casting import conj
from eagerflow.array.gathering import take
from eagerflow.array.shaping import move_axis, reshape, transpose
from eagerflow.autodiff.batch_rules import RULES
from eagerflow.autodiff.batcher import Batcher, Rule, in_a_loop, in_ops
from eagerflow.core.conversion import as_tensor
from eagerflow.core.derivatives import keep_inputs
from eagerflow.core.op import AnyOp, Attrs, Inputs, Kernels, Op, Output
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import INDEX, NUMERIC, int64
from eagerflow.errors import InvalidArgumentError
from eagerflow.kernels import SMALL, Shape, sparse
from eagerflow.kernels.cpu import row_order, sparse_products
from eagerflow.math.reductions import reduce_sum
from eagerflow.sparse.ordering import summed_into
from eagerflow.sparse.tensor import SparseTensor

_INDICES = frozenset({int64})


def _product(values: Tensor, dense: Tensor, indices: Tensor, shape: Shape, axis: int) -> Tensor:
    """The sparse matrix times `dense`; with an `axis` of 1, its transpose."""
    order = ROW_ORDER.run((indices,), (shape, axis))
    return PRODUCT.run((values, dense, indices, *order), (shape, axis))


def _for_values(
    g: Tensor, values: Tensor, dense: Tensor, indices: Tensor, shape: Shape, axis: int
) -> Tensor:
    return SAMPLED_PRODUCT.run((dense, g, indices) if axis else (g, dense, indices))


def _for_dense(
    g: Tensor, values: Tensor, dense: Tensor, indices: Tensor, shape: Shape, axis: int
) -> Tensor:
    return _product(values, g, indices, shape, 1 - axis)


def _product_rule(op: AnyOp) -> Callable[..., Tensor]:
    """The `tangent` of an op that is linear in each of its first two inputs."""

    def tangent(tangents: list[Tensor | None], a: Tensor, b: Tensor, *others: object) -> Tensor:
        indices = [x for x in others if isinstance(x, Tensor)]
        attrs = others[len(indices) :]
        pairs = (tangents[0], b), (a, tangents[1])
        terms = [
            op.run((x, y, *indices), attrs) for x, y in pairs if x is not None and y is not None
        ]
        return terms[0] + terms[1] if len(terms) == 2 else terms[0]

    return tangent


# An op of its own, so that `function` runs it once for all layers, or not at all for constants.
ROW_ORDER: Op[tuple[Tensor, ...], Shape, int] = Op(
    "SparseRowOrder",
    sparse.no_row_order,
    [_INDICES],
    attrs=("dense_shape", "row_axis"),
    fast=Kernels(cpu=row_order.row_order),
)
# Its inputs are the values, the dense matrix, the indices, and the outputs of `ROW_ORDER`.
PRODUCT: Op[Tensor, Shape, int] = Op(
    "SparseTensorDenseMatMul",
    lambda *args: sparse.product(*args[:3], *args[-2:]),
    [NUMERIC, NUMERIC, _INDICES, INDEX],
    [_for_values, _for_dense, None, None, None, None],
    lambda inputs, output: inputs[:3],
    attrs=("dense_shape", "row_axis"),
    fast=Kernels(cpu=sparse_products.product),
    widens=True,
    allocates=True,
    holomorphic=True,
)
SAMPLED_PRODUCT: Op[Tensor] = Op(
    "SampledMatMul",
    sparse.sampled_product,
    [NUMERIC, NUMERIC, _INDICES],
    [
        lambda g, left, right, indices: _product(g, right, indices, (len(left), len(right)), 0),
        lambda g, left, right, indices: _product(g, left, indices, (len(left), len(right)), 1),
        None,
    ],
    keep_inputs,
    fast=Kernels(cpu=sparse_products.sampled_product),
    widens=True,
    allocates=True,
    holomorphic=True,
)
PRODUCT.tangent, SAMPLED_PRODUCT.tangent = _product_rule(PRODUCT), _product_rule(SAMPLED_PRODUCT)


def _product_in_ops(
    values: Tensor,
    dense: Tensor,
    indices: Tensor,
    bounds: Tensor,
    columns: Tensor,
    places: Tensor,
    shape: Shape,
    axis: int,
) -> Tensor:
    terms = values[:, None] * take(dense, indices[:, 1 - axis], 0)
    return summed_into(shape[axis], indices[:, axis], terms)


def _sampled_product_in_ops(left: Tensor, right: Tensor, indices: Tensor) -> Tensor:
    return reduce_sum(take(left, indices[:, 0], 0) * take(right, indices[:, 1], 0), 1)


def _for_each_example(function: Callable[..., Tensor]) -> Rule:
    """A batching rule that runs `function`, or for large examples the op's kernel in a loop.

    The kernel needs no memory for the terms of the sums, which `function` does.
    """

    def rule(batcher: Batcher, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
        is_large = len(inputs[2]) * inputs[1].shape[1] >= SMALL and batcher.size > 0
        return (in_a_loop if is_large else in_ops(function))(batcher, op, inputs, attrs)

    return rule


def _batched_product(batcher: Batcher, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
    """With one sparse matrix for all examples, their columns make one wide product."""
    values, dense, indices, *order = inputs
    if batcher.owns(values) or batcher.owns(indices):
        return _for_each_example(_product_in_ops)(batcher, op, inputs, attrs)
    rows, width = dense._array.shape
    wide = reshape(move_axis(batcher.whole(dense), 0, 1), (rows, batcher.size * width))
    product = op.run((values, wide, indices, *order), attrs)
    return move_axis(reshape(product, (len(product), batcher.size, width)), 1, 0)


RULES.update(
    {
        ROW_ORDER: in_a_loop,
        PRODUCT: _batched_product,
        SAMPLED_PRODUCT: _for_each_example(_sampled_product_in_ops),
    }
)


def sparse_dense_matmul(
    sp_a: TensorLike,
    b: TensorLike,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
    name: str | None = None,
) -> Tensor:
    """The product of two matrices, of which either the first or the second is sparse.

    Its indices may come in any order, and the values of a repeated one add up. `adjoint_a` and
    `adjoint_b` transpose and conjugate an operand first; that is faster than `sparse.transpose`.
    """
    is_first = isinstance(sp_a, SparseTensor)
    matrix, other = (sp_a, b) if is_first else (b, sp_a)
    if not isinstance(matrix, SparseTensor) or isinstance(other, SparseTensor):
        raise TypeError("sparse_dense_matmul needs one SparseTensor and one dense tensor.")
    values, dense, shape = matrix.values, as_tensor(other, matrix.dtype), matrix._dense_shape
    adjoint_sparse, adjoint_dense = (adjoint_a, adjoint_b) if is_first else (adjoint_b, adjoint_a)
    # `dense @ sparse` is the transpose of `sparse.T @ dense.T`.
    axis, flips_dense = int(bool(adjoint_sparse) == is_first), bool(adjoint_dense) == is_first
    if len(shape) != 2 or dense.ndim != 2 or shape[1 - axis] != dense._array.shape[flips_dense]:
        operands = [matrix._describe(), dense._describe()][:: 1 if is_first else -1]
        raise InvalidArgumentError(
            f"{PRODUCT.name}({', '.join(operands)}, {adjoint_a=}, {adjoint_b=}): it needs two "
            "matrices whose inner sizes are the same."
        )
    values = conj(values) if adjoint_sparse else values
    dense = conj(dense) if adjoint_dense else dense
    matrix._keep_orders()
    dense = transpose(dense) if flips_dense else dense
    product = _product(values, dense, matrix.indices, shape, axis)
    return product if is_first else transpose(product)
