"""`vmap` and `vectorized_map`: a function of one example, run once for a whole batch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from eagerflow import nest
from eagerflow.array.casting import stop_gradient
from eagerflow.array.creation import zeros
from eagerflow.array.shaping import move_axis, squeeze
from eagerflow.autodiff.batch_rules import RULES
from eagerflow.autodiff.batcher import Batcher, WithoutRule
from eagerflow.core.conversion import as_tensor
from eagerflow.core.tensor import Tensor
from eagerflow.nest import Structure

_Function: TypeAlias = Callable[..., Structure]


def _with_axes(
    convert: Callable[[Structure, int | None], Structure], value: Structure, axes: Structure
) -> Structure:
    """Calls `convert(leaf, axis)` on each leaf. One axis may stand for a whole nested part."""
    if axes is None:
        return convert(value, None)
    if isinstance(axes, int | np.integer):
        return nest.map_structure(lambda x: x if x is None else convert(x, int(axes)), value)
    fits = nest.is_nested(value) and nest.is_nested(axes)
    fits = fits and len(nest._children(value)) == len(nest._children(axes))
    if not fits or getattr(value, "keys", tuple)() != getattr(axes, "keys", tuple)():
        raise ValueError(f"The axes {axes!r:.80} do not fit the structure {value!r:.80}.")
    pairs = zip(nest._children(value), nest._children(axes), strict=True)
    return nest._rebuild(value, [_with_axes(convert, *pair) for pair in pairs])


def _moved(x: Tensor, source: int, destination: int) -> Tensor:
    if not all(-x.ndim <= axis < x.ndim for axis in (source, destination)):
        raise ValueError(f"vmap: {x._describe()} has no axis {source or destination}.")
    return move_axis(x, source, destination)


def _mapped(
    f: _Function,
    args: Structure,
    in_axes: Structure,
    out_axes: Structure,
    without_rule: WithoutRule,
) -> Structure:
    wholes: list[Tensor] = []

    def note(x: Structure, axis: int | None) -> None:
        if axis is not None:
            wholes.append(_moved(as_tensor(x), axis, 0))

    _with_axes(note, args, in_axes)
    if len(sizes := {len(x) for x in wholes}) != 1:
        raise ValueError(f"vmap needs axes to map, all of one size, not the sizes {sorted(sizes)}.")
    size = len(wholes[0])
    # An empty batch runs one example of zeros, to find the shapes of the results.
    batcher = Batcher(size or 1, RULES, without_rule)
    remaining = iter(wholes if size else [zeros((1, *x.shape[1:]), x.dtype) for x in wholes])

    def as_example(x: Structure, axis: int | None) -> Structure:
        return x if axis is None else batcher.example(next(remaining))

    def as_result(y: Structure, axis: int | None) -> Structure:
        if axis is not None:
            whole = batcher.whole(y)
            # A slope at the made-up example may be NaN, which no gradient of zero would remove.
            return _moved(whole if size else stop_gradient(whole[:0]), 0, axis)
        if any(batcher.owns(each) for each in nest.flatten(y) if each is not None):
            raise ValueError("vmap: a result with the axis None differs between the examples.")
        return y

    with batcher:
        results = f(*_with_axes(as_example, args, in_axes))
        results = nest.map_structure(lambda y: y if y is None else as_tensor(y), results)
    return _with_axes(as_result, results, out_axes)


def vmap(f: _Function, in_axes: Structure = 0, out_axes: Structure = 0) -> _Function:
    """Vectorises `f`: the result runs it once for a batch, and stacks each example's results.

    Args:
        in_axes: The axis along which the examples lie, or None for an argument that they share.
            It is one for all positional arguments, or nested as they are, to any depth. Keyword
            arguments are shared.
        out_axes: The same for the results. A gradient that is `IndexedSlices` becomes dense.
    """

    @functools.wraps(f, updated=())
    def mapped(*args: Structure, **kwargs: Structure) -> Structure:
        return _mapped(functools.partial(f, **kwargs), args, in_axes, out_axes, "warn")

    return mapped


def vectorized_map(
    fn: Callable[[Structure], Structure],
    elems: Structure,
    fallback_to_while_loop: bool = True,
    warn: bool = True,
) -> Structure:
    """Like `map_fn`, but `fn` runs once for all slices of `elems` along the first axis.

    A tensor whose first axis has size 1 is shared by all slices.

    An op without a batching rule runs in a loop, with a warning if `warn`. Without
    `fallback_to_while_loop`, it is a `ValueError`.
    """
    tensors = [as_tensor(x) for x in nest.flatten(elems)]
    size = max([len(x) for x in tensors if x.ndim], key=lambda size: size != 1, default=1)
    axes = [None if x.shape[:1] == [1] and size != 1 else 0 for x in tensors]
    given = [x if axis == 0 else squeeze(x, 0) for x, axis in zip(tensors, axes, strict=True)]
    without_rule: WithoutRule = (
        "raise" if not fallback_to_while_loop else "warn" if warn else "loop"
    )
    return _mapped(lambda *xs: fn(nest.pack_sequence_as(elems, xs)), given, axes, 0, without_rule)
