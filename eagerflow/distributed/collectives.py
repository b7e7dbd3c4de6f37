"""Collective ops on tensors. Every rank must call the same ones, in the same order."""

from __future__ import annotations

from typing import Any

import numpy as np

from eagerflow import dtypes, nest
from eagerflow.array.casting import identity
from eagerflow.core.aliases import Usually
from eagerflow.core.conversion import as_tensor
from eagerflow.core.derivatives import not_implemented
from eagerflow.core.indexed_slices import IndexedSlices
from eagerflow.core.op import Effect, Location, Op
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.distributed import arrays
from eagerflow.distributed.world import world
from eagerflow.nest import Structure
from eagerflow.train import restoring
from eagerflow.variables.variable import Variable

Average, Sum = "average", "sum"


def divisor_for(op: str) -> int:
    """What the sum over the ranks is divided by."""
    if op not in (Average, Sum):
        raise ValueError(f"op must be distributed.Average or distributed.Sum, not {op!r:.80}.")
    return world().size if op == Average else 1


def _allreduce(x: np.ndarray, divisor: int) -> np.ndarray:
    world().agree(f"allreduce of {arrays.described([x])} over {divisor}")
    return arrays.summed([x], divisor)[0]


def _allgather(x: np.ndarray) -> np.ndarray:
    world().agree(f"allgather of rows of {x.dtype}{list(x.shape[1:])}")
    return arrays.gathered(x)


def _broadcast(*args: Any) -> tuple[np.ndarray, ...]:
    *values, root = args
    # A rank whose variables are yet to be restored would differ from the others later.
    is_waiting = restoring.is_expecting_variables()
    state = "with a restore that waits for variables, " if is_waiting else ""
    world().agree(f"{state}broadcast from rank {root} of {len(values)}: {arrays.described(values)}")
    return tuple([arrays.broadcast(x, root) for x in values])


ALLREDUCE: Op[Tensor, int] = Op(
    "Allreduce",
    _allreduce,
    [dtypes.NUMERIC],
    [lambda g, divisor: ALLREDUCE.run((g,), (divisor,))],
    linear=True,
    effect=Effect.EXTERNAL,
    attrs=("divisor",),
    location=Location.HOST,
)
ALLGATHER: Op[Tensor] = Op(
    "Allgather",
    _allgather,
    [dtypes.ANY],
    [not_implemented("allgather")],
    effect=Effect.EXTERNAL,
    shape_varies=True,
    location=Location.HOST,
)
BROADCAST: Op[tuple[Tensor, ...], int] = Op(
    "Broadcast", _broadcast, (), effect=Effect.EXTERNAL, attrs=("root",), location=Location.HOST
)


def allreduce(tensor: TensorLike, *, op: str = Average, name: str | None = None) -> Usually[Tensor]:
    """The mean or the sum of all ranks' tensors. An `IndexedSlices` stays sparse."""
    divisor = divisor_for(op)
    if isinstance(tensor, IndexedSlices):
        if world().size > 1:
            world().agree(f"allreduce of slices of {tensor.shape} over {divisor}")
        values = tensor.values if divisor == 1 else tensor.values / divisor
        return IndexedSlices(allgather(values), allgather(tensor.indices), tensor._dense_shape)
    x = as_tensor(tensor)
    if op == Average and (x.dtype.is_integer or x.dtype.is_bool):
        raise TypeError(f"A mean of {x._describe()} would be rounded. Cast it, or use op=Sum.")
    return ALLREDUCE.run((x,), (divisor,)) if world().size > 1 else identity(x)


def allgather(tensor: TensorLike, name: str | None = None) -> Tensor:
    """All ranks' tensors, joined along the first axis, in which they may differ."""
    x = as_tensor(tensor)
    x = x if x.ndim else x[None]
    return ALLGATHER.run((x,)) if world().size > 1 else identity(x)


def broadcast_variables(variables: Structure, root_rank: int = 0) -> None:
    """Gives every rank's variables the values of those of `root_rank`."""
    is_structure = isinstance(variables, Variable) or nest.is_nested(variables)
    listed = nest.flatten(variables if is_structure else list(variables))
    if not 0 <= root_rank < world().size or not all(isinstance(x, Variable) for x in listed):
        raise ValueError(f"broadcast_variables takes variables, and a rank below {world().size}.")
    if not listed:
        raise ValueError("There are no variables to broadcast. Build the model first.")
    if world().size > 1:
        values = tuple([variable._master_copy().read_value() for variable in listed])
        for variable, value in zip(listed, BROADCAST.run(values, (root_rank,)), strict=True):
            variable.assign(value)
