"""Control flow. Eagerly, these are Python's own branches and loops, so gradients follow them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from eagerflow import dtypes, nest
from eagerflow.array.casting import stop_gradient
from eagerflow.array.creation import zeros
from eagerflow.array.joining import stack, unstack
from eagerflow.core.conversion import as_int, as_tensor, convert_to_tensor
from eagerflow.core.shapes import TensorSpec
from eagerflow.core.tensor import Convertible, Tensor, TensorLike

Branch = Callable[[], Any]


def _finished(result: Any, back_prop: bool) -> Any:
    if back_prop:
        return result
    return nest.map_structure(
        lambda x: stop_gradient(x) if isinstance(x, Convertible) else x, result
    )


def cond(
    pred: TensorLike, true_fn: Any = None, false_fn: Any = None, name: str | None = None
) -> Any:
    """`true_fn()` if `pred`, or else `false_fn()`."""
    if not (callable(true_fn) and callable(false_fn)):
        raise TypeError("cond needs true_fn and false_fn, both functions without arguments.")
    return true_fn() if pred else false_fn()


def switch_case(
    branch_index: TensorLike,
    branch_fns: Sequence[Branch] | Mapping[int, Branch],
    default: Branch | None = None,
    name: str = "switch_case",
) -> Any:
    """Calls the branch with this index; if there is none, `default`, or else the last branch."""
    listed: Any = branch_fns
    branches = dict(
        enumerate(listed) if isinstance(listed, Sequence) and callable(listed[0]) else listed
    )
    return branches.get(as_int(branch_index), default or branches[max(branches)])()


def while_loop(
    cond: Callable[..., Any],
    body: Callable[..., Any],
    loop_vars: Any,
    shape_invariants: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    maximum_iterations: TensorLike = None,
    name: str | None = None,
) -> Any:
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
        state, count = [result] if is_bare else result, count + 1
        nest.assert_same_structure(list(loop_vars), list(state), check_types=False)
    state = nest.map_structure(
        lambda x: x if x is None or hasattr(x, "stack") else as_tensor(x), state
    )
    return _finished(state, back_prop)


def _slices(elems: Any) -> list[Any]:
    """The structure of `elems` at each position along the first axis of its tensors."""
    tensors = [as_tensor(each) for each in nest.flatten(elems)]
    if len({tensor._array.shape[:1] for tensor in tensors}) != 1 or not tensors[0].ndim:
        described = [tensor._describe() for tensor in tensors[:8]]
        raise ValueError(f"elems must be tensors with equal first dimensions, not {described}.")
    return [nest.pack_sequence_as(elems, each) for each in zip(*map(unstack, tensors), strict=True)]


def _stacked(results: list[Any]) -> Any:
    return nest.map_structure(lambda *values: stack(values), *results, check_types=False)


def map_fn(
    fn: Callable[[Any], Any],
    elems: Any,
    dtype: Any = None,
    parallel_iterations: int | None = None,
    back_prop: bool = True,
    swap_memory: bool = False,
    infer_shape: bool = True,
    name: str | None = None,
    fn_output_signature: Any = None,
) -> Any:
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

    def gathered(spec: Any, *values: TensorLike) -> Tensor:
        wanted = spec.dtype if isinstance(spec, TensorSpec) else dtypes.as_dtype(spec)
        return (
            stack([convert_to_tensor(x, wanted) for x in values]) if values else zeros([0], wanted)
        )

    return _finished(
        nest.map_structure(gathered, signature, *results, check_types=False), back_prop
    )


def _accumulated(fn: Callable[[Any, Any], Any], slices: list[Any], initializer: Any) -> list[Any]:
    """The start, then the state after each slice that is not the start."""
    if initializer is None and not slices:
        raise ValueError("Without an initializer, elems must not be empty.")
    states = [slices.pop(0) if initializer is None else nest.map_structure(as_tensor, initializer)]
    for each in slices:
        states.append(fn(states[-1], each))
    return states


def scan(
    fn: Callable[[Any, Any], Any],
    elems: Any,
    initializer: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    infer_shape: bool = True,
    reverse: bool = False,
    name: str | None = None,
) -> Any:
    """Each `state = fn(state, slice)` along the first axis of `elems`, stacked."""
    direction = -1 if reverse else 1
    states = _accumulated(fn, _slices(elems)[::direction], initializer)
    outputs = states if initializer is None else states[1:]
    if not outputs:
        return nest.map_structure(lambda start: start[None][:0], states[0])
    return _finished(_stacked(outputs[::direction]), back_prop)


def foldl(
    fn: Callable[[Any, Any], Any],
    elems: Any,
    initializer: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    name: str | None = None,
) -> Any:
    """The last state of `scan`."""
    return _finished(_accumulated(fn, _slices(elems), initializer)[-1], back_prop)
