"""The sparse cross-entropy as one loop. On short rows, NumPy's ten passes are mostly overhead."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from eagerflow.kernels import SMALL, softmax
from eagerflow.kernels.cpu import rows
from eagerflow.kernels.cpu.source import array_type
from eagerflow.kernels.indexing import check_indices

# Beyond these, vectors along the rows win.
_MOST_CLASSES, _MOST_LOGITS = 12, 2048
_SOURCE = """\
SIGNATURE = types.boolean({logits}, {labels}, types.{real}[::1], types.{real}[:, ::1])
def kernel(logits, labels, losses, slopes):
    classes = logits.shape[1]
    for row in range(len(logits)):
        label = labels[row]
        if not 0 <= label < classes:
            return False
        highest, total = logits[row, 0], 0.0
        for j in range(classes):
            highest = select(logits[row, j] > highest, logits[row, j], highest)
        for j in range(classes):
            slopes[row, j] = np.exp(logits[row, j] - highest)
            total += slopes[row, j]
        for j in range(classes):
            slopes[row, j] *= np.{real}(1 / total)
        slopes[row, label] -= 1
        losses[row] = np.log(total) - (logits[row, label] - highest)
    return True
"""


@cache
def _loop(real: np.dtype, index: np.dtype) -> Callable[..., bool]:
    from eagerflow.kernels.cpu.cache import compile_kernel

    logits, labels = array_type(real.name, 2), array_type(index.name, 1)
    return compile_kernel(_SOURCE.format(logits=logits, labels=labels, real=real.name))


def sparse_cross_entropy(logits: np.ndarray, labels: np.ndarray) -> Any:
    """See `kernels.softmax.sparse_cross_entropy`."""
    shape, dtype = logits.shape, logits.dtype
    if len(shape) == 2 and (shape[1] <= _MOST_CLASSES or logits.size <= _MOST_LOGITS):
        losses, slopes = np.empty(shape[0], dtype), np.empty(shape, dtype)
        if _loop(dtype, labels.dtype)(np.ascontiguousarray(logits), labels.ravel(), losses, slopes):
            return losses, slopes
    if dtype == np.float32 and logits.size >= SMALL and 4 <= shape[-1] <= rows.LONGEST_ROW:
        check_indices(labels, shape[-1], "labels")
        slopes, highest, totals = rows.softmax_with_parts(logits)
        chosen = np.arange(0, logits.size, shape[-1]) + labels.ravel()
        slopes.ravel()[chosen] -= 1
        return (np.log(totals) - (logits.take(chosen) - highest)).reshape(labels.shape), slopes
    return softmax.sparse_cross_entropy(logits, labels)  # which also reports a bad label
