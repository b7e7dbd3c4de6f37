"""Checks the gradients that a step is given, and their variables."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

from eagerflow import dtypes, errors
from eagerflow.core.conversion import as_tensor
from eagerflow.core.derivatives import Gradient
from eagerflow.core.indexed_slices import IndexedSlices
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.variables.variable import Variable


def as_variables(variables: Iterable[Variable]) -> list[Variable]:
    """The list of `variables`, which must all be variables of floats or complex numbers."""
    listed = [variables] if isinstance(variables, Variable) else list(variables)
    for variable in listed:
        if not isinstance(variable, Variable):
            raise TypeError(
                f"An optimizer updates variables, not {variable!r:.80}. Pairs go as (gradient, "
                "variable), and arithmetic on a variable gives a tensor."
            )
        if variable._resource.dtype not in dtypes.INEXACT:
            raise errors.InvalidArgumentError(
                f"An optimizer needs floats or complex numbers, not {variable._handle._describe()}."
            )
    return listed


def present(
    grads: Iterable[TensorLike | None], variables: list[Variable], warned: set[int]
) -> tuple[list[Gradient], list[Variable]]:
    """The gradients that are not None, and their variables. For the others, it warns once."""
    listed: list[Any] = list(grads)
    if len(listed) != len(variables):
        raise ValueError(f"There are {len(listed)} gradients for {len(variables)} variables.")
    if set(map(type, listed)) == {Tensor}:
        return listed, variables
    pairs = list(zip(listed, variables, strict=True))
    missing = [variable for grad, variable in pairs if grad is None]
    names, ids = [each.name for each in missing], [each._handle._id for each in missing]
    if len(missing) == len(pairs):
        raise ValueError(
            f"No gradients provided for any variable: {names}. "
            "print(tape.explain(loss, variables)) says why."
        )
    if not warned.issuperset(ids):
        warned.update(ids)
        warnings.warn(f"The gradients of {names} are None, so they are skipped.", stacklevel=5)
    pairs = [(grad, variable) for grad, variable in pairs if grad is not None]
    return [_converted(*pair) for pair in pairs], [variable for _, variable in pairs]


def _converted(grad: TensorLike, variable: Variable) -> Gradient:
    if not isinstance(grad, IndexedSlices):
        return as_tensor(grad, variable.dtype)
    if grad._dense_shape not in (None, variable._dims()):
        raise errors.InvalidArgumentError(
            f"A sparse gradient of shape {grad.shape} does not fit {variable._handle._describe()}."
        )
    return IndexedSlices(as_tensor(grad._values, variable.dtype), grad.indices, variable._dims())
