"""The ops that draw from each standard distribution, given a seed, and their kernels."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerflow import dtypes
from eagerflow.core.op import AnyOp, Kernels, Op
from eagerflow.core.tensor import Tensor
from eagerflow.dtypes import DType, Family, numpy_dtype
from eagerflow.kernels import Array, Kernel, Shape, cuda, pcg
from eagerflow.kernels.cpu import seeds
from eagerflow.kernels.cpu.uniform import uniform as fast_uniform
from eagerflow.random.gamma_slope import GAMMA_SLOPE

_scratch = threading.local()
_LARGE = 1 << 15  # from so many uniform numbers on, a compiled kernel draws them
# NumPy's Poisson method loses digits as the rate grows. From here on a normal number is closer.
_NORMAL_RATE = 1e10


def _generator(seed: np.ndarray) -> np.random.Generator:
    """This thread's generator, set to the state that `seed` stands for."""
    state, increment = pcg.state_for(seed)
    if not hasattr(_scratch, "generator"):  # making one takes ten times as long as resetting it
        _scratch.generator = np.random.Generator(np.random.PCG64(0))
    _scratch.generator.bit_generator.state = {
        "bit_generator": "PCG64",
        "state": {"state": state, "inc": increment},
        "has_uint32": 0,
        "uinteger": 0,
    }
    return _scratch.generator


def _seeded(
    name: str, kernel: Kernel, attrs: tuple[str, ...], *accepts: Family, **traits: Any
) -> AnyOp:
    """Declares an op whose first input is a seed.

    It draws on the device of its parameter. On a GPU, an op without a parameter takes an empty
    tensor, the anchor, as its last input to name the device.
    """
    traits.setdefault("host_inputs", 1)
    return Op(name, kernel, [dtypes.INDEX, *accepts], attrs=attrs, **traits)


def _drawing(
    op_name: str,
    draw: Callable[[np.random.Generator, Shape, DType], np.ndarray],
    on_gpu: Kernel,
    in_a_plan: Callable[[np.ndarray, Shape, np.dtype], np.ndarray] | None = None,
) -> Op[Tensor, Shape, DType]:
    def stored_as(dtype: DType) -> np.dtype:
        if not dtype.is_floating:
            raise TypeError(f"{op_name}: dtype must be a float type, not {dtype.name}.")
        return numpy_dtype(dtype)

    def kernel(seed: np.ndarray, shape: Shape, dtype: DType) -> np.ndarray:
        stored = stored_as(dtype)
        return draw(_generator(seed), shape, dtype).astype(stored, copy=False)

    def for_gpu(seed: np.ndarray, anchor: Array, shape: Shape, dtype: DType) -> Array:
        return on_gpu(seed, shape, stored_as(dtype))

    def native(seed: np.ndarray, shape: Shape, dtype: DType) -> np.ndarray:
        if in_a_plan is None or dtype in dtypes.HALF or 0 in shape:
            return kernel(seed, shape, dtype)
        return in_a_plan(seed, shape, numpy_dtype(dtype))

    return _seeded(
        op_name, kernel, ("shape", "dtype"), dtypes.BOOL, fast=Kernels(cuda=for_gpu, native=native)
    )


def _working_type(dtype: DType) -> type[Any]:
    return np.float64 if dtype is dtypes.float64 else np.float32


def _unit_interval(generator: np.random.Generator, shape: Shape, dtype: DType) -> np.ndarray:
    if math.prod(shape) >= _LARGE and min(shape) > 0:
        state, working = generator.bit_generator.state["state"], np.dtype(_working_type(dtype))
        values = fast_uniform(state["state"], state["inc"], shape, working)
    else:
        values = generator.random(shape, _working_type(dtype))
    if dtype in dtypes.HALF:  # rounding to nearest could reach 1
        steps = 2**11 if dtype is dtypes.float16 else 2**8
        values = np.floor(values * steps) / steps
    return values


def _standard_normal(generator: np.random.Generator, shape: Shape, dtype: DType) -> np.ndarray:
    return generator.standard_normal(shape, _working_type(dtype))


def _truncated_normal(generator: np.random.Generator, shape: Shape, dtype: DType) -> np.ndarray:
    values = _standard_normal(generator, shape, dtype).ravel()
    outside = np.flatnonzero(abs(values) > 2)
    while outside.size:
        values[outside] = _standard_normal(generator, outside.shape, dtype)
        outside = outside[abs(values[outside]) > 2]
    return values.reshape(shape)


_integers_on_gpu, _categories_on_gpu = (
    cuda.kernel("draws.integers"),
    cuda.kernel("draws.categories"),
)
_counts_on_gpu, _permutation_on_gpu = cuda.kernel("draws.poisson"), cuda.kernel("draws.permutation")


def _integers(seed: np.ndarray, low: np.ndarray, high: np.ndarray, *others: Any) -> Array:
    *anchor, shape = others
    if low.ndim or high.ndim or low >= high:
        raise ValueError(f"minval and maxval must be scalars with {low} < {high}")
    if anchor:
        return _integers_on_gpu(seed, low, high, shape)
    return _generator(seed).integers(low, high, shape, low.dtype)


def _categories(seed: np.ndarray, logits: Array, count: int) -> Array:
    if logits.ndim != 2 or not logits.shape[1]:
        raise ValueError("the logits must be a matrix with a column for each class")
    finite = np.where(np.isfinite(logits), logits.astype(np.float64), -np.inf)
    cumulative = np.exp(finite - finite.max(1, keepdims=True)).cumsum(1)
    if np.isnan(cumulative).any():
        raise ValueError("each row needs a finite logit")
    if type(logits) is not np.ndarray:
        return _categories_on_gpu(seed, cumulative, count)
    points = _generator(seed).random((len(logits), count)) * cumulative[:, -1:]
    if count < len(logits):
        columns = [(cumulative <= column[:, None]).sum(1) for column in points.T]
        return np.array(columns, np.int64).reshape(count, len(logits)).T
    rows = [np.searchsorted(*row, "right") for row in zip(cumulative, points, strict=True)]
    return np.array(rows, np.int64).reshape(points.shape)


def _standard_gamma(seed: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    return _generator(seed).standard_gamma(np.where(alpha < 0, np.nan, abs(alpha)), alpha.shape)


def _float_counts(seed: np.ndarray, rate: np.ndarray, usual: float) -> np.ndarray:
    generator, rate = _generator(seed), np.asarray(np.maximum(rate, 0, dtype=np.float64))
    is_usual = rate < usual
    counts = generator.poisson(np.where(is_usual, rate, 0), rate.shape).astype(np.float64)
    if not is_usual.all():
        huge = rate[~is_usual]
        noise = generator.standard_normal(huge.shape)
        counts[~is_usual] = np.rint(huge * (1 + noise / np.sqrt(huge)))
    return counts


def _counts(seed: np.ndarray, rate: Array, dtype: DType) -> Array:
    draw = _float_counts if type(rate) is np.ndarray else _counts_on_gpu
    counts = draw(seed, rate, _NORMAL_RATE)
    if dtype.is_integer and not (counts < int(dtype.max) + 1.0).all():
        raise ValueError(f"the counts for a rate of {rate.max()} do not fit in {dtype.name}")
    return counts.astype(numpy_dtype(dtype), copy=False)


def _keep_alpha_and_sample(inputs: tuple[Tensor, ...], output: Tensor) -> tuple[Tensor, Tensor]:
    return inputs[1], output


# These two draw one number for each element of their parameter.
GAMMA: Op[Tensor] = _seeded(
    "RandomGamma",
    _standard_gamma,
    (),
    frozenset({dtypes.float64}),
    derivatives=[None, lambda g, alpha, sample: g * GAMMA_SLOPE.run((alpha, sample))],
    keeps=_keep_alpha_and_sample,
    fast=Kernels(cuda=cuda.kernel("draws.gamma")),
    tangents=lambda tangents, alpha, sample: [tangents[1] * GAMMA_SLOPE.run((alpha, sample))],
)
POISSON: Op[Tensor, DType] = _seeded(
    "RandomPoissonV2", _counts, ("dtype",), dtypes.REAL, may_fail=True
)
CATEGORICAL: Op[Tensor, int] = _seeded(
    "Multinomial", _categories, ("count",), dtypes.REAL, widens=True, may_fail=True
)
UNIFORM = _drawing("RandomUniform", _unit_interval, cuda.kernel("draws.uniform"), seeds.uniform)
NORMAL = _drawing(
    "RandomStandardNormal", _standard_normal, cuda.kernel("draws.normal"), seeds.normal
)
TRUNCATED_NORMAL = _drawing(
    "TruncatedNormal", _truncated_normal, cuda.kernel("draws.truncated_normal")
)
UNIFORM_INT: Op[Tensor, Shape] = _seeded(
    "RandomUniformInt",
    _integers,
    ("shape",),
    dtypes.INTEGER,
    dtypes.INTEGER,
    dtypes.BOOL,
    host_inputs=3,
)
PERMUTATION: Op[Tensor, int] = _seeded(
    "RandomPermutation",
    lambda seed, count: _generator(seed).permutation(count),
    ("count",),
    dtypes.BOOL,
    fast=Kernels(cuda=lambda seed, anchor, count: _permutation_on_gpu(seed, count)),
)
