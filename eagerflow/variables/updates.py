"""The one op behind every apply op and optimizer step: it checks all, then writes all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from eagerflow import dtypes
from eagerflow.core.conversion import as_tensor
from eagerflow.core.op import OPS, Op
from eagerflow.core.resource import Handle, Resource, write
from eagerflow.core.tensor import Tensor, Value
from eagerflow.kernels import Array
from eagerflow.kernels.indexing import check_indices
from eagerflow.kernels.rule import Loop, Rule


class Update(NamedTuple):
    """One variable's part in a step."""

    rule: Rule
    loop: Loop
    states: tuple[Handle, ...]  # the variable, then its slots
    grad: Tensor
    indices: Tensor | None
    scalars: Tensor  # from `pack_scalars`


def _pack(*args: Any) -> Array:
    *arrays, numbers, positions = args
    packed = np.array(numbers, np.float64)
    for position, array in zip(positions, arrays, strict=True):
        if array.ndim or array.dtype.kind == "c":
            raise ValueError("a hyperparameter must be a real scalar")
        packed[position] = array
    return packed


PACK_SCALARS = Op("PackScalars", _pack, ())


def pack_scalars(values: Sequence[Value]) -> Tensor:
    """Hyperparameters as one float64 vector. They are data, so changing one compiles nothing."""
    numbers, positions, tensors = list(values), [], []
    for position, value in enumerate(values):
        if type(value) is not float:
            if type(value) is int:
                continue
            tensors.append(as_tensor(value))
            positions.append(position)
            numbers[position] = 0.0
    if not tensors:
        return as_tensor(np.array(numbers, np.float64))
    return PACK_SCALARS.run(tuple(tensors), (tuple(numbers), tuple(positions)))


def _check(resources: Sequence[Resource], states: list[Array], grad: Array, indices: Array) -> None:
    variable, shape = resources[0], states[0].shape
    if variable.dtype not in dtypes.FLOAT:
        raise ValueError(f"variable {variable.name!r} is {variable.dtype.name}, not a real float")
    for slot, state in zip(resources, states, strict=True):
        if state.shape != shape or not slot.dtype.is_floating:
            raise ValueError(
                f"slot {slot.name!r} is {slot.dtype.name}{list(state.shape)}, which does not fit "
                f"variable {variable.name!r} of shape {list(shape)}"
            )
    if indices is not None:
        if not shape or indices.ndim != 1 or indices.dtype.kind not in "iu":
            raise ValueError(f"variable {variable.name!r} must have rows, and indices be integers")
        check_indices(indices, shape[0], f"for variable {variable.name!r}, indices")
        shape = (len(indices), *shape[1:])
    if grad.shape != shape or not dtypes.as_dtype(grad.dtype).is_floating:
        raise ValueError(
            f"the gradient for variable {variable.name!r} must be floats of shape {list(shape)}, "
            f"not {grad.dtype}{list(grad.shape)}"
        )


def _update_all(
    buffers: list[Array], resources: Sequence[Resource], operands: Sequence[Array], layout: Any
) -> None:
    prepare = resources[0].device.backend.prepare_update
    remaining, start, writes = iter(operands), 0, []
    for rule, loop, num_states in layout:
        states, grad, scalars = (
            buffers[start : start + num_states],
            next(remaining),
            next(remaining),
        )
        indices = next(remaining) if loop else None
        _check(resources[start : start + num_states], states, grad, indices)
        writes.append(prepare(rule, loop, states, grad, indices, scalars))
        start += num_states
    for run in writes:
        run()


def _kernel(*args: Any) -> None:
    layout, num_resources, use_locking = args[-3:]
    resources, operands = args[:num_resources], args[num_resources:-3]
    write(resources, use_locking, _update_all, resources, operands, layout)


def update_op(name: str) -> Op:
    """The op that runs updates under this name."""
    return OPS.get(name) or Op(name, _kernel, ())


def apply_updates(op: Op, updates: Sequence[Update], use_locking: bool) -> None:
    """Runs the updates in order. Nothing is written unless all of them can be."""
    handles: list[Tensor] = []
    operands: list[Tensor] = []
    layout = []
    for rule, loop, states, grad, indices, scalars in updates:
        handles += states
        operands += (grad, scalars) if indices is None else (grad, scalars, indices)
        layout.append((rule, loop, len(states)))
    op.run((*handles, *operands), (tuple(layout), len(handles), use_locking))
