"""Exchange with other array libraries. Both ways copy, so nobody can change a tensor."""

from __future__ import annotations

from typing import Any

import numpy as np

from eagerflow.core.conversion import as_tensor
from eagerflow.core.tensor import Tensor, Value

__all__ = ["from_dlpack", "to_dlpack"]


class _Capsule:
    """Lets NumPy, which takes only objects with DLPack's methods, take a bare capsule."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule


def to_dlpack(tf_tensor: Value) -> Any:
    """A DLPack capsule with a copy of the value."""
    return as_tensor(tf_tensor).__dlpack__()


def from_dlpack(dlcapsule: Any) -> Tensor:
    """A tensor with a copy of what a capsule, or an object with `__dlpack__`, holds."""
    source = dlcapsule if hasattr(dlcapsule, "__dlpack__") else _Capsule(dlcapsule)
    return as_tensor(np.from_dlpack(source))
