"""The inputs and outputs of an exported function: their checks, their names and their axes."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

from eagerflow import dtypes, nest
from eagerflow.core.shapes import TensorSpec
from eagerflow.core.tensor import Tensor
from eagerflow.export.graphs import DTYPES
from eagerflow.keras.layers.base import Layer
from eagerflow.kernels import Shape
from eagerflow.nest import Structure

Axis: TypeAlias = tuple[int, int]  # which input, and which of its axes


def _names(structure: Structure, name: str, is_top: bool = True) -> Iterator[str]:
    """A name for each leaf, from its path of keys and positions. A top-level key has no prefix."""
    if not nest.is_nested(structure):
        yield name
        return
    keys = (
        sorted(structure) if isinstance(structure, Mapping) else getattr(structure, "_fields", ())
    )
    for position, child in enumerate(nest._children(structure)):
        part = str(keys[position] if keys else position)
        yield from _names(child, part if keys and is_top else f"{name}_{part}", is_top=False)


def output_names(result: Structure) -> list[str]:
    """A name for each tensor of a result. A None is left out."""
    pairs = zip(_names(result, "output"), nest.flatten(result), strict=True)
    return [name for name, leaf in pairs if leaf is not None]


def unique(name: str, taken: set[str]) -> str:
    """The name, with a number appended if it is taken. The chosen name is added to `taken`."""
    chosen, count = name, 0
    while not chosen or chosen in taken:
        count += 1
        chosen = f"{name}_{count}"
    taken.add(chosen)
    return chosen


def _parameters(f: Callable[..., Structure]) -> list[str]:
    with contextlib.suppress(TypeError, ValueError):  # a built-in function may have no signature
        parameters = inspect.signature(f.call if isinstance(f, Layer) else f).parameters.values()
        return [
            x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)
        ]
    return []


class Signature:
    """A function, with a structure of `TensorSpec`s for each of its positional arguments."""

    def __init__(self, f: Callable[..., Structure], input_signature: Structure) -> None:
        if not callable(f):
            raise TypeError(f"to_onnx needs a model or a function, not {f!r:.80}.")
        is_listed = isinstance(input_signature, list | tuple)
        self._f, self._arguments = f, input_signature if is_listed else [input_signature]
        self.specs: list[TensorSpec] = nest.flatten(self._arguments)
        for spec in self.specs:
            if not isinstance(spec, TensorSpec):
                raise TypeError(
                    f"input_signature must list TensorSpecs, but has a {type(spec).__name__}. "
                    "Write TensorSpec(shape, dtype) for each input."
                )
            if spec.shape.rank is None:
                raise ValueError(f"{spec} needs a rank: write None for each dynamic axis.")
            if spec.dtype is dtypes.resource or dtypes.numpy_dtype(spec.dtype) not in DTYPES:
                raise ValueError(f"An input of {spec.dtype.name} cannot be exported.")
        parameters = _parameters(f)[: len(self._arguments)]
        if isinstance(f, Layer) and "training" in parameters:
            raise ValueError(
                f"input_signature has an entry for each argument of call({', '.join(parameters)}). "
                "If the first is a list of inputs, write [[spec, other_spec]]."
            )
        self.names = self._input_names(parameters)
        self.axes: list[Axis] = [
            (position, axis)
            for position, spec in enumerate(self.specs)
            for axis, size in enumerate(spec.shape)
            if size is None
        ]

    def _input_names(self, parameters: list[str]) -> list[str]:
        given = [spec.name for spec in self.specs if spec.name]
        if len(set(given)) < len(given):
            raise ValueError(f"The names of the inputs must differ, unlike {given}.")
        roots = parameters + [f"input_{i}" for i in range(len(parameters), len(self._arguments))]
        paths = [
            path for pair in zip(self._arguments, roots, strict=True) for path in _names(*pair)
        ]
        taken = set(given)
        return [
            spec.name or unique(path, taken) for spec, path in zip(self.specs, paths, strict=True)
        ]

    def call(self, *tensors: Tensor) -> Structure:
        """Calls the function with these in the places of the specs."""
        arguments = nest.pack_sequence_as(self._arguments, tensors)
        if isinstance(self._f, Layer):
            return self._f(*arguments, training=False)
        return self._f(*arguments)

    def shapes(self, sizes: Sequence[int]) -> list[Shape]:
        """The shapes of the inputs, given a size for each dynamic axis."""
        left = iter(sizes)
        return [tuple([next(left) if n is None else n for n in spec.shape]) for spec in self.specs]

    def described(self, sizes: Sequence[int]) -> str:
        """The inputs' names and shapes at these sizes, for a message."""
        pairs = zip(self.names, self.shapes(sizes), strict=True)
        return ", ".join(f"{name}{list(shape)}" for name, shape in pairs) or "no inputs"

    def axis_name(self, axis: Axis) -> str:
        """What the file calls a dynamic axis."""
        return f"{self.names[axis[0]]}_axis_{axis[1]}"
