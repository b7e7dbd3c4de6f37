"""Element types, and the families of them that ops accept."""

from __future__ import annotations

import builtins
from typing import Any, TypeAlias

import numpy as np

from eagerflow.interrupts import imported

__all__ = [
    "DType",
    "as_dtype",
    "bfloat16",
    "bool",
    "cast",  # noqa: F822 - `eagerflow/__init__.py` adds it
    "complex",
    "complex64",
    "complex128",
    "double",
    "float16",
    "float32",
    "float64",
    "half",
    "int8",
    "int16",
    "int32",
    "int64",
    "resource",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]

_KNOWN: dict[DTypeLike, DType] = {}


class DType:
    """The type of a tensor's elements. There is one instance for each type."""

    __slots__ = (
        "_numpy",
        "is_bool",
        "is_complex",
        "is_floating",
        "is_integer",
        "is_numeric",
        "is_unsigned",
        "name",
        "size",
    )

    def __init__(self, name: str, size: int) -> None:
        self.name = name
        self.size = size
        self.is_bool = name == "bool"
        self.is_floating = "float" in name
        self.is_complex = "complex" in name
        self.is_integer = "int" in name
        self.is_unsigned = "uint" in name
        self.is_numeric = self.is_floating or self.is_complex or self.is_integer
        self._numpy: np.dtype | None = None
        _KNOWN[name] = self

    @property
    def as_numpy_dtype(self) -> type[Any]:
        """NumPy's scalar type for these elements."""
        return numpy_dtype(self).type

    @property
    def base_dtype(self) -> DType:
        """This dtype: there are no reference types."""
        return self

    @property
    def real_dtype(self) -> DType:
        """The dtype of the real part."""
        return _KNOWN[f"float{self.size * 4}"] if self.is_complex else self

    @property
    def min(self) -> Any:
        """The lowest finite value."""
        return self._limits().min

    @property
    def max(self) -> Any:
        """The highest finite value."""
        return self._limits().max

    def _limits(self) -> Any:
        if self.is_integer:
            return np.iinfo(self.as_numpy_dtype)
        if self is bfloat16:
            return imported("ml_dtypes").finfo(self.as_numpy_dtype)
        if self.is_floating:
            return np.finfo(self.as_numpy_dtype)
        raise TypeError(f"{self.name} has no lowest or highest value.")

    def is_compatible_with(self, other: DTypeLike) -> builtins.bool:
        """Whether `other` names this dtype."""
        return as_dtype(other) is self

    def __eq__(self, other: object) -> builtins.bool:
        try:
            return as_dtype(other) is self
        except TypeError:
            return False

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[object, ...]:
        return as_dtype, (self.name,)

    def __repr__(self) -> str:
        return f"tf.{self.name}"

    def __str__(self) -> str:
        return f"<dtype: '{self.name}'>"


bool = DType("bool", 1)
int8, int16, int32, int64 = (DType(f"int{8 * size}", size) for size in (1, 2, 4, 8))
uint8, uint16, uint32, uint64 = (DType(f"uint{8 * size}", size) for size in (1, 2, 4, 8))
float16, float32, float64 = (DType(f"float{8 * size}", size) for size in (2, 4, 8))
bfloat16 = DType("bfloat16", 2)
complex64, complex128 = DType("complex64", 8), DType("complex128", 16)
resource = DType("resource", 8)
half, double = float16, float64
_KNOWN.update({"half": half, "float": float32, "double": double, float: float32})

# What names a dtype: "float32", `np.float32` and `float` all do.
DTypeLike: TypeAlias = DType | str | np.dtype | type
Family = frozenset[DType]
BOOL: Family = frozenset({bool})
INDEX: Family = frozenset({int32, int64})
INTEGER: Family = INDEX | {int8, int16, uint8, uint16, uint32, uint64}
HALF: Family = frozenset({float16, bfloat16})
FLOAT: Family = HALF | {float32, float64}
COMPLEX: Family = frozenset({complex64, complex128})
INEXACT: Family = FLOAT | COMPLEX
REAL: Family = INTEGER | FLOAT
NUMERIC: Family = REAL | COMPLEX
SIGNED: Family = frozenset(dtype for dtype in NUMERIC if not dtype.is_unsigned)
ANY: Family = NUMERIC | BOOL
RESOURCE: Family = frozenset({resource})


def as_dtype(type_value: object) -> DType:
    """The `DType` for a name, a NumPy dtype or a `DType`."""
    if type(type_value) is DType:
        return type_value
    if isinstance(type_value, np.dtype | type | str):
        found = _KNOWN.get(type_value)
        if found is None and not isinstance(type_value, str):
            found = _KNOWN.get(np.dtype(type_value).name)
        if found is not None:
            _KNOWN[type_value] = found
            return found
    raise TypeError(f"{type_value!r} is not a dtype of eagerflow, which has bools and numbers.")


def numpy_dtype(dtype: DType) -> np.dtype:
    """NumPy's dtype for `dtype`. bfloat16 loads its library on first need."""
    if dtype._numpy is None:
        if dtype is bfloat16:
            dtype._numpy = np.dtype(imported("ml_dtypes").bfloat16)
        elif dtype is resource:
            raise TypeError("A resource handle has no NumPy dtype.")
        else:
            dtype._numpy = np.dtype(dtype.name)
    return dtype._numpy


def epsilon(dtype: DType) -> float:
    """The gap between 1 and the next number, for floats or the parts of complex numbers."""
    return dtype.real_dtype._limits().eps.item()
