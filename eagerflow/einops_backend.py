"""Lets `einops` take our tensors, whichever of the two packages is imported first.

einops finds its back ends among the subclasses of one class, so ours only has to be defined.
Importing einops for that would slow every `import eagerflow`, so we wait for the user to do it.
"""

from __future__ import annotations

import importlib.machinery
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType

import numpy as np

from eagerflow.array import creation, joining, shaping, tiling
from eagerflow.core.tensor import Operand, Tensor
from eagerflow.math import contractions, reductions

_BACKENDS = "einops._backends"
_defined: list[type] = []  # keeps the class alive, since `__subclasses__` refers to it weakly


class _Methods:
    """What einops asks of a back end."""

    framework_name = "eagerflow"
    reshape = staticmethod(shaping.reshape)
    transpose = staticmethod(shaping.transpose)
    add_axis = staticmethod(shaping.expand_dims)
    tile = staticmethod(tiling.tile)
    concat = staticmethod(joining.concat)
    stack_on_zeroth_dimension = staticmethod(joining.stack)
    einsum = staticmethod(contractions.einsum)
    arange = staticmethod(creation.range)

    def is_appropriate_type(self, tensor: object) -> bool:
        return isinstance(tensor, Operand)

    def to_numpy(self, x: Operand) -> np.ndarray:
        return x.numpy()

    def shape(self, x: Operand) -> tuple[int, ...]:
        return tuple(x.shape)

    def is_float_type(self, x: Operand) -> bool:
        return x.dtype.is_floating or x.dtype.is_complex

    def reduce(self, x: Operand, operation: str, axes: Sequence[int]) -> Tensor:
        return getattr(reductions, f"reduce_{operation}")(x, axes)


def _define(backends: ModuleType) -> None:
    _defined.append(type("EagerflowBackend", (_Methods, backends.AbstractBackend), {}))


class _ThenDefine(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _define(module)


class _Finder:
    """Finds einops's module of back ends as Python would, and no other."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == _BACKENDS else None
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _ThenDefine(name, spec.loader.path)
        return spec


if _BACKENDS in sys.modules:
    _define(sys.modules[_BACKENDS])
else:
    sys.meta_path.insert(0, _Finder())
