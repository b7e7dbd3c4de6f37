"""Jacobians, as batches of backward passes: one for each element of the target."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np

from eagerflow import errors
from eagerflow.array.creation import filled, zeros_like
from eagerflow.array.joining import concat
from eagerflow.array.shaping import expand_dims, move_axis
from eagerflow.autodiff.batch_rules import RULES
from eagerflow.autodiff.batcher import Batcher
from eagerflow.core.derivatives import Gradient
from eagerflow.core.interpreters import active
from eagerflow.core.placement import Placement
from eagerflow.core.tensor import Tensor, wrap
from eagerflow.kernels import Shape

# One backward pass: from a weight for each element of the target, to the gradient of each source.
PullBack: TypeAlias = Callable[[Tensor], list[Gradient | None]]
_MOST_ELEMENTS = 1 << 20  # in all gradients of one backward pass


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
    pull_back: PullBack, like: Tensor, num_sources: int, batched: bool, chunk: int
) -> list[Tensor | None]:
    """For each source, the gradients of a target's elements along a new axis; None if it has none.

    Each pass finds `chunk` rows at once. If `batched`, a row covers an element of every example,
    and the new axis is the second.
    """
    try:
        return _in_chunks(pull_back, like, num_sources, int(batched), chunk)
    except Exception:
        if chunk == 1:
            raise
    # The gradient of a user's op may work only on one row: it calls NumPy, its shapes depend on
    # values, or it has a branch that fails for other rows. Any other error is raised again.
    return _in_chunks(pull_back, like, num_sources, int(batched), 1)


def _in_chunks(
    pull_back: PullBack, like: Tensor, num_sources: int, axis: int, chunk: int
) -> list[Tensor | None]:
    count, lead = math.prod(like._array.shape[axis:]), (slice(None),) * axis
    # Unless an interpreter follows the ops, each chunk goes straight to its place, and is freed.
    in_place = count > chunk and all(isinstance(each, Placement) for each in active())
    whole: dict[int, Tensor] = {}
    parts: dict[int, dict[int, Tensor]] = {}  # by source, and by the number of the first row
    starts = range(0, count, chunk)
    for start in starts:
        stop = min(start + chunk, count)
        for source, rows in enumerate(_rows(pull_back, like, axis, range(start, stop))):
            if rows is None:
                continue
            if not in_place:
                parts.setdefault(source, {})[start] = rows
                continue
            if source not in whole:
                dims = (*rows._array.shape[:axis], count, *rows._array.shape[axis + 1 :])
                whole[source] = filled(dims, 0, rows.dtype, like._kind.device)
            whole[source]._array[*lead, start:stop] = rows._array
    for source, found in parts.items():
        # Only a custom gradient can answer for some rows alone, and then a chunk is one row.
        some = next(iter(found.values()))
        chunks = [found[start] if start in found else zeros_like(some) for start in starts]
        whole[source] = concat(chunks, axis) if len(chunks) > 1 else some
    return [whole.get(source) for source in range(num_sources)]


def _rows(pull_back: PullBack, like: Tensor, axis: int, numbers: range) -> list[Tensor | None]:
    """The rows with these numbers, from one backward pass that starts at one-hot weights."""
    shape, backend = like._array.shape, like._kind.device.backend
    seeds = np.zeros((len(numbers), *shape[:axis], math.prod(shape[axis:])), like._array.dtype)
    seeds[np.arange(len(numbers)), ..., numbers] = 1
    if len(numbers) == 1:
        found = pull_back(wrap(backend.from_host(seeds.reshape(shape)), like._kind))
        return [g if g is None else expand_dims(g, axis) for g in found]
    whole = wrap(backend.from_host(seeds.reshape(len(numbers), *shape)), like._kind)
    with Batcher(len(numbers), RULES, "loop") as batcher:
        dense = [g if g is None else g._as_tensor() for g in pull_back(batcher.example(whole))]
    return [g if g is None else move_axis(batcher.whole(g), 0, axis) for g in dense]


def rows_at_once(shapes: Iterable[Shape]) -> int:
    """How many rows one pass can find in some megabytes, if a row has gradients of these shapes."""
    return max(_MOST_ELEMENTS // max(sum(map(math.prod, shapes)), 1), 1)
