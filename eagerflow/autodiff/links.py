"""Turns the user's sources and targets into *links*: the tensors whose ids a tape records.

A tensor is its own link. A variable's link is its handle, at which the gradients of all its reads
add up.
"""

from __future__ import annotations

import warnings

from eagerflow import nest
from eagerflow.array.creation import filled
from eagerflow.core.conversion import convert_to_tensor
from eagerflow.core.indexed_slices import IndexedSlices
from eagerflow.core.resource import is_handle, resource_of
from eagerflow.core.tensor import Tensor
from eagerflow.dtypes import INEXACT, DType
from eagerflow.nest import Structure
from eagerflow.variables.variable import Variable


def link_of(value: object, role: str) -> Tensor:
    """The link of a tensor, a variable or `IndexedSlices`. `role` names the value in an error."""
    if isinstance(value, Variable):
        return value._handle
    if isinstance(value, Tensor):
        return value
    if isinstance(value, IndexedSlices):
        return value.values
    raise TypeError(f"A {role} of a gradient must be a tensor or a variable, not {value!r:.80}.")


def value_dtype(link: Tensor) -> DType:
    """The dtype of a tensor, or of the variable behind a handle."""
    return resource_of(link).dtype if is_handle(link) else link.dtype


def holds_floats(link: Tensor) -> bool:
    """Whether a tensor, or the variable behind a handle, has real or complex floats."""
    return value_dtype(link) in INEXACT


def filled_like(value: object, number: int) -> Tensor:
    """Zeros or ones like a source or a target, without reading it."""
    tensor = link_of(value, "source")
    if is_handle(tensor):
        resource = resource_of(tensor)
        dims = value._dims() if isinstance(value, Variable) else resource.read().shape
        return filled(dims, number, resource.dtype, resource.device)
    return filled(tensor._array.shape, number, tensor.dtype, tensor._kind.device)


def seeds_of(target: Structure, output_gradients: Structure) -> list[tuple[int, Tensor]]:
    """The id of each differentiable target, and its *seed*: the gradient to start from there.

    That is the target's entry in `output_gradients`, or else ones.
    """
    if type(target) is Tensor and output_gradients is None and target._kind.dtype.is_floating:
        return [
            (target._id, filled(target._array.shape, 1, target._kind.dtype, target._kind.device))
        ]
    targets = nest.flatten(target)
    given = [None] * len(targets) if output_gradients is None else nest.flatten(output_gradients)
    if len(given) != len(targets):
        raise ValueError(f"There are {len(targets)} targets, but {len(given)} output_gradients.")
    seeds = []
    for each, weight in zip(targets, given, strict=True):
        link = link_of(each, "target")
        # With a weight, only the shape and the dtype of the seed matter.
        seed = filled_like(each, 1) if weight is None or is_handle(link) else link
        if not seed._kind.differentiable:
            message = f"A target of {seed._describe()} has no gradient: it must hold floats."
            warnings.warn(message, stacklevel=3)
            continue
        if weight is not None:
            weight = convert_to_tensor(
                weight.values if isinstance(each, IndexedSlices) else weight, seed.dtype
            )
            if weight._array.shape != seed._array.shape:
                raise ValueError(
                    f"output_gradients of shape {weight.shape} do not fit a target of {seed.shape}."
                )
        seeds.append((link._id, seed if weight is None else weight))
    return seeds
