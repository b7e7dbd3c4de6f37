"""Small helpers."""

from __future__ import annotations

import random

import numpy as np

from eagerflow.core.tensor import TensorLike
from eagerflow.random import set_seed

__all__ = ["set_random_seed", "to_categorical"]


def set_random_seed(seed: int) -> None:
    """Seeds Python, NumPy's global stream and eagerflow."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002 - that is the stream that scripts use
    set_seed(seed)


def to_categorical(x: TensorLike, num_classes: int | None = None) -> np.ndarray:
    """Class numbers as one-hot rows of a NumPy array. A last axis of size 1 is dropped."""
    classes = np.asarray(x).astype(np.int64)
    classes = classes[..., 0] if classes.ndim > 1 and classes.shape[-1] == 1 else classes
    result = np.zeros((*classes.shape, num_classes or classes.max() + 1))
    np.put_along_axis(result, classes[..., None], 1, -1)
    return result
