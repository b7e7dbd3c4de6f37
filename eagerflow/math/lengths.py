"""The ops under every Euclidean norm. They are right at any scale, and have slope 0 at zero.

Each gives the norm times a constant, `scale`. A small one keeps the result finite for callers that
only divide by it.
"""

from __future__ import annotations

from eagerflow.array.casting import cast, imag, real, widened
from eagerflow.array.joining import stack
from eagerflow.array.selecting import drop_where
from eagerflow.array.shaping import reshape
from eagerflow.core.composites import in_one_pass
from eagerflow.core.conversion import as_tensor
from eagerflow.core.derivatives import Joint, keep_all
from eagerflow.core.interpreters import is_for_any_size
from eagerflow.core.op import Kernels, Op
from eagerflow.core.tensor import Tensor
from eagerflow.dtypes import FLOAT
from eagerflow.kernels import Axes, norms

_MOST_ELEMENTS = 1 << 32  # the most that an exported model expects in one norm


@in_one_pass("EuclideanNormGrad")
def _along_direction(x: Tensor, g: Tensor, length: Tensor) -> Tensor:
    return drop_where(length == 0.0, g * (x / length))


def _gradient(g: Tensor, x: Tensor, length: Tensor, axes: Axes, scale: float) -> Tensor:
    return _along_direction(x, g if scale == 1 else g * scale**2, length)


def _global_gradients(
    g: Tensor, wanted: list[bool], inputs: tuple[Tensor, ...], length: Tensor, scale: float
) -> list[Tensor | None]:
    weight = g if scale == 1 else g * scale**2
    return [
        _along_direction(x, weight, length) if is_wanted else None
        for x, is_wanted in zip(inputs, wanted, strict=True)
    ]


EUCLIDEAN_NORM: Op[Tensor, Axes, float] = Op(
    "EuclideanNorm",
    norms.euclidean_norm,
    [FLOAT],
    [_gradient],
    keep_all,
    attrs=("axes", "scale"),
    fast=Kernels(cpu=norms.euclidean_norm_on_cpu),
    widens=True,
)
# This is one op over all the tensors. As a norm of their norms, its second derivatives would be
# wrong where one tensor is zero.
GLOBAL_NORM: Op[Tensor, float] = Op(
    "GlobalNorm",
    norms.global_norm,
    [FLOAT],
    Joint(lambda g, wanted, *kept: _global_gradients(g, wanted, kept[:-2], *kept[-2:])),
    keep_all,
    attrs=("scale",),
    widens=True,
)


def length_of(x: Tensor, axes: Axes, scale: float = 1.0) -> Tensor:
    """`scale` times the norm over `axes`, which are kept. It is real, and at least float32."""
    if not x.dtype.is_complex:
        return EUCLIDEAN_NORM.run((widened(x),), (axes, scale))
    length = length_of(stack([real(x), imag(x)], -1), (*axes, x.ndim), scale)
    return reshape(length, length._array.shape[:-1])


def safe_scale(count: int) -> float:
    """A scale at which the norm of `count` finite numbers, even complex ones, is finite.

    It is a power of two, so it changes no digit.
    """
    if is_for_any_size():
        count = _MOST_ELEMENTS
    return 0.5 ** (count.bit_length() // 2 + 1)


_rescaled = in_one_pass("Rescale")(lambda x, old, new: x / old * new)


def rescaled(x: Tensor, old: Tensor, new: Tensor | float) -> Tensor:
    """`x / old * new`, computed in at least float32. The factor `new / old` alone could vanish."""
    wide = widened(x)
    new = cast(new, wide.dtype) if isinstance(new, Tensor) else as_tensor(new, wide.dtype)
    return cast(_rescaled(wide, cast(old, wide.dtype), new), x.dtype)
