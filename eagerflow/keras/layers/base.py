"""`Layer`: a module that makes its weights when it first sees an input."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypedDict

import numpy as np

from eagerflow import dtypes, nest
from eagerflow.array.casting import cast
from eagerflow.core.conversion import as_tensor
from eagerflow.core.indexed_slices import IndexedSlices
from eagerflow.core.interpreters import note_change, unbatched
from eagerflow.core.op import Op
from eagerflow.core.tensor import Convertible, Tensor, TensorLike
from eagerflow.data import Dataset
from eagerflow.dtypes import DTypeLike
from eagerflow.interrupts import block
from eagerflow.keras import backend, regularizers, symbols
from eagerflow.keras.layers.context import contexts, pass_on_training
from eagerflow.keras.layers.weights import WeightHolder, clock
from eagerflow.keras.mixed_precision import PolicyLike, as_policy
from eagerflow.keras.regularizers import RegularizerLike
from eagerflow.keras.symbols import InputShape
from eagerflow.nest import Structure
from eagerflow.tracing.tracer import is_tracing
from eagerflow.variables import new_state
from eagerflow.variables.module import building, snake_case
from eagerflow.variables.substitution import Substitution
from eagerflow.variables.variable import Variable


def _mark_stale(reference: weakref.ref[Layer]) -> None:
    if (layer := reference()) is not None:
        layer._traced_at = next(clock)


# A replay of a `function` runs no Python, so it does not renew a layer's `losses`. This op runs in
# each replay and notes that, so that `losses` can raise instead of returning old tensors.
MARK_LOSSES_STALE: Op[None, weakref.ref[Layer]] = Op(
    "MarkLossesStale", _mark_stale, (), attrs=("layer",)
)


def any_signature(method: Callable[..., object]) -> Callable[..., Any]:
    """Tells a type checker that a subclass may override the method with other parameters."""
    return method


class replaceable:
    """A property, until a subclass sets an attribute of that name for its own use."""

    def __init__(self, getter: Callable[..., object]) -> None:
        self._getter, self.__doc__ = getter, getter.__doc__

    def __get__(self, layer: Layer | None, owner: type | None = None) -> Structure:
        return self if layer is None else self._getter(layer)


class UnnamedOptions(TypedDict, total=False):
    """`LayerOptions`, for a layer that takes its name by position."""

    activity_regularizer: RegularizerLike
    trainable: bool
    dtype: PolicyLike
    autocast: bool
    input_shape: InputShape | None


class LayerOptions(UnnamedOptions, total=False):
    """The keyword arguments that every layer takes."""

    name: str | None


class Layer(WeightHolder):
    """A subclass defines `call(inputs)`, and makes its weights in `build(input_shape)`.

    Calling a layer builds it once, casts float inputs to its `compute_dtype`, and passes `training`
    on to the layers that it calls.
    """

    # These let a layer that skipped `__init__` get as far as the error that says so.
    autocast, built, _compute_dtype = False, False, dtypes.float32
    _losses: list[Tensor]
    _is_being_built = False
    # These two are readings of `clock`.
    _called_in = 0  # the start of the outermost layer call in which this layer last ran
    _traced_at = 0  # the last run of a `function` in which this layer adds a loss

    def __init__(
        self,
        *,
        activity_regularizer: RegularizerLike = None,
        trainable: bool = True,
        dtype: PolicyLike = None,
        autocast: bool = True,
        name: str | None = None,
        input_shape: InputShape | None = None,
        input_dim: int | None = None,
    ) -> None:
        self._name = name or backend.unique_name(snake_case(type(self).__name__))
        self._scope = f"{self._name}/"
        self.activity_regularizer = regularizers.get(activity_regularizer)
        self.dtype_policy, self.autocast = as_policy(dtype), autocast
        self._compute_dtype = dtypes.as_dtype(self.dtype_policy.compute_dtype)
        self._trainable, self.built = trainable, False
        self._declared_input = input_shape if input_dim is None else (input_dim,)
        # The first argument and the result of its first call on symbols.
        self._symbols: tuple[Structure, Structure] | None = None
        self._output_shapes: Structure = None

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if (build := vars(cls).get("build")) is not None:

            def build_and_announce(self: Layer, *args: object, **kwargs: object) -> None:
                with building(self), self._undone_on_failure():
                    build(self, *args, **kwargs)
                    self.built = True

            @functools.wraps(build)
            def wrapped_build(self: Layer, *args: object, **kwargs: object) -> None:
                new_state.unbroken(build_and_announce, self, *args, **kwargs)

            cls.build = wrapped_build  # type: ignore[method-assign]

    @any_signature
    def build(self, input_shape: Structure) -> None:
        """Makes the weights. It runs once, before the first `call`."""

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """The layer's computation."""
        raise NotImplementedError(f"{type(self).__name__} must define call(inputs).")

    def _build_for(self, args: tuple[Structure, ...], kwargs: dict[str, Structure]) -> None:
        if "_name" not in vars(self):
            raise RuntimeError(f"{type(self).__name__}.__init__ must call super().__init__().")
        wanted = list(inspect.signature(self.build).parameters)
        given = inspect.signature(self.call).bind_partial(*args, **kwargs).arguments
        if len(wanted) == 1:
            values = [args[0] if args else next(iter(given.values()), None)]
        else:  # each parameter names an argument of `call`, as `query_shape` does
            values = [given.get(name.removesuffix("_shape")) for name in wanted]
        try:
            self._is_being_built = True
            unbatched(self.build, *map(symbols.shapes_of, values))
        finally:
            self._is_being_built = False
        self.built = True

    def _converted(self, x: Structure) -> Structure:
        """Arrays become tensors, and with `autocast`, floats get the compute dtype."""
        dtype = self._compute_dtype
        if isinstance(x, np.ndarray | np.generic):
            is_cast = x.dtype.kind == "f" and self.autocast and dtype.is_floating
            return as_tensor(x, dtype if is_cast else None)
        if isinstance(x, (Tensor, Variable, IndexedSlices)):
            is_cast = x.dtype.is_floating and self.autocast and dtype.is_floating
            return cast(x, dtype) if is_cast else x
        if isinstance(x, Dataset):
            raise TypeError(f"{type(self).__name__} takes a batch, not a dataset: loop over that.")
        return nest.map_structure(self._converted, x) if nest.is_nested(x) else x

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else None
        is_ready = type(first) is Tensor and first._kind.dtype is self._compute_dtype
        has_other_keywords = len(kwargs) > (1 if "training" in kwargs else 0)
        if not is_ready or len(args) > 1 or has_other_keywords:
            if symbols.symbols_in((args, kwargs)):
                return self._call_on_symbols(args, kwargs)
            args, kwargs = self._converted((args, kwargs))
        context = contexts.current
        outer = context.number, context.training, context.dtype
        training = context.training
        if kwargs or len(args) > 1 or training is not None:
            training = pass_on_training(type(self).call, training, args, kwargs)
        try:
            context.number = number = context.number or next(clock)
            if self._called_in != number:
                if self._losses:
                    note_change()
                self.__dict__["_called_in"] = number  # `__setattr__` would be slower
                self._losses.clear()
            if not self.built:
                note_change()
                context.dtype = None
                new_state.unbroken(self._build_for, args, kwargs)
            context.training, context.dtype = training, self._compute_dtype
            result = self.call(*args, **kwargs)
        finally:
            context.number, context.training, context.dtype = outer
        if self.activity_regularizer is not None:
            self.add_loss([self.activity_regularizer(y) / len(y) for y in nest.flatten(result)])
        if self._output_shapes is None:
            self._output_shapes = symbols.shapes_of(result)
        return result

    def stateless_call(
        self,
        trainable_variables: Sequence[TensorLike],
        non_trainable_variables: Sequence[TensorLike],
        *args: Structure,
        return_losses: bool = False,
        **kwargs: Structure,
    ) -> tuple[Structure, ...]:
        """Calls it with these values in its variables' places, and changes no variable.

        It returns the outputs, the new values of the variables that are not trainable, and with
        `return_losses`, what `losses` would hold.
        """
        if not self.built:
            raise ValueError(f"stateless_call needs {self.name!r} to be built: call it once first.")
        trainable, others = self.trainable_variables, self.non_trainable_variables
        counts = len(trainable_variables), len(non_trainable_variables)
        if counts != (len(trainable), len(others)):
            raise ValueError(
                f"{self.name!r} has {len(trainable)} trainable variables and {len(others)} others, "
                f"but got {counts[0]} and {counts[1]} values."
            )
        values = [*trainable_variables, *non_trainable_variables]
        with Substitution([*trainable, *others], values) as substitution, self._losses_aside():
            outputs = self(*args, **kwargs)
            losses = [self.losses] if return_losses else []
        return outputs, substitution.values_of(others), *losses

    @block
    def _losses_aside(self) -> Iterator[None]:
        """The block starts without added losses. Afterwards the layers have those from before."""
        before = [(x, x._losses, x._called_in, x._traced_at) for x in self._layers_below()]
        try:
            for layer, *_ in before:
                vars(layer)["_losses"] = []
            yield
        finally:
            for layer, losses, called_in, traced_at in before:
                vars(layer).update(_losses=losses, _called_in=called_in, _traced_at=traced_at)

    def _call_on_symbols(
        self, args: tuple[Structure, ...], kwargs: dict[str, Structure]
    ) -> Structure:
        if not self.built:
            new_state.unbroken(self._build_for, args, kwargs)
        declared, fallback = self._declared_shape(), None
        if declared is not None:

            def fallback() -> Structure:
                shapes = declared(symbols.shape_tuples(args[0]))
                return symbols.symbols_for(shapes, self.compute_dtype)

        result = symbols.call_on_symbols(self, (args, kwargs), fallback)
        for layer in self._layers_below():
            layer._losses.clear()
        if self._symbols is None:
            self._symbols = args[0] if args else None, result
            self._output_shapes = symbols.shapes_of(result)
        return result

    def _layers_below(self) -> list[Layer]:
        return [module for module, _ in self._tree({}) if isinstance(module, Layer)]

    def _dtype_for_symbols(self) -> DTypeLike:
        """The dtype of an input of which only the shape was declared."""
        return self.dtype

    def _ends(self) -> tuple[Structure, Structure]:
        if self._symbols is None:
            raise ValueError(f"The layer {self.name!r} has not been called on an Input.")
        return self._symbols

    @property
    def input(self) -> Structure:
        """The symbols that it first got in a model made from `Input`."""
        return self._ends()[0]

    @property
    def output(self) -> Structure:
        """The symbols that it first returned in a model made from `Input`."""
        return self._ends()[1]

    @replaceable
    def input_shape(self) -> Structure:
        """The shape of `input`, with None for the batch."""
        return symbols.shape_tuples(self.input)

    @replaceable
    def output_shape(self) -> Structure:
        """The shape of `output`."""
        return symbols.shape_tuples(self.output)

    def compute_output_shape(self, input_shape: Structure) -> Structure:
        """The shape of the result, by a run on made-up values. Define it where that cannot work."""
        inputs = symbols.symbols_for(input_shape, self.dtype)
        return symbols.shape_tuples(symbols.call_on_symbols(self, ((inputs,), {})))

    def _declared_shape(self) -> Callable[[Structure], Structure] | None:
        """From the input's shape to the output's, for when shape inference fails."""
        is_own = type(self).compute_output_shape is not Layer.compute_output_shape
        return self.compute_output_shape if is_own else None

    @property
    def name(self) -> str:
        """The given name, or one made from that of the class."""
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        self._name = name

    def add_loss(self, loss: TensorLike) -> None:
        """Lists a tensor in `losses` until the next call of the model."""
        if not all(isinstance(each, Convertible) for each in nest.flatten(loss)):
            raise ValueError(f"add_loss takes tensors, inside call, not {loss!r:.80}.")
        note_change()
        self._losses += map(as_tensor, nest.flatten(loss))
        if is_tracing():
            MARK_LOSSES_STALE.run((), (weakref.ref(self),))

    @property
    def losses(self) -> list[Tensor]:
        """What `add_loss` got in the latest call, and the penalty on each trainable weight."""
        layers = self._layers_below()
        called = [each for each in layers if each._called_in >= self._called_in and each._losses]
        if any(each._traced_at > self._called_in for each in layers) and not is_tracing():
            raise RuntimeError(
                "These losses were added inside a `function`, and its replays do not renew them. "
                "Read `losses` in that function, and return them."
            )
        added = [x for each in called for x in each._losses]
        penalties = [pair for each in layers for pair in each._penalties]
        return added + [penalty(weight) for penalty, weight in penalties if weight.trainable]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} name={self.name}, built={self.built}>"
