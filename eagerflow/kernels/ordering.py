"""The portable kernel for sorting and for `top_k`."""

from __future__ import annotations

import numpy as np

from eagerflow.kernels import Array


def first_places(x: Array, count: int, descending: bool) -> Array:
    """Where the first `count` of each row are, in sorted order. Equal elements keep their order."""
    if not descending:
        return np.argsort(x, -1, kind="stable")[..., :count].astype(np.int32)
    backwards = np.argsort(x[..., ::-1], -1, kind="stable")[..., ::-1]
    return (x.shape[-1] - 1 - backwards[..., :count]).astype(np.int32)
