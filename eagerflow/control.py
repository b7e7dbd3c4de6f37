"""Control flow. Eagerly, these are Python's own branches and loops, so gradients follow them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypeVar

from eagerflow import dtypes, nest
from eagerflow.array.casting import stop_gradient
from eagerflow.array.creation import zeros
from eagerflow.array.joining import stack, unstack
from eagerflow.core.conversion import as_int, as_tensor, convert_to_tensor
from eagerflow.core.shapes import TensorSpec
from eagerflow.core.tensor import Convertible, Tensor, TensorLike
from eagerflow.dtypes import DTypeLike
from eagerflow.nest import Structure

_Result = TypeVar("_Result")
_Branch: TypeAlias = Callable[[], _Result]
# `fn(state, slice)` returns the next state.
_Fold: TypeAlias = Callable[[Structure, Structure], Structure]


def _finished(result: Structure, back_prop: bool) -> Structure:
    if back_prop:
        return result
    return nest.map_structure(
        lambda x: stop_gradient(x) if isinstance(x, Convertible) else x, result
    )


def cond(
    pred: TensorLike,
    true_fn: _Branch[_Result] | None = None,
    false_fn: _Branch[_Result] | None = None,
    name: str | None = None,
) -> _Result:
    """`true_fn()` if `pred`, or else `false_fn()`."""
    if not (callable(true_fn) and callable(false_fn)):
        raise TypeError("cond needs true_fn and false_fn, both functions without arguments.")
    return true_fn() if pred else false_fn()


def switch_case(
    branch_index: TensorLike,
    branch_fns: Sequence[_Branch[_Result]]
    | Sequence[tuple[int, _Branch[_Result]]]
    | Mapping[int, _Branch[_Result]],
    default: _Branch[_Result] | None = None,
    name: str = "switch_case",
) -> _Result:
    """Calls the branch with this index; if there is none, `default`, or else the last branch."""
    listed: Structure = branch_fns
    is_unnumbered = isinstance(listed, Sequence) and callable(listed[0])
    branches = dict(enumerate(listed) if is_unnumbered else listed)
    return branches.get(as_int(branch_index), default or branches[max(branches)])()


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

    Shapes are free to change, so `shape_invariants` is not needed.
    """
    if not isinstance(loop_vars, list | tuple) or not loop_vars:
        raise TypeError(f"loop_vars must be a list or tuple of values, not {loop_vars!r:.80}.")
    state, count = loop_vars, 0
    limit = None if maximum_iterations is None else as_int(maximum_iterations)
    while cond(*state) and (limit is None or count < limit):
        result = body(*state)
        is_bare = len(loop_vars) == 1 and not isinstance(result, list | tuple)
        state = [result] if is_bare else result
        count += 1
        nest.assert_same_structure(list(loop_vars), list(state), check_types=False)
    # What has a method `stack` is a `TensorArray`, which stays as it is.
    state = nest.map_structure(
        lambda x: x if x is None or hasattr(x, "stack") else as_tensor(x), state
    )
    return _finished(state, back_prop)


def _slices(elems: Structure) -> list[Structure]:
    """The structure of `elems` at each position along the first axis of its tensors."""
    tensors = [as_tensor(each) for each in nest.flatten(elems)]
    if len({tensor._array.shape[:1] for tensor in tensors}) != 1 or not tensors[0].ndim:
        described = [tensor._describe() for tensor in tensors[:8]]
        raise ValueError(f"elems must be tensors with equal first dimensions, not {described}.")
    return [nest.pack_sequence_as(elems, each) for each in zip(*map(unstack, tensors), strict=True)]


def _stacked(results: list[Structure]) -> Structure:
    return nest.map_structure(lambda *values: stack(values), *results, check_types=False)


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
    results = [fn(each) for each in _slices(elems)]
    if signature is None and results:
        dtype = as_tensor(nest.flatten(elems)[0]).dtype  # for results that are Python numbers
        results = nest.map_structure(lambda value: convert_to_tensor(value, None, dtype), results)
        return _finished(_stacked(results), back_prop)
    if signature is None:
        return nest.map_structure(as_tensor, elems)

    def gathered(spec: TensorSpec | DTypeLike, *values: TensorLike) -> Tensor:
        wanted = spec.dtype if isinstance(spec, TensorSpec) else dtypes.as_dtype(spec)
        if not values:
            return zeros([0], wanted)
        return stack([convert_to_tensor(x, wanted) for x in values])

    stacked = nest.map_structure(gathered, signature, *results, check_types=False)
    return _finished(stacked, back_prop)


def _accumulated(fn: _Fold, slices: list[Structure], initializer: Structure) -> list[Structure]:
    """Every state, from the first. That is `initializer`, or else the first slice."""
    if initializer is None and not slices:
        raise ValueError("Without an initializer, elems must not be empty.")
    states = [slices.pop(0) if initializer is None else nest.map_structure(as_tensor, initializer)]
    for each in slices:
        states.append(fn(states[-1], each))
    return states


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
    """Each `state = fn(state, slice)` along the first axis of `elems`, stacked."""
    direction = -1 if reverse else 1
    states = _accumulated(fn, _slices(elems)[::direction], initializer)
    outputs = states if initializer is None else states[1:]
    if not outputs:
        return nest.map_structure(lambda start: start[None][:0], states[0])
    return _finished(_stacked(outputs[::direction]), back_prop)


def foldl(
    fn: _Fold,
    elems: Structure,
    initializer: Structure = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    name: str | None = None,
) -> Structure:
    """The last state of `scan`."""
    return _finished(_accumulated(fn, _slices(elems), initializer)[-1], back_prop)
