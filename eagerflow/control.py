"""Control flow. Eagerly, these are Python's own branches and loops, so gradients follow them.

Inside `vmap` the examples may disagree. Then all of them run each branch, and each keeps its own.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import TypeAlias, TypeVar

from eagerflow import dtypes, nest
from eagerflow.array.casting import cast, stop_gradient
from eagerflow.array.creation import zeros
from eagerflow.array.joining import stack, unstack
from eagerflow.array.selecting import where
from eagerflow.array.shaping import reshape
from eagerflow.core.conversion import as_int, as_tensor, as_tensors, convert_to_tensor
from eagerflow.core.examples import BatchedValueError, is_batched, of_all_examples
from eagerflow.core.interpreters import Interpreter
from eagerflow.core.op import AnyOp, Attrs, Effect, Inputs, Output
from eagerflow.core.shapes import TensorSpec
from eagerflow.core.tensor import Convertible, Tensor, TensorLike
from eagerflow.dtypes import DTypeLike
from eagerflow.math.reductions import reduce_any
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


class _WithoutWrites(Interpreter):
    """For code that all examples run, though only some of them should."""

    def process(self, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
        if op.writes and op.effect is not Effect.DRAW:
            raise BatchedValueError(
                f"{op.name} would write a variable in a branch that only some examples of vmap or "
                "vectorized_map take."
            )
        return op.run(inputs, attrs)


def _for_each_example(pred: Tensor, if_true: Structure, if_false: Structure) -> Structure:
    def chosen(x: Structure, y: Structure) -> Structure:
        if x is y:
            return x
        x, y = as_tensors((x, y))
        if x.shape != y.shape:
            raise ValueError(
                "Where examples take different branches, the results must be alike, not "
                f"{x._describe()} and {y._describe()}."
            )
        return where(reshape(cast(pred, dtypes.bool), ()), x, y)

    return nest.map_structure(chosen, if_true, if_false, check_types=False)


def cond(
    pred: TensorLike,
    true_fn: _Branch[_Result] | None = None,
    false_fn: _Branch[_Result] | None = None,
    name: str | None = None,
) -> _Result:
    """`true_fn()` if `pred`, or else `false_fn()`."""
    if not (callable(true_fn) and callable(false_fn)):
        raise TypeError("cond needs true_fn and false_fn, both functions without arguments.")
    if isinstance(pred, Tensor) and is_batched(pred):
        with _WithoutWrites():
            return _for_each_example(pred, true_fn(), false_fn())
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
    otherwise = default or branches[max(branches)]
    if isinstance(branch_index, Tensor) and is_batched(branch_index):
        with _WithoutWrites():
            result = otherwise()
            for number, branch in branches.items():
                if branch is not otherwise:
                    result = _for_each_example(branch_index == number, branch(), result)
        return result
    return branches.get(as_int(branch_index), otherwise)()


def _holds_for_any(pred: TensorLike) -> bool:
    if isinstance(pred, Tensor) and is_batched(pred):
        return bool(reduce_any(of_all_examples(cast(pred, dtypes.bool))))
    return bool(pred)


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
    while _holds_for_any(goes_on := cond(*state)) and (limit is None or count < limit):
        with _WithoutWrites() if is_batched(goes_on) else nullcontext():
            result = body(*state)
        is_bare = len(loop_vars) == 1 and not isinstance(result, list | tuple)
        result = [result] if is_bare else result
        nest.assert_same_structure(list(loop_vars), list(result), check_types=False)
        if isinstance(goes_on, Tensor) and is_batched(goes_on):
            result = _for_each_example(goes_on, list(result), list(state))
        state, count = result, count + 1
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
