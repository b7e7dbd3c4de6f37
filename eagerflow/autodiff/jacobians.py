"""Jacobians, as one backward pass for each element of the target."""

from __future__ import annotations

import math
import os
from collections.abc import Callable

from eagerflow import errors
from eagerflow.array.creation import filled, zeros_like
from eagerflow.array.joining import stack
from eagerflow.core.derivatives import Gradient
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
    first_axis = 1 if batched else 0
    shapes = [target._array.shape + like._array.shape[first_axis:] for like in sources]
    total = sum(math.prod(s) * like.dtype.size for s, like in zip(shapes, sources, strict=True))
    if total > _memory_bytes():
        raise errors.ResourceExhaustedError(
            f"A jacobian of shape {' and '.join(str(list(shape)) for shape in shapes)} takes "
            f"{total / 2**30:,.1f} GiB, and this machine has {_memory_bytes() / 2**30:,.1f} GiB. "
            "For products with it, use gradient() with output_gradients, or autodiff.jvp."
        )
    return shapes


def stacked_rows(
    pull_back: Callable[[Tensor], list[Gradient | None]],
    like: Tensor,
    num_sources: int,
    batched: bool,
) -> list[Tensor | None]:
    """For each source, the gradients of a target's elements along a new axis; None if it has none.

    If `batched`, each pass covers an element of every example, and the new axis is the second.
    """
    axis, shape, device = int(batched), like._array.shape, like._kind.device
    count, lead = math.prod(shape[axis:]), (slice(None),) * axis
    # Unless an interpreter follows the ops, each row goes straight to its place, and is freed.
    in_place = all(isinstance(each, Placement) for each in active())
    whole: dict[int, Tensor] = {}
    rows: dict[int, list[Tensor]] = {}
    for position in range(count):
        seed = device.backend.zeros((*shape[:axis], count), like._array.dtype)
        seed[*lead, position] = 1
        for source, gradient in enumerate(pull_back(wrap(seed.reshape(shape), like._kind))):
            if gradient is None:
                continue
            row = gradient._as_tensor()
            if in_place:
                if source not in whole:
                    dims = (*row._array.shape[:axis], count, *row._array.shape[axis:])
                    whole[source] = filled(dims, 0, row.dtype, device)
                whole[source]._array[*lead, position] = row._array
            else:
                if source not in rows:
                    rows[source] = [zeros_like(row)] * count
                rows[source][position] = row
    whole.update({source: stack(each, axis) for source, each in rows.items()})
    return [whole.get(source) for source in range(num_sources)]
