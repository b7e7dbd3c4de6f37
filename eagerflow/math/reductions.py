"""Ops that combine the elements along some axes."""

from __future__ import annotations

import functools
import math
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

from eagerflow import dtypes, errors
from eagerflow.array.casting import cast, widened
from eagerflow.array.shaping import RESHAPE, repeat_to, reshape, transpose
from eagerflow.core.conversion import as_axis, as_ints, as_tensor
from eagerflow.core.derivatives import Derivative, keep_all, keep_inputs, keep_shape
from eagerflow.core.op import Kernels, Op
from eagerflow.core.tensor import AxesLike, Tensor, TensorLike
from eagerflow.dtypes import BOOL, NUMERIC, REAL, DType, DTypeLike, Family
from eagerflow.kernels import Array, Axes, Kernel, Shape, cuda
from eagerflow.kernels.cpu import extremes, reductions
from eagerflow.kernels.precision import accurate_sum
from eagerflow.math.scans import cumprod

ReductionOp: TypeAlias = Op[Tensor, Axes, bool]


class Reducer(Protocol):
    def __call__(
        self,
        input_tensor: TensorLike,
        axis: AxesLike = None,
        keepdims: bool = False,
        name: str | None = None,
    ) -> Tensor: ...


def as_axes(axis: AxesLike, rank: int, op_name: str) -> Axes:
    """The axes to reduce, counted from the front and sorted. None means all."""
    if axis is None:
        return tuple(range(rank))
    if type(axis) is int:
        return (as_axis(axis, rank, op_name),)
    axes = sorted([as_axis(each, rank, op_name) for each in as_ints(axis)])
    if len(set(axes)) != len(axes):
        raise errors.InvalidArgumentError(f"{op_name}: the axes {axes} hold a duplicate.")
    return tuple(axes)


def _with_kept_dims(reduced: Tensor, shape: Shape, axes: Axes) -> Tensor:
    """The result of a reduction, made to broadcast against the input, which had `shape`."""
    if reduced._array.ndim in (0, len(shape)):
        return reduced
    return RESHAPE.run((reduced,), (_kept_shape(shape, axes),))


def _kept_shape(shape: Shape, axes: Axes) -> Shape:
    return tuple([1 if axis in axes else size for axis, size in enumerate(shape)])


def _count(shape: Shape, axes: Axes) -> int:
    return math.prod(map(shape.__getitem__, axes))


def _mean(x: Array, axes: Axes, keepdims: bool) -> Array:
    count = x.size if len(axes) == x.ndim else _count(x.shape, axes)
    if x.dtype.kind not in "iu":
        return accurate_sum(x, axes, keepdims) / count
    total = x.sum(axes, keepdims=keepdims)
    return (np.sign(total) * (abs(total) // max(count, 1))).astype(x.dtype)


def _fast_mean(x: Array, axes: Axes, keepdims: bool) -> Array:
    if x.dtype.kind in "iu":
        return _mean(x, axes, keepdims)
    return reductions.summed(x, axes, keepdims) / _count(x.shape, axes)


def _extreme(method: Literal["max", "min"]) -> Kernel:
    def kernel(x: Array, axes: Axes, keepdims: bool) -> Array:
        if x.size:
            return getattr(x, method)(axes, keepdims=keepdims)
        is_integer = x.dtype.kind in "iu"
        lowest = np.iinfo(x.dtype).min if is_integer else -np.inf
        highest = np.iinfo(x.dtype).max if is_integer else np.inf
        neutral = lowest if method == "max" else highest
        return np.full_like(x.sum(axes, x.dtype, keepdims=keepdims), neutral)

    return kernel


def _fast(function: str, portable: Kernel) -> Kernels:
    def kernel(x: np.ndarray, axes: Axes, keepdims: bool) -> np.ndarray:
        if reductions.is_large(x):
            return reductions.reduced(function, x, axes, keepdims)
        return portable(x, axes, keepdims)

    return Kernels(kernel, portable, cuda.kernel(f"reductions.{function}", portable))


def _prod(x: Array, axes: Axes, keepdims: bool) -> Array:
    return x.prod(axes, x.dtype, keepdims=keepdims)


def _divided(x: Array, count: int) -> Array:
    return x[()] / count  # a NumPy scalar divides faster than an array of rank 0


def _spread(
    g: Array, shape: Shape, axes: Axes, keepdims: bool, as_mean: bool, divided: Kernel = _divided
) -> Array:
    if g.ndim and not keepdims:
        g = g.reshape(_kept_shape(shape, axes))
    return repeat_to(divided(g, _count(shape, axes)) if as_mean else g, shape)


def _declare(
    name: str, kernel: Kernel, accepts: Family, *derivatives: Derivative, **traits: Any
) -> ReductionOp:
    return Op(name, kernel, [accepts], derivatives, attrs=("axes", "keepdims"), **traits)


def _summing(name: str, kernel: Kernel, fast: Kernels, as_mean: bool) -> ReductionOp:
    def spread(g: Tensor, shape: Shape, axes: Axes, keepdims: bool) -> Tensor:
        return SPREAD.run((g,), (shape, axes, keepdims, as_mean))

    return _declare(
        name,
        kernel,
        NUMERIC,
        spread,
        keeps=keep_shape,
        fast=fast,
        linear=True,
        widens=True,
        allocates=True,
        combines="mean" if as_mean else "add",
    )


def _summed_back(g: Tensor, shape: Shape, axes: Axes, keepdims: bool, as_mean: bool) -> Tensor:
    return (MEAN if as_mean else SUM).run((g,), (axes, keepdims))


def _extreme_gradient(g: Tensor, x: Tensor, y: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    shape = x._array.shape
    wide = dtypes.float32 if g._kind.is_half else g.dtype
    winners = cast(x == _with_kept_dims(y, shape, axes), wide)
    shares = widened(_with_kept_dims(g, shape, axes)) / SUM.run((winners,), (axes, True))
    return cast(winners * shares, g.dtype)


def _product_gradient(g: Tensor, x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    shape = x._array.shape
    order = [*axes, *[axis for axis in range(len(shape)) if axis not in axes]]
    moved = transpose(x, order)
    flat = reshape(moved, (_count(shape, axes), *moved._array.shape[len(axes) :]))
    others = cumprod(flat, exclusive=True) * cumprod(flat, exclusive=True, reverse=True)
    others = transpose(reshape(others, moved._array.shape), np.argsort(order).tolist())
    return others * _with_kept_dims(g, shape, axes)


SUM: ReductionOp = _summing(
    "Sum",
    accurate_sum,
    Kernels(
        cpu=reductions.summed,
        cpu_small=reductions.small_sum,
        cuda=cuda.kernel("reductions.add", accurate_sum),
    ),
    as_mean=False,
)
MEAN: ReductionOp = _summing(
    "Mean",
    _mean,
    Kernels(cpu=_fast_mean, cpu_small=_mean, cuda=cuda.kernel("reductions.mean", _mean)),
    as_mean=True,
)
SPREAD: Op[Tensor, Shape, Axes, bool, bool] = Op(
    "ReductionGrad",
    _spread,
    [NUMERIC],
    [_summed_back],
    linear=True,
    widens=True,
    attrs=("shape", "axes", "keepdims", "as_mean"),
    fast=Kernels(
        cuda=functools.partial(_spread, divided=cuda.kernel("reductions.divided", _divided))
    ),
)
MAX = _declare(
    "Max",
    _extreme("max"),
    REAL,
    _extreme_gradient,
    keeps=keep_all,
    widens=True,
    fast=_fast("maximum", _extreme("max")),
    combines="maximum",
)
MIN = _declare(
    "Min",
    _extreme("min"),
    REAL,
    _extreme_gradient,
    keeps=keep_all,
    widens=True,
    fast=_fast("minimum", _extreme("min")),
    combines="minimum",
)
PROD = _declare(
    "Prod",
    _prod,
    NUMERIC,
    _product_gradient,
    keeps=keep_inputs,
    fast=_fast("multiply", _prod),
    holomorphic=True,
    widens=True,
)
ALL = _declare("All", lambda x, axes, keepdims: x.all(axes, keepdims=keepdims), BOOL)
ANY = _declare("Any", lambda x, axes, keepdims: x.any(axes, keepdims=keepdims), BOOL)


def _reduction(op: ReductionOp, doc: str) -> Reducer:
    def reduce(
        input_tensor: TensorLike,
        axis: AxesLike = None,
        keepdims: bool = False,
        name: str | None = None,
    ) -> Tensor:
        x = input_tensor if type(input_tensor) is Tensor else as_tensor(input_tensor)
        return op.run((x,), (as_axes(axis, x._array.ndim, op.name), bool(keepdims)))

    reduce.__doc__ = doc
    reduce.__name__ = reduce.__qualname__ = f"reduce_{op.name.lower()}"
    return reduce


reduce_sum = _reduction(SUM, "The sum over `axis`, or over all axes.")
reduce_mean = _reduction(MEAN, "The mean over `axis`, or over all axes. Integers are truncated.")
reduce_max = _reduction(MAX, "The maximum over `axis`, or over all axes. Ties share the gradient.")
reduce_min = _reduction(MIN, "The minimum over `axis`, or over all axes. Ties share the gradient.")
reduce_prod = _reduction(PROD, "The product over `axis`, or over all axes.")
reduce_all = _reduction(ALL, "Whether all are true, over `axis` or over all axes.")
reduce_any = _reduction(ANY, "Whether any is true, over `axis` or over all axes.")


def unbroadcast(g: Tensor, shape: Shape) -> Tensor:
    """`g` summed over the axes along which a tensor of `shape` was broadcast to it."""
    full = g._array.shape
    extra = len(full) - len(shape)
    if full[extra:] == shape:
        return SUM.run((g,), ((0,) if extra == 1 else tuple(range(extra)), False))
    stretched = [extra + axis for axis, size in enumerate(shape) if size != full[extra + axis]]
    return RESHAPE.run((SUM.run((g,), ((*range(extra), *stretched), False)),), (shape,))


def _arg_extreme(
    name: str, find: Kernel, skip_nan: np.ufunc, worst: float
) -> Op[Tensor, int, DType]:
    def kernel(x: Array, axis: int, dtype: DType) -> Array:
        x = skip_nan(x, worst) if x.dtype.kind == "f" else x
        return find(x, axis).astype(dtypes.numpy_dtype(dtype))

    def on_cpu(x: np.ndarray, axis: int, dtype: DType) -> np.ndarray:
        if not reductions.is_large(x) or x.shape[axis] >= 1 << 31:
            return kernel(x, axis, dtype)
        places = extremes.extreme_places("maximum" if worst < 0 else "minimum", x, axis)
        return places.astype(dtypes.numpy_dtype(dtype), copy=False)

    fast = Kernels(cpu=on_cpu, cpu_small=kernel)
    return Op(name, kernel, [REAL | BOOL], widens=True, attrs=("axis", "dtype"), fast=fast)


ARG_MAX = _arg_extreme("ArgMax", np.argmax, np.fmax, -np.inf)
ARG_MIN = _arg_extreme("ArgMin", np.argmin, np.fmin, np.inf)


def _find(
    op: Op[Tensor, int, DType], input: TensorLike, axis: AxesLike, output_type: DTypeLike
) -> Tensor:
    x, dtype = as_tensor(input), dtypes.as_dtype(output_type)
    if not dtype.is_integer:
        raise errors.InvalidArgumentError(f"{op.name}: output_type must be an integer type.")
    return op.run((x,), (as_axis(0 if axis is None else axis, x._array.ndim, op.name), dtype))


def argmax(
    input: TensorLike,
    axis: AxesLike = None,
    output_type: DTypeLike = dtypes.int64,
    name: str | None = None,
) -> Tensor:
    """The first position of the maximum along `axis`, which is 0 by default. NaN never wins."""
    return _find(ARG_MAX, input, axis, output_type)


def argmin(
    input: TensorLike,
    axis: AxesLike = None,
    output_type: DTypeLike = dtypes.int64,
    name: str | None = None,
) -> Tensor:
    """The first position of the minimum along `axis`, which is 0 by default. NaN never wins."""
    return _find(ARG_MIN, input, axis, output_type)
