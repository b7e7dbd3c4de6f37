"""A cache of arrays that is bounded in bytes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import TypeVarTuple

import numpy as np

from eagerflow.kernels import frozen

_Keys = TypeVarTuple("_Keys")
_MOST_BYTES, _MOST_ARRAYS = 16 << 20, 1024  # for each function


def cached_arrays(function: Callable[[*_Keys], np.ndarray]) -> Callable[[*_Keys], np.ndarray]:
    """Keeps the results of `function`. When they take too much memory, it starts afresh."""
    arrays: dict[Hashable, np.ndarray] = {}

    @functools.wraps(function)
    def cached(*keys: *_Keys) -> np.ndarray:
        if (array := arrays.get(keys)) is None:
            array = frozen(function(*keys))
            held = sum([each.nbytes for each in list(arrays.values())])
            if held + array.nbytes > _MOST_BYTES or len(arrays) >= _MOST_ARRAYS:
                arrays.clear()
            if array.nbytes <= _MOST_BYTES:
                arrays[keys] = array
        return array

    return cached
