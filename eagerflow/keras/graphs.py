"""The calls that lead from a model's inputs to its outputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from eagerflow import dtypes, nest
from eagerflow.array.casting import cast
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.keras.layers.base import Layer
from eagerflow.keras.symbols import Call, KerasTensor, symbols_in
from eagerflow.nest import Structure


def _calls_between(inputs: Structure, outputs: Structure) -> tuple[list[Call], list[Call]]:
    """The calls in depth-first order from the outputs, and in an order in which they can run."""
    given = set(nest.flatten(inputs))
    met: dict[int, Call] = {}
    ordered: list[Call] = []
    stack = [(x, False) for x in reversed(nest.flatten(outputs))]
    while stack:  # not by recursion: a model may be thousands of layers deep
        symbol, is_ready = stack.pop()
        if not hasattr(symbol, "_call"):
            raise ValueError(
                f"{symbol} comes from build(), not from an Input. To use a subclassed model in "
                "another, write x = Input(shape) and Model(x, model(x))."
            )
        call = symbol._call
        needs = symbols_in(call.arguments)
        if is_ready:
            ordered.append(call)
        elif id(call) not in met and not (symbol in given and needs):
            met[id(call)] = call
            if not needs and symbol not in given:
                raise ValueError(f"The outputs depend on {call.outputs[0]}, which is no input.")
            stack.append((symbol, True))
            stack += [(x, False) for x in reversed(needs)]
    return list(met.values()), ordered


class Graph:
    """The calls of a functional model. `layers` has the furthest from the outputs first."""

    def __init__(self, inputs: Structure, outputs: Structure) -> None:
        if not all(isinstance(x, KerasTensor) for x in nest.flatten([inputs, outputs])):
            raise ValueError("A model's inputs must come from Input, and its outputs from layers.")
        self.inputs, self.outputs = inputs, outputs
        met, self._calls = _calls_between(inputs, outputs)
        # Keras orders layers by their longest distance to an output, and `get_weights` follows it.
        depths: Counter[int] = Counter()  # by the id of a call or of a layer
        for call in reversed(self._calls):
            depth = depths[id(call)] = max(depths[id(call)], depths[id(call.function)])
            if isinstance(call.function, Layer):
                depths[id(call.function)] = depth
            for x in symbols_in(call.arguments):
                depths[id(x._call)] = max(depths[id(x._call)], depth + 1)
        layers = {id(c.function): c.function for c in met if isinstance(c.function, Layer)}
        self.layers = sorted(layers.values(), key=lambda layer: -depths[id(layer)])

    def _fed(self, given: Structure) -> dict[KerasTensor, Tensor]:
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

    def run(self, given: Structure) -> Structure:
        """The outputs for these inputs."""
        values = self._fed(given)

        def value_of(x: object) -> object:
            return values[x] if isinstance(x, KerasTensor) else x

        for function, (args, kwargs), outputs in self._calls:
            if len(args) == len(outputs) == 1 and type(args[0]) is KerasTensor and not kwargs:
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


def adapted(value: TensorLike, symbol: KerasTensor) -> Tensor:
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


def _fitted(value: TensorLike, symbol: KerasTensor) -> Tensor:
    x = adapted(value, symbol)
    sizes = zip(symbol.shape[1:], x._array.shape[1:], strict=True)
    if any(wanted not in (None, size) for wanted, size in sizes):
        raise _misfit(x, symbol)
    return x


def _misfit(x: Tensor, symbol: KerasTensor) -> ValueError:
    return ValueError(f"The input {symbol.name!r} has the shape {symbol.shape}, not {x.shape}.")
