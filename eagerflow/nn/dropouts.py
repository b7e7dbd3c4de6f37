"""Dropout."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable

from eagerflow import dtypes, random
from eagerflow.array.casting import cast
from eagerflow.array.selecting import keep_where
from eagerflow.array.shaping import reshape
from eagerflow.core.composites import in_one_pass
from eagerflow.core.conversion import as_tensor
from eagerflow.core.shapes import ShapeLike, TensorShape
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.errors import InvalidArgumentError


def dropout(
    x: TensorLike,
    rate: TensorLike,
    noise_shape: ShapeLike = None,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Zeroes each element with probability `rate`, and scales the others to keep the mean.

    Along an axis where `noise_shape` has size 1, elements are dropped together. A size of None
    stands for that of `x`.
    """
    uniform = functools.partial(random.uniform, seed=seed)
    return dropped_out(as_tensor(x), rate, noise_shape, uniform)


@in_one_pass("Dropout", dtypes.BOOL, dtypes.FLOAT, dtypes.FLOAT)
def _masked(is_kept: Tensor, x: Tensor, share: Tensor) -> Tensor:
    return keep_where(is_kept, x / share)


def dropped_out(
    x: Tensor, rate: TensorLike, noise_shape: ShapeLike, uniform: Callable[..., Tensor]
) -> Tensor:
    """`dropout`, with draws from `uniform(shape, dtype=...)`."""
    if not x.dtype.is_floating or (isinstance(rate, numbers.Real) and not 0 <= float(rate) < 1):
        raise ValueError(
            f"dropout needs floats and a rate in [0, 1), not {x._describe()} and {rate}."
        )
    if isinstance(rate, numbers.Real) and rate == 0:
        return x
    wide = dtypes.float32 if x._kind.is_half else x.dtype
    rate = reshape(cast(rate, wide), ())
    sizes = TensorShape(x.shape if noise_shape is None else noise_shape)
    if len(sizes) > x.ndim:
        raise InvalidArgumentError(f"Dropout({x._describe()}): noise_shape {sizes} does not fit.")
    shape = [
        x.shape[axis - len(sizes)] if size is None else size for axis, size in enumerate(sizes)
    ]
    kept = _masked(uniform(shape, dtype=wide) >= rate, x, cast(1.0 - rate, x.dtype))
    if kept.shape != x.shape:
        raise InvalidArgumentError(f"Dropout({x._describe()}): noise_shape {shape} does not fit.")
    return kept
