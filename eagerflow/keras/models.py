"""`Model` and `Sequential`: layers that can describe, save and load themselves."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NoReturn, Unpack

import numpy as np

from eagerflow import errors, nest
from eagerflow.core.shapes import TensorSpec
from eagerflow.core.tensor import Tensor
from eagerflow.data import Dataset
from eagerflow.dtypes import DTypeLike
from eagerflow.keras import symbols
from eagerflow.keras.graphs import Graph, adapted
from eagerflow.keras.layers import Embedding, Input, InputLayer, Layer
from eagerflow.keras.layers.base import UnnamedOptions, any_signature, replaceable
from eagerflow.keras.layers.context import Training
from eagerflow.keras.layers.weights import OwnList
from eagerflow.keras.overview import overview
from eagerflow.keras.symbols import KerasTensor
from eagerflow.namespaces import REAL_KERAS, TO_ONNX
from eagerflow.nest import Structure
from eagerflow.train.atomic import PathLike
from eagerflow.train.checkpoint import load_weights, save_object
from eagerflow.variables import new_state
from eagerflow.variables.module import snake_case, variables_in

__all__ = ["Model", "Sequential"]


def _tupled(x: Structure) -> Structure:
    """A list of arrays as a tuple, because a dataset would stack a list into one tensor."""
    return tuple(x) if isinstance(x, list) and all(hasattr(each, "shape") for each in x) else x


def _single_input(inputs: Structure, name: str | None) -> Structure:
    """A model's one input may come in a list, or in a dictionary under its name."""
    if type(inputs) is Tensor:
        return inputs
    if isinstance(inputs, Mapping):
        if name not in inputs:
            raise ValueError(f"The model needs the input {name!r}, not {list(inputs)}.")
        return _single_input(inputs[name], name)
    if isinstance(inputs, list | tuple) and len(inputs) == 1:
        inner = _single_input(inputs[0], name)
        return inner if hasattr(inner, "shape") else inputs
    return inputs


class Model(Layer):
    """Subclass it and define `call`, or give it the `inputs` and `outputs` of layers on `Input`."""

    def __init__(
        self,
        inputs: Structure = None,
        outputs: Structure = None,
        name: str | None = None,
        **kwargs: Unpack[UnnamedOptions],
    ) -> None:
        super().__init__(name=name, **kwargs)
        if isinstance(outputs, list | tuple) and len(outputs) == 1:
            outputs = outputs[0]
        if isinstance(inputs, list | tuple) and len(inputs) == 1:
            inputs = inputs[0]
        self._graph = None if inputs is None and outputs is None else Graph(inputs, outputs)
        if self._graph is not None:
            self._holders["layers"] = OwnList(self._graph.layers)
            self._symbols, self.built, self.autocast = (inputs, outputs), True, False
            if not self.trainable:
                self.trainable = False

    def _saved_children(self) -> Mapping[str, object]:
        """Layers are numbered by class, so adding one without weights renames no other."""
        counts: Counter[str] = Counter()
        named = {}
        for layer in self._holders.get("layers", ()):
            kind = snake_case(type(layer).__name__)
            named[f"{kind}.{counts[kind]}"] = layer
            counts[kind] += 1
        return {**super()._saved_children(), "layers": named}

    @any_signature
    def call(self, inputs: Structure, training: Training = None) -> Structure:
        """Runs the layers that lead from `inputs` to `outputs`."""
        return super().call() if self._graph is None else self._graph.run(inputs)

    @any_signature
    def build(self, input_shape: Structure) -> None:
        """Builds the layers, by shape inference for inputs of this shape."""
        if not self._is_being_built:  # otherwise it is about to run anyway
            self.built = True
            try:
                self(symbols.symbols_for(input_shape, self._dtype_for_symbols()))
            except BaseException:
                self.built = False
                raise

    @replaceable
    def inputs(self) -> list[KerasTensor]:
        """The symbols of the model's inputs, as a flat list."""
        return nest.flatten(self.input)

    @replaceable
    def outputs(self) -> list[KerasTensor]:
        """The symbols of the model's outputs, as a flat list."""
        return nest.flatten(self.output)

    @property
    def layers(self) -> list[Layer]:
        """The layers right below this one."""
        by_id = {id(each): each for each in self._parts()[1] if isinstance(each, Layer)}
        return list(by_id.values())

    def get_layer(self, name: str | None = None, index: int | None = None) -> Layer:
        """One of `layers`, by its name or by its position."""
        layers = self.layers
        if (name is None) == (index is None):
            raise ValueError("get_layer takes either a name or an index.")
        for position, layer in enumerate(layers):
            if layer.name == name or index in (position, position - len(layers)):
                return layer
        raise ValueError(f"There is no layer {name or index!r} in {[x.name for x in layers]}.")

    def summary(
        self,
        line_length: int | None = None,
        *,
        print_fn: Callable[[str], object] | None = None,
        expand_nested: bool = False,
        show_trainable: bool = False,
    ) -> None:
        """Prints each layer with the shape of its output and its number of parameters."""
        self._build_if_input_is_declared()
        table = overview(self, self.layers, line_length or 0, expand_nested, show_trainable)
        (print_fn or print)(table)

    def predict(
        self, x: Structure, batch_size: int | None = None, verbose: int | str = "auto"
    ) -> Structure:
        """The outputs as NumPy arrays, for arrays of inputs or a dataset. It prints nothing."""
        if not isinstance(x, Dataset):
            x = Dataset.from_tensor_slices((_tupled(x),)).batch(batch_size or 32)
        parts = [self.predict_on_batch(each[0] if type(each) is tuple else each) for each in x]
        if not parts:
            raise ValueError("predict got no data.")
        return nest.map_structure(lambda *each: np.concatenate(each), *parts)

    def predict_on_batch(self, x: Structure) -> Structure:
        """The outputs as NumPy arrays, for one batch."""
        return nest.map_structure(np.array, self(x, training=False))

    def reset_states(self) -> None:
        """Resets every stateful recurrent layer, as in Keras 2."""
        for layer in self._layers_below():
            if getattr(layer, "stateful", False):
                layer.reset_state()  # type: ignore[attr-defined]

    def save_weights(self, filepath: PathLike, overwrite: bool = True) -> None:
        """Writes a checkpoint of this model to exactly this path, whatever its suffix."""
        if not overwrite and os.path.exists(filepath):
            raise FileExistsError(f"{filepath} exists, and overwrite is False.")
        save_object(self, Path(filepath), weights_only=True)

    def load_weights(self, filepath: PathLike, skip_mismatch: bool = False) -> None:
        """Loads a file of `save_weights`. A layer that is not built gets its weights when it is.

        If a weight has no counterpart or another shape, it raises and changes nothing; with
        `skip_mismatch`, it warns and loads the rest.
        """
        load_weights(self, filepath, skip_mismatch, optional="seed_generator/")

    def _left_out(self, *args: object, **kwargs: object) -> NoReturn:
        """Left out: write the loop with a tape."""
        raise errors.UnimplementedError(
            "This Model has no compile, fit, evaluate or save. Write the training loop with a "
            "GradientTape, as eagerflow's README shows, and use save_weights, or "
            f"tf.export.to_onnx for another runtime. {REAL_KERAS}"
        )

    compile = fit = evaluate = train_on_batch = save = _left_out

    def export(self, *args: object, **kwargs: object) -> NoReturn:
        """Left out: use `tf.export.to_onnx`."""
        raise errors.UnimplementedError(f"eagerflow has no Model.export. {TO_ONNX}")


class Sequential(Model):
    """Layers, each of which takes the result of the one before."""

    _given_input: KerasTensor | None = None
    _adapts_input = True
    _first_input: TensorSpec | None = None

    def __init__(
        self,
        layers: Iterable[Layer | KerasTensor] | None = None,
        trainable: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name, autocast=False)
        self._holders["layers"] = OwnList()
        for layer in layers or ():
            self.add(layer)
        if not trainable:
            self.trainable = False

    def add(self, layer: Layer | KerasTensor, rebuild: bool = True) -> None:
        """Appends a layer. After an `Input`, or a layer with `input_shape`, it is built at once."""
        layers = self._holders["layers"]
        layer = layer.output if isinstance(layer, InputLayer) else layer
        if isinstance(layer, KerasTensor) and not layers and self._symbols is None:
            self._symbols, self._given_input, self.built = (layer, layer), layer, True
            return
        if not isinstance(layer, Layer):
            raise ValueError(
                f"Sequential takes layers, after at most one Input, not {layer!r:.80}."
            )
        if not layers and self._symbols is None:
            if layer._declared_input is not None:
                self.add(Input(layer._declared_input, dtype=layer._dtype_for_symbols()))
            elif isinstance(layer, Embedding) and layer.input_length is not None:
                self.add(Input((layer.input_length,), dtype=layer._dtype_for_symbols()))
                self._adapts_input = False  # it only builds the model, as Keras 3 ignores it
        if self._symbols is not None:
            self._symbols = self.input, layer(self.output)
        layers.append(layer)
        self._note_a_change()
        new_state.announce(variables_in(layer))

    def pop(self, rebuild: bool = True) -> Layer:
        """Removes the last layer, and returns it."""
        layer = self._holders["layers"].pop()
        self._note_a_change()
        if self._symbols is not None:
            self._symbols = self.input, self.output._call.arguments[0][0]
        return layer

    def _dtype_for_symbols(self) -> DTypeLike:
        layers = self._holders["layers"]
        return layers[0]._dtype_for_symbols() if layers else super()._dtype_for_symbols()

    def _build_if_input_is_declared(self) -> None:
        """If the first layer is a model that knows its input, so does this one.

        Unlike `add`, it waits until it is asked, so weights are drawn in the order of their use.
        """
        layers = self._holders["layers"]
        if self.built or not layers or not isinstance(first := layers[0], Model):
            return
        first._build_if_input_is_declared()
        if first._symbols is not None and isinstance(start := first.input, KerasTensor):
            self(KerasTensor(start.shape, start.dtype))

    def _ends(self) -> tuple[Structure, Structure]:
        self._build_if_input_is_declared()
        if self._symbols is None and (spec := self._first_input) is not None:
            self(KerasTensor(spec.shape, spec.dtype))
        return super()._ends()

    def _call_on_symbols(
        self, args: tuple[Structure, ...], kwargs: dict[str, Structure]
    ) -> Structure:
        if self._symbols is None and args:  # so that each layer has an `output` of its own
            start = nest.map_structure(lambda x: Input(batch_shape=x.shape, dtype=x.dtype), args[0])
            self._symbols, self.built = (start, self.call(start)), True
        return super()._call_on_symbols(args, kwargs)

    def call(self, inputs: Structure, training: Training = None) -> Structure:
        """Runs the layers in order."""
        if self._given_input is not None and not isinstance(inputs, KerasTensor):
            inputs = _single_input(inputs, self._given_input.name)
            if self._adapts_input:
                inputs = adapted(inputs, self._given_input)
        elif self._first_input is None and type(inputs) is Tensor:
            self._first_input = TensorSpec((None, *inputs.shape[1:]), inputs.dtype)
        for layer in self._holders["layers"]:
            inputs = layer(inputs)
        return inputs
