"""The one op behind resizes, blurs and edge filters: a linear map of the height, and of the width.

It is an op of its own for two reasons. A product with two dense matrices would spread one NaN over
the whole image, and its composite of gathers takes several times as long as its kernel.
"""

from __future__ import annotations

from eagerflow import dtypes
from eagerflow.array.casting import cast, widened
from eagerflow.array.gathering import take
from eagerflow.array.selecting import keep_where
from eagerflow.autodiff.batch_rules import RULES, shifted
from eagerflow.core.conversion import as_tensor
from eagerflow.core.op import Kernels, Op
from eagerflow.core.tensor import Tensor
from eagerflow.kernels import resampling
from eagerflow.kernels.cpu import resampling as cpu_resampling
from eagerflow.kernels.resampling import Taps
from eagerflow.math.reductions import reduce_sum


def _along(x: Tensor, taps: Taps, axis: int) -> Tensor:
    sources, weights = taps.as_rows
    factors = weights.reshape(*weights.shape, *[1] * (x.ndim - 1 - axis))
    taken = take(x, sources, axis)
    taken = taken if taken.dtype.is_floating else cast(taken, dtypes.float32)
    terms = taken * as_tensor(factors, taken.dtype)
    return reduce_sum(keep_where(as_tensor(factors != 0), terms), axis + 1)


def _in_ops(x: Tensor, rows: Taps, columns: Taps) -> Tensor:
    return _along(_along(x, rows, x.ndim - 3), columns, x.ndim - 2)


RESAMPLE: Op[Tensor, Taps, Taps] = Op(
    "Resample",
    resampling.resample,
    [dtypes.REAL - dtypes.HALF],
    [lambda g, rows, columns: RESAMPLE.run((g,), (rows.transposed, columns.transposed))],
    attrs=("rows", "columns"),
    fast=Kernels(cpu=cpu_resampling.resample),
    composite=_in_ops,
    linear=True,
    allocates=True,
)
RULES.update({RESAMPLE: shifted})


def resample(x: Tensor, rows: Taps, columns: Taps) -> Tensor:
    """Maps `[..., height, width, channels]`. The result is float32, unless `x` is float64."""
    assert x._array.shape[-3:-1] == (rows.length, columns.length)  # the kernel does not check
    return RESAMPLE.run((widened(x),), (rows, columns))
