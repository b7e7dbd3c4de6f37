"""Small helpers."""

from __future__ import annotations

import random
from collections.abc import Sequence

import numpy as np

from eagerflow.core.tensor import TensorLike
from eagerflow.keras.downloads import get_file
from eagerflow.keras.image_utils import array_to_img, img_to_array, load_img, save_img
from eagerflow.random import set_seed

__all__ = [
    "array_to_img",
    "get_file",
    "img_to_array",
    "load_img",
    "pad_sequences",
    "save_img",
    "set_random_seed",
    "to_categorical",
]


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


def pad_sequences(
    sequences: Sequence[TensorLike],
    maxlen: int | None = None,
    dtype: np.dtype | type | str = "int32",
    padding: str = "pre",
    truncating: str = "pre",
    value: float = 0.0,
) -> np.ndarray:
    """Sequences as the rows of a NumPy array, each filled up or cut at its start, or at "post"."""
    if not {padding, truncating} <= {"pre", "post"}:
        raise ValueError(f"padding and truncating are 'pre' or 'post': {padding!r}, {truncating!r}")
    rows = [np.asarray(each, dtype) for each in sequences]
    inner = {row.shape[1:] for row in rows if row.size}
    if len(inner) > 1 or not all(row.ndim for row in rows):
        raise ValueError("pad_sequences takes sequences whose items all have one shape.")
    length = max(map(len, rows), default=0) if maxlen is None else maxlen
    result = np.full((len(rows), length, *next(iter(inner), ())), value, dtype)
    for target, row in zip(result, rows, strict=True):
        if count := min(len(row), length):
            kept = row[-count:] if truncating == "pre" else row[:count]
            target[slice(-count, None) if padding == "pre" else slice(count)] = kept
    return result
