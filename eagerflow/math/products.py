"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from eagerflow.array.casting import cast, conj
from eagerflow.array.joining import concat
from eagerflow.array.shaping import reshape
from eagerflow.core.derivatives import PartialGradient, keep_inputs
from eagerflow.core.devices import CPU
from eagerflow.core.elementwise import operands
from eagerflow.core.interpreters import active
from eagerflow.core.op import AnyOp, Kernels, Op
from eagerflow.core.tensor import Convertible, Tensor, TensorLike
from eagerflow.dtypes import NUMERIC, DTypeLike
from eagerflow.kernels import SMALL, Kernel, cuda, matrices
from eagerflow.kernels.cpu import products


def product_rule(op: AnyOp) -> Callable[..., Tensor]:
    """The `tangent` of an op that is linear in each of its two inputs."""

    def tangent(tangents: list[Tensor | None], a: Tensor, b: Tensor, *attrs: object) -> Tensor:
        pairs = (tangents[0], b), (a, tangents[1])
        terms = [op.run((x, y), attrs) for x, y in pairs if x is not None and y is not None]
        return terms[0] + terms[1] if len(terms) == 2 else terms[0]

    return tangent


class ProductGradient(PartialGradient):
    """`left.T @ values`, not yet computed: one use's share of the gradient of a matrix of weights.

    A loop uses its weights many times, on few rows each. Joined, those make one efficient product.
    """

    __slots__ = ("left",)

    def __init__(self, left: Tensor, right: Tensor) -> None:
        super().__init__(right, (left._array.shape[1], right._array.shape[1]))
        self.left = left

    @property
    def size(self) -> int:
        return self.left._array.size + self.values._array.size

    @classmethod
    def total(cls, terms: Sequence[ProductGradient]) -> Tensor:
        left, right = terms[0].left, terms[0].values
        if len(terms) > 1:
            left = concat([each.left for each in terms], 0)
            right = concat([each.values for each in terms], 0)
        return MATMUL.run((left, right), (True, False))


def weight_gradient(left: Tensor, right: Tensor) -> Tensor | ProductGradient:
    """`left.T @ right`, as the gradient of a matrix of weights.

    If the product is larger than its factors, it is put off, to be joined with those of the
    matrix's other uses. Under an interpreter that watches each op it is computed at once, so that a
    NaN is blamed on the right op.
    """
    (rows, height), width = left._array.shape, right._array.shape[1]
    if height * width > max(rows * (height + width), SMALL) and all(
        x.takes_programs and not x.differentiates for x in active()
    ):
        return ProductGradient(left, right)
    return MATMUL.run((left, right), (True, False))


def _product(op_name: str, on_cpu: Kernel, broadcasts: bool) -> Op[Tensor, bool, bool]:
    def for_a(g: Tensor, a: Tensor, b: Tensor, flip_a: bool, flip_b: bool) -> Tensor:
        return op.run((b, g), (flip_b, True)) if flip_a else op.run((g, b), (False, not flip_b))

    def for_b(
        g: Tensor, a: Tensor, b: Tensor, flip_a: bool, flip_b: bool
    ) -> Tensor | ProductGradient:
        if b._array.size > SMALL and not (broadcasts or flip_a):
            return weight_gradient(g, a) if flip_b else weight_gradient(a, g)
        return op.run((g, a), (True, flip_a)) if flip_b else op.run((a, g), (not flip_a, False))

    op: Op[Tensor, bool, bool] = Op(
        op_name,
        matrices.matmul,
        [NUMERIC],
        [for_a, for_b],
        keep_inputs,
        attrs=("transpose_a", "transpose_b"),
        fast=Kernels(cpu=on_cpu, cuda=cuda.kernel("products.matmul", matrices.matmul)),
        widens=True,
        allocates=True,
        holomorphic=True,
        broadcasts=broadcasts,
    )
    op.tangent = product_rule(op)
    return op


MATMUL = _product("MatMul", products.matrix_product, broadcasts=False)
MATMUL.factors = lambda a, b, flip_a, flip_b: matrices.Product(
    a.T if flip_a else a, b.T if flip_b else b
)
BATCH_MATMUL = _product("BatchMatMulV2", products.matmul, broadcasts=True)


def matmul(
    a: TensorLike,
    b: TensorLike,
    transpose_a: bool = False,
    transpose_b: bool = False,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
    a_is_sparse: bool = False,
    b_is_sparse: bool = False,
    output_type: DTypeLike | None = None,
    grad_a: bool = False,
    grad_b: bool = False,
    name: str | None = None,
) -> Tensor:
    """The matrix product over the last two axes. The axes before them broadcast.

    `a_is_sparse`, `b_is_sparse`, `grad_a` and `grad_b` are hints that do not affect the result.
    """
    if type(a) is Tensor and isinstance(b, Convertible):
        b = b._as_tensor()
    else:
        a, b = operands("MatMul", (a, b))
    if adjoint_a or adjoint_b:
        if (adjoint_a and transpose_a) or (adjoint_b and transpose_b):
            raise ValueError("MatMul: an operand cannot be both transposed and adjoint.")
        a, b = conj(a) if adjoint_a else a, conj(b) if adjoint_b else b
        transpose_a, transpose_b = transpose_a or adjoint_a, transpose_b or adjoint_b
    if output_type is not None:
        a, b = cast(a, output_type), cast(b, output_type)
    rank_a, rank_b = a._array.ndim, b._array.ndim
    if rank_a == rank_b == 2:
        return MATMUL.run((a, b), (transpose_a, transpose_b))
    if rank_a < 2 or rank_b < 2:
        raise ValueError(f"MatMul({a._describe()}, {b._describe()}): both need rank 2 or more.")
    *batch, inner = a._array.shape
    fits = inner == b._array.shape[1 if transpose_b else 0] and a._kind is b._kind
    if rank_b == 2 and not transpose_a and fits:
        # One large product is faster than many, and needs no sum over the batch in its gradient.
        flat = MATMUL.run((reshape(a, (math.prod(batch), inner)), b), (False, transpose_b))
        return reshape(flat, (*batch, flat._array.shape[1]))
    if rank_a > 3 and a._kind.device is not CPU and a._array.shape[:-2] == b._array.shape[:-2]:
        # cuBLAS takes one batch axis. Merging the axes may copy, as for attention heads. Done here
        # and not in the kernel, that copy also serves the gradients.
        outer = a._array.shape[:-2]
        a, b = [reshape(x, (math.prod(outer), *x._array.shape[-2:])) for x in (a, b)]
        flat = BATCH_MATMUL.run((a, b), (transpose_a, transpose_b))
        return reshape(flat, outer + flat._array.shape[1:])
    return BATCH_MATMUL.run((a, b), (transpose_a, transpose_b))
