"""Random tensors, repeatable by seed. The streams are not TensorFlow's.

The state of a stream is a resource that holds a key and a counter. A draw is two ops: one takes the
next seed from that resource, and the other is a pure function of the seed.
"""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerflow import dtypes
from eagerflow.array.gathering import gather
from eagerflow.core.conversion import as_int, as_ints, as_tensor, convert_to_tensor
from eagerflow.core.devices import CPU
from eagerflow.core.op import Op
from eagerflow.core.resource import new_handle, write
from eagerflow.core.tensor import Tensor, Value
from eagerflow.dtypes import DType, numpy_dtype

__all__ = ["normal", "set_seed", "shuffle", "truncated_normal", "uniform"]

Shape = tuple[int, ...]


def _digest(data: bytes, size: int) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=size).digest(), "little")


def _take_seed(buffers: list[np.ndarray]) -> np.ndarray:
    seed = buffers[0].copy()
    buffers[0][1] += 1
    return seed


NEXT_SEED = Op("RngReadAndSkip", lambda state: write((state,), True, _take_seed), [dtypes.RESOURCE])


def _new_stream(*seeds: int | None) -> Tensor:
    entropy = os.urandom(16) if set(seeds) == {None} else repr(seeds).encode()
    state = new_handle(dtypes.int64, CPU, "random state")
    state._array.assign(np.array([_digest(entropy, 8) >> 1, 0]))
    return state


class _Streams(dict[int | None, Tensor]):
    """One stream for each op seed. All start afresh when the global seed is set."""

    global_seed: int | None = None

    def __missing__(self, op_seed: int | None) -> Tensor:
        return self.setdefault(op_seed, _new_stream(self.global_seed, op_seed))

    def part_ways(self) -> None:
        """Without a seed, a forked child must not repeat its parent's numbers."""
        if self.global_seed is None:
            self.pop(None, None)


_streams = _Streams()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_streams.part_ways)


def set_seed(seed: int | None) -> None:
    """Restarts every stream from `seed`, or from fresh entropy for None."""
    _streams.global_seed = None if seed is None else as_int(seed)
    _streams.clear()


def _next_seed(op_seed: int | None) -> Tensor:
    return NEXT_SEED.run((_streams[None if op_seed is None else as_int(op_seed)],))


_scratch = threading.local()


def _generator(seed: np.ndarray) -> Any:
    """This thread's generator, set to the state that `seed` stands for."""
    if seed.shape != (2,):
        raise ValueError("a seed must be two integers")
    if not hasattr(_scratch, "generator"):  # making one takes ten times as long as resetting it
        _scratch.generator = np.random.Generator(np.random.PCG64(0))
    bits = _digest(seed.astype("<i8").tobytes(), 32)
    _scratch.generator.bit_generator.state = {
        "bit_generator": "PCG64",
        "state": {"state": bits >> 128, "inc": bits % 2**128 | 1},
        "has_uint32": 0,
        "uinteger": 0,
    }
    return _scratch.generator


def _drawing(op_name: str, draw: Callable[[Any, Shape, Any], np.ndarray]) -> Op:
    def kernel(seed: np.ndarray, shape: Shape, dtype: DType) -> np.ndarray:
        if not dtype.is_floating:
            raise TypeError(f"{op_name}: dtype must be a float type, not {dtype.name}.")
        return draw(_generator(seed), shape, dtype).astype(numpy_dtype(dtype), copy=False)

    return Op(op_name, kernel, [dtypes.INDEX])


def _working_type(dtype: DType) -> type:
    return np.float64 if dtype is dtypes.float64 else np.float32


def _unit_interval(generator: Any, shape: Shape, dtype: DType) -> np.ndarray:
    values = generator.random(shape, _working_type(dtype))
    if dtype in dtypes.HALF:  # rounding to nearest could reach 1
        steps = 2**11 if dtype is dtypes.float16 else 2**8
        values = np.floor(values * steps) / steps
    return values


def _bell(generator: Any, shape: Shape, dtype: DType) -> np.ndarray:
    return generator.standard_normal(shape, _working_type(dtype))


def _truncated_bell(generator: Any, shape: Shape, dtype: DType) -> np.ndarray:
    values = _bell(generator, shape, dtype).ravel()
    outside = np.flatnonzero(abs(values) > 2)
    while outside.size:
        values[outside] = _bell(generator, outside.shape, dtype)
        outside = outside[abs(values[outside]) > 2]
    return values.reshape(shape)


def _integers(seed: np.ndarray, low: np.ndarray, high: np.ndarray, shape: Shape) -> np.ndarray:
    if low.ndim or high.ndim or low >= high:
        raise ValueError(f"minval and maxval must be scalars with {low} < {high}")
    return _generator(seed).integers(low, high, shape, low.dtype)


UNIFORM = _drawing("RandomUniform", _unit_interval)
NORMAL = _drawing("RandomStandardNormal", _bell)
TRUNCATED_NORMAL = _drawing("TruncatedNormal", _truncated_bell)
UNIFORM_INT = Op("RandomUniformInt", _integers, [dtypes.INDEX, dtypes.INTEGER])
PERMUTATION = Op(
    "RandomPermutation", lambda seed, count: _generator(seed).permutation(count), [dtypes.INDEX]
)


def _rescaled(standard: Tensor, shift: Value, scale: Value) -> Tensor:
    if not (isinstance(scale, int | float) and scale == 1):
        standard = standard * convert_to_tensor(scale, standard.dtype)
    if isinstance(shift, int | float) and shift == 0:
        return standard
    return standard + convert_to_tensor(shift, standard.dtype)


def _uniform(seed: Tensor, shape: Value, minval: Value, maxval: Value, dtype: Any) -> Tensor:
    dtype = dtypes.as_dtype(dtype)
    if dtype.is_integer:
        if maxval is None:
            raise ValueError(f"Uniform numbers of dtype {dtype.name} need a maxval.")
        bounds = convert_to_tensor(minval, dtype), convert_to_tensor(maxval, dtype)
        return UNIFORM_INT.run((seed, *bounds), (as_ints(shape),))
    if not dtype.is_floating:
        raise ValueError(f"Uniform numbers must be floats or integers, not {dtype.name}.")
    unit = UNIFORM.run((seed,), (as_ints(shape), dtype))
    maxval = 1 if maxval is None else maxval
    if not (isinstance(minval, int | float) and isinstance(maxval, int | float)):
        minval, maxval = convert_to_tensor(minval, dtype), convert_to_tensor(maxval, dtype)
    return _rescaled(unit, minval, maxval - minval)


def _normal(op: Op, seed: Tensor, shape: Value, mean: Value, stddev: Value, dtype: Any) -> Tensor:
    return _rescaled(op.run((seed,), (as_ints(shape), dtypes.as_dtype(dtype))), mean, stddev)


def uniform(
    shape: Value,
    minval: Value = 0,
    maxval: Value = None,
    dtype: Any = dtypes.float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Numbers spread evenly over `[minval, maxval)`. For floats, `maxval` is 1 by default."""
    return _uniform(_next_seed(seed), shape, minval, maxval, dtype)


def normal(
    shape: Value,
    mean: Value = 0.0,
    stddev: Value = 1.0,
    dtype: Any = dtypes.float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Normally distributed numbers."""
    return _normal(NORMAL, _next_seed(seed), shape, mean, stddev, dtype)


def truncated_normal(
    shape: Value,
    mean: Value = 0.0,
    stddev: Value = 1.0,
    dtype: Any = dtypes.float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Normally distributed numbers, drawn again while further than two `stddev` from the mean."""
    return _normal(TRUNCATED_NORMAL, _next_seed(seed), shape, mean, stddev, dtype)


def shuffle(value: Value, seed: int | None = None, name: str | None = None) -> Tensor:
    """The rows of `value` in a random order."""
    x = as_tensor(value)
    if not x._array.ndim:
        return x
    return gather(x, PERMUTATION.run((_next_seed(seed),), (len(x),)))
