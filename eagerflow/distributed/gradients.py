"""`DistributedGradientTape`: gradients that are the mean of all ranks'."""

from __future__ import annotations

from typing import Any, NamedTuple, Self

import numpy as np

from eagerflow import dtypes, nest
from eagerflow.autodiff.links import link_of
from eagerflow.autodiff.tape import GradientTape, UnconnectedGradients
from eagerflow.core.derivatives import Joint, not_implemented
from eagerflow.core.indexed_slices import IndexedSlices
from eagerflow.core.interpreters import note_beyond_ops
from eagerflow.core.op import Effect, Location, Op
from eagerflow.core.resource import is_handle, resource_of
from eagerflow.core.tensor import Tensor
from eagerflow.distributed import arrays
from eagerflow.distributed.collectives import Average, divisor_for
from eagerflow.distributed.world import world
from eagerflow.kernels.indexing import sum_rows

_NONE, _SPARSE, _DENSE = range(3)  # across the ranks, the highest decides how it is sent


class _Source(NamedTuple):
    """What a gradient is for, and which form it has on this rank."""

    dtype: dtypes.DType
    shape: tuple[int, ...]
    form: int


def _averaged(*args: Any) -> tuple[np.ndarray, ...]:
    """How each was sent; then each gradient, as one array if it was dense here, and else as two."""
    (*given, sources, divisor), job = args, world()
    listed = ", ".join(f"{each.dtype.name}{list(each.shape)}" for each in sources)
    job.agree(f"gradients over {divisor}, for {listed}")
    forms = np.array([each.form for each in sources], np.int64)
    job.peers.Allreduce(job.mpi.IN_PLACE, forms, job.mpi.MAX)
    parts, dense = iter(given), {}
    results: list[Any] = [None] * len(sources)
    for position, (source, form) in enumerate(zip(sources, forms, strict=True)):
        values = np.zeros((0, *source.shape[1:]), dtypes.numpy_dtype(source.dtype))
        rows = np.zeros(0, np.int64)
        if source.form != _NONE:
            values = next(parts)
            rows = next(parts).astype(np.int64) if source.form == _SPARSE else rows
        if form == _DENSE and source.form == _NONE:
            dense[position] = np.zeros(source.shape, values.dtype)
        elif form == _DENSE:
            dense[position] = (
                values if source.form == _DENSE else sum_rows(values, rows, source.shape, 1)
            )
        elif form == _SPARSE:
            results[position] = (
                arrays.gathered((values / divisor).astype(values.dtype)),
                arrays.gathered(rows),
            )
        else:
            results[position] = values, rows
    for position, total in zip(dense, arrays.summed(list(dense.values()), divisor), strict=True):
        is_dense = sources[position].form == _DENSE
        results[position] = (
            (total,) if is_dense else (total, np.arange(len(total) if total.ndim else 0))
        )
    return forms, *[array for each in results for array in each]


AVERAGE_GRADIENTS: Op[tuple[Tensor, ...], tuple[_Source, ...], int] = Op(
    "AllreduceGradients",
    _averaged,
    (),
    Joint(not_implemented("an averaged gradient")),
    effect=Effect.EXTERNAL,
    attrs=("sources", "divisor"),
    location=Location.HOST,
)


def _source(value: Any, gradient: Any) -> _Source:
    link = link_of(value, "source")
    form = _NONE if gradient is None else _SPARSE if isinstance(gradient, IndexedSlices) else _DENSE
    if is_handle(link):
        return _Source(resource_of(link).dtype, resource_of(link).dims or (), form)
    return _Source(link.dtype, link._array.shape, form)


def _mean_over_ranks(gradients: list[Any], values: list[Any], divisor: int) -> list[Any]:
    sources = tuple(map(_source, values, gradients))
    operands: list[Tensor] = []
    for each in gradients:
        if isinstance(each, IndexedSlices):
            operands += each.values, each.indices
        elif each is not None:
            operands.append(each)
    forms, *outputs = AVERAGE_GRADIENTS.run(tuple(operands), (sources, divisor))
    parts, results = iter(outputs), []
    for position, source in enumerate(sources):
        result: Any = next(parts)
        if source.form != _DENSE:
            form = _SPARSE if source.form == _SPARSE else forms._escape()[position]
            slices = IndexedSlices(result, next(parts), source.shape)
            note_beyond_ops("other ranks decide the form of a gradient that is sparse or None")
            result = (None, slices, result)[form]
        results.append(result)
    return results


class DistributedGradientTape:
    """Wraps a tape, so that `gradient` gives every rank the mean, or the sum, of all ranks'.

    A gradient that is None on only some ranks counts as zero there. Sparse ones stay sparse,
    unless `sparse_as_dense`. All else, `jacobian` included, is the tape's own.
    """

    def __init__(
        self, gradtape: GradientTape, *, sparse_as_dense: bool = False, op: str = Average
    ) -> None:
        if not isinstance(gradtape, GradientTape):
            raise TypeError(f"DistributedGradientTape wraps a GradientTape, not {gradtape!r:.80}.")
        self._tape, self._sparse_as_dense = gradtape, sparse_as_dense
        self._divisor = divisor_for(op)

    def __enter__(self) -> Self:
        self._tape.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._tape.__exit__(*exception)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tape, name)

    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        unconnected_gradients: UnconnectedGradients | str = UnconnectedGradients.NONE,
    ) -> Any:
        """See `GradientTape.gradient`. Every rank must call it, for sources of the same shapes."""
        flat = nest.flatten(sources)
        unconnected = UnconnectedGradients(unconnected_gradients)
        gradients = self._tape.gradient(target, flat, output_gradients)
        if self._sparse_as_dense:
            gradients = [None if each is None else each._as_tensor() for each in gradients]
        if world().size > 1:
            gradients = _mean_over_ranks(gradients, flat, self._divisor)
        if unconnected is not UnconnectedGradients.NONE:  # not before: zeros would make it dense
            gradients = self._tape._without_none(gradients, target, flat, unconnected)
        return nest.pack_sequence_as(sources, gradients)
