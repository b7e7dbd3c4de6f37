"""The one op behind every apply op and optimizer step: it checks all, then writes all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from eagerflow import dtypes, errors
from eagerflow.core.conversion import as_tensor
from eagerflow.core.op import OPS, Op
from eagerflow.core.resource import Resource, write
from eagerflow.core.tensor import Tensor, Value, from_host
from eagerflow.kernels import Array
from eagerflow.kernels.indexing import check_indices
from eagerflow.kernels.rule import Loop, Rule
from eagerflow.variables.variable import Variable


def _pack(*args: Any) -> Array:
    packed = np.array(args[-2], np.float64)
    for position, value in zip(args[-1], args):  # noqa: B905 - the attrs follow the operands
        array = value.read() if type(value) is Resource else value
        if array.ndim or array.dtype.kind == "c":
            raise ValueError("a hyperparameter must be a real scalar")
        packed[position] = array
    return packed


PACK_SCALARS = Op("PackScalars", _pack, ())


def pack_scalars(values: list[Value]) -> Tensor:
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
    states: Sequence[Resource]  # the variable, then its slots
    grad_dtype: dtypes.DType


class UpdatePlan:
    """Updates that happen together or not at all. What is the same in each step is settled here.

    `counter` is an integer resource that goes up with each run.
    """

    def __init__(
        self, op_name: str, updates: Sequence[Update], counter: Resource | None = None
    ) -> None:
        self.op = OPS.get(op_name) or Op(op_name, _kernel, ())
        self.updates = updates
        self.counter = counter
        self.device = updates[0].states[0].device
        self.resources: list[Resource] = []
        self._parts = []
        for rule, loop, states, grad_dtype in updates:
            types = [*[state.dtype for state in states], grad_dtype]
            devices = {self.device, *[state.device for state in states]}
            if not dtypes.FLOAT.issuperset(types) or len(devices) > 1:
                raise errors.InvalidArgumentError(
                    f"{op_name}({', '.join(state.describe() for state in states)}, gradient "
                    f"{grad_dtype.name}): all must be real floats on {self.device.short_name}."
                )
            prepare = self.device.backend.updater(rule, loop, tuple(map(dtypes.numpy_dtype, types)))
            span = slice(len(self.resources), len(self.resources) + len(states))
            self._parts.append((prepare, span, loop is not Loop.DENSE))
            self.resources += states
        self.resources += [counter] if counter else []

    def run(self, operands: Sequence[Tensor], use_locking: bool) -> None:
        """Takes for each update its scalars, its gradient and, if that is sparse, its indices.

        A last operand, if there is one more, is added to the counter in place of 1.
        """
        if operands[1]._kind.device is not self.device:
            raise errors.InvalidArgumentError(
                f"{self.op.name}: the gradient {operands[1]._describe()} is on "
                f"{operands[1]._kind.device.short_name}, but {self.resources[0].describe()} is on "
                f"{self.device.short_name}."
            )
        self.op.run(tuple(operands), (self, use_locking))

    def _change(self, buffers: list[Array], operands: tuple[Array, ...]) -> None:
        position, writes = 0, []
        for prepare, span, is_sparse in self._parts:
            states, grad, indices = buffers[span], operands[position + 1], None
            shape = grad.shape
            if is_sparse:
                indices, shape = operands[position + 2], states[0].shape
                self._check_rows(span, shape, grad, indices)
            for state in states:
                if state.shape != shape:
                    raise self._misfit(span, grad, "the shapes differ")
            writes.append(prepare(operands[position], states, grad, indices))
            position += 2 + is_sparse
        for run in writes:
            run()
        if self.counter is not None:
            count = buffers[-1]
            count[()] = count[()] + (operands[position] if position < len(operands) else 1)

    def _check_rows(self, span: slice, shape: tuple[int, ...], grad: Array, indices: Array) -> None:
        if not shape or indices.ndim != 1 or indices.dtype.kind not in "iu":
            raise self._misfit(span, grad, "a sparse update needs rows, and a vector of integers")
        if grad.shape != (len(indices), *shape[1:]):
            raise self._misfit(span, grad, f"the gradient is not {len(indices)} of these rows")
        try:
            check_indices(indices, shape[0])
        except IndexError as error:
            raise self._misfit(span, grad, str(error)) from None

    def _misfit(self, span: slice, grad: Array, reason: str) -> errors.OpError:
        states = ", ".join(state.describe() for state in self.resources[span])
        return errors.InvalidArgumentError(
            f"{self.op.name}({states}, gradient {grad.dtype}{list(grad.shape)}): {reason}."
        )


def _kernel(*args: Any) -> None:
    plan = args[-2]
    write(plan.resources, args[-1], plan._change, args[:-2])
