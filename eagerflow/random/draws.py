"""Random tensors as pure functions of a seed of two integers."""

from __future__ import annotations

import math
import threading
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
from eagerflow.core.op import AnyOp, Kernels, Op
from eagerflow.core.placement import anchor_on
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import DType, DTypeLike, Family, numpy_dtype
from eagerflow.kernels import Array, Kernel, Shape, cuda, pcg
from eagerflow.kernels.cpu import seeds
from eagerflow.kernels.cpu.uniform import uniform as fast_uniform
from eagerflow.math.arithmetic import maximum
from eagerflow.random.gamma_slope import GAMMA_SLOPE

_scratch = threading.local()
_LARGE = 1 << 15  # from so many uniform numbers on, a compiled kernel draws them
# NumPy's Poisson method loses digits as the rate grows. From here on a normal number is closer.
_NORMAL_RATE = 1e10
_MOST_INTEGERS_ON_HOST = 16  # so few are likely seeds or sizes, which the host will want to read
_SMALLEST_NORMAL = {
    dtypes.float16: 2.0**-14,
    dtypes.bfloat16: 2.0**-126,
    dtypes.float32: 2.0**-126,
    dtypes.float64: 2.0**-1022,
}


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
    """An op whose first input is a seed. It draws where its parameter is, or else its `_anchor`."""
    traits.setdefault("host_inputs", 1)
    return Op(name, kernel, [dtypes.INDEX, *accepts], attrs=attrs, **traits)


def _anchor() -> tuple[Tensor, ...]:
    """The last input of a draw without a parameter. On the CPU there is none."""
    device = current_device()
    return () if device is CPU else (anchor_on(device),)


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
        return UNIFORM_INT.run((seed, *bounds, *(() if is_few else _anchor())), (dims,))
    if not dtype.is_floating:
        raise ValueError(f"Uniform numbers must be floats or integers, not {dtype.name}.")
    unit = UNIFORM.run((seed, *_anchor()), (as_ints(shape), dtype))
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


stateless_normal = _stateless_normal(NORMAL, "normal")
stateless_truncated_normal = _stateless_normal(TRUNCATED_NORMAL, "truncated_normal")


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
    classes = CATEGORICAL.run((as_tensor(seed), as_tensor(logits)), (as_int(num_samples),))
    return cast(classes, dtype)


def gamma_parameters(
    alpha: TensorLike, beta: TensorLike | None, dtype: DTypeLike
) -> tuple[Tensor, Tensor]:
    """Both as tensors. Without `beta`, the rate is 1."""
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
    scaled = GAMMA.run((as_tensor(seed), alphas)) / cast(beta, dtypes.float64)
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
    return POISSON.run((as_tensor(seed), rates), (dtype,))


def shuffled(value: TensorLike, seed: Tensor) -> Tensor:
    """`shuffle`, as a function of `seed`."""
    x = as_tensor(value)
    return take(x, PERMUTATION.run((seed, *_anchor()), (len(x),)), 0) if x.ndim else x


def split(seed: TensorLike, num: TensorLike = 2, alg: str | None = "auto_select") -> Tensor:
    """`num` new seeds, as the rows of a matrix."""
    seed = as_tensor(seed)
    return stateless_uniform((as_int(num), 2), seed, None, None, seed.dtype, alg=alg)


def fold_in(seed: TensorLike, data: TensorLike, alg: str | None = "auto_select") -> Tensor:
    """A new seed for each integer `data`."""
    data = as_tensor(data)
    return stack([stateless_uniform((), seed, None, None, data.dtype, alg=alg), data])
