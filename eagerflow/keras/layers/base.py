"""`Layer`: a module that makes its weights when it first sees an input."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from eagerflow import dtypes, nest
from eagerflow.array.casting import cast
from eagerflow.core.conversion import as_ints, as_tensor
from eagerflow.core.recording import name_scope, threads, unrecorded
from eagerflow.core.tensor import Convertible, Tensor, Value
from eagerflow.keras import backend, initializers, regularizers, symbols
from eagerflow.keras.layers.context import Weight, contexts, pass_on_training
from eagerflow.keras.mixed_precision import as_policy
from eagerflow.test.sandbox import Sandbox
from eagerflow.variables import late_restores
from eagerflow.variables.module import Module, distinct, held_in, snake_case, variables_in
from eagerflow.variables.variable import Variable, assign_all

_HOLDERS = (Variable, Module, list, tuple, Mapping)
_BOOKKEEPING = frozenset(
    "_holders _known_weights _losses _output_shapes _penalties _symbols _times _weights".split()
)
_call_numbers = itertools.count(1)


def _tracers() -> list[Any]:
    return [recorder for recorder in threads.state.recorders if recorder.traces]


def _mark_stale(reference: weakref.ref[Layer]) -> None:
    if (layer := reference()) is not None:
        layer._traced_at = next(_call_numbers)


class OwnList(list[Any]):
    """A list of layers that no user can reach."""


class Layer(Module):
    """A subclass defines `call(inputs)`, and makes its weights in `build(input_shape)`.

    Calling a layer builds it once, casts float inputs to its `compute_dtype`, and passes `training`
    on to the layers that it calls.
    """

    _is_being_built = False
    _traced_at = 0  # when a `function` last added a loss to it, or would have
    _latest_change = object()  # to any layer. A training step asks for `weights` again and again
    _known_weights: tuple[object, list[Variable]] = None, []

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        layer = super().__new__(cls)
        # Here, so that a subclass may set attributes before it calls `__init__`.
        vars(layer).update(_holders={}, _weights=[], _penalties=[], _losses=[], _called_in=0)
        vars(layer).update(_times={}, _made_at=next(_call_numbers))
        return layer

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
            def building(self: Layer, *args: Any, **kwargs: Any) -> None:
                with late_restores.postponing() as is_outermost:
                    build(self, *args, **kwargs)
                    self.built = True
                    late_restores.catch_up(variables_in(self))
                if is_outermost and isinstance(mode := threads.state.mode, Sandbox):
                    mode.protect_new_variables()

            cls.build = building  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        is_plain = type(value) is tuple and not any(isinstance(x, _HOLDERS) for x in value)
        if isinstance(value, _HOLDERS) and not is_plain and name not in _BOOKKEEPING:
            self._holders[name], self._times[name] = value, next(_call_numbers)
            self._note_a_change()
        elif self._holders.pop(name, None) is not None:
            self._note_a_change()
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._holders.pop(name, None)
        self._note_a_change()
        super().__delattr__(name)

    _called_in: int
    _made_at: int
    _times: dict[str, int]  # when each of `_holders` was set
    _holders: dict[str, Any]
    _weights: list[tuple[Variable, bool]]  # from `add_weight`, each with whether it may train
    _penalties: list[tuple[Callable[..., Value], Variable]]
    _losses: list[Tensor]

    def _parts(self) -> tuple[list[Variable], list[Module]]:
        variables = [variable for variable, trains in self._weights if trains]
        variables += [variable for variable, trains in self._weights if not trains]
        timed: list[tuple[int, Module]] = []
        for name, value in self._holders.items():
            # Keras lists layers as they were attached. One in a list was so after it was made.
            time = self._times.get(name, 0)
            for each in (value,) if isinstance(value, (Variable, Module)) else held_in(value):
                if isinstance(each, Variable):
                    variables.append(each)
                else:
                    timed.append((time := max(time, getattr(each, "_made_at", 0)), each))
        return variables, [module for _, module in sorted(timed, key=operator.itemgetter(0))]

    def _saved_children(self) -> Mapping[str, Any]:
        named = {id(each) for each in held_in(list(self._holders.values()))}
        unnamed = [None if id(variable) in named else variable for variable, _ in self._weights]
        public = {name: x for name, x in vars(self).items() if name not in _BOOKKEEPING}
        return {**public, **self._holders, "weights": unnamed}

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
        self._is_being_built = True
        try:
            self.build(
                *map(symbols.shapes_of, values if len(wanted) > 1 else [first][: len(wanted)])
            )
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
        context.number = number = context.number or next(_call_numbers)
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

    @property
    def input_shape(self) -> Any:
        """The shape of `input`, with None for the batch."""
        return nest.map_structure(operator.attrgetter("shape"), self.input)

    @property
    def output_shape(self) -> Any:
        """The shape of `output`."""
        return nest.map_structure(operator.attrgetter("shape"), self.output)

    def compute_output_shape(self, input_shape: Any) -> Any:
        """The shape of the result, by a trial run. Define it for a layer that cannot run so."""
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

    @property
    def dtype(self) -> str:
        """That of its weights."""
        return self.dtype_policy.variable_dtype

    variable_dtype = dtype

    @property
    def compute_dtype(self) -> str:
        """That of its computation, in which `call` sees its inputs and its weights."""
        return self.dtype_policy.compute_dtype

    def add_weight(
        self,
        *args: Any,
        shape: Any = None,
        initializer: Any = None,
        dtype: Any = None,
        trainable: bool = True,
        autocast: bool = True,
        regularizer: Any = None,
        constraint: Callable[[Any], Value] | None = None,
        name: str | None = None,
    ) -> Variable:
        """A new variable. By position: `shape, initializer, dtype`, or `name, shape, dtype`."""
        is_named = bool(args) and isinstance(args[0], str)
        names = (
            ("name", "shape", "dtype", "initializer")
            if is_named
            else ("shape", "initializer", "dtype")
        )
        if len(args) > len(names):
            raise TypeError(f"add_weight takes at most {names} by position.")
        given = {"name": name, "shape": shape, "initializer": initializer, "dtype": dtype}
        given.update(zip(names, args, strict=False))
        kind = dtypes.as_dtype(self.dtype if given["dtype"] is None else given["dtype"])
        default = "glorot_uniform" if kind.is_floating else "zeros"
        make: Any = initializers.get(
            default if given["initializer"] is None else given["initializer"]
        )
        sizes = () if given["shape"] is None else as_ints(given["shape"])
        with name_scope(self._scope):
            variable = unrecorded(
                lambda: Variable(
                    cast(make(sizes, dtype=kind), kind),
                    trainable and self._trainable,
                    name=given["name"] or "variable",
                    constraint=constraint,
                    shape=sizes,
                )
            )
        if regularizer is not None:
            self._penalties.append((regularizers.get(regularizer), variable))  # type: ignore[arg-type]
        if (
            autocast
            and kind.is_floating
            and kind is not self._compute_dtype
            and self._compute_dtype.is_floating
        ):
            late_restores.before_first_use(variable := Weight(variable, self._compute_dtype))
        self._weights.append((variable, trainable))
        self._note_a_change()
        return variable

    @property
    def trainable(self) -> bool:
        """Setting it to False freezes the weights of this layer and of all below it."""
        return self._trainable

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        for module, variables in self._tree({}):
            declared = {id(v) for v, trains in vars(module).get("_weights", ()) if trains}
            for variable in variables:  # those that were made untrainable stay so
                if variable.trainable or id(variable) in declared or "_may_train" in vars(variable):
                    variable.trainable, vars(variable)["_may_train"] = trainable, True
            if isinstance(module, Layer):
                module._trainable = bool(trainable)

    @property
    def weights(self) -> list[Variable]:
        """Its own variables, the trainable ones first, and then those of each layer in it."""
        if self._known_weights[0] is not Layer._latest_change:
            change, tree = Layer._latest_change, self._tree({})
            found = distinct([v for module, own in tree if module._holds_weights for v in own])
            is_fixed = all(isinstance(each, Layer) and each._is_fixed() for each, _ in tree)
            vars(self)["_known_weights"] = change if is_fixed else None, found
        return self._known_weights[1][:]

    def _is_fixed(self) -> bool:
        """Whether its parts can only change through its methods: a plain list tells nobody."""
        return all(isinstance(x, (Variable, Layer, OwnList)) for x in self._holders.values())

    @staticmethod
    def _note_a_change() -> None:
        Layer._latest_change = object()

    @property
    def trainable_weights(self) -> list[Variable]:
        """Those of `weights` that are trainable."""
        return [variable for variable in self.weights if variable._trainable and self._trainable]

    @property
    def non_trainable_weights(self) -> list[Variable]:
        """The rest of `weights`."""
        return [
            variable for variable in self.weights if not (variable._trainable and self._trainable)
        ]

    variables, trainable_variables = weights, trainable_weights
    non_trainable_variables = non_trainable_weights

    def get_weights(self) -> list[np.ndarray]:
        """A copy of each of `weights`."""
        return [np.array(variable._master_copy()) for variable in self.weights]

    def set_weights(self, weights: Sequence[Value]) -> None:
        """Gives each of `weights` a value. If one does not fit, none is set."""
        variables, given = self.weights, list(weights)
        if len(given) != len(variables):
            state = "" if self.built else " It is not built yet: call it once first."
            raise ValueError(
                f"{self.name!r} has {len(variables)} weights, not {len(given)}.{state}"
            )
        assign_all(variables, [cast(x, v.dtype) for x, v in zip(given, variables, strict=True)])

    def count_params(self) -> int:
        """The number of values in `weights`."""
        return sum(math.prod(variable._dims()) for variable in self.weights)

    def add_loss(self, loss: Value) -> None:
        """Lists a tensor in `losses` until the next call of the model."""
        if not all(isinstance(each, Convertible) for each in nest.flatten(loss)):
            raise ValueError(f"add_loss takes tensors, inside call, not {loss!r:.80}.")
        self._losses += map(as_tensor, nest.flatten(loss))
        for tracer in _tracers():
            tracer.replay_listeners.append(
                stale := functools.partial(_mark_stale, weakref.ref(self))
            )
            stale()

    @property
    def losses(self) -> list[Tensor]:
        """What `add_loss` got in the latest call, and the penalty on each trainable weight."""
        layers = self._layers_below()
        called = [each for each in layers if each._called_in >= self._called_in and each._losses]
        if any(each._traced_at > self._called_in for each in layers) and not _tracers():
            raise RuntimeError(
                "These losses were added inside a `function`, and its replays do not renew them. "
                "Read `losses` in that function, and return them."
            )
        added = [x for each in called for x in each._losses]
        return added + [f(v) for each in layers for f, v in each._penalties if v.trainable]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} name={self.name}, built={self.built}>"
