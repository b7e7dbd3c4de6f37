"""`DistributedGradientTape`: gradients that are the mean of all ranks'."""

from __future__ import annotations

from typing import Any, NamedTuple, Self, TypeAlias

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
from eagerflow.interrupts import Block
from eagerflow.kernels.indexing import sum_rows
from eagerflow.nest import Structure
from eagerflow.variables.variable import Variable

_AnyForm: TypeAlias = Tensor | IndexedSlices | None
# The forms of a gradient. The highest that it has on any rank is the one in which it is sent.
_NONE, _SPARSE, _DENSE = range(3)


class _GradientInfo(NamedTuple):
    """What a gradient is for, and which form it has on this rank."""

    dtype: dtypes.DType
    shape: tuple[int, ...]
    form: int


def _averaged(*args: Any) -> tuple[np.ndarray, ...]:
    """Returns the form in which each gradient was sent, and then the mean gradients.

    One that was dense on this rank is one array. Any other is two: its values and its rows.
    """
    *given, sources, divisor = args
    job = world()
    listed = ", ".join(f"{each.dtype.name}{list(each.shape)}" for each in sources)
    job.agree(f"gradients over {divisor}, for {listed}")
    forms = np.array([each.form for each in sources], np.int64)
    job.peers.Allreduce(job.mpi.IN_PLACE, forms, job.mpi.MAX)
    parts, dense = iter(given), {}
    results: list[tuple[np.ndarray, ...]] = [()] * len(sources)
    for position, (source, form) in enumerate(zip(sources, forms, strict=True)):
        values = np.zeros((0, *source.shape[1:]), dtypes.numpy_dtype(source.dtype))
        rows = np.zeros(0, np.int64)
        if source.form != _NONE:
            values = next(parts)
            rows = next(parts).astype(np.int64) if source.form == _SPARSE else rows
        if form == _NONE:
            results[position] = values, rows
        elif form == _SPARSE:
            share = (values / divisor).astype(values.dtype)
            results[position] = arrays.gathered(share), arrays.gathered(rows)
        elif source.form == _NONE:
            dense[position] = np.zeros(source.shape, values.dtype)
        elif source.form == _SPARSE:
            dense[position] = sum_rows(values, rows, source.shape, 1)
        else:
            dense[position] = values
    for position, total in zip(dense, arrays.summed(list(dense.values()), divisor), strict=True):
        if sources[position].form == _DENSE:
            results[position] = (total,)
        else:
            results[position] = total, np.arange(len(total) if total.ndim else 0)
    return forms, *[array for each in results for array in each]


AVERAGE_GRADIENTS: Op[tuple[Tensor, ...], tuple[_GradientInfo, ...], int] = Op(
    "AllreduceGradients",
    _averaged,
    (),
    Joint(not_implemented("an averaged gradient")),
    effect=Effect.EXTERNAL,
    attrs=("sources", "divisor"),
    location=Location.HOST,
)


def _describe(value: Tensor | Variable, gradient: _AnyForm) -> _GradientInfo:
    link = link_of(value, "source")
    if gradient is None:
        form = _NONE
    elif isinstance(gradient, IndexedSlices):
        form = _SPARSE
    else:
        form = _DENSE
    if is_handle(link):
        return _GradientInfo(resource_of(link).dtype, resource_of(link).dims or (), form)
    return _GradientInfo(link.dtype, tuple(link.shape), form)


def _mean_over_ranks(
    gradients: list[_AnyForm], values: list[Tensor | Variable], divisor: int
) -> list[_AnyForm]:
    sources = tuple(map(_describe, values, gradients))
    operands: list[Tensor] = []
    for each in gradients:
        if isinstance(each, IndexedSlices):
            operands += each.values, each.indices
        elif each is not None:
            operands.append(each)
    forms, *outputs = AVERAGE_GRADIENTS.run(tuple(operands), (sources, divisor))
    parts = iter(outputs)
    results: list[_AnyForm] = []
    for position, source in enumerate(sources):
        mean = next(parts)
        if source.form == _DENSE:
            results.append(mean)
            continue
        form = _SPARSE if source.form == _SPARSE else int(forms._escape()[position])
        slices = IndexedSlices(mean, next(parts), source.shape)
        note_beyond_ops(
            "other ranks decide the form of a gradient that is sparse or None",
            "Make the gradients dense, with unconnected_gradients='zero' and tf.convert_to_tensor.",
        )
        by_form: dict[int, _AnyForm] = {_NONE: None, _SPARSE: slices, _DENSE: mean}
        results.append(by_form[form])
    return results


class DistributedGradientTape(Block):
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

    def _is_open(self) -> bool:
        return self._tape._is_open()

    def _close(self, error: BaseException | None) -> None:
        self._tape._close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tape, name)

    def gradient(
        self,
        target: Structure,
        sources: Structure,
        output_gradients: Structure = None,
        unconnected_gradients: UnconnectedGradients | str = UnconnectedGradients.NONE,
    ) -> Structure:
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
