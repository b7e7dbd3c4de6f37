"""Rows of a table, looked up by number."""

from __future__ import annotations

from eagerflow import errors
from eagerflow.array.gathering import gather
from eagerflow.core.conversion import as_indices
from eagerflow.core.tensor import Operand, Tensor, TensorLike
from eagerflow.math.clipping import clip_by_norm


def embedding_lookup(
    params: TensorLike, ids: TensorLike, max_norm: TensorLike | None = None, name: str | None = None
) -> Tensor:
    """The rows `ids` of `params`, each scaled down to `max_norm`. The gradient is sparse."""
    if isinstance(params, list | tuple) and params and isinstance(params[0], Operand):
        if len(params) > 1:
            raise errors.UnimplementedError("embedding_lookup does not take a table in shards.")
        params = params[0]
    ids = as_indices(ids)
    rows = gather(params, ids)
    if max_norm is None:
        return rows
    return clip_by_norm(rows, max_norm, list(range(ids.ndim, rows.ndim)))
