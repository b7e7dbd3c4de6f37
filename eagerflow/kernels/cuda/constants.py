"""Keeps the scalars that were sent to the GPU, so that `x * 2.0` is one launch and no upload."""

from __future__ import annotations

import cupy
import numpy as np

from eagerflow.kernels import Array

_MOST_SCALARS = 1024
_on_device: dict[tuple[np.dtype, bytes], Array] = {}
_on_host: dict[int, tuple[Array, np.ndarray]] = {}  # by the id of the array, which it keeps alive


def constant(array: np.ndarray) -> Array:
    """The array on the GPU. Others may get the same one, so nobody may write to it."""
    if array.ndim:
        return cupy.asarray(array)
    key = array.dtype, array.tobytes()
    if (scalar := _on_device.get(key)) is None:
        if len(_on_device) >= _MOST_SCALARS:
            _on_device.clear()
            _on_host.clear()
        scalar = _on_device[key] = cupy.asarray(array)
        _on_host[id(scalar)] = scalar, array.copy()
    return scalar


def on_host(array: Array) -> np.ndarray:
    """A copy in host memory. For a scalar from `constant`, it needs no wait for the GPU."""
    # Anything else is the placeholder of a missing value, which raises its own error when used.
    if not isinstance(array, cupy.ndarray):
        return array
    known = _on_host.get(id(array))
    return cupy.asnumpy(array) if known is None else known[1].copy()
