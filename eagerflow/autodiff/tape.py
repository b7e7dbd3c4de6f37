"""`GradientTape`: records ops as they run, and differentiates them in reverse."""

from __future__ import annotations

import enum
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Self, cast

from eagerflow import errors, nest
from eagerflow.array.creation import zeros
from eagerflow.array.shaping import reshape
from eagerflow.autodiff import explanations, jacobians, pictures, vmap_boundary
from eagerflow.autodiff.backward import backward, depending_on, leading_to
from eagerflow.autodiff.journal import Journal
from eagerflow.autodiff.links import filled_like, link_of, seeds_of
from eagerflow.autodiff.recorder import TapeRecorder
from eagerflow.autodiff.records import Kept, Node, Record, output_shapes
from eagerflow.core.derivatives import Gradient
from eagerflow.core.examples import is_batched
from eagerflow.core.interpreters import (
    Interpreter,
    ThreadState,
    barrier_above,
    note_beyond_ops,
    note_change,
    threads,
)
from eagerflow.core.sparse_form import SparseForm
from eagerflow.core.tensor import Tensor, ids
from eagerflow.interrupts import Block, block
from eagerflow.kernels import Shape
from eagerflow.nest import Structure
from eagerflow.variables.variable import Variable

_PLAIN_SOURCES = frozenset({Tensor, Variable})


class UnconnectedGradients(enum.Enum):
    """What `gradient` gives for a source that the target does not depend on."""

    NONE = "none"
    ZERO = "zero"
    RAISE = "raise"


class Operation(NamedTuple):
    """One record of a tape. `inputs` and `outputs` number the tensors that link the records."""

    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    output_shapes: tuple[Shape, ...]


class GradientTape(Block):
    """Records the ops that this thread runs on watched tensors, inside its `with` block.

    Args:
        persistent: Allow `gradient` more than once. Otherwise it frees all that the tape kept.
        watch_accessed_variables: Watch every trainable variable that is read.
        debug: Also keep every other op, with its values and its line, for `explain` and `to_dot`.
        strict: `debug`, and a `ValueError` in place of a gradient of which a part was lost: on a
            path through NumPy or a variable, or at repeated values in `svd` or `eigh`.
    """

    def __init__(
        self,
        persistent: bool = False,
        watch_accessed_variables: bool = True,
        *,
        debug: bool = False,
        strict: bool = False,
    ) -> None:
        self._debug, self._strict = debug or strict, strict
        self._persistent = persistent
        self._watches_variables = watch_accessed_variables
        self._thread: ThreadState | None = None  # set while recording
        self._resumes_under: Interpreter | None = None  # set by `_resume`
        self._batcher: Interpreter | None = None  # of the `vmap` in which it last recorded
        self._clear()

    def _clear(self) -> None:
        self._recorder = TapeRecorder(self._watches_variables, Journal() if self._debug else None)

    def __enter__(self) -> Self:
        if self._thread is not None:
            raise ValueError("This tape is recording already: a tape cannot be nested in itself.")
        if self._recorder.is_spent:
            self._clear()
        self._thread, recorder = threads.state, self._recorder
        recorder.switches.append(next(ids))
        self._thread.push(recorder, self._resumes_under)
        is_alone = self._thread.stack.below is None
        self._batcher = None if is_alone else vmap_boundary.batcher_below(recorder)
        if recorder.journal is not None:
            self._thread.push(recorder.journal, self._resumes_under)
            if self._strict:
                note_beyond_ops(
                    "it has a strict tape, which checks each call",
                    "Leave out strict=True when the gradient is right.",
                )
        return self

    def _is_open(self) -> bool:
        return self._thread is not None

    def _close(self, error: BaseException | None = None) -> None:
        if self._thread is not None:
            recorder = self._recorder
            self._thread.remove(recorder)
            if recorder.journal is not None:
                self._thread.remove(recorder.journal)
            if len(recorder.switches) % 2:
                recorder.switches.append(next(ids))
            self._thread = None

    def watch(self, tensor: Structure) -> None:
        """Records the ops on a tensor or variable, or a nested structure of them, from now on."""
        for each in nest.flatten(tensor):
            each = each.values if isinstance(each, SparseForm) else each
            if isinstance(each, Variable):
                self._recorder.variables[each._handle._id], each = each, each._handle
            if not isinstance(each, Tensor):
                raise ValueError(f"A tape watches tensors and variables, not {each!r:.80}.")
            if is_batched(each):
                vmap_boundary.require_inside(self._recorder, [each], "tape")
            if each._kind.differentiable:
                self._recorder.watch(each)
            else:
                message = f"A tensor of {each._describe()} has no gradient: watch floats."
                warnings.warn(message, stacklevel=2)

    def watched_variables(self) -> tuple[Variable, ...]:
        """The variables that this tape watches, in the order of their creation."""
        variables = self._recorder.variables
        return tuple([cast(Variable, variables[key]) for key in sorted(variables)])

    def operations(self) -> list[Operation]:
        """What the tape has recorded, in order."""
        return [
            Operation(record[0].name, record[1], Node.of(record).outputs, output_shapes(record))
            for record in self._recorder.records
        ]

    @block
    def stop_recording(self) -> Iterator[None]:
        """Pauses this tape, and no other, inside a `with` block."""
        if self._thread is None:
            raise RuntimeError("Cannot stop a tape that is not recording.")
        barrier = barrier_above(self._recorder)
        self._close()
        try:
            with self._recorder.journal or nullcontext():
                yield
        finally:
            if not self._recorder.is_spent:
                self._resume(barrier)

    def _resume(self, barrier: Interpreter | None) -> None:
        """Records again. If the tape paused inside a `vmap` that began after it, it stays outside.

        `barrier` is the interpreter of that `vmap`, or of a `functional_call`.
        """
        self._resumes_under = barrier
        try:
            self.__enter__()
        finally:
            self._resumes_under = None

    def _recording(self) -> AbstractContextManager[object]:
        """Records inside a `with` block, whether or not the tape does already."""
        return self if self._thread is None else nullcontext()

    def reset(self) -> None:
        """Forgets all that was recorded and watched, and goes on recording."""
        if self._thread is None:
            raise ValueError("Only a tape that is recording can be reset.")
        barrier = barrier_above(self._recorder)
        self._close()
        self._clear()
        self._resume(barrier)

    def gradient(
        self,
        target: Structure,
        sources: Structure,
        output_gradients: Structure = None,
        unconnected_gradients: UnconnectedGradients | str = UnconnectedGradients.NONE,
    ) -> Structure:
        """The gradient of the sum of all of `target`, for each source, nested as `sources` is.

        Args:
            target: A tensor or variable, or a nested structure of them.
            sources: The same. The gradient of a source that was gathered from is `IndexedSlices`.
            output_gradients: A weight for each element of each target. None stands for ones.
            unconnected_gradients: What a source without a gradient gets: "none", "zero", or
                "raise" for a `ValueError` with the text of `explain`.
        """
        self._check_usable()
        if self._thread is not None or self._batcher is not None:
            self._check_vmap_boundary(target)
        unconnected = unconnected_gradients
        if type(unconnected) is not UnconnectedGradients:
            unconnected = UnconnectedGradients(unconnected)
        # The usual case, a plain list of variables, skips the cost of `nest`.
        is_flat = type(sources) is list and _PLAIN_SOURCES.issuperset(map(type, sources))
        flat_sources = sources if is_flat else nest.flatten(sources)
        source_ids = [
            (each._handle if type(each) is Variable else link_of(each, "source"))._id
            for each in flat_sources
        ]
        seeds = seeds_of(target, output_gradients)

        found = backward(self._recorder, *self._take_records(), seeds, set(source_ids))

        if self._strict:
            explanations.require_whole_gradients(self._recorder, target, flat_sources, True)
        gradients = list(map(found.get, source_ids))
        if unconnected is not UnconnectedGradients.NONE:
            gradients = self._without_none(gradients, target, flat_sources, unconnected)
        return gradients if is_flat else nest.pack_sequence_as(sources, gradients)

    def _without_none(
        self,
        gradients: Sequence[Gradient | None],
        target: Structure,
        sources: Sequence[object],
        how: UnconnectedGradients,
    ) -> list[Gradient | None]:
        if how is UnconnectedGradients.RAISE:
            self._require_all(gradients, target, sources)
        pairs = zip(sources, gradients, strict=True)
        return [filled_like(source, 0) if g is None else g for source, g in pairs]

    def _require_all(
        self, gradients: Sequence[Gradient | None], target: Structure, sources: Sequence[object]
    ) -> None:
        if any(gradient is None for gradient in gradients):
            raise ValueError(str(explanations.explain(self._recorder, target, sources, gradients)))

    def explain(self, target: Structure, sources: Structure) -> explanations.Explanation:
        """Says why a source gets no gradient, and what to do. Call it before or after `gradient`.

        With `debug`, it also reports what `strict` would raise.
        """
        if not self._recorder.switches:
            self._check_usable()
        return explanations.explain(self._recorder, target, sources)

    def to_dot(self, max_ops: int = 60) -> str:
        """The tape as a graph in Graphviz's language. Beyond `max_ops`, the middle is folded."""
        return pictures.to_dot(self._recorder, max_ops)

    def to_svg(self, max_ops: int = 60) -> str:
        """`to_dot`, drawn by Graphviz's program `dot`. A notebook shows a tape this way."""
        return pictures.to_svg(self.to_dot(max_ops))

    def _repr_mimebundle_(self, **options: object) -> dict[str, str]:
        try:
            return {"image/svg+xml": self.to_svg()}
        except errors.NotFoundError as missing:
            return {"text/plain": str(missing)}

    def jacobian(
        self,
        target: Structure,
        sources: Structure,
        unconnected_gradients: UnconnectedGradients | str = UnconnectedGradients.NONE,
        parallel_iterations: int | None = None,
        experimental_use_pfor: bool = True,
    ) -> Structure:
        """For each source, the gradient of every element of `target`.

        A result's shape is that of the target, followed by that of the source.

        Each backward pass finds a chunk of rows: `parallel_iterations`, or as many as fit in some
        megabytes. Without `experimental_use_pfor`, it finds one.
        """
        chunk = parallel_iterations if experimental_use_pfor else 1
        flat = nest.flatten(sources)
        results = self._jacobians(target, flat, unconnected_gradients, False, chunk)
        return nest.pack_sequence_as(sources, results)

    def batch_jacobian(
        self,
        target: Structure,
        source: Structure,
        unconnected_gradients: UnconnectedGradients | str = UnconnectedGradients.NONE,
        parallel_iterations: int | None = None,
        experimental_use_pfor: bool = True,
    ) -> Structure:
        """The jacobian of each `target[i]` with respect to `source[i]`, stacked.

        `target[i]` must not depend on any other row of `source`. The options are as in `jacobian`.
        """
        shapes = [filled_like(each, 0).shape for each in (target, source)]
        if min(map(len, shapes)) < 2 or shapes[0][0] != shapes[1][0]:
            raise ValueError(
                f"batch_jacobian needs ranks of 2 or more and one batch size, not the shapes "
                f"{shapes[0]} and {shapes[1]}."
            )
        chunk = parallel_iterations if experimental_use_pfor else 1
        return self._jacobians(target, [source], unconnected_gradients, True, chunk)[0]

    def _jacobians(
        self,
        target: Structure,
        sources: Sequence[object],
        unconnected: UnconnectedGradients | str,
        batched: bool,
        chunk: int | None,
    ) -> list[Tensor | None]:
        self._check_usable()
        self._check_vmap_boundary(target)
        if chunk is not None and chunk < 1:
            raise ValueError(f"parallel_iterations must be at least 1, not {chunk}.")
        unconnected = UnconnectedGradients(unconnected)
        wants_zeros = unconnected is UnconnectedGradients.ZERO
        target_id, like = link_of(target, "target")._id, filled_like(target, 0)
        source_ids = [link_of(source, "source")._id for source in sources]
        likes = [filled_like(source, 0) for source in sources]
        shapes = jacobians.shapes_that_fit(like, likes, batched)
        if self._strict:
            explanations.require_whole_gradients(self._recorder, target, sources, False)
        records, kept = leading_to(target_id, *self._take_records())

        def pull_back(seed: Tensor) -> list[Gradient | None]:
            seeds = [(target_id, seed)] if seed._kind.differentiable else []
            found = backward(self._recorder, records, kept[:], seeds, set(source_ids))
            return list(map(found.get, source_ids))

        tracked = self._recorder.tracked
        on_the_way = depending_on(set(source_ids), records, tracked)
        calls_user = any(op.overrides_gradient and on_the_way & {*ids} for op, ids, *_ in records)
        if self._debug or calls_user:  # these may store a gradient, so it cannot be batched
            chunk = 1
        elif chunk is None:
            sizes = [*map(tracked.__getitem__, on_the_way), *[x._array.shape for x in likes]]
            sizes += [
                (op.hidden_size(*args),)
                for (op, input_ids, *_), args in zip(records, kept, strict=True)
                if op.hidden_size is not None and not on_the_way.isdisjoint(input_ids)
            ]
            chunk = jacobians.rows_at_once([like._array.shape, *sizes])
        rows = jacobians.stacked_rows(pull_back, like, len(sources), batched, chunk)
        if unconnected is UnconnectedGradients.RAISE and like._array.size:
            self._require_all(rows, target, sources)

        def finished(found: Tensor | None, shape: Shape, source: Tensor) -> Tensor | None:
            if found is not None:
                return reshape(found, shape)
            return zeros(shape, source.dtype) if wants_zeros or not like._array.size else None

        return list(map(finished, rows, shapes, likes))

    def _check_usable(self) -> None:
        if not self._recorder.switches:
            raise RuntimeError("This tape has recorded nothing: use it in a `with` block first.")
        if self._recorder.is_spent:
            raise RuntimeError(
                "A non-persistent GradientTape gives one set of gradients. Ask for all sources in "
                "one call, or use GradientTape(persistent=True)."
            )

    def _check_vmap_boundary(self, target: Structure) -> None:
        links = [link_of(each, "target") for each in nest.flatten(target)]
        vmap_boundary.require_inside(self._recorder, links, "tape")
        if self._batcher is not None and all(x._id not in self._recorder.tracked for x in links):
            vmap_boundary.require_unfinished(self._batcher)

    def _take_records(self) -> tuple[list[Record], list[Kept]]:
        """The records and their values, for a backward pass. Unless persistent, the tape ends."""
        recorder = self._recorder
        if self._persistent:  # it may still be recording, and then records that pass too
            return recorder.records[:], recorder.kept[:]
        if threads.state.stack.members:
            note_change(recorder.switches[0])
        self._close()
        kept, recorder.kept, recorder.is_spent = recorder.kept, [], True
        return recorder.records, kept
