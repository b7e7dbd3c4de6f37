"""Scaled dot-product attention."""

from __future__ import annotations

import math

import numpy as np

from eagerflow import dtypes
from eagerflow.array.casting import cast, widened
from eagerflow.array.selecting import keep_where, where
from eagerflow.array.shaping import reshape, transpose
from eagerflow.array.tiling import repeat
from eagerflow.core.callers import expects_infinity
from eagerflow.core.conversion import as_tensor
from eagerflow.core.derivatives import Joint, not_implemented
from eagerflow.core.devices import CPU
from eagerflow.core.elementwise import operands
from eagerflow.core.op import Location, Op
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import BOOL, FLOAT
from eagerflow.errors import InvalidArgumentError
from eagerflow.kernels import SMALL
from eagerflow.kernels.cpu import attention as kernels
from eagerflow.math.products import matmul
from eagerflow.math.reductions import reduce_any
from eagerflow.nn.activations import softmax

_HEADS_FIRST = (0, 2, 1, 3)


@expects_infinity
def attention_weights(
    query: Tensor, key: Tensor, bias: Tensor, mask: Tensor, scale: float, is_causal: bool
) -> Tensor:
    """The softmax of the scores, as `[batch, heads, queries, keys]`.

    A bias or a mask of rank 0 stands for none.
    """
    scores = matmul(
        transpose(query * scale, _HEADS_FIRST), transpose(key, _HEADS_FIRST), transpose_b=True
    )
    if bias.ndim:
        scores += bias
    allowed = as_tensor(np.tri(*scores.shape[2:], dtype=bool)) if is_causal else None
    if mask.ndim:
        allowed = mask if allowed is None else allowed & mask
    if allowed is None:
        return softmax(scores)
    if not mask.ndim:
        return softmax(where(allowed, scores, -math.inf))
    # A query may see no key at all. Its weights must be zeros, and not NaN.
    hidden = keep_where(reduce_any(allowed, -1, keepdims=True), as_tensor(-math.inf, scores.dtype))
    return keep_where(allowed, softmax(where(allowed, scores, hidden)))


def mixed(weights: Tensor, value: Tensor) -> Tensor:
    """The weighted sums of the values, as `[batch, queries, heads, depth]`."""
    return transpose(matmul(weights, transpose(value, _HEADS_FIRST)), _HEADS_FIRST)


def _in_ops(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor,
    mask: Tensor,
    factors: Tensor,
    scale: float,
    is_causal: bool,
) -> Tensor:
    weights = attention_weights(query, key, bias, mask, scale, is_causal)
    return mixed(weights * factors if factors.ndim else weights, value)


def _first_gradients(
    g: Tensor,
    wanted: list[bool],
    inputs: tuple[Tensor, ...],
    output: Tensor,
    scale: float,
    is_causal: bool,
) -> list[Tensor | None] | None:
    if any(wanted[3:]):  # the gradient of a bias is as large as the scores anyway
        return None
    return [*ATTENTION_GRAD.run((g, *inputs), (scale, is_causal)), None, None, None]


_ACCEPTS = [FLOAT, FLOAT, FLOAT, FLOAT, BOOL, FLOAT]
ATTENTION: Op[Tensor, float, bool] = Op(
    "DotProductAttention",
    kernels.attention,
    _ACCEPTS,
    attrs=("scale", "is_causal"),
    location=Location.HOST,
    allocates=True,
    composite=_in_ops,
    first_gradients=_first_gradients,
    hidden_size=lambda query, key, *_: math.prod(query._array.shape[:3]) * key._array.shape[1],
)
ATTENTION_GRAD: Op[tuple[Tensor, Tensor, Tensor], float, bool] = Op(
    "DotProductAttentionGrad",
    kernels.attention_gradients,
    [FLOAT, *_ACCEPTS],
    Joint(not_implemented("a recorded gradient of attention")),
    attrs=("scale", "is_causal"),
    location=Location.HOST,
)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor,
    mask: Tensor,
    factors: Tensor,
    scale: float,
    is_causal: bool,
) -> Tensor:
    """`dot_product_attention` of operands that fit, with the weights times dropout's `factors`."""
    if query.dtype is not dtypes.float64:  # as a constant of the composite would be rounded
        scale = float(np.float32(scale))
    batch, length, heads, _ = query._array.shape
    is_large = batch * heads * length * key._array.shape[1] >= SMALL
    is_whole = query._array.size > 0 and value._array.size > 0
    fits = key._array.shape[:2] == value._array.shape[:2] and len(key) == batch  # none broadcasts
    if query._kind.device is not CPU:
        return _in_ops(query, key, value, bias, mask, factors, scale, is_causal)
    q, k, v, bias, factors = map(widened, (query, key, value, bias, factors))
    if is_large and is_whole and fits:
        return cast(ATTENTION.run((q, k, v, bias, mask, factors), (scale, is_causal)), query.dtype)
    return cast(_in_ops(q, k, v, bias, mask, factors, scale, is_causal), query.dtype)


def for_scores(given: TensorLike | None, dtype: dtypes.DType, query: Tensor, key: Tensor) -> Tensor:
    """A bias or a mask, with rank 4. If there is none, a placeholder of rank 0."""
    if given is None:
        return as_tensor(False, dtype)
    x, (_, length, heads, _) = cast(given, dtype), query._array.shape
    batch = max(len(query), len(key))
    shape, scores = (
        (1,) * (4 - x.ndim) + x._array.shape,
        (batch, heads, length, key._array.shape[1]),
    )
    if x.ndim > 4 or any(size not in (1, full) for size, full in zip(shape, scores, strict=True)):
        raise InvalidArgumentError(
            f"{ATTENTION.name}: a bias or mask of {x._describe()} does not broadcast to [batch, "
            f"heads, queries, keys], which is {list(scores)}."
        )
    return reshape(x, shape)


def dot_product_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    bias: TensorLike | None = None,
    mask: TensorLike | None = None,
    scale: float | None = None,
    is_causal: bool = False,
) -> Tensor:
    """`softmax(scale * query @ key.T + bias) @ value` for each head.

    Operands and result are `[batch, time, heads, depth]`. On the CPU its memory is linear in the
    length, but for second derivatives and the gradient of a bias.

    Args:
        key: It and the value may have fewer heads, each of which serves a group of the query's.
        bias: It and the mask broadcast to `[batch, heads, queries, keys]`.
        mask: True where a query may see a key. A query that may see none gives zeros.
        scale: `1 / sqrt(depth)` by default.
        is_causal: Query `i` sees only the keys up to `i`.
    """
    q, k, v = operands(ATTENTION.name, (query, key, value))
    fits = q.ndim == k.ndim == v.ndim == 4 and q.dtype is k.dtype is v.dtype and q.dtype.is_floating
    fits = fits and k.shape[:3] == v.shape[:3] and (len(q), q.shape[3]) == (len(k), k.shape[3])
    if not fits or not k.shape[2] or q.shape[2] % k.shape[2]:
        raise InvalidArgumentError(
            f"{ATTENTION.name}({q._describe()}, {k._describe()}, {v._describe()}): it needs floats "
            "of [batch, queries, heads, depth], [batch, keys, heads, depth] and [batch, keys, "
            "heads, any depth]."
        )
    if q.shape[2] != k.shape[2]:
        k, v = [repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v)]
    extras = (
        for_scores(bias, q.dtype, q, k),
        for_scores(mask, dtypes.bool, q, k),
        as_tensor(1, q.dtype),
    )
    factor = max(q.shape[3], 1) ** -0.5 if scale is None else float(scale)
    return attention(q, k, v, *extras, factor, bool(is_causal))
