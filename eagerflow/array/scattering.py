"""Copies of a tensor with some of its slices changed."""

from __future__ import annotations

import functools
import math
from typing import Protocol

import numpy as np

from eagerflow.array import creation
from eagerflow.array.casting import cast
from eagerflow.array.gathering import gather_nd, require_index_errors, scatter_nd
from eagerflow.array.selecting import keep_where
from eagerflow.array.shaping import reshape
from eagerflow.core.conversion import as_indices
from eagerflow.core.derivatives import Derivative, Joint, keep_all
from eagerflow.core.elementwise import operands
from eagerflow.core.op import Kernels, Op
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import ANY, INDEX, NUMERIC, REAL, Family
from eagerflow.kernels import Array, Kernel, indexing
from eagerflow.kernels.cpu import gathers
from eagerflow.kernels.cpu.reductions import is_large


class Scatter(Protocol):
    def __call__(
        self,
        tensor: TensorLike,
        indices: TensorLike,
        updates: TensorLike,
        bad_indices_policy: str = "",
        name: str | None = None,
    ) -> Tensor: ...


def _in_place(ufunc: np.ufunc | None, tensor: Array, updates: Array, indices: Array) -> Array:
    result = tensor if tensor.flags.c_contiguous else tensor.copy(order="C")
    indexing.combine_nd(ufunc, result, indices, updates)
    return result


def _kernel(ufunc: np.ufunc | None) -> Kernel:
    return lambda tensor, *others: _in_place(ufunc, tensor.copy(order="C"), *others)


def _add_on_cpu(tensor: np.ndarray, updates: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return (gathers.scatter_add if is_large(updates) else _kernel(np.add))(tensor, updates, indices)


def _linear(
    name: str, ufunc: np.ufunc | None, family: Family, *derivatives: Derivative
) -> Op[Tensor]:
    return Op(
        name,
        _kernel(ufunc),
        [family, family, INDEX],
        [*derivatives, None],
        lambda inputs, output: (inputs[2],),
        linear=True,
        widens=ufunc is not None,
        allocates=True,
        in_place=functools.partial(_in_place, ufunc),
        fast=Kernels(cpu=_add_on_cpu if ufunc is np.add else None),
    )


def _extreme(name: str, ufunc: np.ufunc) -> Op[Tensor]:
    return Op(name, _kernel(ufunc), [REAL, REAL, INDEX], Joint(_shared_by_ties), keep_all)


def _tensor_gradient(g: Tensor, indices: Tensor) -> Tensor:
    return UPDATE.run((g, creation.zeros_like(gather_nd(g, indices)), indices))


def _updates_gradient(g: Tensor, indices: Tensor) -> Tensor:
    """The gradient for the updates. Of several to one place, only the last reaches the result."""
    *outer, depth = indices._array.shape
    numbers = reshape(creation.range(math.prod(outer)), outer)
    last = UPDATE.run((creation.zeros(g._array.shape[:depth], numbers.dtype), numbers, indices))
    is_last = reshape(gather_nd(last, indices) == numbers, outer + [1] * (g.ndim - depth))
    return keep_where(is_last, gather_nd(g, indices))


def _shared_by_ties(
    g: Tensor, wanted: list[bool], x: Tensor, updates: Tensor, indices: Tensor, y: Tensor
) -> list[Tensor]:
    kept, written = cast(x == y, g.dtype), cast(updates == gather_nd(y, indices), g.dtype)
    share = g / (kept + scatter_nd(indices, written, x.shape))
    return [kept * share, written * gather_nd(share, indices)]


UPDATE: Op[Tensor] = _linear("TensorScatterUpdate", None, ANY, _tensor_gradient, _updates_gradient)
ADD = _linear("TensorScatterAdd", np.add, NUMERIC, lambda g, _: g, gather_nd)
SUB = _linear(
    "TensorScatterSub",
    np.subtract,
    NUMERIC,
    lambda g, _: g,
    lambda g, indices: -gather_nd(g, indices),
)
MAX = _extreme("TensorScatterMax", np.maximum)
MIN = _extreme("TensorScatterMin", np.minimum)


def _public(op: Op[Tensor], doc: str) -> Scatter:
    def scatter(
        tensor: TensorLike,
        indices: TensorLike,
        updates: TensorLike,
        bad_indices_policy: str = "",
        name: str | None = None,
    ) -> Tensor:
        require_index_errors(bad_indices_policy)
        return op.run((*operands(op.name, (tensor, updates)), as_indices(indices)))

    scatter.__doc__ = f"A copy of `tensor`, {doc} where its index vector points."
    scatter.__name__ = scatter.__qualname__ = op.name
    return scatter


tensor_scatter_nd_add = _public(ADD, "with each update added")
tensor_scatter_nd_sub = _public(SUB, "with each update subtracted")
tensor_scatter_nd_max = _public(MAX, "holding the maximum with each update")
tensor_scatter_nd_min = _public(MIN, "holding the minimum with each update")


def tensor_scatter_nd_update(
    tensor: TensorLike, indices: TensorLike, updates: TensorLike, name: str | None = None
) -> Tensor:
    """A copy of `tensor`, with each update where its index vector points. The last one wins."""
    return UPDATE.run((*operands(UPDATE.name, (tensor, updates)), as_indices(indices)))
