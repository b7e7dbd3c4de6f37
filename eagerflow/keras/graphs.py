"""The calls that lead from a model's inputs to its outputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from eagerflow import dtypes, nest
from eagerflow.array.casting import cast
from eagerflow.core.tensor import Tensor
from eagerflow.keras.layers.base import Layer
from eagerflow.keras.symbols import Call, KerasTensor, symbols_in


class Graph:
    """`layers` is in Keras's order: the furthest from the outputs first."""

    def __init__(self, inputs: Any, outputs: Any) -> None:
        if not all(isinstance(x, KerasTensor) for x in nest.flatten([inputs, outputs])):
            raise ValueError("A model's inputs must come from Input, and its outputs from layers.")
        self.inputs, self.outputs = inputs, outputs
        self._calls: list[Call] = []  # each after those that it needs
        given, met = set(nest.flatten(inputs)), {}
        stack = [(x._call, False, x in given) for x in nest.flatten(outputs)[::-1]]
        while stack:  # not by recursion: a model may be thousands of layers deep
            call, is_ready, is_given = stack.pop()
            if is_ready:
                self._calls.append(call)
            elif id(call) not in met and not (is_given and symbols_in(call.arguments)):
                met[id(call)] = call
                if not (needs := symbols_in(call.arguments)) and not is_given:
                    raise ValueError(f"The outputs depend on {call.outputs[0]}, which is no input.")
                stack += [
                    (call, True, is_given),
                    *[(x._call, False, x in given) for x in needs[::-1]],
                ]
        depths: dict[int, int] = {}  # of calls and of layers
        for call in reversed(self._calls):
            depth = max(depths.get(id(call), 0), depths.get(id(call.function), 0))
            depths[id(call)] = depth
            if isinstance(call.function, Layer):
                depths[id(call.function)] = depth
            for x in symbols_in(call.arguments):
                depths[id(x._call)] = max(depths.get(id(x._call), 0), depth + 1)
        layers = {id(c.function): c.function for c in met.values() if isinstance(c.function, Layer)}
        self.layers = sorted(layers.values(), key=lambda layer: -depths[id(layer)])

    def _fed(self, given: Any) -> dict[KerasTensor, Tensor]:
        symbols = nest.flatten(self.inputs)
        if isinstance(given, Mapping):
            is_keyed = isinstance(self.inputs, Mapping)
            keys = sorted(self.inputs) if is_keyed else [x.name for x in symbols]
            if missing := [key for key in keys if key not in given]:
                raise ValueError(f"The model needs the inputs {missing} too.")
            given = [given[key] for key in keys]
        values = nest.flatten(given)
        if len(values) != len(symbols):
            raise ValueError(f"The model has {len(symbols)} inputs, but got {len(values)}.")
        return dict(zip(symbols, map(_fitted, values, symbols), strict=True))

    def run(self, given: Any) -> Any:
        """The outputs for these inputs."""
        values = self._fed(given)

        def value_of(x: Any) -> Any:
            return values[x] if isinstance(x, KerasTensor) else x

        for function, (args, kwargs), outputs in self._calls:
            if len(args) == 1 == len(outputs) and type(args[0]) is KerasTensor and not kwargs:
                result = function(values[args[0]])
            elif args or kwargs:
                args, kwargs = nest.map_structure(value_of, (args, kwargs))
                result = function(*args, **kwargs)
            else:
                continue  # an input
            for symbol, value in zip(outputs, nest.flatten(result), strict=True):
                if isinstance(symbol, KerasTensor):
                    values.setdefault(symbol, value)
        return nest.map_structure(value_of, self.outputs)


def adapted(value: Any, symbol: KerasTensor) -> Tensor:
    """A value in the dtype and rank of an `Input`: a last axis of size 1 may come or go."""
    x = cast(value, dtypes.as_dtype(symbol.dtype))
    rank = x._array.ndim
    if rank == symbol.ndim:
        return x
    if rank == symbol.ndim - 1 and symbol.shape[-1] == 1:
        return x[..., None]
    if rank == symbol.ndim + 1 and x.shape[-1] == 1:
        return x[..., 0]
    raise _misfit(x, symbol)


def _fitted(value: Any, symbol: KerasTensor) -> Tensor:
    x = adapted(value, symbol)
    sizes = zip(symbol.shape[1:], x._array.shape[1:], strict=True)
    if any(wanted not in (None, size) for wanted, size in sizes):
        raise _misfit(x, symbol)
    return x


def _misfit(x: Tensor, symbol: KerasTensor) -> ValueError:
    return ValueError(f"The input {symbol.name!r} has the shape {symbol.shape}, not {x.shape}.")
