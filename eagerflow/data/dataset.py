"""`Dataset`: the arguments are checked here, and the stages do the work."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from eagerflow import dtypes, errors, nest
from eagerflow.core.conversion import as_int, as_tensor
from eagerflow.core.devices import CPU
from eagerflow.core.interpreters import unrecorded
from eagerflow.core.placement import device
from eagerflow.core.shapes import TensorSpec
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.data import grouping, interleaving, ordering, padding, saving, sources, transforms
from eagerflow.data.closures import frozen
from eagerflow.data.elements import DatasetBase, as_element, map_leaves, next_state
from eagerflow.data.iterator import DatasetIterator
from eagerflow.data.saving import PipelineState
from eagerflow.data.stage import INFINITE_CARDINALITY, UNKNOWN_CARDINALITY, Stage
from eagerflow.dtypes import DTypeLike
from eagerflow.namespaces import SEE_ALSO
from eagerflow.nest import Structure

AUTOTUNE = -1
_WHOLE_BLOCK = 2**40  # for an interleave with a cycle of one, where any length gives the same order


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


class Dataset(DatasetBase):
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

    def flat_map(self, map_func: Callable[..., Dataset], name: str | None = None) -> Dataset:
        """The elements of each dataset that `map_func`, called as by `map`, returns."""
        return self.interleave(map_func, 1, _WHOLE_BLOCK)

    def interleave(
        self,
        map_func: Callable[..., Dataset],
        cycle_length: TensorLike | None = None,
        block_length: TensorLike | None = None,
        num_parallel_calls: TensorLike | None = None,
        deterministic: bool | None = None,
        name: str | None = None,
    ) -> Dataset:
        """As `flat_map`, but takes `block_length` elements from each of `cycle_length` in turn.

        By default the block is 1, and the cycle depends on the number of cores, as in TensorFlow.
        """

        def tunable(value: TensorLike | None, name: str) -> int:
            if value is None or as_int(value) == AUTOTUNE:
                return AUTOTUNE
            return _at_least(1, value, name)

        function = frozen(_callable(map_func, "map_func"))
        given = cycle = tunable(cycle_length, "cycle_length")
        calls = tunable(num_parallel_calls, "num_parallel_calls")
        block = 1 if block_length is None else _at_least(1, block_length, "block_length")
        if cycle == AUTOTUNE:
            cycle = interleaving.default_cycle_length(None if num_parallel_calls is None else calls)
        elif calls > cycle:
            raise errors.InvalidArgumentError(
                f"num_parallel_calls is {calls}, which is more than the cycle_length of {cycle}."
            )
        return Dataset(interleaving.Interleave(self._stage, function, cycle, block, given))

    def scan(
        self, initial_state: Structure, scan_func: Callable[..., Structure], name: str | None = None
    ) -> Dataset:
        """A `map` with a state: `scan_func(state, element)` gives the next state and a result."""
        function = frozen(_callable(scan_func, "scan_func"))
        return Dataset(transforms.Scan(self._stage, as_element(initial_state), function))

    def take_while(self, predicate: Callable[..., Structure], name: str | None = None) -> Dataset:
        """The elements before the first for which `predicate`, called as by `map`, is false."""
        return Dataset(transforms.TakeWhile(self._stage, frozen(_callable(predicate, "predicate"))))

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
        key = interleaving.new_key(seed)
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

    def padded_batch(
        self,
        batch_size: TensorLike,
        padded_shapes: Structure = None,
        padding_values: Structure = None,
        drop_remainder: TensorLike = False,
        name: str | None = None,
    ) -> Dataset:
        """As `batch`, but each tensor is first padded at the end of each axis.

        `padded_shapes` has a shape for each tensor, with None or -1 for the largest size in the
        batch, which is the default. `padding_values` has a scalar for each, or one for all.
        """
        size = _at_least(1, batch_size, "batch_size")
        rules = padding.Padding(self._stage, padded_shapes, padding_values)
        return Dataset(padding.PaddedBatch(rules, size, bool(drop_remainder)))

    def bucket_by_sequence_length(
        self,
        element_length_func: Callable[..., TensorLike],
        bucket_boundaries: Sequence[int],
        bucket_batch_sizes: Sequence[int],
        padded_shapes: Structure = None,
        padding_values: Structure = None,
        pad_to_bucket_boundary: bool = False,
        no_padding: bool = False,
        drop_remainder: bool = False,
        name: str | None = None,
    ) -> Dataset:
        """Padded batches of elements with similar lengths.

        Bucket `i` takes the lengths from boundary `i - 1` to just below boundary `i`, and is
        yielded when it has its batch size. `pad_to_bucket_boundary` pads to the longest length
        that it takes, and not to the longest that it has.
        """
        if len(bucket_batch_sizes) != len(bucket_boundaries) + 1:
            raise ValueError(
                f"{len(bucket_boundaries)} boundaries make {len(bucket_boundaries) + 1} buckets, "
                f"but there are {len(bucket_batch_sizes)} batch sizes."
            )
        transforms.require_tensors(self._stage, "bucket_by_sequence_length")
        stage = padding.Buckets(
            self._stage,
            frozen(_callable(element_length_func, "element_length_func")),
            list(map(as_int, bucket_boundaries)),
            [_at_least(1, size, "A batch size") for size in bucket_batch_sizes],
            None if no_padding else padding.Padding(self._stage, padded_shapes, padding_values),
            bool(pad_to_bucket_boundary) and not no_padding,
            bool(drop_remainder),
        )
        return Dataset(stage)

    def window(
        self,
        size: TensorLike,
        shift: TensorLike | None = None,
        stride: TensorLike = 1,
        drop_remainder: TensorLike = False,
        name: str | None = None,
    ) -> Dataset:
        """Datasets of `size` elements that are `stride` apart. One starts every `shift` elements.

        By default `shift` is `size`. Tuples and dicts of tensors give tuples and dicts of datasets.
        """
        size, stride = _at_least(1, size, "size"), _at_least(1, stride, "stride")
        shift = size if shift is None else _at_least(1, shift, "shift")
        return Dataset(grouping.Window(self._stage, size, shift, stride, bool(drop_remainder)))

    def group_by_window(
        self,
        key_func: Callable[..., TensorLike],
        reduce_func: Callable[[Tensor, Dataset], Dataset],
        window_size: TensorLike | None = None,
        window_size_func: Callable[[Tensor], TensorLike] | None = None,
        name: str | None = None,
    ) -> Dataset:
        """The elements of `reduce_func(key, group)`, for groups of elements with one integer key.

        A group is complete with `window_size` elements, or with `window_size_func(key)`.
        """
        if window_size is not None and window_size_func is None:
            size = _at_least(1, window_size, "window_size")
            size_for: Callable[[Tensor], TensorLike] = lambda key: size  # noqa: E731
        elif window_size is None and window_size_func is not None:
            size_for = frozen(_callable(window_size_func, "window_size_func"))
        else:
            raise ValueError("group_by_window takes either window_size or window_size_func.")
        groups = grouping.Groups(self._stage, frozen(_callable(key_func, "key_func")), size_for)
        return Dataset(groups).flat_map(_callable(reduce_func, "reduce_func"))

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
        state = as_element(initial_state)
        for element in self:
            state = next_state(state, unrecorded(reduce_func, state, element))
        return state

    def get_single_element(self, name: str | None = None) -> Structure:
        """The only element. Raises `InvalidArgumentError` if there are none, or several."""
        if len(elements := list(self.take(2))) != 1:
            found = "more than one element" if elements else "no element"
            raise errors.InvalidArgumentError(f"get_single_element: the dataset has {found}.")
        return elements[0]

    def cardinality(self) -> Tensor:
        """The number of elements, or `INFINITE_CARDINALITY`, or `UNKNOWN_CARDINALITY`."""
        return as_tensor(self._stage.cardinality, dtypes.int64)

    @property
    def element_spec(self) -> Structure:
        """The `TensorSpec`s of an element. After a `map`, they come from trying the first one."""
        return self._stage.spec()

    def as_numpy_iterator(self) -> DatasetIterator:
        """An iterator whose elements hold NumPy values."""
        transforms.require_tensors(self._stage, "as_numpy_iterator")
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
