"""Sorts the rows of a sparse update, in two or three launches and without waiting for the GPU."""

from __future__ import annotations

import cupy
import numpy as np

from eagerflow.kernels import Array
from eagerflow.kernels.cuda import launch

_FIRST_WAYS, _WAYS = 256, 32
# Joins `ways` sorted runs into one. Each key counts those that come before it, in each run.
_MERGE = """
const int64 key = keys[i], own = i / run * run, first = i / (run * (int64)ways) * run * ways;
int64 place = first + i - own;
for (int64 start = first; start < size && start < first + run * (int64)ways; start += run) {
    if (start == own) continue;
    int64 low = start, high = min(start + run, (int64)size);
    while (low < high) {
        const int64 middle = (low + high) / 2, other = keys[middle];
        if (other < key || (other == key && start < own)) low = middle + 1;
        else high = middle;
    }
    place += low - start;
}
new_keys[place] = key;
new_order[place] = run == 1 ? i : order[i];
"""


def sorted_with_order(indices: Array) -> tuple[Array, Array]:
    """The indices as int64 in rising order, and where each was. Equal ones keep their order."""
    keys, size = launch.contiguous(indices), indices.size
    order, run = keys, 1  # the first launch does not read that order
    while run == 1 or run < size:
        ways = _FIRST_WAYS if run == 1 else _WAYS
        new = {name: cupy.empty(size, np.int64) for name in ("new_keys", "new_order")}
        launch.for_each(_MERGE, size, keys=keys, order=order, run=run, ways=ways, **new)
        (keys, order), run = new.values(), run * ways
    return keys, order
