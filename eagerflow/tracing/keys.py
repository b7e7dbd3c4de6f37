"""Decides which calls can share a recording."""

from __future__ import annotations

import dataclasses
import enum
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from eagerflow import dtypes, nest
from eagerflow.core.callers import Line
from eagerflow.core.conversion import as_tensor, dtype_of
from eagerflow.core.devices import Kind
from eagerflow.core.shapes import TensorShape, TensorSpec
from eagerflow.core.sparse_form import SparseForm
from eagerflow.core.tensor import Tensor
from eagerflow.nest import Structure
from eagerflow.tensor_array import TensorArray
from eagerflow.variables.variable import Variable

CallKey: TypeAlias = tuple[object, ...]
_BY_VALUE = (type(None), bool, int, str, bytes, range, enum.Enum, dtypes.DType, TensorSpec)

# Higher layers add functions here, for any state of the thread on which a recording may depend.
contexts: list[Callable[[], Hashable]] = []


class Unrecordable(Exception):
    """Why a replay could get a call wrong, what the user can do about that, and where."""

    def __init__(self, reason: str, fix: str, line: Line | None = None) -> None:
        super().__init__(f"{reason} ({line.quoted()})" if line else reason)
        self.fix = fix


class _Identity:
    """Marks a part of a key that names an object by its type and its id."""


def _identity(value: object, objects: list[object]) -> CallKey:
    objects.append(value)
    return _Identity, type(value), id(value)


def _held_by(value: object) -> list[Hashable]:
    """Names the tensors among an object's attributes, which a recording takes for constants."""
    held: list[Hashable] = []
    for x in getattr(value, "__dict__", {}).values():
        if type(x) is Tensor:
            held.append(x._id)
        elif isinstance(x, SparseForm) and type(x._values) is Tensor:
            held += x._values._id, x._indices._id, repr(x._dense_shape)
    return held


def with_tensors(value: Structure) -> Structure:
    """The arguments with NumPy's arrays as tensors, as TensorFlow passes them."""
    if isinstance(value, np.ndarray | np.generic):
        return as_tensor(value) if value.dtype.kind not in "OSU" else value
    if type(value) is not Tensor and not isinstance(value, range) and nest.is_nested(value):
        children = nest._children(value)
        converted = list(map(with_tensors, children))
        if any(a is not b for a, b in zip(children, converted, strict=True)):
            return nest._rebuild(value, converted)
    return value


def key_of(value: Structure, tensors: list[Tensor], objects: list[object]) -> CallKey:
    """All about a value that a recording may depend on.

    Its tensors are appended to `tensors`. The key holds only while `objects` live.
    """
    if isinstance(value, Tensor) and value._kind.dtype is not dtypes.resource:
        tensors.append(value)
        return value._kind, value._array.shape
    if isinstance(value, _BY_VALUE):
        return type(value), value
    if isinstance(value, float | complex | TensorShape):
        return type(value), repr(value)  # NaN equals itself here, and -0.0 is not 0.0
    if isinstance(value, Variable):
        objects.append(value)
        return Variable, value.name, value._handle._id, dtype_of(value), value.trainable
    if isinstance(value, SparseForm):
        return (
            type(value),
            value._dense_shape,
            key_of([value.values, value.indices], tensors, objects),
        )
    if nest.is_nested(value):
        names = tuple(value) if isinstance(value, Mapping) else None
        return (
            type(value),
            names,
            *[key_of(child, tensors, objects) for child in nest._children(value)],
        )
    if inspect.ismethod(value):
        return _identity(value.__func__, objects), _identity(value.__self__, objects)
    parts: Sequence[object] = list(vars(value).values()) if isinstance(value, TensorArray) else ()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, set | frozenset):
        return type(value), frozenset([(x, type(x)) for x in value])  # since {1} == {1.0}
    hidden: list[Tensor] = []
    key = _identity(value, objects), key_of(parts, hidden, objects), *_held_by(value)
    if hidden or any(isinstance(part, np.ndarray) for part in parts):
        raise Unrecordable(
            f"an argument is a {type(value).__name__} with tensors or arrays in it",
            "Pass those in a tuple, a named tuple or a dict.",
        )
    return key


def refilled(value: Structure, take: Callable[[Tensor], Tensor]) -> Structure:
    """The value with `take(tensor)` for each tensor that `key_of` finds, in that order."""
    if isinstance(value, Tensor) and value._kind.dtype is not dtypes.resource:
        return take(value)
    if isinstance(value, SparseForm):
        return value._with_parts(take(value.values), take(value.indices))
    if nest.is_nested(value) and not isinstance(value, range):
        return nest._rebuild(value, [refilled(child, take) for child in nest._children(value)])
    return value


def tensors_in(value: Structure) -> list[Tensor]:
    """The tensors in a value, in the order of `key_of` and `refilled`."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    refilled(value, note)
    return found


def difference(old: Structure, new: Structure) -> str:
    """In words, the first thing in which two keys differ."""
    if type(old) is tuple is type(new) and len(old) == len(new) > 0:
        is_leaf = (len(new) == 2 and isinstance(new[0], Kind | type)) or new[0] in (
            Variable,
            _Identity,
        )
        if (not is_leaf and old[:1] == new[:1]) or not isinstance(new[0], Kind | type):
            return next((difference(a, b) for a, b in zip(old, new, strict=True) if a != b), "")
    return f"{described(old)} became {described(new)}"


def described(key: Structure) -> str:
    """A key, or a part of one, for a person."""
    if type(key) is not tuple or not key:
        return getattr(key, "short_name", None) or repr(key)
    if isinstance(key[0], Kind):
        place = "" if key[0].device.short_name == "CPU:0" else f" on {key[0].device.short_name}"
        return f"{key[0].dtype.name}{list(key[1])}{place}"
    if key[0] is _Identity:
        return f"the {key[1].__name__} at {key[2]:#x}"
    if key[0] is Variable:
        return f"variable {key[1]!r} number {key[2]}"
    if isinstance(key[0], type) and nest._nests(key[0], False) and key[0] is not range:
        labels = [f"{name}=" for name in sorted(key[1])] if key[1] else [""] * len(key)
        return f"({', '.join(a + described(b) for a, b in zip(labels, key[2:], strict=False))})"
    if isinstance(key[0], type) and issubclass(key[0], SparseForm):
        return f"{key[0].__name__} of shape {key[1]} with {described(key[2])}"
    if isinstance(key[0], type):
        return f"{key[1]!r:.40}" if key[0] is str else f"{key[1]!s:.40}"
    return described(key[0])
