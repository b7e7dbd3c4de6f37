"""`Dataset` and its iterators: the arguments are checked here, and the stages do the work."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Self

import numpy as np

from eagerflow import dtypes, errors, nest
from eagerflow.core.conversion import as_int, as_tensor
from eagerflow.core.devices import CPU
from eagerflow.core.interpreters import note_beyond_ops, unrecorded
from eagerflow.core.placement import device
from eagerflow.core.shapes import TensorSpec
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.data import ordering, saving, sources, transforms
from eagerflow.data.closures import frozen
from eagerflow.data.elements import as_element, map_leaves
from eagerflow.data.saving import PipelineState
from eagerflow.data.stage import INFINITE_CARDINALITY, UNKNOWN_CARDINALITY, Cursor, Stage
from eagerflow.data.undo import UndoLog
from eagerflow.dtypes import DTypeLike
from eagerflow.interrupts import uninterrupted
from eagerflow.namespaces import SEE_ALSO
from eagerflow.nest import Structure
from eagerflow.random import streams

AUTOTUNE = -1


def _at_least(lowest: int, value: TensorLike, name: str) -> int:
    if (number := as_int(value)) < lowest:
        raise errors.InvalidArgumentError(f"{name} must be at least {lowest}, not {number}.")
    return number


def _callable(function: Callable[..., Structure], name: str) -> Callable[..., Structure]:
    if not callable(function):
        raise TypeError(f"{name} must be callable, not {function!r:.80}.")
    return function


def _on_host(tensors: Structure) -> Structure:
    with device(CPU.name):
        return map_leaves(lambda value: np.asarray(as_tensor(value)), tensors)


def _generator_argument(arg: TensorLike | str | bytes) -> object:
    if isinstance(arg, str):
        return arg.encode()
    return arg if isinstance(arg, bytes) else as_tensor(arg).numpy()


def _stage_of(dataset: object) -> Stage:
    if not isinstance(dataset, Dataset):
        raise TypeError(f"Expected a Dataset, got {dataset!r:.80}. Nest them in tuples or dicts.")
    return dataset._stage


class Dataset:
    """A sequence of elements that can be iterated many times. Each method returns a new one.

    An element is a tensor, or tuples and dicts of them. Everything runs in the thread that
    iterates, when it asks, so the arguments that tune parallelism have no effect.
    """

    def __init__(self, stage: Stage) -> None:
        if not isinstance(stage, Stage):
            raise TypeError("Make a Dataset with from_tensor_slices, from_generator or the like.")
        self._stage = stage

    @staticmethod
    def from_tensor_slices(tensors: Structure, name: str | None = None) -> Dataset:
        """The rows of a tensor, or of tuples and dicts of equally long ones. Arrays are copied."""
        return Dataset(sources.Slices(_on_host(tensors)))

    @staticmethod
    def from_tensors(tensors: Structure, name: str | None = None) -> Dataset:
        """A dataset of one element."""
        return Dataset(sources.Slices(map_leaves(lambda array: array[None], _on_host(tensors))))

    @staticmethod
    def from_generator(
        generator: Callable[..., Iterable[Structure]],
        output_types: Structure = None,
        output_shapes: Structure = None,
        args: Iterable[TensorLike | str | bytes] | None = None,
        output_signature: Structure = None,
        name: str | None = None,
    ) -> Dataset:
        """What `generator(*args)` yields, converted to the `TensorSpec`s of `output_signature`.

        `output_types` and `output_shapes` are the older way to give those. The generator gets
        `args` as NumPy values, and text as bytes.
        """
        _callable(generator, "generator")
        signature = output_signature
        if signature is None:
            if output_types is None:
                raise TypeError("from_generator needs output_signature or output_types.")
            if output_shapes is None:
                output_shapes = map_leaves(lambda _: None, output_types)
            signature = map_leaves(
                lambda dtype, shape: TensorSpec(shape, dtype), output_types, output_shapes
            )
        elif output_types is not None or output_shapes is not None:
            raise TypeError("output_signature excludes output_types and output_shapes.")
        if not all(nest.flatten(map_leaves(lambda spec: isinstance(spec, TensorSpec), signature))):
            raise TypeError(f"Expected TensorSpecs in tuples or dicts, got {signature!r:.200}.")
        values = [] if args is None else [_generator_argument(arg) for arg in args]
        return Dataset(sources.Generated(lambda: generator(*values), signature))

    @staticmethod
    def range(
        *args: TensorLike, output_type: DTypeLike = dtypes.int64, name: str | None = None
    ) -> Dataset:
        """The numbers of Python's `range(stop)` or `range(start, stop[, step])`."""
        if not 1 <= len(args) <= 3:
            raise ValueError(f"range takes one to three numbers, not {len(args)}.")
        numbers = [int(as_tensor(as_int(arg), dtypes.int64)) for arg in args]
        start, stop = (0, numbers[0]) if len(numbers) == 1 else numbers[:2]
        step = numbers[2] if len(numbers) == 3 else 1
        if not step:
            raise errors.InvalidArgumentError("The step of a range must not be 0.")
        return Dataset(sources.Range(start, stop, step, dtypes.as_dtype(output_type)))

    @staticmethod
    def zip(*args: Structure, datasets: Structure = None, name: str | None = None) -> Dataset:
        """An element of each dataset, nested as the datasets are, until the shortest ends."""
        if bool(args) == (datasets is not None):
            raise TypeError("zip takes its datasets either by position or as datasets=.")
        structure = map_leaves(_stage_of, args[0] if len(args) == 1 else args or datasets)
        if not (stages := nest.flatten(structure)) or None in stages:
            raise TypeError("zip needs one or more datasets, and nothing else.")
        return Dataset(transforms.Zip(structure))

    def map(
        self,
        map_func: Callable[..., Structure],
        num_parallel_calls: TensorLike | None = None,
        deterministic: bool | None = None,
        synchronous: bool | None = None,
        use_unbounded_threadpool: bool = False,
        name: str | None = None,
    ) -> Dataset:
        """The result of `map_func` for each element. A tuple is spread over its arguments.

        It runs eagerly, once for each element, and no tape outside it records it.
        """
        return Dataset(transforms.Map(self._stage, frozen(_callable(map_func, "map_func"))))

    def filter(self, predicate: Callable[..., Structure], name: str | None = None) -> Dataset:
        """The elements for which `predicate`, called as by `map`, is true."""
        return Dataset(transforms.Filter(self._stage, frozen(_callable(predicate, "predicate"))))

    def shuffle(
        self,
        buffer_size: TensorLike,
        seed: int | None = None,
        reshuffle_each_iteration: bool | None = True,
        name: str | None = None,
    ) -> Dataset:
        """Draws each element from the next `buffer_size`; from all, for `UNKNOWN_CARDINALITY`.

        The orders follow from `seed` and from `random.set_seed` as it is at this call.
        """
        if as_int(buffer_size) != UNKNOWN_CARDINALITY:
            size = _at_least(1, buffer_size, "buffer_size")
        elif self._stage.cardinality == INFINITE_CARDINALITY:
            raise errors.InvalidArgumentError("Cannot shuffle the whole of an infinite dataset.")
        else:
            size = sources.ENDLESS
        key = streams.key_for_shuffle(seed)
        reshuffles = reshuffle_each_iteration is None or bool(reshuffle_each_iteration)
        return Dataset(ordering.Shuffle(self._stage, size, key, reshuffles))

    def batch(
        self,
        batch_size: TensorLike,
        drop_remainder: TensorLike = False,
        num_parallel_calls: TensorLike | None = None,
        deterministic: bool | None = None,
        name: str | None = None,
    ) -> Dataset:
        """Stacks consecutive elements. The last batch may be smaller, unless it is dropped."""
        size = _at_least(1, batch_size, "batch_size")
        return Dataset(transforms.Batch(self._stage, size, bool(drop_remainder)))

    def unbatch(self, name: str | None = None) -> Dataset:
        """The rows of each element in turn."""
        return Dataset(transforms.Unbatch(self._stage))

    def repeat(self, count: TensorLike | None = None, name: str | None = None) -> Dataset:
        """`count` passes in a row, or endless ones for None or -1."""
        return Dataset(ordering.Repeat(self._stage, -1 if count is None else as_int(count)))

    def take(self, count: TensorLike, name: str | None = None) -> Dataset:
        """The first `count` elements, or all for -1."""
        limit = as_int(count)
        return Dataset(self._stage if limit < 0 else ordering.Take(self._stage, limit))

    def skip(self, count: TensorLike, name: str | None = None) -> Dataset:
        """All but the first `count` elements, or none for -1."""
        return Dataset(ordering.Skip(self._stage, as_int(count)))

    def shard(self, num_shards: TensorLike, index: TensorLike, name: str | None = None) -> Dataset:
        """The elements whose position, modulo `num_shards`, is `index`."""
        shards, index = _at_least(1, num_shards, "num_shards"), _at_least(0, index, "index")
        if index >= shards:
            raise errors.InvalidArgumentError(f"There is no shard {index} among {shards}.")
        return Dataset(ordering.Shard(self._stage, shards, index))

    def enumerate(self, start: TensorLike = 0, name: str | None = None) -> Dataset:
        """Pairs of a count from `start` and an element."""
        return Dataset.zip(Dataset.range(start, sources.ENDLESS), self)

    def concatenate(self, dataset: Dataset, name: str | None = None) -> Dataset:
        """These elements, then those of a dataset with the same structure and dtypes."""
        return Dataset(transforms.Concatenation(self._stage, _stage_of(dataset)))

    def cache(self, filename: str = "", name: str | None = None) -> Dataset:
        """Keeps the first complete pass in memory, and replays it from then on."""
        if filename:
            raise errors.UnimplementedError("A cache is kept in memory only: leave filename out.")
        return Dataset(ordering.Cache(self._stage))

    def prefetch(self, buffer_size: TensorLike, name: str | None = None) -> Dataset:
        """The same elements. Nothing is read ahead, so random draws and positions stay exact."""
        if buffer_size is not None:
            _at_least(AUTOTUNE, buffer_size, "buffer_size")
        return Dataset(self._stage)

    def reduce(
        self,
        initial_state: Structure,
        reduce_func: Callable[..., Structure],
        name: str | None = None,
    ) -> Structure:
        """The last of the states that `reduce_func(state, element)` gives, element by element."""

        def like(old: Tensor, new: TensorLike) -> Tensor:
            if (new := as_tensor(new, old.dtype)).dtype is not old.dtype:
                raise TypeError(f"The state is {old.dtype.name}, but became {new.dtype.name}.")
            return new

        state = as_element(initial_state)
        for element in self:
            result = unrecorded(reduce_func, state, element)
            is_listed = isinstance(result, list) and isinstance(state, tuple)
            state = map_leaves(like, state, tuple(result) if is_listed else result)
        return state

    def cardinality(self) -> Tensor:
        """The number of elements, or `INFINITE_CARDINALITY`, or `UNKNOWN_CARDINALITY`."""
        return as_tensor(self._stage.cardinality, dtypes.int64)

    @property
    def element_spec(self) -> Structure:
        """The `TensorSpec`s of an element. After a `map`, they come from trying the first one."""
        return self._stage.spec()

    def as_numpy_iterator(self) -> DatasetIterator:
        """An iterator whose elements hold NumPy values."""
        return DatasetIterator(self._stage, as_numpy=True)

    def __iter__(self) -> DatasetIterator:
        return DatasetIterator(self._stage)

    def __len__(self) -> int:
        if (length := self._stage.cardinality) < 0:
            reason = "infinite" if length == INFINITE_CARDINALITY else "of unknown length"
            raise TypeError(f"The dataset is {reason}.")
        return length

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> object:
        if hasattr(type(self), name):  # a property failed in the user's code: show that error
            return object.__getattribute__(self, name)
        raise AttributeError(f"eagerflow has no Dataset.{name}. {SEE_ALSO}", name=name)

    def __repr__(self) -> str:
        return f"<Dataset {self._stage}>"

    def _saved_state(self) -> PipelineState:
        """What decides the later passes: the keys and counts of shuffles, and full caches."""
        return saving.saved(self._stage)

    def _restorer(self, state: PipelineState) -> Callable[[], None]:
        """Raises `ValueError` unless `state` fits. Only calling the result changes anything."""
        return saving.restorer(state, self._stage)


class DatasetIterator:
    """One pass over a dataset. Threads may share it: each element goes to one of them."""

    def __init__(self, stage: Stage, as_numpy: bool = False) -> None:
        self._cursor, self._as_numpy = Cursor.start(stage, UndoLog()), as_numpy
        self._lock = threading.RLock()

    def __getstate__(self) -> tuple[Cursor, bool]:
        return self._cursor, self._as_numpy  # a lock cannot be copied

    def __setstate__(self, state: tuple[Cursor, bool]) -> None:
        self._cursor, self._as_numpy = state
        self._lock = threading.RLock()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Structure:
        note_beyond_ops(
            "it takes elements from a dataset",
            "Loop over the dataset outside, and pass each element in.",
        )
        with self._lock:
            log = self._cursor.log
            if log.is_broken:
                raise errors.FailedPreconditionError(
                    "Ctrl-C cost this iterator values of a generator, which its zip or cache "
                    "needs. Start a new pass with iter(dataset)."
                )
            log.turn += 1
            try:
                for element in unrecorded(self._cursor.elements, 1):
                    # This copies the dicts, which a cache may hold and the caller may change.
                    return map_leaves(Tensor.numpy if self._as_numpy else as_tensor, element)
            except KeyboardInterrupt:
                uninterrupted(log.undo)
                raise
            finally:
                log.bookmarks, log.repairs = {}, []  # no call, which Ctrl-C could prevent
        raise StopIteration

    def next(self) -> Structure:
        """The same as `next(iterator)`."""
        return self.__next__()

    def get_next(self) -> Structure:
        """The next element. Raises `OutOfRangeError` at the end."""
        for element in self:
            return element
        raise errors.OutOfRangeError("End of sequence")

    @property
    def element_spec(self) -> Structure:
        """See `Dataset.element_spec`."""
        return self._cursor.stage.spec()

    def _saved_state(self) -> PipelineState:
        """The state of the dataset, and the position in it."""
        with self._lock:
            return saving.saved(self._cursor.stage, self._cursor)

    def _restorer(self, state: PipelineState) -> Callable[[], None]:
        """Raises `ValueError` unless `state` fits. Only calling the result changes anything."""
        cursor = Cursor.start(self._cursor.stage, UndoLog())
        set_stages = saving.restorer(state, cursor.stage, cursor)

        def commit() -> None:
            with self._lock:
                set_stages()
                self._cursor = cursor

        return commit
