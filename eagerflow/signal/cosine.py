"""The discrete cosine transforms."""

from __future__ import annotations

import math

import numpy as np

from eagerflow.autodiff.batch_rules import RULES, shifted
from eagerflow.core.conversion import as_int, as_tensor
from eagerflow.core.op import Kernels, Op
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import FLOAT
from eagerflow.kernels import spectra
from eagerflow.signal.arguments import require_rank, resized

# For each type of DCT, the type that inverts it up to a factor. Their cosines are transposes.
_INVERSE = {1: 1, 2: 3, 3: 2, 4: 4}
_HALVED = {1: [0, -1], 2: [], 3: [0], 4: []}  # by type, the samples that have half the weight


def _weighted(x: Tensor, kind: int, weight: float) -> Tensor:
    """`x`, with `weight` on the samples that this type of transform halves."""
    if not _HALVED[kind] or not x.shape[-1]:
        return x
    weights = np.ones(x.shape[-1])
    weights[_HALVED[kind]] = weight
    return x * weights


def _gradient(g: Tensor, kind: int) -> Tensor:
    other = _INVERSE[kind]
    return _weighted(DCT.run((_weighted(g, other, 2.0),), (other,)), kind, 0.5)


DCT: Op[Tensor, int] = Op(
    "DCT",
    spectra.dct,
    [FLOAT],
    [_gradient],
    attrs=("type",),
    fast=Kernels(cpu=spectra.dct_on_cpu),
    linear=True,
    widens=True,
)
RULES.update({DCT: shifted})


def _check_type(type: int) -> int:
    if type not in _INVERSE:
        raise ValueError(f"The type of a DCT must be 1, 2, 3 or 4, not {type!r}.")
    return int(type)


def dct(
    input: TensorLike,
    type: int = 2,
    n: TensorLike | None = None,
    axis: int = -1,
    norm: str | None = None,
    name: str | None = None,
) -> Tensor:
    """The cosine transform of type 1, 2, 3 or 4 along the last axis, scaled as SciPy's is.

    The signal is first cropped or padded to `n` samples. `norm="ortho"` makes the transform
    orthonormal; the first type does not take it.
    """
    x, kind = require_rank(as_tensor(input), 1, "dct"), _check_type(type)
    if axis != -1:
        raise NotImplementedError(f"A DCT runs along axis -1, not {axis}. Transpose the input.")
    if norm not in (None, "ortho") or (norm and kind == 1):
        raise ValueError(f"norm must be None, or 'ortho' for the types 2 to 4, not {norm!r}.")
    if not x.dtype.is_floating:
        raise TypeError(f"A DCT needs real floats, not {x._describe()}.")
    size = x.shape[-1] if n is None else as_int(n)
    if n is not None and size < 1:
        raise ValueError(f"n must be positive or None, not {size}.")
    if kind == 1 and size < 2:
        raise ValueError(f"A DCT of type 1 needs two samples or more, not {size}.")
    x = resized(x, -1, size)
    if norm is None or not size:
        return DCT.run((x,), (kind,))
    y = DCT.run((_weighted(x, kind, math.sqrt(2)),), (kind,))
    return _weighted(y, _INVERSE[kind], math.sqrt(0.5)) / math.sqrt(2 * size)


def idct(
    input: TensorLike,
    type: int = 2,
    n: TensorLike | None = None,
    axis: int = -1,
    norm: str | None = None,
    name: str | None = None,
) -> Tensor:
    """The inverse of `dct` with `norm="ortho"`.

    Without that, as in TensorFlow, it is `2 * n` times the inverse; for the first type,
    `2 * (n - 1)` times.
    """
    return dct(input, _INVERSE[_check_type(type)], n, axis, norm)
