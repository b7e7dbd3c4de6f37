"""Jacobians, as one backward pass for each element of the target."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import Any

from eagerflow import errors
from eagerflow.array.creation import filled, zeros_like
from eagerflow.array.joining import stack
from eagerflow.core.interpreters import active
from eagerflow.core.placement import Placement
from eagerflow.core.tensor import Tensor, wrap


def _memory_bytes() -> float:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):
        return math.inf  # the allocation itself will tell


def shapes_that_fit(target: Tensor, sources: list[Tensor], batched: bool) -> list[tuple[int, ...]]:
    """The shapes of the results. Those too large for memory are refused before any work is done."""
    shapes = [target._array.shape + like._array.shape[batched:] for like in sources]
    total = sum(math.prod(s) * like.dtype.size for s, like in zip(shapes, sources, strict=True))
    if total > _memory_bytes():
        raise errors.ResourceExhaustedError(
            f"A jacobian of shape {' and '.join(str(list(shape)) for shape in shapes)} takes "
            f"{total / 2**30:,.1f} GiB, and this machine has {_memory_bytes() / 2**30:,.1f} GiB. "
            "For products with it, use gradient() with output_gradients, or autodiff.jvp."
        )
    return shapes


def stacked_rows(
    pull_back: Callable[[Tensor], list[Any]], like: Tensor, num_sources: int, batched: bool
) -> list[Tensor | None]:
    """For each source, the gradients of a target's elements along a new axis; None if it has none.

    If `batched`, each pass covers an element of every example, and the new axis is the second.
    """
    axis, shape, device = int(batched), like._array.shape, like._kind.device
    count, lead = math.prod(shape[axis:]), (slice(None),) * axis
    # Unless someone follows the ops, each row goes straight to its place, and is freed.
    in_place = all(isinstance(each, Placement) for each in active())
    results: list[Any] = [None] * num_sources
    for position in range(count):
        seed = device.backend.zeros((*shape[:axis], count), like._array.dtype)
        seed[*lead, position] = 1
        for source, gradient in enumerate(pull_back(wrap(seed.reshape(shape), like._kind))):
            if gradient is None:
                continue
            row = gradient._as_tensor()
            if results[source] is None and in_place:
                dims = row._array.shape
                results[source] = filled((*dims[:axis], count, *dims[axis:]), 0, row.dtype, device)
            elif results[source] is None:
                results[source] = [zeros_like(row)] * count
            if in_place:
                results[source]._array[*lead, position] = row._array
            else:
                results[source][position] = row
    return [stack(each, axis) if type(each) is list else each for each in results]
