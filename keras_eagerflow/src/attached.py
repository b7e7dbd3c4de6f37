"""Values that belong to a tensor, such as its mask. A tensor itself takes no new attributes."""

from __future__ import annotations

import weakref
from typing import Generic, TypeVar

from eagerflow.core.tensor import Tensor
from eagerflow.interrupts import entry_ref
from keras_eagerflow.src import private

_Value = TypeVar("_Value")


class AttachedValues(Generic[_Value]):
    """A table from tensors to values. An entry is dropped when its tensor is freed."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Tensor], _Value]] = {}

    def get(self, tensor: object) -> _Value | None:
        entry = self._entries.get(id(tensor))
        return None if entry is None else entry[1]

    def set(self, tensor: Tensor, value: _Value | None) -> None:
        if value is None:
            self._entries.pop(id(tensor), None)
        else:
            self._entries[id(tensor)] = entry_ref(tensor, self._entries, id(tensor)), value


_masks: AttachedValues[Tensor] = AttachedValues()
private.let_tensors_keep_masks(Tensor, property(_masks.get, _masks.set))
