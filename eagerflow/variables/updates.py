"""The op behind every apply op and optimizer step: it checks all, then writes all."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from eagerflow import dtypes, errors
from eagerflow.core.devices import CPU, Device, available, gpu_backend, transfer
from eagerflow.core.op import Attrs, Effect, Location, Op
from eagerflow.core.resource import Resource, resource_of, write
from eagerflow.core.tensor import Tensor
from eagerflow.interrupts import acquire, block
from eagerflow.kernels import Array, Prepare, Shape, Write
from eagerflow.kernels.indexing import check_indices
from eagerflow.kernels.rule import Loop, Rule
from eagerflow.variables.rules_in_ops import new_states


class Update(NamedTuple):
    """One variable's part in a step."""

    prepare: Prepare
    num_states: int  # the variable and its slots
    is_sparse: bool
    device: Device
    in_ops: Callable[..., list[Tensor]]  # from the values of the same arguments to the new states


def by_rule(
    op_name: str, rule: Rule, loop: Loop, states: Sequence[Resource], grad_dtype: dtypes.DType
) -> Update:
    """The update that applies a rule to a variable and its slots."""
    types, device = (*[state.dtype for state in states], grad_dtype), states[0].device
    families = [dtypes.COMPLEX if each else dtypes.FLOAT for each in rule.are_complex]
    fits = all(map(operator.contains, families, types))
    if not fits or any(state.device is not device for state in states):
        kinds = ", ".join(["complex" if each else "real" for each in rule.are_complex])
        wanted = f"they must be {kinds}," if any(rule.are_complex) else "all must be real floats"
        raise errors.InvalidArgumentError(
            f"{op_name}({', '.join(state.describe() for state in states)}, gradient "
            f"{grad_dtype.name}): {wanted} on {device.short_name}."
        )
    prepare = device.backend.updater(rule, loop, tuple(map(dtypes.numpy_dtype, types)))
    in_ops = functools.partial(new_states, rule, loop)
    return Update(
        _with_transfers(prepare, device), len(states), loop is not Loop.DENSE, device, in_ops
    )


def by_counting(counter: Resource) -> Update:
    """The update of an integer scalar. In place of a gradient, it takes an integer to add."""
    prepare = _with_transfers(counter.device.backend.prepare_count, counter.device)
    return Update(
        prepare, 1, False, counter.device, lambda states, _, increment: [states[0] + increment]
    )


def _with_transfers(prepare: Prepare, device: Device) -> Prepare:
    """`prepare`, with its operands first copied to the variable's device."""
    if len(available()) == 1:
        return prepare

    def fetched(array: Array) -> Array:
        return transfer(array, CPU if type(array) is np.ndarray else available()["GPU:0"], device)

    return lambda scalars, states, grad, indices: prepare(
        fetched(scalars), states, fetched(grad), None if indices is None else fetched(indices)
    )


class Updates:
    """Updates that happen in order, together or not at all. They are an attr of an update op.

    That op's inputs are the handles of each update's variable and slots; and after all of those,
    each update's scalars, its gradient and, if that is sparse, its indices.
    """

    def __init__(self, updates: Sequence[Update]) -> None:
        self.parts: list[tuple[Prepare, slice, bool]] = []  # with the positions of its handles
        self.num_handles = 0
        self._updates = updates
        self.uses_gpu = any(update.device is not CPU for update in updates)
        for prepare, num_states, is_sparse, *_ in updates:
            handles = slice(self.num_handles, self.num_handles + num_states)
            self.parts.append((prepare, handles, is_sparse))
            self.num_handles = handles.stop

    def on_values(self, values: Sequence[Tensor]) -> list[Tensor]:
        """The new value for each handle, from the op's inputs with values for handles."""
        remaining, new = iter(values[self.num_handles :]), []
        for (_, handles, is_sparse), update in zip(self.parts, self._updates, strict=True):
            new += update.in_ops(
                values[handles], *itertools.islice(remaining, 3 if is_sparse else 2)
            )
        return new

    def part_for(self, seen: Sequence[int]) -> tuple[list[int], Updates]:
        """Selects the updates that have a handle at one of the positions `seen`.

        Returns the positions of their inputs, and those updates.
        """
        chosen, start = [], self.num_handles
        handles: list[int] = []
        operands: list[int] = []
        for (_, own, is_sparse), update in zip(self.parts, self._updates, strict=True):
            stop = start + (3 if is_sparse else 2)
            if any(own.start <= position < own.stop for position in seen):
                chosen.append(update)
                handles += range(own.start, own.stop)
                operands += range(start, stop)
            start = stop
        return handles + operands, Updates(chosen)

    def __repr__(self) -> str:
        return f"<{len(self.parts)} updates>"


UpdateOp: TypeAlias = Op[None, Updates, bool]


@functools.lru_cache(maxsize=256)
def update_op(name: str) -> UpdateOp:
    """The op for a raw apply op, or for the steps of an optimizer class."""

    def kernel(*args: Any) -> None:
        updates, use_locking = args[-2:]
        resources, operands = args[: updates.num_handles], args[updates.num_handles : -2]
        write(resources, use_locking, _apply, name, updates, resources, operands)

    def part_for(
        seen: Sequence[int], updates: Updates, use_locking: bool
    ) -> tuple[list[int], Attrs]:
        positions, part = updates.part_for(seen)
        return positions, (part, use_locking)

    return Op(
        name,
        kernel,
        (),
        attrs=("updates", "use_locking"),
        location=Location.ANYWHERE,
        effect=Effect.UPDATE,
        part_for=part_for,
        on_values=lambda *args: args[-2].on_values(args[:-2]),
        is_builtin=False,
    )


def _apply(
    buffers: list[Array],
    op_name: str,
    updates: Updates,
    resources: Sequence[Resource],
    operands: Sequence[Array],
) -> None:
    remaining, writes = iter(operands), []
    for (prepare, handles, is_sparse), scalars, grad in zip(updates.parts, remaining, remaining):  # noqa: B905
        states, shape, indices = buffers[handles], grad.shape, None
        if is_sparse:
            shape, indices = states[0].shape, next(remaining)
            if fault := _fault_in_rows(shape, grad, indices):
                raise _misfit(op_name, resources[handles], grad, fault)
        for state in states:
            if state.shape != shape:
                raise _misfit(op_name, resources[handles], grad, "shapes differ")
        writes.append(prepare(scalars, states, grad, indices))
    _write_all(gpu_backend().joined(writes) if updates.uses_gpu else writes)


def _write_all(writes: list[Write]) -> None:
    """Runs the writes. Once the first has begun, Ctrl-C takes effect only after the last."""
    done: list[object] = []
    try:
        done.extend(map(operator.call, writes))  # no Python runs between two of them
    except (KeyboardInterrupt, SystemExit):
        _write_all(writes[len(done) :])
        raise


def _misfit(op_name: str, states: Sequence[Resource], grad: Array, fault: str) -> errors.OpError:
    described = ", ".join(each.describe() for each in states)
    return errors.InvalidArgumentError(
        f"{op_name}({described}, gradient {grad.dtype}{list(grad.shape)}): {fault}."
    )


def _fault_in_rows(shape: Shape, grad: Array, indices: Array) -> str:
    if not shape or indices.ndim != 1 or indices.dtype.kind not in "iu":
        return "a sparse update needs a variable with rows, and a vector of integer indices"
    if grad.shape != (len(indices), *shape[1:]):
        return f"the gradient is not {len(indices)} rows of the variable"
    try:
        check_indices(indices, shape[0])
    except IndexError as error:
        return str(error)
    return ""


LOCK: Op[None] = Op("MutexLock", lambda resource: None, [dtypes.RESOURCE], effect=Effect.LOCK)


@block
def locked(handle: Tensor) -> Iterator[None]:
    """Holds a resource's lock inside the block. A recording of it holds the lock throughout."""
    for lock in filter(acquire, [resource_of(handle).lock]):  # see `with_lock`
        try:
            LOCK.run((handle,))
            yield
        finally:
            lock.release()
