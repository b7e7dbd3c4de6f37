"""What a layer holds: its own weights, and the layers in its attributes."""

from __future__ import annotations

import copy
import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from eagerflow import dtypes
from eagerflow.array.casting import cast
from eagerflow.core.conversion import as_ints
from eagerflow.core.interpreters import unrecorded
from eagerflow.core.scopes import name_scope
from eagerflow.core.shapes import ShapeLike
from eagerflow.core.tensor import TensorLike
from eagerflow.dtypes import DTypeLike
from eagerflow.interrupts import block
from eagerflow.keras import initializers, regularizers
from eagerflow.keras.initializers import InitializerLike
from eagerflow.keras.layers.context import Weight
from eagerflow.keras.mixed_precision import DTypePolicy
from eagerflow.keras.regularizers import RegularizerLike
from eagerflow.nest import Structure
from eagerflow.variables.module import Module, distinct, held_in
from eagerflow.variables.variable import Constraint, Variable, assign_all

_HOLDERS = (Variable, Module, list, tuple, Mapping)
_BOOKKEEPING = frozenset(
    "_holders _known_weights _losses _output_shapes _penalties _symbols _times _weights".split()
)
_GROWING = ("_holders", "_penalties", "_times", "_weights")
clock = itertools.count(1)  # orders the making, attaching and calling of layers


class OwnList(list[Module]):
    """A private list of layers. Its owner reports each change, so `weights` can stay cached."""


class WeightHolder(Module):
    """The half of `Layer` that makes, lists, freezes and sets weights, in Keras's order."""

    built: bool
    dtype_policy: DTypePolicy
    _compute_dtype: dtypes.DType
    _trainable: bool
    # Each training step asks for `weights`, so the list is cached until any layer changes.
    _latest_change = object()
    _known_weights: tuple[object, list[Variable]] = None, []
    _made_at: int
    _times: dict[str, int]  # when each of `_holders` was set
    _holders: dict[str, Structure]  # the attributes that may hold variables or layers
    _weights: list[tuple[Variable, bool]]  # from `add_weight`, each with whether it may train
    _penalties: list[tuple[regularizers.Penalty, Variable]]

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        layer = super().__new__(cls)
        # Here, so that a subclass may set attributes before it calls `__init__`.
        vars(layer).update(_holders={}, _weights=[], _penalties=[], _losses=[])
        vars(layer).update(_times={}, _made_at=next(clock))
        return layer

    def __setattr__(self, name: str, value: object) -> None:
        is_plain = type(value) is tuple and not any(isinstance(x, _HOLDERS) for x in value)
        if isinstance(value, _HOLDERS) and not is_plain and name not in _BOOKKEEPING:
            self._holders[name], self._times[name] = value, next(clock)
            self._note_a_change()
        elif self._holders.pop(name, None) is not None:
            self._note_a_change()
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._holders.pop(name, None)
        self._note_a_change()
        super().__delattr__(name)

    @block
    def _undone_on_failure(self) -> Iterator[None]:
        """A `build` that fails, or is interrupted, leaves no weights for the next one to add to."""
        before = {name: copy.copy(x) if name in _GROWING else x for name, x in vars(self).items()}
        try:
            yield
        except BaseException:
            object.__setattr__(self, "__dict__", before)
            self._note_a_change()
            raise

    def _parts(self) -> tuple[list[Variable], list[Module]]:
        variables = [variable for variable, trains in self._weights if trains]
        variables += [variable for variable, trains in self._weights if not trains]
        timed: list[tuple[int, Module]] = []
        for name, value in self._holders.items():
            # Keras lists layers in the order in which they were attached. An append to a list goes
            # unseen, so the time at which such a layer was made stands in for that.
            time = self._times.get(name, 0)
            for each in (value,) if isinstance(value, (Variable, Module)) else held_in(value):
                if isinstance(each, Variable):
                    variables.append(each)
                else:
                    time = max(time, getattr(each, "_made_at", 0))
                    timed.append((time, each))
        return variables, [module for _, module in sorted(timed, key=operator.itemgetter(0))]

    def _saved_children(self) -> Mapping[str, object]:
        named = {id(each) for each in held_in(list(self._holders.values()))}
        unnamed = [None if id(variable) in named else variable for variable, _ in self._weights]
        public = {name: x for name, x in vars(self).items() if name not in _BOOKKEEPING}
        return {**public, **self._holders, "weights": unnamed}

    @property
    def dtype(self) -> str:
        """The dtype of its weights."""
        return self.dtype_policy.variable_dtype

    variable_dtype = dtype

    @property
    def compute_dtype(self) -> str:
        """The dtype in which `call` sees its inputs and its weights."""
        return self.dtype_policy.compute_dtype

    def add_weight(
        self,
        *args: TensorLike | InitializerLike | DTypeLike,
        shape: ShapeLike | TensorLike | None = None,
        initializer: InitializerLike = None,
        dtype: DTypeLike | None = None,
        trainable: bool = True,
        autocast: bool = True,
        regularizer: RegularizerLike = None,
        constraint: Constraint | None = None,
        name: str | None = None,
    ) -> Variable:
        """A new variable. By position: `shape, initializer, dtype`, or `name, shape, dtype`."""
        is_named = bool(args) and isinstance(args[0], str)
        names = ("name shape dtype initializer" if is_named else "shape initializer dtype").split()
        if len(args) > len(names):
            raise TypeError(f"add_weight takes at most {names} by position.")
        given: dict[str, Any] = {
            "name": name,
            "shape": shape,
            "initializer": initializer,
            "dtype": dtype,
        }
        given.update(zip(names, args, strict=False))
        kind = dtypes.as_dtype(self.dtype if given["dtype"] is None else given["dtype"])
        default = "glorot_uniform" if kind.is_floating else "zeros"
        make = initializers.get(default if given["initializer"] is None else given["initializer"])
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
        if (penalty := regularizers.get(regularizer)) is not None:
            self._penalties.append((penalty, variable))
        are_floats = kind.is_floating and self._compute_dtype.is_floating
        if autocast and are_floats and kind is not self._compute_dtype:
            variable = Weight(variable, self._compute_dtype)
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
                    variable.trainable = trainable
                    vars(variable)["_may_train"] = True
            if isinstance(module, WeightHolder):
                module._trainable = bool(trainable)

    @property
    def weights(self) -> list[Variable]:
        """Its own variables, the trainable ones first, and then those of each layer in it."""
        if self._known_weights[0] is not WeightHolder._latest_change:
            change, tree = WeightHolder._latest_change, self._tree({})
            for module in [each for each, _ in tree if isinstance(each, WeightHolder)]:
                if not module.built:
                    module._build_if_input_is_declared()
            if change is not WeightHolder._latest_change:
                change, tree = WeightHolder._latest_change, self._tree({})
            found = distinct([v for module, own in tree if module._holds_weights for v in own])
            is_fixed = all(isinstance(each, WeightHolder) and each._is_fixed() for each, _ in tree)
            vars(self)["_known_weights"] = change if is_fixed else None, found
        return self._known_weights[1][:]

    def _build_if_input_is_declared(self) -> None:
        """Does nothing here. A model that can build itself without a call overrides it."""

    def _is_fixed(self) -> bool:
        """Whether it notices every change of its parts. It would miss an append to a plain list."""
        return all(isinstance(x, (Variable, WeightHolder, OwnList)) for x in self._holders.values())

    @staticmethod
    def _note_a_change() -> None:
        WeightHolder._latest_change = object()

    @property
    def trainable_weights(self) -> list[Variable]:
        """Those of `weights` that are trainable."""
        return [variable for variable in self.weights if variable._trainable and self._trainable]

    @property
    def non_trainable_weights(self) -> list[Variable]:
        """The rest of `weights`."""
        return [each for each in self.weights if not (each._trainable and self._trainable)]

    variables, trainable_variables = weights, trainable_weights
    non_trainable_variables = non_trainable_weights

    def get_weights(self) -> list[np.ndarray]:
        """A copy of each of `weights`."""
        return [np.array(variable._master_copy()) for variable in self.weights]

    def set_weights(self, weights: Sequence[TensorLike]) -> None:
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
