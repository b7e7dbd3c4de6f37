"""`cond` and `switch_case`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypeVar

from eagerflow.control.batched import (
    OnlyFor,
    as_predicate,
    batched_or_none,
    for_each_example,
    holds_for_any,
)
from eagerflow.core.conversion import as_int, as_tensor
from eagerflow.core.interpreters import active, threads
from eagerflow.core.tensor import Convertible, Tensor, TensorLike
from eagerflow.math.reductions import reduce_any
from eagerflow.nest import Structure
from eagerflow.tracing.branches import branch
from eagerflow.tracing.values import as_results

_Result = TypeVar("_Result")
_Branch: TypeAlias = Callable[[], _Result]


def _for_examples(pred: Tensor, true_fn: _Branch[_Result], false_fn: _Branch[_Result]) -> _Result:
    results = []
    for takes, function in (pred, true_fn), (~pred, false_fn):
        if holds_for_any(takes):
            with OnlyFor(takes):
                results.append(function())
    return for_each_example(pred, *results) if len(results) == 2 else as_results(results[0])


def cond(
    pred: TensorLike,
    true_fn: _Branch[_Result] | None = None,
    false_fn: _Branch[_Result] | None = None,
    name: str | None = None,
) -> _Result:
    """`true_fn()` if `pred`, or else `false_fn()`."""
    if not (callable(true_fn) and callable(false_fn)):
        raise TypeError("cond needs true_fn and false_fn, both functions without arguments.")
    if (batched := batched_or_none(pred)) is not None:
        return _for_examples(batched, true_fn, false_fn)
    if threads.state.is_in_function and isinstance(pred, Convertible):
        return branch(as_predicate(pred), true_fn, false_fn)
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
    if not listed and default is None:
        raise ValueError("switch_case needs at least one function in branch_fns.")
    is_unnumbered = isinstance(listed, Sequence) and any(map(callable, listed))
    branches = dict(enumerate(listed) if is_unnumbered else listed)
    otherwise = default or branches[max(branches)]
    if not (isinstance(branch_index, Convertible) and (active() or threads.state.is_in_function)):
        return branches.get(as_int(branch_index), otherwise)()
    index = as_tensor(branch_index)
    if not index.dtype.is_integer:
        raise TypeError(f"switch_case needs an integer index, not {index._describe()}.")

    def among(numbers: list[int]) -> _Result:
        """Halves the choice, so that many branches make no deep nest."""
        if len(numbers) > 1:
            half = len(numbers) // 2
            lower, upper = [functools.partial(among, x) for x in (numbers[:half], numbers[half:])]
            return cond(index < numbers[half], lower, upper)
        return branches[numbers[0]]()

    numbers = sorted([number for number in branches if branches[number] is not otherwise])
    if not numbers:
        return as_results(otherwise())
    return cond(reduce_any(index == numbers), functools.partial(among, numbers), otherwise)
