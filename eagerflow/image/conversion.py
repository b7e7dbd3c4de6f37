"""Images in another dtype. Floats run from 0 to 1, and integers from 0 to their dtype's largest."""

from __future__ import annotations

import functools

import numpy as np

from eagerflow import dtypes
from eagerflow.array.casting import cast
from eagerflow.core.conversion import as_tensor
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import DType, DTypeLike
from eagerflow.math.clipping import clip_by_value


@functools.cache
def _common_range(source: DType, target: DType) -> tuple[float, float]:
    """The least and the greatest value of `source` that the integer type `target` holds."""
    if source.is_integer:
        return max(source.min, target.min), min(source.max, target.max)
    real = dtypes.numpy_dtype(source).type
    high = real(float(target.max))
    if float(high) > target.max:  # it was rounded up
        high = np.nextafter(high, real(0))
    return float(target.min), float(high)


def _to_integers(x: Tensor, dtype: DType, saturate: bool) -> Tensor:
    return cast(clip_by_value(x, *_common_range(x.dtype, dtype)) if saturate else x, dtype)


def _holding(real: DType, integer: DType) -> DType:
    """The float type to scale in. The largest value of most integer types overflows float16."""
    return real if integer.max <= float(real.max) else dtypes.float32


def convert_image_dtype(
    image: TensorLike, dtype: DTypeLike, saturate: bool = False, name: str | None = None
) -> Tensor:
    """`image` in another dtype, scaled so that white stays white.

    With `saturate`, what an integer dtype cannot hold is clipped; otherwise it overflows.
    """
    x, target = as_tensor(image), dtypes.as_dtype(dtype)
    source = x.dtype
    if source not in dtypes.REAL or target not in dtypes.REAL:
        raise AttributeError(  # TensorFlow's choice
            f"Images must be of floats or integers: cannot convert {source.name} to {target.name}."
        )
    if source is target or (source.is_floating and target.is_floating):
        return cast(x, target)
    if target.is_floating:
        return cast(cast(x, _holding(target, source)) * (1 / source.max), target)
    if source.is_floating:
        scaled = cast(x, _holding(source, target)) * (target.max + 0.5)
        return _to_integers(scaled, target, saturate)
    if source.max > target.max:
        return _to_integers(x // ((source.max + 1) // (target.max + 1)), target, saturate)
    return _to_integers(x, target, saturate) * ((target.max + 1) // (source.max + 1))


def as_floats(x: Tensor) -> Tensor:
    """Images in the dtype to compute in: float64 if they have it, and otherwise float32."""
    return x if x.dtype is dtypes.float64 else convert_image_dtype(x, dtypes.float32)
