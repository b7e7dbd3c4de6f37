"""First values for weights. Each is called with a shape, and perhaps a dtype.

With a seed, every call gives the same values. Without one, they follow `random.set_seed`, from a
stream of their own: building a layer late does not change which numbers dropout or noise get.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from eagerflow import dtypes, linalg, random
from eagerflow.array import creation
from eagerflow.array.casting import cast
from eagerflow.array.shaping import broadcast_to, reshape, transpose
from eagerflow.core.aliases import Usually
from eagerflow.core.conversion import as_ints
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import DTypeLike
from eagerflow.keras import backend
from eagerflow.keras.lookup import by_name
from eagerflow.math import sign
from eagerflow.random.streams import seed_for_weights

__all__ = [
    "Constant",
    "GlorotNormal",
    "GlorotUniform",
    "HeNormal",
    "HeUniform",
    "Identity",
    "Initializer",
    "LecunNormal",
    "LecunUniform",
    "Ones",
    "Orthogonal",
    "RandomNormal",
    "RandomUniform",
    "TruncatedNormal",
    "VarianceScaling",
    "Zeros",
    "constant",
    "get",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "identity",
    "lecun_normal",
    "lecun_uniform",
    "ones",
    "orthogonal",
    "random_normal",
    "random_uniform",
    "truncated_normal",
    "variance_scaling",
    "zeros",
]

InitializerLike: TypeAlias = "str | Callable[..., TensorLike] | type[Initializer] | None"

_TRUNCATED_STDDEV = 0.87962566103423978  # of a standard normal that is cut off at 2


class Initializer:
    """The base class. A subclass defines `__call__(shape, dtype=None)`."""

    seed: int | None  # only random initializers have one

    def __call__(self, shape: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
        return self._values(as_ints(shape), backend.dtype_or_floatx(dtype))

    def _values(self, shape: tuple[int, ...], dtype: dtypes.DType) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(shape, dtype).")

    def _seed(self) -> TensorLike:
        return seed_for_weights() if self.seed is None else [self.seed, 0]


class Constant(Initializer):
    """A number everywhere, or these values."""

    def __init__(self, value: TensorLike = 0.0) -> None:
        self.value = value

    def _values(self, shape: tuple[int, ...], dtype: dtypes.DType) -> Tensor:
        value = cast(self.value, dtype)
        has_all_values = value.shape.num_elements() == math.prod(shape)
        return reshape(value, shape) if has_all_values else broadcast_to(value, shape)


class Zeros(Initializer):
    """Zeros."""

    def _values(self, shape: tuple[int, ...], dtype: dtypes.DType) -> Tensor:
        return creation.zeros(shape, dtype)


class Ones(Initializer):
    """Ones."""

    def _values(self, shape: tuple[int, ...], dtype: dtypes.DType) -> Tensor:
        return creation.ones(shape, dtype)


class _Gaussian(Initializer):
    _draw: Callable[..., Tensor]

    def __init__(self, mean: float = 0.0, stddev: float = 0.05, seed: int | None = None) -> None:
        self.mean, self.stddev, self.seed = mean, stddev, seed

    def _values(self, shape: tuple[int, ...], dtype: dtypes.DType) -> Tensor:
        return self._draw(shape, self._seed(), self.mean, self.stddev, dtype)


class RandomNormal(_Gaussian):
    """Normally distributed values."""

    _draw = staticmethod(random.stateless_normal)


class TruncatedNormal(_Gaussian):
    """Normally distributed values within two `stddev` of the mean."""

    _draw = staticmethod(random.stateless_truncated_normal)


class RandomUniform(Initializer):
    """Values spread evenly over `[minval, maxval)`."""

    def __init__(
        self, minval: float = -0.05, maxval: float = 0.05, seed: int | None = None
    ) -> None:
        self.minval, self.maxval, self.seed = minval, maxval, seed

    def _values(self, shape: tuple[int, ...], dtype: dtypes.DType) -> Tensor:
        return random.stateless_uniform(shape, self._seed(), self.minval, self.maxval, dtype)


class VarianceScaling(Initializer):
    """Values with the variance `scale / n`, where `mode` picks n from the inputs and outputs."""

    def __init__(
        self,
        scale: float = 1.0,
        mode: str = "fan_in",
        distribution: str = "truncated_normal",
        seed: int | None = None,
    ) -> None:
        kinds = ("truncated_normal", "normal", "untruncated_normal", "uniform")
        if scale <= 0 or mode not in ("fan_in", "fan_out", "fan_avg") or distribution not in kinds:
            raise ValueError(
                "scale must be positive, mode 'fan_in', 'fan_out' or 'fan_avg', and distribution "
                f"one of {kinds}, not {scale}, {mode!r} and {distribution!r}."
            )
        self.scale, self.mode, self.distribution, self.seed = scale, mode, distribution, seed

    def _values(self, shape: tuple[int, ...], dtype: dtypes.DType) -> Tensor:
        if len(shape) < 2:
            fan_in = fan_out = math.prod(shape)
        else:
            receptive_field = math.prod(shape[:-2])
            fan_in, fan_out = receptive_field * shape[-2], receptive_field * shape[-1]
        count = {"fan_in": fan_in, "fan_out": fan_out}.get(self.mode, (fan_in + fan_out) / 2)
        stddev = math.sqrt(self.scale / max(count, 1))
        if self.distribution == "uniform":
            return RandomUniform(-(3**0.5) * stddev, 3**0.5 * stddev, self.seed)(shape, dtype)
        if self.distribution == "untruncated_normal":
            return RandomNormal(0, stddev, self.seed)(shape, dtype)
        return TruncatedNormal(0, stddev / _TRUNCATED_STDDEV, self.seed)(shape, dtype)


def _scaling(name: str, scale: float, mode: str) -> Any:
    distribution = "uniform" if name.endswith("Uniform") else "truncated_normal"

    def __init__(self: VarianceScaling, seed: int | None = None) -> None:
        VarianceScaling.__init__(self, scale, mode, distribution, seed)

    doc = f"`VarianceScaling({scale}, {mode!r}, {distribution!r})`."
    return type(
        name, (VarianceScaling,), {"__init__": __init__, "__doc__": doc, "__module__": __name__}
    )


GlorotNormal = glorot_normal = _scaling("GlorotNormal", 1.0, "fan_avg")
GlorotUniform = glorot_uniform = _scaling("GlorotUniform", 1.0, "fan_avg")
HeNormal = he_normal = _scaling("HeNormal", 2.0, "fan_in")
HeUniform = he_uniform = _scaling("HeUniform", 2.0, "fan_in")
LecunNormal = lecun_normal = _scaling("LecunNormal", 1.0, "fan_in")
LecunUniform = lecun_uniform = _scaling("LecunUniform", 1.0, "fan_in")


class Orthogonal(Initializer):
    """`gain` times a random matrix whose rows or columns are orthonormal."""

    def __init__(self, gain: float = 1.0, seed: int | None = None) -> None:
        self.gain, self.seed = gain, seed

    def _values(self, shape: tuple[int, ...], dtype: dtypes.DType) -> Tensor:
        if len(shape) < 2:
            raise ValueError(f"An orthogonal initializer needs a matrix, not the shape {shape}.")
        rows, columns = math.prod(shape[:-1]), shape[-1]
        sizes = max(rows, columns), min(rows, columns)
        q, r = linalg.qr(random.stateless_normal(sizes, self._seed(), dtype=dtypes.float64))
        q *= self.gain * sign(linalg.diag_part(r))  # so that all such matrices are equally likely
        return cast(reshape(transpose(q) if rows < columns else q, shape), dtype)


class Identity(Initializer):
    """`gain` times the identity matrix."""

    def __init__(self, gain: float = 1.0) -> None:
        self.gain = gain

    def _values(self, shape: tuple[int, ...], dtype: dtypes.DType) -> Tensor:
        if len(shape) != 2:
            raise ValueError(f"An identity initializer needs a matrix, not the shape {shape}.")
        return creation.eye(shape[0], shape[1], dtype=dtype) * self.gain


constant, zeros, ones, identity, orthogonal = Constant, Zeros, Ones, Identity, Orthogonal
random_normal, random_uniform, truncated_normal = RandomNormal, RandomUniform, TruncatedNormal
variance_scaling = VarianceScaling


def get(identifier: InitializerLike) -> Usually[Callable[..., TensorLike]]:
    """The initializer of this name. None stays None."""
    is_short = isinstance(identifier, str) and identifier in ("uniform", "normal")
    return by_name(f"random_{identifier}" if is_short else identifier, globals(), "initializer")
