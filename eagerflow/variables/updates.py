"""The one op behind every apply op and optimizer step: it checks all, then writes all."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from eagerflow import dtypes, errors
from eagerflow.core.conversion import as_tensor
from eagerflow.core.devices import CPU, Device, available, transfer
from eagerflow.core.op import OPS, Op
from eagerflow.core.resource import Resource, write
from eagerflow.core.tensor import Tensor, TensorLike, from_host
from eagerflow.kernels import Array
from eagerflow.kernels.indexing import check_indices
from eagerflow.kernels.rule import Loop, Rule
from eagerflow.variables.variable import Variable


def _pack(*args: Any) -> Array:
    numbers = [*args[-2]]
    for position, value in zip(args[-1], args):  # noqa: B905 - the attrs follow the operands
        array = value.read() if type(value) is Resource else value
        if array.ndim or type(number := array.item()) is complex:
            raise ValueError("a hyperparameter must be a real scalar")
        numbers[position] = number
    return np.array(numbers, np.float64)


PACK_SCALARS = Op("PackScalars", _pack, ())


def pack_scalars(values: list[TensorLike]) -> Tensor:
    """Hyperparameters as one float64 vector. They are data, so changing one compiles nothing."""
    positions, tensors = [], []
    for position, value in enumerate(values):
        if type(value) is not float and type(value) is not int:
            tensors.append(value._handle if type(value) is Variable else as_tensor(value))
            positions.append(position)
            values[position] = 0.0
    if not tensors:
        return from_host(np.array(values, np.float64))
    return PACK_SCALARS.run(tuple(tensors), (tuple(values), tuple(positions)))


class Update(NamedTuple):
    """One variable's part in a step."""

    rule: Rule
    loop: Loop
    device: Device
    dtypes: tuple[dtypes.DType, ...]  # of the variable, its slots, and the gradient


def require_floats(
    op_name: str, states: Sequence[Resource], grad_dtype: dtypes.DType
) -> tuple[dtypes.DType, ...]:
    """`Update.dtypes` for a variable and its slots, if a kernel can take them."""
    types, device = (*[state.dtype for state in states], grad_dtype), states[0].device
    if not dtypes.FLOAT.issuperset(types) or any(state.device is not device for state in states):
        raise errors.InvalidArgumentError(
            f"{op_name}({', '.join(state.describe() for state in states)}, gradient "
            f"{grad_dtype.name}): all must be real floats on {device.short_name}."
        )
    return types


class UpdatePlan:
    """Updates that happen together or not at all."""

    def __init__(self, op_name: str, updates: Sequence[Update]) -> None:
        self.op = OPS.get(op_name) or Op(op_name, _kernel, ())
        self._parts = []
        self._num_states = 0
        for rule, loop, device, types in updates:
            prepare = device.backend.updater(rule, loop, tuple(map(dtypes.numpy_dtype, types)))
            if len(available()) > 1:
                prepare = partial(_prepare_on, device, prepare)
            span = slice(self._num_states, self._num_states + len(types) - 1)
            self._parts.append((prepare, span, loop is not Loop.DENSE))
            self._num_states = span.stop

    def run(self, resources: list[Resource], operands: tuple[Tensor, ...], locks: bool) -> None:
        """Runs the updates in order, as one op.

        Args:
            resources: Each update's variable and slots. One more at the end counts the runs.
            operands: Each update's scalars, its gradient and, if that is sparse, its indices.
                One more at the end is added to the count in place of 1.
            locks: TensorFlow's `use_locking`.
        """
        self.op.run(operands, (self, resources, locks))

    def counts(self, resources: list[Resource]) -> bool:
        """Whether the last of these counts the runs."""
        return len(resources) > self._num_states

    def _change(self, buffers: list[Array], resources: list[Resource], operands: Any) -> None:
        rest, writes = iter(operands), []
        for (prepare, span, is_sparse), scalars, grad in zip(self._parts, rest, rest):  # noqa: B905
            states, shape, indices = buffers[span], grad.shape, None
            if is_sparse:
                shape, indices = states[0].shape, next(rest)
                if fault := _fault_in_rows(shape, grad, indices):
                    raise self._misfit(resources[span], grad, fault)
            for state in states:
                if state.shape != shape:
                    raise self._misfit(resources[span], grad, "shapes differ")
            writes.append(prepare(scalars, states, grad, indices))
        for run in writes:
            run()
        if len(buffers) > self._num_states:
            count, step = buffers[-1], next(rest, None)
            count[()] = count[()] + (1 if step is None else _moved(step, resources[-1].device))

    def _misfit(self, states: list[Resource], grad: Array, fault: str) -> errors.OpError:
        described = ", ".join(each.describe() for each in states)
        return errors.InvalidArgumentError(
            f"{self.op.name}({described}, gradient {grad.dtype}{list(grad.shape)}): {fault}."
        )


def _moved(array: Array, target: Device) -> Array:
    return transfer(array, CPU if type(array) is np.ndarray else available()["GPU:0"], target)


def _prepare_on(device: Device, prepare: Any, scalars: Array, states: Any, *gradient: Array) -> Any:
    """Each variable is updated where it is, wherever its gradient was computed."""
    grad, indices = (each if each is None else _moved(each, device) for each in gradient)
    return prepare(_moved(scalars, device), states, grad, indices)


def _fault_in_rows(shape: tuple[int, ...], grad: Array, indices: Array) -> str:
    if not shape or indices.ndim != 1 or indices.dtype.kind not in "iu":
        return "a sparse update needs a variable with rows, and a vector of integer indices"
    if grad.shape != (len(indices), *shape[1:]):
        return f"the gradient is not {len(indices)} rows of the variable"
    try:
        check_indices(indices, shape[0])
    except IndexError as error:
        return str(error)
    return ""


def _kernel(*args: Any) -> None:
    plan, resources, locks = args[-3:]
    write(resources, locks, plan._change, resources, args[:-3])


def updated_by(attrs: tuple[Any, ...]) -> list[Resource]:
    """The resources that an op with these attrs writes, if it is an update."""
    return attrs[1] if attrs and type(attrs[0]) is UpdatePlan else []
