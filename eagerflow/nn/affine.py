"""A dense layer as one op: the product adds its bias and rectifies before it stores a tile."""

from __future__ import annotations

import functools

from eagerflow.array.shaping import reshape
from eagerflow.core.derivatives import Joint, PartialGradient
from eagerflow.core.devices import CPU
from eagerflow.core.op import Kernels, Op
from eagerflow.core.tensor import Convertible, Tensor
from eagerflow.dtypes import FLOAT, float32, float64
from eagerflow.kernels import SMALL, matrices
from eagerflow.kernels.cpu import products
from eagerflow.math.products import MATMUL, matmul, weight_gradient
from eagerflow.math.reductions import reduce_sum
from eagerflow.nn.activations import RELU_GRAD, relu


def _gradients(
    g: Tensor, wanted: list[bool], x: Tensor, w: Tensor
) -> list[Tensor | PartialGradient | None]:
    return [
        MATMUL.run((g, w), (False, True)) if wanted[0] else None,
        weight_gradient(x, g) if wanted[1] else None,
        reduce_sum(g, 0) if wanted[2] else None,
    ]


# Two ops, because only the second needs a tape to keep its output.
AFFINE: Op[Tensor] = Op(
    "MatMulBiasAdd",
    matrices.affine,
    [FLOAT],
    Joint(_gradients),
    lambda inputs, output: inputs[:2],
    fast=Kernels(cpu=products.affine),
    factors=matrices.Product,
    allocates=True,
)
RECTIFIED_AFFINE: Op[Tensor] = Op(
    "MatMulBiasAddRelu",
    functools.partial(matrices.affine, rectifies=True),
    [FLOAT],
    Joint(lambda g, wanted, x, w, y: _gradients(RELU_GRAD.run((g, y)), wanted, x, w)),
    lambda inputs, output: (*inputs[:2], output),
    fast=Kernels(cpu=functools.partial(products.affine, rectifies=True)),
    factors=functools.partial(matrices.Product, rectifies=True),
    allocates=True,
)


def affine(
    x: Tensor, kernel: Tensor | Convertible, bias: Tensor | Convertible, rectifies: bool = False
) -> Tensor:
    """`x @ kernel + bias` for a matrix and a vector of weights, and with `rectifies` its `relu`."""
    w, b = kernel._as_tensor(), bias._as_tensor()
    depth, width = w._array.shape
    is_one_op = (
        x._array.size * width >= SMALL * depth > 0
        and x._kind is w._kind is b._kind
        and x._kind.device is CPU  # on a GPU, a replay fuses the sum with what follows it
        and x.dtype in (float32, float64)
        and x.ndim > 1
        and (x._array.shape[-1], *b._array.shape) == (depth, width)
    )
    if not is_one_op:
        y = matmul(x, w) + b
        return relu(y) if rectifies else y
    op = RECTIFIED_AFFINE if rectifies else AFFINE
    if x.ndim == 2:
        return op.run((x, w, b))
    return reshape(op.run((reshape(x, (-1, depth)), w, b)), (*x._array.shape[:-1], width))
