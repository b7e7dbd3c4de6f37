"""Checks the gradients that a step is given, and pairs them with their variables."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

from eagerflow import errors
from eagerflow.core.conversion import as_tensor
from eagerflow.core.indexed_slices import IndexedSlices
from eagerflow.core.tensor import Tensor
from eagerflow.variables.variable import Variable

Gradient = Tensor | IndexedSlices
Pairs = list[tuple[Gradient, Variable]]


def as_variables(variables: Iterable[Any]) -> list[Variable]:
    """The list of `variables`, which must all be variables of floats."""
    listed = [variables] if isinstance(variables, Variable) else list(variables)
    for variable in listed:
        if not isinstance(variable, Variable):
            raise TypeError(
                f"An optimizer updates variables, not {variable!r:.80}. Pairs go as (gradient, "
                "variable), and arithmetic on a variable gives a tensor."
            )
        if not variable._handle._array.dtype.is_floating:
            raise errors.InvalidArgumentError(
                f"An optimizer needs real floats, not {variable._handle._describe()}."
            )
    return listed


def paired(grads: Iterable[Any], variables: list[Variable], warned: set[int]) -> Pairs:
    """The pairs that have a gradient. The others get one warning, and are noted in `warned`."""
    grads = list(grads)
    if len(grads) != len(variables):
        raise ValueError(f"There are {len(grads)} gradients for {len(variables)} variables.")
    pairs: Pairs = [
        (grad if type(grad) is Tensor else _converted(grad, variable), variable)
        for grad, variable in zip(grads, variables, strict=True)
        if grad is not None
    ]
    if not pairs:
        names = [variable.name for variable in variables]
        raise ValueError(f"No gradients provided for any variable: {names}.")
    if len(pairs) < len(variables):
        missing = [
            variable for grad, variable in zip(grads, variables, strict=True) if grad is None
        ]
        if not warned.issuperset(ids := [variable._handle._id for variable in missing]):
            warned.update(ids)
            names = [variable.name for variable in missing]
            warnings.warn(f"The gradients of {names} are None, so they are skipped.", stacklevel=5)
    return pairs


def _converted(grad: Any, variable: Variable) -> Gradient:
    if not isinstance(grad, IndexedSlices):
        return as_tensor(grad, variable.dtype)
    if grad._dense_shape not in (None, variable._dims()):
        raise errors.InvalidArgumentError(
            f"A sparse gradient of shape {grad.shape} does not fit {variable._handle._describe()}."
        )
    return IndexedSlices(as_tensor(grad._values, variable.dtype), grad.indices, variable._dims())
