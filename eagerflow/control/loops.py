"""`while_loop`, and the loops over slices."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeAlias

from eagerflow import dtypes, nest
from eagerflow.array.casting import cast, stop_gradient
from eagerflow.array.creation import zeros
from eagerflow.array.joining import concat, unstack
from eagerflow.control.batched import (
    OnlyFor,
    as_predicate,
    batched_or_none,
    for_each_example,
    holds_for_any,
)
from eagerflow.core.conversion import as_int, as_tensor, convert_to_tensor
from eagerflow.core.interpreters import is_for_any_size, threads
from eagerflow.core.shapes import TensorSpec
from eagerflow.core.tensor import Convertible, Tensor, TensorLike
from eagerflow.dtypes import DTypeLike
from eagerflow.nest import Structure
from eagerflow.tensor_array import TensorArray
from eagerflow.tracing.bodies import can_record_bodies
from eagerflow.tracing.loops import Ended, loop, stacked
from eagerflow.tracing.values import as_results

# `fn(state, slice)` returns the next state.
_Fold: TypeAlias = Callable[[Structure, Structure], Structure]
_MOST_TURNS_KEPT_READY = 1024  # a gradient keeps room for `maximum_iterations`, up to so many


def _finished(result: Structure, back_prop: bool) -> Structure:
    if back_prop:
        return result
    return nest.map_structure(
        lambda x: stop_gradient(x) if isinstance(x, Convertible) else x, result
    )


def _in_python(
    cond: Callable[..., TensorLike],
    turn: Callable[[Structure], Structure],
    state: Structure,
    limit: TensorLike | None,
) -> Structure:
    running: Tensor | None = None  # inside `vmap`, the examples that have not finished
    for count in itertools.count():
        with nullcontext() if running is None else OnlyFor(running):
            goes_on = cond(*state)
        is_early = limit is None or count < limit  # type: ignore[operator]
        if running is None and all(batched_or_none(x) is None for x in (goes_on, is_early)):
            if not (goes_on and is_early):
                break
            state = turn(state)
            continue
        due = as_predicate(goes_on) & as_predicate(is_early)
        running = due if running is None else running & due
        if not holds_for_any(running):
            break
        before = nest.map_structure(
            lambda x: copy.copy(x) if isinstance(x, TensorArray) else x, state
        )
        with OnlyFor(running):
            after = turn(state)
        state = for_each_example(running, after, before)
    return state


def _as_one_op(
    cond: Callable[..., TensorLike],
    turn: Callable[[Structure], Structure],
    state: Structure,
    limit: TensorLike | None,
) -> Structure:
    most = None if limit is None else cast(limit, dtypes.int64)

    def goes_on(count: Tensor, state: Structure) -> Tensor:
        holds = as_predicate(cond(*state))
        return holds if most is None else holds & (cast(count, dtypes.int64) < most)

    def step(count: Tensor, state: Structure) -> tuple[Tensor, Structure, Structure]:
        state = turn(state)
        return goes_on(count + 1, state), state, ()

    bound = limit if isinstance(limit, int) and limit <= _MOST_TURNS_KEPT_READY else None
    return loop(goes_on(as_tensor(0), state), step, state, bound).state


def while_loop(
    cond: Callable[..., TensorLike],
    body: Callable[..., Structure],
    loop_vars: Structure,
    shape_invariants: Structure = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    maximum_iterations: TensorLike | None = None,
    name: str | None = None,
) -> Structure:
    """Replaces `loop_vars` with `body(*loop_vars)` while `cond(*loop_vars)` holds.

    Shapes are free to change, so `shape_invariants` is not needed. Inside `function`, numbers
    become tensors.
    """
    if not isinstance(loop_vars, list | tuple) or not loop_vars:
        raise TypeError(f"loop_vars must be a list or tuple of values, not {loop_vars!r:.80}.")
    as_state = as_results if threads.state.is_in_function else lambda state: state

    def turn(state: Structure) -> Structure:
        result = body(*state)
        is_bare = len(loop_vars) == 1 and not isinstance(result, list | tuple)
        result = [result] if is_bare else result
        nest.assert_same_structure(list(loop_vars), list(result), check_types=False)
        return as_state(result)

    limit = maximum_iterations
    if limit is not None and not isinstance(limit, Convertible):
        limit = as_int(limit)
    state = (_as_one_op if can_record_bodies() else _in_python)(
        cond, turn, as_state(loop_vars), limit
    )
    state = nest.map_structure(
        lambda x: x if x is None or isinstance(x, TensorArray) else as_tensor(x), state
    )
    return _finished(state, back_prop)


def _tensors(elems: Structure) -> list[Tensor]:
    tensors = [as_tensor(each) for each in nest.flatten(elems)]
    if len({tensor._array.shape[:1] for tensor in tensors}) != 1 or not tensors[0].ndim:
        described = [tensor._describe() for tensor in tensors[:8]]
        raise ValueError(f"elems must be tensors with equal first dimensions, not {described}.")
    return tensors


def _over_slices(
    step: Callable[[Structure, Structure], tuple[Structure, Structure]],
    state: Structure,
    elems: Structure,
    tensors: list[Tensor],
) -> Ended:
    """`state, row = step(state, slice)` along the first axis of the tensors, nested as `elems`."""
    count = len(tensors[0])
    if (count > 1 or (count and is_for_any_size())) and can_record_bodies():

        def turn(number: Tensor, state: Structure) -> tuple[Tensor, Structure, Structure]:
            return number + 1 < count, *step(
                state, nest.pack_sequence_as(elems, [x[number] for x in tensors])
            )

        begins = as_tensor(count) > 0 if is_for_any_size() else as_tensor(True)
        return loop(begins, turn, state, count)
    rows = []
    for parts in zip(*map(unstack, tensors), strict=True):
        state, row = step(state, nest.pack_sequence_as(elems, parts))
        rows.append(row)
    return Ended(state, stacked(rows))


def map_fn(
    fn: Callable[[Structure], Structure],
    elems: Structure,
    dtype: Structure = None,
    parallel_iterations: int | None = None,
    back_prop: bool = True,
    swap_memory: bool = False,
    infer_shape: bool = True,
    name: str | None = None,
    fn_output_signature: Structure = None,
) -> Structure:
    """The results of `fn` on each slice of `elems` along the first axis, stacked.

    `fn_output_signature`, or its old name `dtype`, nests the dtypes or specs of a result.
    """
    signature = dtype if fn_output_signature is None else fn_output_signature
    tensors = _tensors(elems)

    def dtype_of(spec: TensorSpec | DTypeLike) -> dtypes.DType:
        return spec.dtype if isinstance(spec, TensorSpec) else dtypes.as_dtype(spec)

    def converted(result: Structure) -> Structure:
        if signature is None:  # a Python number takes the dtype of the elements
            return nest.map_structure(
                lambda x: convert_to_tensor(x, None, tensors[0].dtype), result
            )
        return nest.map_structure(
            lambda spec, x: convert_to_tensor(x, dtype_of(spec)),
            signature,
            result,
            check_types=False,
        )

    def no_rows(spec: TensorSpec | DTypeLike) -> Tensor:
        if isinstance(spec, TensorSpec) and spec.shape.is_fully_defined():
            return zeros([0, *spec.shape.as_list()], spec.dtype)
        return zeros([0], dtype_of(spec))

    if not len(tensors[0]):
        if signature is None:
            return nest.pack_sequence_as(elems, tensors)
        return nest.map_structure(no_rows, signature)
    ended = _over_slices(lambda _, each: ((), converted(fn(each))), (), elems, tensors)
    return _finished(ended.stacks, back_prop)


def _start(
    elems: Structure, tensors: list[Tensor], initializer: Structure
) -> tuple[Structure, list[Tensor]]:
    """The first state, which is `initializer` or else the first slice; and the slices to go."""
    if initializer is not None:
        return nest.map_structure(as_tensor, initializer), tensors
    if not len(tensors[0]):
        raise ValueError("Without an initializer, elems must not be empty.")
    return nest.pack_sequence_as(elems, [x[0] for x in tensors]), [x[1:] for x in tensors]


def scan(
    fn: _Fold,
    elems: Structure,
    initializer: Structure = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    infer_shape: bool = True,
    reverse: bool = False,
    name: str | None = None,
) -> Structure:
    """Runs `state = fn(state, slice)` along the first axis of `elems`, and stacks the states.

    The first state is `initializer`, or else the first slice. `reverse` starts from the last slice.
    """
    tensors = [x[::-1] if reverse else x for x in _tensors(elems)]
    first, tensors = _start(elems, tensors, initializer)
    states = _over_slices(lambda state, each: (fn(state, each),) * 2, first, elems, tensors).stacks
    start = nest.map_structure(lambda x: x[None][: int(initializer is None)], first)
    if not len(tensors[0]):
        states = start
    elif initializer is None:
        states = nest.map_structure(
            lambda *parts: concat(parts, 0), start, states, check_types=False
        )
    return _finished(nest.map_structure(lambda x: x[::-1] if reverse else x, states), back_prop)


def foldl(
    fn: _Fold,
    elems: Structure,
    initializer: Structure = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    name: str | None = None,
) -> Structure:
    """Runs `state = fn(state, slice)` along the first axis of `elems`, and returns the last.

    The first state is `initializer`, or else the first slice.
    """
    first, tensors = _start(elems, _tensors(elems), initializer)
    ended = _over_slices(lambda state, each: (fn(state, each), ()), first, elems, tensors)
    return _finished(ended.state, back_prop)
