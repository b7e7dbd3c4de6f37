"""`GradientTape`: records ops as they run, and differentiates them in reverse."""

from __future__ import annotations

import enum
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, Self

from eagerflow import nest
from eagerflow.array.creation import filled, zeros
from eagerflow.array.shaping import reshape
from eagerflow.autodiff import jacobians
from eagerflow.autodiff.backward import Record, Shape, backward, leading_to
from eagerflow.core.conversion import convert_to_tensor
from eagerflow.core.indexed_slices import IndexedSlices
from eagerflow.core.op import Op, keep_inputs, keep_nothing
from eagerflow.core.recording import Recorder, ThreadState, threads
from eagerflow.core.resource import is_handle
from eagerflow.core.tensor import Tensor
from eagerflow.variables.variable import Variable

_LEAVES = frozenset({Tensor, Variable})


class UnconnectedGradients(enum.Enum):
    """What `gradient` gives for a source that the target does not depend on."""

    NONE = "none"
    ZERO = "zero"


class Operation(NamedTuple):
    """One record of a tape. `inputs` and `outputs` number the tensors that link the records."""

    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    output_shapes: tuple[Shape, ...]


class GradientTape(Recorder):
    """Records the ops that this thread runs on watched tensors, inside its `with` block.

    Args:
        persistent: Allow `gradient` more than once. Otherwise it frees all that the tape kept.
        watch_accessed_variables: Watch every trainable variable that is read.
    """

    def __init__(self, persistent: bool = False, watch_accessed_variables: bool = True) -> None:
        self._persistent = persistent
        self._watches_variables = watch_accessed_variables
        self._thread: ThreadState | None = None  # set while recording
        self._was_entered = False
        self._clear()

    def _clear(self) -> None:
        self._records: list[Record] = []
        self._kept: list[tuple[Any, ...]] = []
        self._tracked: dict[int, Any] = {}
        self._watched: set[int] = set()
        self._variables: dict[int, Variable] = {}
        self._spent = False

    def __enter__(self) -> Self:
        if self._thread is not None:
            raise ValueError("This tape is recording already: a tape cannot be nested in itself.")
        if self._spent:
            self._clear()
        self._was_entered = True
        self._thread = threads.state
        self._thread.push(self)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._thread is not None:
            self._thread.remove(self)
            self._thread = None

    def record(
        self, op: Op, inputs: tuple[Tensor, ...], output: Any, attrs: tuple[Any, ...]
    ) -> None:
        """Called for every op: keeps those that have a tracked input."""
        tracked = self._tracked
        if len(inputs) == 2:
            input_ids: tuple[int, ...] = inputs[0]._id, inputs[1]._id
            if input_ids[0] not in tracked and input_ids[1] not in tracked:
                return
        elif len(inputs) == 1:
            input_ids = (inputs[0]._id,)
            if input_ids[0] not in tracked:
                return
        else:
            input_ids = tuple([x._id for x in inputs])
            if tracked.keys().isdisjoint(input_ids):
                return
        if type(output) is Tensor:
            output_id, shape = output._id, output._array.shape
            if op.derivatives and output._kind.differentiable:
                tracked[output_id] = shape
        else:
            outputs = output or ()
            output_id = tuple([y._id for y in outputs])  # type: ignore[assignment]
            shape = tuple([y._array.shape for y in outputs])
            if op.derivatives:
                tracked.update({y._id: y._array.shape for y in outputs if y._kind.differentiable})
        self._records.append((op, input_ids, output_id, shape))
        keeps = op.keeps
        if keeps is keep_nothing:
            self._kept.append(attrs)
        else:
            self._kept.append((inputs if keeps is keep_inputs else keeps(inputs, output)) + attrs)

    def variable_accessed(self, variable: Variable) -> None:
        """Called before each read of a trainable variable."""
        key = variable._handle._id
        if key not in self._variables and self._watches_variables:
            self._variables[key], self._tracked[key] = variable, ()
            self._watched.add(key)

    def watch(self, tensor: Any) -> None:
        """Follows a tensor or variable, or a nested structure of them, from now on."""
        for each in nest.flatten(tensor):
            each = each.values if isinstance(each, IndexedSlices) else each
            if isinstance(each, Variable):
                self._variables[each._handle._id], each = each, each._handle
            if not isinstance(each, Tensor):
                raise ValueError(f"A tape watches tensors and variables, not {each!r:.80}.")
            if each._kind.differentiable:
                self._tracked[each._id] = each._array.shape
                self._watched.add(each._id)
            else:
                message = f"A tensor of {each._describe()} has no gradient: watch floats."
                warnings.warn(message, stacklevel=2)

    def watched_variables(self) -> tuple[Variable, ...]:
        """The variables that this tape watches, in the order of their creation."""
        return tuple([self._variables[key] for key in sorted(self._variables)])

    def operations(self) -> list[Operation]:
        """What the tape has recorded, in order."""
        return [
            Operation(
                op.name, inputs, *((out, shape) if type(out) is tuple else ((out,), (shape,)))
            )
            for op, inputs, out, shape in self._records
        ]

    @contextmanager
    def stop_recording(self) -> Iterator[None]:
        """Pauses this tape, and no other, inside a `with` block."""
        if self._thread is None:
            raise RuntimeError("Cannot stop a tape that is not recording.")
        self.__exit__()
        try:
            yield
        finally:
            if not self._spent:
                self.__enter__()

    def _recording(self) -> AbstractContextManager[Any]:
        """Records inside a `with` block, whether or not the tape does already."""
        return self if self._thread is None else nullcontext()

    def reset(self) -> None:
        """Forgets all that was recorded and watched, and goes on recording."""
        if self._thread is None:
            raise ValueError("Only a tape that is recording can be reset.")
        self._clear()

    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        unconnected_gradients: UnconnectedGradients | str = UnconnectedGradients.NONE,
    ) -> Any:
        """The gradient of the sum of all of `target`, for each source, nested as `sources` is.

        Args:
            target: A tensor or variable, or a nested structure of them.
            sources: The same. The gradient of a source that was gathered from is `IndexedSlices`.
            output_gradients: A weight for each element of each target. None stands for ones.
            unconnected_gradients: "none" or "zero", for sources that the target does not depend on.
        """
        self._check_usable()
        unconnected = unconnected_gradients
        if type(unconnected) is not UnconnectedGradients:
            unconnected = UnconnectedGradients(unconnected)
        is_flat = type(sources) is list and _LEAVES.issuperset(map(type, sources))
        flat_sources = sources if is_flat else nest.flatten(sources)
        source_ids = [link_of(source, "source")._id for source in flat_sources]
        seeds = _seeds(target, output_gradients)

        records, kept = self._hand_over()
        found = backward(records, kept, self._tracked, self._watched, seeds, set(source_ids))

        gradients = list(map(found.get, source_ids))
        if unconnected is UnconnectedGradients.ZERO:
            gradients = [
                filled_like(source, 0) if gradient is None else gradient
                for source, gradient in zip(flat_sources, gradients, strict=True)
            ]
        return gradients if is_flat else nest.pack_sequence_as(sources, gradients)

    def jacobian(
        self,
        target: Any,
        sources: Any,
        unconnected_gradients: UnconnectedGradients | str = UnconnectedGradients.NONE,
        parallel_iterations: int | None = None,
        experimental_use_pfor: bool = True,
    ) -> Any:
        """For each source, the gradient of each element of `target`: its shape, then the source's.

        It makes a backward pass for each element, and needs little memory beyond the result.
        """
        results = self._jacobians(target, nest.flatten(sources), unconnected_gradients, False)
        return nest.pack_sequence_as(sources, results)

    def batch_jacobian(
        self,
        target: Any,
        source: Any,
        unconnected_gradients: UnconnectedGradients | str = UnconnectedGradients.NONE,
        parallel_iterations: int | None = None,
        experimental_use_pfor: bool = True,
    ) -> Any:
        """The jacobian of each `target[i]` for `source[i]`, which must be all it depends on."""
        shapes = [filled_like(each, 0).shape for each in (target, source)]
        if min(map(len, shapes)) < 2 or shapes[0][0] != shapes[1][0]:
            raise ValueError(
                f"batch_jacobian needs ranks of 2 or more and one batch size, not the shapes "
                f"{shapes[0]} and {shapes[1]}."
            )
        return self._jacobians(target, [source], unconnected_gradients, True)[0]

    def _jacobians(self, target: Any, sources: list[Any], unconnected: Any, batched: bool) -> Any:
        self._check_usable()
        wants_zeros = UnconnectedGradients(unconnected) is UnconnectedGradients.ZERO
        target_id, like = link_of(target, "target")._id, filled_like(target, 0)
        source_ids = [link_of(source, "source")._id for source in sources]
        likes = [filled_like(source, 0) for source in sources]
        shapes = jacobians.shapes_that_fit(like, likes, batched)
        records, kept = leading_to(target_id, *self._hand_over())

        def pull_back(seed: Tensor) -> list[Any]:
            seeds: Any = [(target_id, seed)] if seed._kind.differentiable else []
            found = backward(records, kept[:], self._tracked, self._watched, seeds, set(source_ids))
            return list(map(found.get, source_ids))

        rows = jacobians.stacked_rows(pull_back, like, len(sources), batched)
        return [
            reshape(found, shape)
            if found is not None
            else zeros(shape, each.dtype)
            if wants_zeros or not like._array.size
            else None
            for found, shape, each in zip(rows, shapes, likes, strict=True)
        ]

    def _check_usable(self) -> None:
        if not self._was_entered:
            raise RuntimeError("This tape has recorded nothing: use it in a `with` block first.")
        if self._spent:
            raise RuntimeError(
                "A non-persistent GradientTape gives one set of gradients. Ask for all sources in "
                "one call, or use GradientTape(persistent=True)."
            )

    def _hand_over(self) -> tuple[list[Record], list[tuple[Any, ...]]]:
        """The records and their values, for a backward pass to use up."""
        if self._persistent:  # it may still be recording, and then records that pass too
            return self._records[:], self._kept[:]
        self.__exit__()
        kept, self._kept, self._spent = self._kept, [], True
        return self._records, kept


def link_of(value: Any, role: str) -> Tensor:
    """The tensor by which a tape knows a source or a target."""
    if isinstance(value, Variable):
        return value._handle
    if isinstance(value, Tensor):
        return value
    if isinstance(value, IndexedSlices):
        return value.values
    raise TypeError(f"A {role} of a gradient must be a tensor or a variable, not {value!r:.80}.")


def filled_like(value: Any, number: int) -> Tensor:
    """Zeros or ones like a source or a target, without reading it."""
    tensor = link_of(value, "source")
    if is_handle(tensor):
        dims = value._dims() if isinstance(value, Variable) else tensor._array.read().shape
        return filled(dims, number, tensor._array.dtype, tensor._kind.device)
    return filled(tensor._array.shape, number, tensor.dtype, tensor._kind.device)


def _seeds(target: Any, output_gradients: Any) -> list[tuple[int, Any]]:
    """The id of each differentiable target, with the gradient that starts from it."""
    if type(target) is Tensor and output_gradients is None and target._kind.dtype.is_floating:
        return [
            (target._id, filled(target._array.shape, 1, target._kind.dtype, target._kind.device))
        ]
    targets = nest.flatten(target)
    given = [None] * len(targets) if output_gradients is None else nest.flatten(output_gradients)
    if len(given) != len(targets):
        raise ValueError(f"There are {len(targets)} targets, but {len(given)} output_gradients.")
    seeds = []
    for each, weight in zip(targets, given, strict=True):
        link, seed = link_of(each, "target"), filled_like(each, 1)
        if not seed._kind.differentiable:
            message = f"A target of {seed._describe()} has no gradient: it must hold floats."
            warnings.warn(message, stacklevel=3)
            continue
        if weight is not None:
            weight = convert_to_tensor(
                weight.values if isinstance(each, IndexedSlices) else weight, seed.dtype
            )
            if weight._array.shape != seed._array.shape:
                raise ValueError(
                    f"output_gradients of shape {weight.shape} do not fit a target of {seed.shape}."
                )
        seeds.append((link._id, seed if weight is None else weight))
    return seeds
