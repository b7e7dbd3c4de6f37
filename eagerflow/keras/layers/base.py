"""`Layer`: a module that makes its weights when it first sees an input."""

from __future__ import annotations

import functools
import inspect
import operator
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerflow import dtypes, nest
from eagerflow.array.casting import cast
from eagerflow.core.conversion import as_tensor
from eagerflow.core.op import Op
from eagerflow.core.tensor import Convertible, Tensor, TensorLike
from eagerflow.data import Dataset
from eagerflow.keras import backend, regularizers, symbols
from eagerflow.keras.layers.context import contexts, pass_on_training
from eagerflow.keras.layers.weights import WeightHolder, clock
from eagerflow.keras.mixed_precision import as_policy
from eagerflow.tracing.tracer import is_tracing
from eagerflow.variables.module import building, snake_case


def _mark_stale(reference: weakref.ref[Layer]) -> None:
    if (layer := reference()) is not None:
        layer._traced_at = next(clock)


# It is an op so that each replay of a `function` runs it too. To repeat it is harmless.
MARK_LOSSES_STALE: Op[None, weakref.ref[Layer]] = Op(
    "MarkLossesStale", _mark_stale, (), attrs=("layer",)
)


class replaceable:
    """A property, until a subclass sets an attribute of that name for its own use."""

    def __init__(self, getter: Callable[[Any], Any]) -> None:
        self._getter, self.__doc__ = getter, getter.__doc__

    def __get__(self, layer: Any, owner: type | None = None) -> Any:
        return self if layer is None else self._getter(layer)


class Layer(WeightHolder):
    """A subclass defines `call(inputs)`, and makes its weights in `build(input_shape)`.

    Calling a layer builds it once, casts float inputs to its `compute_dtype`, and passes `training`
    on to the layers that it calls.
    """

    # These let a layer that skipped `__init__` get as far as the error that says so.
    autocast, built, _compute_dtype = False, False, dtypes.float32
    _losses: list[Tensor]
    _called_in = 0  # the number of the outermost call in which it last ran
    _is_being_built = False
    _traced_at = 0  # when a `function` last added a loss to it, or would have

    def __init__(
        self,
        *,
        activity_regularizer: Any = None,
        trainable: bool = True,
        dtype: Any = None,
        autocast: bool = True,
        name: str | None = None,
        input_shape: Any = None,
        input_dim: int | None = None,
    ) -> None:
        self._name = name or backend.unique_name(snake_case(type(self).__name__))
        self._scope = f"{self._name}/"
        self.activity_regularizer = regularizers.get(activity_regularizer)
        self.dtype_policy, self.autocast = as_policy(dtype), autocast
        self._compute_dtype = dtypes.as_dtype(self.dtype_policy.compute_dtype)
        self._trainable, self.built = trainable, False
        self._declared_input = input_shape if input_dim is None else (input_dim,)
        self._symbols: Any = None  # the first argument and the result of its first symbolic call
        self._output_shapes: Any = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if (build := vars(cls).get("build")) is not None:

            @functools.wraps(build)
            def wrapped_build(self: Layer, *args: Any, **kwargs: Any) -> None:
                with building(self):
                    build(self, *args, **kwargs)
                    self.built = True

            cls.build = wrapped_build  # type: ignore[method-assign]

    def build(self, input_shape: Any) -> None:
        """Makes the weights. It runs once, before the first `call`."""

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """The layer's computation."""
        raise NotImplementedError(f"{type(self).__name__} must define call(inputs).")

    def _build_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if "_name" not in vars(self):
            raise RuntimeError(f"{type(self).__name__}.__init__ must call super().__init__().")
        wanted = list(inspect.signature(self.build).parameters)
        given = inspect.signature(self.call).bind_partial(*args, **kwargs).arguments
        first = args[0] if args else next(iter(given.values()), None)
        # With several parameters, `build` takes one for each argument, as in `query_shape`.
        values = [given.get(name.removesuffix("_shape")) for name in wanted]
        values = values if len(wanted) > 1 else [first][: len(wanted)]
        self._is_being_built = True
        try:
            self.build(*map(symbols.shapes_of, values))
        except BaseException:
            self.built = False  # a base class's `build` may have got through
            raise
        finally:
            self._is_being_built = False
        self.built = True

    def _converted(self, x: Any) -> Any:
        if isinstance(x, np.ndarray | np.generic):
            is_cast = x.dtype.kind == "f" and self.autocast and self._compute_dtype.is_floating
            return as_tensor(x, self._compute_dtype if is_cast else None)
        if isinstance(x, Convertible):
            is_cast = x.dtype.is_floating and self.autocast and self._compute_dtype.is_floating  # type: ignore[attr-defined]
            return cast(x, self._compute_dtype) if is_cast else x
        if isinstance(x, Dataset):
            raise TypeError(f"{type(self).__name__} takes a batch, not a dataset: loop over that.")
        return nest.map_structure(self._converted, x) if nest.is_nested(x) else x

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else None
        is_ready = type(first) is Tensor and first._kind.dtype is self._compute_dtype
        if not is_ready or len(args) > 1 or len(kwargs) > ("training" in kwargs):
            if symbols.symbols_in((args, kwargs)):
                return self._call_on_symbols(args, kwargs)
            args, kwargs = self._converted((args, kwargs))
        context = contexts.current
        outer = context.number, context.training, context.dtype
        training = context.training
        if kwargs or len(args) > 1 or training is not None:
            training = pass_on_training(type(self).call, training, args, kwargs)
        context.number = number = context.number or next(clock)
        if self._called_in != number:
            self.__dict__["_called_in"] = number
            self._losses.clear()
        try:
            if not self.built:
                context.dtype = None
                self._build_for(args, kwargs)
            context.training, context.dtype = training, self._compute_dtype
            result = self.call(*args, **kwargs)
        finally:
            context.number, context.training, context.dtype = outer
        if self.activity_regularizer is not None:
            self.add_loss([self.activity_regularizer(y) / len(y) for y in nest.flatten(result)])
        if self._output_shapes is None:
            self._output_shapes = symbols.shapes_of(result)
        return result

    def _call_on_symbols(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.built:
            self._build_for(args, kwargs)
        result = symbols.call_on_symbols(self, args, kwargs, self._declared_shape())
        for layer in self._layers_below():
            layer._losses.clear()
        if self._symbols is None:
            self._symbols = args[0] if args else None, result
            self._output_shapes = symbols.shapes_of(result)
        return result

    def _layers_below(self) -> list[Layer]:
        return [module for module, _ in self._tree({}) if isinstance(module, Layer)]

    def _dtype_for_symbols(self) -> Any:
        """The dtype of an input of which only the shape was declared."""
        return self.dtype

    def _symbol(self, which: int) -> Any:
        if self._symbols is None:
            raise ValueError(f"The layer {self.name!r} has not been called on an Input.")
        return self._symbols[which]

    @property
    def input(self) -> Any:
        """The symbols that it first got in a model made from `Input`."""
        return self._symbol(0)

    @property
    def output(self) -> Any:
        """The symbols that it gave for those."""
        return self._symbol(1)

    @replaceable
    def input_shape(self) -> Any:
        """The shape of `input`, with None for the batch."""
        return nest.map_structure(operator.attrgetter("shape"), self.input)

    @replaceable
    def output_shape(self) -> Any:
        """The shape of `output`."""
        return nest.map_structure(operator.attrgetter("shape"), self.output)

    def compute_output_shape(self, input_shape: Any) -> Any:
        """The shape of the result, by a run on made-up values. Define it where that cannot work."""
        result = symbols.call_on_symbols(self, [symbols.symbols_for(input_shape, self.dtype)], {})
        return nest.map_structure(operator.attrgetter("shape"), result)

    def _declared_shape(self) -> Callable[[Any], Any] | None:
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
        return added + [f(v) for each in layers for f, v in each._penalties if v.trainable]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} name={self.name}, built={self.built}>"
