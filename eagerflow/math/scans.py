"""Running sums and products."""

from __future__ import annotations

import numpy as np

from eagerflow.array.creation import filled
from eagerflow.array.joining import concat
from eagerflow.array.slicing import slice_along
from eagerflow.core.conversion import as_axis, as_tensor
from eagerflow.core.derivatives import Derivatives, Joint, keep_all
from eagerflow.core.op import Kernels, Op
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import INEXACT, NUMERIC, Family
from eagerflow.kernels import Array, Kernel
from eagerflow.kernels.cpu import reductions, scans
from eagerflow.kernels.precision import BLOCK


def _flipped(x: Tensor, axis: int) -> Tensor:
    return slice_along(x, axis, slice(None, None, -1))


def _delayed(x: Tensor, axis: int, first: int) -> Tensor:
    """`x` moved one place along `axis`, with `first` in the place that this frees."""
    shape = x._array.shape
    edge = (*shape[:axis], min(shape[axis], 1), *shape[axis + 1 :])
    start = filled(edge, first, x.dtype, x._kind.device)
    return concat([start, slice_along(x, axis, slice(-1))], axis)


def _cumsum(x: Array, axis: int) -> Array:
    is_long = x.shape[axis] > BLOCK and x.dtype.kind in "fc"
    running = np.result_type(x.dtype, np.float64) if is_long else x.dtype
    return np.cumsum(x, axis, running).astype(x.dtype, copy=False)


def _cumprod(x: Array, axis: int) -> Array:
    return np.cumprod(x, axis, x.dtype)


def _on_cpu(function: str, portable: Kernel) -> Kernels:
    def kernel(x: np.ndarray, axis: int) -> np.ndarray:
        return scans.scanned(function, axis, x) if reductions.is_large(x) else portable(x, axis)

    return Kernels(cpu=kernel, cpu_small=portable)


def _recurrence(factors: Array, terms: Array, axis: int) -> Array:
    """`h[i] = factors[i] * h[i - 1] + terms[i]`, in log(n) passes that double their reach."""
    factors, h = np.moveaxis(factors, axis, 0).copy(), np.moveaxis(terms, axis, 0).copy()
    reach = 1
    while reach < len(h):
        h[reach:] += factors[reach:] * h[:-reach]
        factors[reach:] = factors[reach:] * factors[:-reach]
        reach *= 2
    return np.moveaxis(h, 0, axis)


def _recurrence_on_cpu(factors: np.ndarray, terms: np.ndarray, axis: int) -> np.ndarray:
    if reductions.is_large(terms):
        return scans.scanned("multiply_add", axis, factors, terms)
    return _recurrence(factors, terms, axis)


def _recurrence_backwards(factors: Tensor, g: Tensor, axis: int) -> Tensor:
    """`r[i] = g[i] + factors[i + 1] * r[i + 1]`."""
    following = _delayed(_flipped(factors, axis), axis, 0)
    return _flipped(RECURRENCE.run((following, _flipped(g, axis)), (axis,)), axis)


def _recurrence_gradients(
    g: Tensor, wanted: list[bool], factors: Tensor, terms: Tensor, h: Tensor, axis: int
) -> list[Tensor | None]:
    for_terms = _recurrence_backwards(factors, g, axis)
    return [for_terms * _delayed(h, axis, 0) if wanted[0] else None, for_terms]


def _cumprod_gradient(g: Tensor, x: Tensor, y: Tensor, axis: int) -> Tensor:
    """The gradient of `cumprod`, without the usual division by `x`, which fails at zero."""
    return _delayed(y, axis, 1) * _recurrence_backwards(x, g, axis)


def _nonlinear(
    name: str, kernel: Kernel, accepts: Family, derivatives: Derivatives, fast: Kernels
) -> Op[Tensor, int]:
    return Op(
        name,
        kernel,
        [accepts],
        derivatives,
        keep_all,
        attrs=("axis",),
        fast=fast,
        holomorphic=True,
        widens=True,
    )


CUMSUM: Op[Tensor, int] = Op(
    "Cumsum",
    _cumsum,
    [NUMERIC],
    [lambda g, axis: cumsum(g, axis, reverse=True)],
    linear=True,
    widens=True,
    attrs=("axis",),
    fast=_on_cpu("add", _cumsum),
)
CUMPROD = _nonlinear(
    "Cumprod", _cumprod, NUMERIC, [_cumprod_gradient], _on_cpu("multiply", _cumprod)
)
RECURRENCE = _nonlinear(
    "LinearRecurrence",
    _recurrence,
    INEXACT,
    Joint(_recurrence_gradients),
    Kernels(cpu=_recurrence_on_cpu),
)


def _scan(
    op: Op[Tensor, int],
    neutral: int,
    x: TensorLike,
    axis: TensorLike,
    exclusive: bool,
    reverse: bool,
) -> Tensor:
    x = as_tensor(x)
    axis = as_axis(axis, x._array.ndim, op.name)
    x = _flipped(x, axis) if reverse else x
    result = op.run((_delayed(x, axis, neutral) if exclusive else x,), (axis,))
    return _flipped(result, axis) if reverse else result


def cumsum(
    x: TensorLike,
    axis: TensorLike = 0,
    exclusive: bool = False,
    reverse: bool = False,
    name: str | None = None,
) -> Tensor:
    """The running sum along an axis. An exclusive one leaves out the element itself."""
    return _scan(CUMSUM, 0, x, axis, exclusive, reverse)


def cumprod(
    x: TensorLike,
    axis: TensorLike = 0,
    exclusive: bool = False,
    reverse: bool = False,
    name: str | None = None,
) -> Tensor:
    """The running product along an axis. Its derivatives are exact at zeros too."""
    return _scan(CUMPROD, 1, x, axis, exclusive, reverse)
