"""`DatasetIterator`: one pass over a pipeline."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Self

from eagerflow import errors
from eagerflow.core.interpreters import note_beyond_ops, unrecorded
from eagerflow.core.tensor import Tensor
from eagerflow.data import saving
from eagerflow.data.elements import DatasetBase, copied, map_leaves
from eagerflow.data.saving import PipelineState
from eagerflow.data.stage import Cursor, Stage
from eagerflow.data.undo import UndoLog
from eagerflow.interrupts import uninterrupted
from eagerflow.nest import Structure


def _to_numpy(leaf: Tensor | DatasetBase) -> object:
    if isinstance(leaf, DatasetBase):
        raise TypeError("as_numpy_iterator needs tensors, but these elements hold datasets.")
    return leaf.numpy()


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
                    "Ctrl-C cost this iterator values of a generator, which its zip, cache, window "
                    "or scan needs. Start a new pass with iter(dataset)."
                )
            log.turn += 1
            try:
                for element in unrecorded(self._cursor.elements, 1):
                    return map_leaves(_to_numpy, element) if self._as_numpy else copied(element)
            except KeyboardInterrupt:
                uninterrupted(log.undo)
                raise
            finally:
                log.bookmarks, log.repairs = {}, []  # not in a method, where Ctrl-C could strike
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
        """The `TensorSpec`s of an element, as `Dataset.element_spec` gives them."""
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
