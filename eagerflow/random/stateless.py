"""Random tensors as pure functions of a seed of two integers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerflow import dtypes, errors
from eagerflow.array.casting import cast
from eagerflow.array.gathering import take
from eagerflow.array.joining import stack
from eagerflow.array.shaping import broadcast_to
from eagerflow.core.conversion import as_int, as_ints, as_tensor, convert_to_tensor
from eagerflow.core.devices import CPU, current_device
from eagerflow.core.op import Op
from eagerflow.core.placement import anchor_on
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import DType, DTypeLike
from eagerflow.kernels import Shape
from eagerflow.math.arithmetic import maximum
from eagerflow.random import draws

_MOST_INTEGERS_ON_HOST = 16  # so few are likely seeds or sizes, which the host will want to read
_SMALLEST_NORMAL = {
    dtypes.float16: 2.0**-14,
    dtypes.bfloat16: 2.0**-126,
    dtypes.float32: 2.0**-126,
    dtypes.float64: 2.0**-1022,
}


def _anchor() -> tuple[Tensor, ...]:
    """The extra input that names the GPU for a draw without a parameter. The CPU needs none."""
    device = current_device()
    return () if device is CPU else (anchor_on(device),)


def _rescaled(standard: Tensor, shift: TensorLike, scale: TensorLike) -> Tensor:
    if not (isinstance(scale, int | float) and scale == 1):
        standard = standard * convert_to_tensor(scale, standard.dtype)
    if isinstance(shift, int | float) and shift == 0:
        return standard
    return standard + convert_to_tensor(shift, standard.dtype)


def require_own_algorithm(alg: str | None) -> None:
    """Refuses a named algorithm: its caller expects TensorFlow's numbers, and would get others."""
    if alg not in (None, "auto_select"):
        raise errors.UnimplementedError(f"alg={alg!r} is not supported: leave it out.")


def stateless_uniform(
    shape: TensorLike,
    seed: TensorLike,
    minval: TensorLike | None = 0,
    maxval: TensorLike | None = None,
    dtype: DTypeLike = dtypes.float32,
    name: str | None = None,
    alg: str | None = "auto_select",
) -> Tensor:
    """`uniform`, as a function of `seed`. For integers, two bounds of None mean the whole type."""
    require_own_algorithm(alg)
    dtype, seed = dtypes.as_dtype(dtype), as_tensor(seed)
    low: Any = minval  # if it stays None, its conversion raises
    if dtype.is_integer:
        if minval is None and maxval is None:
            low, maxval = dtype.min, dtype.max
        if maxval is None:
            raise ValueError(f"Uniform numbers of dtype {dtype.name} need a maxval.")
        bounds = convert_to_tensor(low, dtype), convert_to_tensor(maxval, dtype)
        dims = as_ints(shape)
        is_few = math.prod(dims) <= _MOST_INTEGERS_ON_HOST
        return draws.UNIFORM_INT.run((seed, *bounds, *(() if is_few else _anchor())), (dims,))
    if not dtype.is_floating:
        raise ValueError(f"Uniform numbers must be floats or integers, not {dtype.name}.")
    unit = draws.UNIFORM.run((seed, *_anchor()), (as_ints(shape), dtype))
    high = 1 if maxval is None else maxval
    if not (isinstance(low, int | float) and isinstance(high, int | float)):
        low, high = convert_to_tensor(low, dtype), convert_to_tensor(high, dtype)
    return _rescaled(unit, low, high - low)


def _stateless_normal(op: Op[Tensor, Shape, DType], like: str) -> Callable[..., Tensor]:
    def draw(
        shape: TensorLike,
        seed: TensorLike,
        mean: TensorLike = 0.0,
        stddev: TensorLike = 1.0,
        dtype: DTypeLike = dtypes.float32,
        name: str | None = None,
        alg: str | None = "auto_select",
    ) -> Tensor:
        require_own_algorithm(alg)
        standard = op.run((as_tensor(seed), *_anchor()), (as_ints(shape), dtypes.as_dtype(dtype)))
        return _rescaled(standard, mean, stddev)

    draw.__doc__ = f"`{like}`, as a function of `seed`."
    draw.__name__ = draw.__qualname__ = f"stateless_{like}"
    return draw


stateless_normal = _stateless_normal(draws.NORMAL, "normal")
stateless_truncated_normal = _stateless_normal(draws.TRUNCATED_NORMAL, "truncated_normal")


def stateless_categorical(
    logits: TensorLike,
    num_samples: TensorLike,
    seed: TensorLike,
    dtype: DTypeLike = dtypes.int64,
    name: str | None = None,
) -> Tensor:
    """`categorical`, as a function of `seed`."""
    if dtypes.as_dtype(dtype) not in dtypes.INDEX:
        raise ValueError(f"Class numbers must be int32 or int64, not {dtype}.")
    classes = draws.CATEGORICAL.run((as_tensor(seed), as_tensor(logits)), (as_int(num_samples),))
    return cast(classes, dtype)


def gamma_parameters(
    alpha: TensorLike, beta: TensorLike | None, dtype: DTypeLike
) -> tuple[Tensor, Tensor]:
    """`alpha` and `beta` as tensors. Without `beta`, the rate is 1."""
    dtype = dtypes.as_dtype(dtype)
    if not dtype.is_floating:
        raise ValueError(f"Gamma-distributed numbers must be floats, not {dtype.name}.")
    return convert_to_tensor(alpha, dtype), convert_to_tensor(1 if beta is None else beta, dtype)


def joint_shape(*parameters: Tensor) -> Shape:
    """The shape that the parameters of a distribution broadcast to."""
    try:
        return np.broadcast_shapes(*[x._array.shape for x in parameters])
    except ValueError:
        described = " and ".join(x._describe() for x in parameters)
        raise errors.InvalidArgumentError(f"The parameters {described} do not broadcast.") from None


def _shape_ending_in(shape: TensorLike, *parameters: Tensor) -> Shape:
    dims, end = as_ints(shape), joint_shape(*parameters)
    if min(dims, default=0) < 0 or dims[len(dims) - len(end) :] != end:
        raise errors.InvalidArgumentError(
            f"The shape {list(dims)} must have no negative size, and end with that of the "
            f"parameters, {list(end)}."
        )
    return dims


def stateless_gamma(
    shape: TensorLike,
    seed: TensorLike,
    alpha: TensorLike,
    beta: TensorLike | None = None,
    dtype: DTypeLike = dtypes.float32,
    name: str | None = None,
) -> Tensor:
    """`gamma`, as a function of `seed`. `shape` is the result's, and ends with the parameters'."""
    alpha, beta = gamma_parameters(alpha, beta, dtype)
    # In float64 throughout, since the terms of the higher derivatives cancel.
    alphas = broadcast_to(cast(alpha, dtypes.float64), _shape_ending_in(shape, alpha, beta))
    scaled = draws.GAMMA.run((as_tensor(seed), alphas)) / cast(beta, dtypes.float64)
    return maximum(cast(scaled, alpha.dtype), _SMALLEST_NORMAL[alpha.dtype])


def stateless_poisson(
    shape: TensorLike,
    seed: TensorLike,
    lam: TensorLike,
    dtype: DTypeLike = dtypes.int32,
    name: str | None = None,
) -> Tensor:
    """`poisson`, as a function of `seed`. `shape` is the result's, and ends with that of `lam`."""
    rate, dtype = as_tensor(lam), dtypes.as_dtype(dtype)
    if dtype not in dtypes.FLOAT | dtypes.INDEX:
        raise errors.InvalidArgumentError(
            f"Poisson-distributed numbers must be floats, int32 or int64, not {dtype.name}."
        )
    rates = broadcast_to(rate, _shape_ending_in(shape, rate))
    return draws.POISSON.run((as_tensor(seed), rates), (dtype,))


def shuffled(value: TensorLike, seed: Tensor) -> Tensor:
    """`shuffle`, as a function of `seed`."""
    x = as_tensor(value)
    return take(x, draws.PERMUTATION.run((seed, *_anchor()), (len(x),)), 0) if x.ndim else x


def split(seed: TensorLike, num: TensorLike = 2, alg: str | None = "auto_select") -> Tensor:
    """`num` new seeds, as the rows of a matrix."""
    seed = as_tensor(seed)
    return stateless_uniform((as_int(num), 2), seed, None, None, seed.dtype, alg=alg)


def fold_in(seed: TensorLike, data: TensorLike, alg: str | None = "auto_select") -> Tensor:
    """A new seed that follows from `seed` and the integer `data`."""
    data = as_tensor(data)
    return stack([stateless_uniform((), seed, None, None, data.dtype, alg=alg), data])
