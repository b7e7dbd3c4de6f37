"""How each family of ops runs on a batch. Pointwise ops and composites need no entry here."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerflow.array import (
    casting,
    creation,
    gathering,
    joining,
    scattering,
    selecting,
    shaping,
    slicing,
    sorting,
)
from eagerflow.array.dynamic_slicing import ADD_AT, SET_AT, SLICE_AT, Index
from eagerflow.array.joining import concat
from eagerflow.array.selecting import where
from eagerflow.array.shaping import move_axis, reshape
from eagerflow.autodiff import batch_windows
from eagerflow.autodiff.batcher import Batcher, Rule, StreamSeed, in_a_loop, in_ops, pointwise
from eagerflow.core import placement
from eagerflow.core.conversion import as_tensor
from eagerflow.core.op import AnyOp, Attrs, Inputs, Output
from eagerflow.core.resource import is_handle
from eagerflow.core.tensor import Tensor
from eagerflow.dtypes import int64, uint8
from eagerflow.kernels import Axes
from eagerflow.linalg import decompositions, elimination, matrices, solvers
from eagerflow.math import clipping, lengths, products, reductions, scans, segments
from eagerflow.math.arithmetic import square
from eagerflow.nn import activations, affine, losses, normalization, recurrent
from eagerflow.random import draws
from eagerflow.variables import resource_ops

_EVERY_EXAMPLE = slice(None)
# What each kind of attr becomes when the tensors get a first axis of `size`. The others stay.
_SHIFTS: dict[str, Callable[[Any, int], object]] = {
    "axis": lambda axis, size: axis + 1,
    "axes": lambda axes, size: tuple([axis + 1 for axis in axes]),
    "perm": lambda perm, size: (0, *[axis + 1 for axis in perm]),
    "shape": lambda shape, size: (size, *shape),
    "key": lambda key, size: (_EVERY_EXAMPLE, *key),
    "keys": lambda keys, size: tuple([(_EVERY_EXAMPLE, *key) for key in keys]),
    "batch_dims": lambda count, size: count + 1,
}


def _shifted_attrs(op: AnyOp, attrs: Attrs, size: int) -> Attrs:
    named = op.named(attrs).items()
    return tuple([_SHIFTS[name](x, size) if name in _SHIFTS else x for name, x in named])


def _at_indices(batcher: Batcher, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
    """For slices at indices in tensors. Batched indices loop, but `x[i]` gathers for those."""
    (key,) = attrs
    assert isinstance(key, tuple)
    count = len(inputs) - key.count(Index.GIVEN)
    if any(map(batcher.owns, inputs[count:])):
        return in_a_loop(batcher, op, inputs, attrs)
    return op.run((*map(batcher.whole, inputs[:count]), *inputs[count:]), ((slice(None), *key),))


def shifted(batcher: Batcher, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
    """The rule for ops that accept one more leading axis, once their attrs are shifted by it."""
    return op.run(tuple(map(batcher.whole, inputs)), _shifted_attrs(op, attrs, batcher.size))


def on_last_axes(count: int, rule: Rule = shifted) -> Rule:
    """The rule for an op that works on the last `count` axes, such as a matrix op.

    An example with too few axes runs in a loop, to raise its error. Batched, the op would mistake
    the batch's axis for one of its own.
    """

    def checked(batcher: Batcher, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
        ranks = [x._array.ndim for x in (inputs if op.broadcasts else inputs[:1])]
        return (rule if min(ranks) >= count else in_a_loop)(batcher, op, inputs, attrs)

    return checked


def _broadcast(batcher: Batcher, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
    (x,), (shape,) = inputs, _shifted_attrs(op, attrs, batcher.size)
    assert isinstance(shape, tuple)
    if x._array.ndim > len(shape) - 1:
        return in_a_loop(batcher, op, inputs, attrs)  # which raises
    return shaping.BROADCAST_TO.run((batcher.aligned(x, len(shape) - 1),), (shape,))


def _fill(batcher: Batcher, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
    if inputs[0].ndim:
        return in_a_loop(batcher, op, inputs, attrs)  # which raises
    return _broadcast(batcher, op, inputs, attrs)


def on_given(batcher: Batcher, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
    """The rule for ops whose other inputs broadcast against the first, so they can stay shared."""
    others = [batcher.aligned(x, inputs[0].ndim) for x in inputs[1:]]
    return op.run((batcher.whole(inputs[0]), *others), _shifted_attrs(op, attrs, batcher.size))


def _with_cutoff(batcher: Batcher, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
    """For matrix ops whose last input is a threshold for each matrix."""
    *operands, cutoff = inputs
    return op.run((*map(batcher.whole, operands), batcher.aligned(cutoff, operands[0].ndim - 2)))


def _matmul(batcher: Batcher, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
    """With one matrix for all examples, their rows make one large product."""
    (a, b), (flip_a, flip_b) = inputs, map(bool, attrs)
    if batcher.owns(a) and batcher.owns(b):
        return products.BATCH_MATMUL.run((batcher.whole(a), batcher.whole(b)), (flip_a, flip_b))
    if batcher.owns(b):
        return move_axis(_by_rows(batcher.whole(b), a, not flip_b, not flip_a), 1, 2)
    return _by_rows(batcher.whole(a), b, flip_a, flip_b)


def _by_rows(many: Tensor, one: Tensor, flip_many: bool, flip_one: bool) -> Tensor:
    """`many @ one`, for a stack of matrices and a single one, as one product of all their rows."""
    many = move_axis(many, 1, 2) if flip_many else many
    size, height, depth = many._array.shape
    product = products.MATMUL.run((reshape(many, (size * height, depth)), one), (False, flip_one))
    return reshape(product, (size, height, product._array.shape[1]))


def _gather(batcher: Batcher, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
    (params, indices), (axis, batch_dims) = inputs, attrs
    assert isinstance(axis, int)
    if not batch_dims and not batcher.owns(params):  # a table is not copied, and stays sparse
        return move_axis(op.run((params, batcher.whole(indices)), attrs), axis, 0)
    if not batch_dims and not batcher.owns(indices):
        return op.run((batcher.whole(params), indices), (axis + 1, 0))
    params = resource_ops.READ.run((params,)) if is_handle(params) else params
    return shifted(batcher, gathering.GATHER, (params, indices), attrs)


def _with_index_vectors(batcher: Batcher, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
    """For `gather_nd` and scatters: each index vector gets its example's number in front."""
    if not inputs[-1].ndim:
        return in_a_loop(batcher, op, inputs, attrs)  # which raises
    *operands, indices = map(batcher.whole, inputs)
    numbers = np.arange(batcher.size).reshape(-1, *[1] * (indices.ndim - 1))
    firsts = as_tensor(np.broadcast_to(numbers, (*indices.shape[:-1], 1)), indices.dtype)
    return op.run(
        (*operands, concat([firsts, indices], -1)), _shifted_attrs(op, attrs, batcher.size)
    )


def _segments(batcher: Batcher, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
    """Each example gets segments of its own. Ids that are negative, or too high, stay so."""
    (rows, ids), size = map(batcher.whole, inputs), batcher.size
    count = attrs[0] if attrs else rows.shape[1]
    assert isinstance(count, int)
    ids, starts = casting.cast(ids, int64), as_tensor(np.arange(size)[:, None] * count)
    moved = where(ids < 0, ids, where(ids < count, ids + starts, size * count + ids))
    flat = reshape(rows, (size * rows.shape[1], *rows.shape[2:])), reshape(moved, [-1])
    result = op.run(flat, (size * count,) if attrs else ())
    return reshape(result, (size, len(result) // size, *result.shape[1:]))


def _draw(batcher: Batcher, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
    """For random ops. If the seeds come from a stream, one draw with a batch axis serves all.

    A seed that the caller gave must draw exactly what it would alone, so then the op loops.
    """
    seed, *others = inputs
    if not isinstance(seed._array, StreamSeed) or not batcher.owns(seed):
        return batcher.fallback_for(op)(batcher, op, inputs, attrs)
    if "count" in op.attrs and [x.ndim for x in others] == [2]:  # classes, for rows of logits
        rows = reshape(batcher.whole(others[0]), (batcher.size * len(others[0]), -1))
        classes = op.run((seed._array.source, rows), attrs)
        return reshape(classes, (batcher.size, len(others[0]), classes.shape[1]))
    if "shape" not in op.attrs or any(map(batcher.owns, others)):
        return batcher.fallback_for(op)(batcher, op, inputs, attrs)
    return op.run((seed._array.source, *others), _shifted_attrs(op, attrs, batcher.size))


def _draw_for_each(batcher: Batcher, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
    """`_draw`, for ops that draw one number for each element of their parameter."""
    seed, parameter = inputs
    if not isinstance(seed._array, StreamSeed) or not batcher.owns(seed):
        return batcher.fallback_for(op)(batcher, op, inputs, attrs)
    return op.run((seed._array.source, batcher.whole(parameter)), attrs)


def _normalize(batcher: Batcher, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
    if not any(map(batcher.owns, inputs[1:])):
        return on_given(batcher, op, inputs, attrs)
    return in_ops(_normalized_in_ops)(batcher, op, inputs, attrs)


def _normalized_in_ops(
    x: Tensor, scale: Tensor, offset: Tensor, axes: Axes, epsilon: float
) -> tuple[Tensor, ...]:
    one, zero = creation.ones_like(scale), creation.zeros_like(offset)
    y, mean, variance = normalization.NORMALIZE.run(
        (casting.widened(x), one, zero), (axes, epsilon)
    )
    return casting.cast(y * scale + offset, x.dtype), mean, variance


def _global_norm(*args: Any) -> Tensor:
    *parts, scale = args
    elements = concat([reshape(x, [math.prod(x.shape)]) for x in parts], 0)
    return reshape(lengths.length_of(elements, (0,), scale), ())


def _sequence(*inputs: Tensor) -> Output:
    """A recurrent layer in ops. Its last output stays empty: only the fused gradient reads it."""
    composite = recurrent.SEQUENCE.composite
    assert composite is not None
    states = composite(*inputs)
    assert isinstance(states, tuple)
    return *states, creation.zeros([0], uint8)


def _half_sum_of_squares(x: Tensor) -> Tensor:
    return casting.cast(reductions.reduce_sum(square(casting.widened(x))) / 2, x.dtype)


def _each(rule: Rule, *ops: AnyOp) -> dict[AnyOp, Rule]:
    return dict.fromkeys(ops, rule)


# A namespace that loads late, such as `signal`, adds the rules of its own ops.
RULES: dict[AnyOp, Rule] = {
    **_each(shifted, shaping.RESHAPE, shaping.EXPAND_DIMS, shaping.SQUEEZE, shaping.TRANSPOSE),
    **_each(_at_indices, SLICE_AT, SET_AT, ADD_AT),
    **_each(shifted, slicing.STRIDED_SLICE, slicing.STRIDED_SLICE_GRAD, slicing.SUM_OF_SLICES),
    **_each(shifted, joining.CONCAT, joining.SPLIT, joining.STACK, joining.UNSTACK),
    **_each(shifted, casting.BITCAST, selecting.ONE_HOT, gathering.GATHER_GRAD),
    **_each(shifted, reductions.SUM, reductions.MEAN, reductions.SPREAD, reductions.PROD),
    **_each(shifted, reductions.MAX, reductions.MIN, reductions.ARG_MAX, reductions.ARG_MIN),
    **_each(shifted, reductions.ALL, reductions.ANY, lengths.EUCLIDEAN_NORM),
    **_each(shifted, scans.CUMSUM, scans.CUMPROD, scans.RECURRENCE),
    shaping.BROADCAST_TO: _broadcast,
    creation.FILL: _fill,
    **_each(
        on_last_axes(1),
        *(activations.SOFTMAX, activations.SOFTMAX_GRAD),
        *(activations.LOG_SOFTMAX, activations.LOG_SOFTMAX_GRAD),
        *(losses.SOFTMAX_CROSS_ENTROPY, losses.SPARSE_SOFTMAX_CROSS_ENTROPY),
        *(sorting.ARGSORT, sorting.SEARCH, matrices.DIAG, elimination.INVERSE_ORDER),
    ),
    **_each(
        on_last_axes(2),
        *(solvers.CHOLESKY, solvers.INVERSE, solvers.COFACTORS, solvers.EXPM),
        *(solvers.DETERMINANT, solvers.SLOGDET, matrices.DIAG_PART),
        *(decompositions.EIGH, decompositions.SVD, decompositions.QR_OP),
        *(decompositions.EIG, elimination.LU, solvers.SQRTM),
    ),
    **_each(
        on_last_axes(2, pointwise),
        *(products.BATCH_MATMUL, solvers.SOLVE, solvers.TRIANGULAR_SOLVE, solvers.SYLVESTER),
    ),
    **_each(_with_cutoff, solvers.PINV, solvers.PINV_TRUNCATION_GRAD),
    products.MATMUL: _matmul,
    affine.AFFINE: in_ops(lambda x, w, bias: x @ w + bias),
    affine.RECTIFIED_AFFINE: in_ops(lambda x, w, bias: activations.relu(x @ w + bias)),
    **_each(_gather, gathering.GATHER, resource_ops.GATHER),
    **_each(_with_index_vectors, gathering.GATHER_ND, gathering.SCATTER_ND, scattering.UPDATE),
    **_each(_with_index_vectors, scattering.ADD, scattering.SUB, scattering.MAX, scattering.MIN),
    **_each(_segments, segments.SUM, segments.PROD, segments.MAX, segments.MIN),
    segments.OF_OWN_SEGMENT: _segments,
    **_each(_draw, draws.UNIFORM, draws.UNIFORM_INT, draws.NORMAL, draws.TRUNCATED_NORMAL),
    **_each(_draw, draws.CATEGORICAL, draws.PERMUTATION),
    **_each(_draw_for_each, draws.GAMMA, draws.POISSON),
    normalization.NORMALIZE: _normalize,
    lengths.GLOBAL_NORM: in_ops(_global_norm),
    clipping.L2_LOSS: in_ops(_half_sum_of_squares),
    recurrent.SEQUENCE: in_ops(_sequence),
    placement.COPY: on_given,
    **batch_windows.RULES,
}
