"""TensorFlow's raw apply ops, each made from its formula's signature."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from eagerflow import dtypes
from eagerflow.core.conversion import as_indices, as_tensor
from eagerflow.core.recording import threads
from eagerflow.core.resource import Resource, is_handle
from eagerflow.core.tensor import Tensor, Value
from eagerflow.errors import InvalidArgumentError
from eagerflow.kernels import formulas
from eagerflow.kernels.rule import Loop, Rule, parameters_of
from eagerflow.variables.updates import Update, UpdatePlan, pack_scalars
from eagerflow.variables.variable import Variable

_WITH_SPARSE: dict[str, Callable[..., Any]] = {
    "ProximalGradientDescent": formulas.proximal_gradient_descent,
    "Momentum": formulas.momentum,
    "KerasMomentum": formulas.keras_momentum,
    "Adagrad": formulas.adagrad,
    "AdagradV2": formulas.adagrad_v2,
    "ProximalAdagrad": formulas.proximal_adagrad,
    "AdagradDA": formulas.adagrad_da,
    "Adadelta": formulas.adadelta,
    "RMSProp": formulas.rms_prop,
    "CenteredRMSProp": formulas.centered_rms_prop,
    "Ftrl": formulas.ftrl,
    "FtrlV2": formulas.ftrl_v2,
}
FORMULAS: dict[str, Callable[..., Any]] = {
    "GradientDescent": formulas.gradient_descent,
    **_WITH_SPARSE,
    "Adam": formulas.adam,
    "AdamWithAmsgrad": formulas.adam_with_amsgrad,
    "AdaMax": formulas.ada_max,
    "AddSign": formulas.add_sign,
    "PowerSign": formulas.power_sign,
}
_ONLY_ON_HANDLES = ("KerasMomentum", "AdamWithAmsgrad")

_SIGNS = {
    "lr": (operator.gt, "positive"),
    "l1": (operator.ge, "non-negative"),
    "l2": (operator.ge, "non-negative"),
    "l2_shrinkage": (operator.ge, "non-negative"),
    "lr_power": (operator.le, "non-positive"),
}


def as_handle(value: Any, what: str) -> Tensor:
    """The handle that a raw op was given, as itself or as its variable."""
    handle = value._handle if isinstance(value, Variable) else value
    if not is_handle(handle):
        raise InvalidArgumentError(f"{what} must be a variable's handle, not {value!r:.80}.")
    return handle


@cache
def _rule(formula: Callable[..., Any], *flags: bool) -> Rule:
    names = parameters_of(formula)
    chosen = partial(formula, **dict(zip(names.flags, flags, strict=True)))
    return Rule(chosen, len(names.states), len(names.scalars))


class ApplyOp:
    """Updates a variable and its slots in place, in one pass. Takes keyword arguments only."""

    def __init__(self, kind: str, sparse: bool, on_handles: bool) -> None:
        self.__name__ = f"{'Resource' * on_handles}{'Sparse' * sparse}Apply{kind}"
        self._formula = FORMULAS[kind]
        self._names = names = parameters_of(self._formula)
        self._sparse, self._on_handles = sparse, on_handles
        self._checks_signs = kind == "ProximalAdagrad" or (sparse and kind.startswith("Ftrl"))
        self._grad = "delta" if kind.endswith("GradientDescent") and not sparse else "grad"
        self._required = (*names.states, *names.scalars, self._grad, *["indices"] * sparse)
        self._defaults = {"use_locking": False, **names.defaults, "name": None}
        self._keywords = {*self._required, *self._defaults}

    @property
    def __signature__(self) -> inspect.Signature:
        keyword = partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
        optional = [keyword(name, default=value) for name, value in self._defaults.items()]
        return inspect.Signature([*map(keyword, self._required), *optional])

    def __call__(self, **given: Any) -> Any:
        arguments = self._defaults | given
        if arguments.keys() != self._keywords:
            try:
                self.__signature__.bind(**given)
            except TypeError as error:
                raise TypeError(f"{self.__name__}: {error}") from None
        states = [self._state(name, arguments[name]) for name in self._names.states]
        dtype = states[0].dtype
        for state in states:
            if state.dtype is not dtype or not dtype.is_floating:
                described = ", ".join(state.describe() for state in states)
                raise InvalidArgumentError(
                    f"{self.__name__}({described}): all need one real float dtype."
                )
        operands = [
            self._scalars(arguments, dtype),
            self._operand(self._grad, arguments[self._grad], dtype),
        ]
        if self._sparse:
            operands.append(as_indices(arguments["indices"]))
        rule = _rule(self._formula, *[bool(arguments[flag]) for flag in self._names.flags])
        update = Update(rule, Loop.ROWS if self._sparse else Loop.DENSE, states, dtype)
        UpdatePlan(self.__name__, [update]).run(operands, bool(arguments["use_locking"]))
        return None if self._on_handles else arguments["var"]

    def _state(self, name: str, value: Any) -> Resource:
        if not self._on_handles and not isinstance(value, Variable):
            raise TypeError(f"{self.__name__}: {name} must be a Variable, not {value!r:.80}.")
        return (value if is_handle(value) else as_handle(value, f"{self.__name__}: {name}"))._array

    def _operand(self, name: str, value: Value, dtype: dtypes.DType) -> Tensor:
        tensor = as_tensor(value, dtype)
        if tensor._kind.dtype is not dtype:
            raise InvalidArgumentError(
                f"{self.__name__}: {name} must be {dtype.name}, not {tensor._describe()}."
            )
        return tensor

    def _scalars(self, arguments: dict[str, Any], dtype: dtypes.DType) -> Tensor:
        names = self._names.scalars
        # As in TensorFlow, a Python number is first rounded to the variable's dtype.
        numbers = [arguments[name] if type(arguments[name]) is float else 0.0 for name in names]
        values = threads.state.quietly(np.array, numbers, dtypes.numpy_dtype(dtype)).tolist()
        for position, name in enumerate(names):
            wanted = dtypes.int64 if name == "global_step" else dtype
            if type(arguments[name]) is not float or wanted is not dtype:
                values[position] = tensor = self._operand(name, arguments[name], wanted)
                if tensor._array.ndim:
                    raise InvalidArgumentError(
                        f"{self.__name__}: {name} must be a scalar, not {tensor._describe()}."
                    )
        if self._checks_signs:
            for name, value in zip(names, values, strict=True):
                zero_rate_is_fine = name == "lr" and arguments.get("multiply_linear_by_lr")
                holds, word = _SIGNS["l1" if zero_rate_is_fine else name]
                if not holds(float(value), 0):
                    raise InvalidArgumentError(f"{self.__name__}: {name} = {value} is not {word}.")
        return pack_scalars(values)

    def __repr__(self) -> str:
        return f"<raw op {self.__name__}{self.__signature__}>"


def all_apply_ops() -> Iterator[ApplyOp]:
    """Every form that TensorFlow lists."""
    for kind in FORMULAS:
        for sparse in (False, True) if kind in _WITH_SPARSE else (False,):
            yield ApplyOp(kind, sparse, on_handles=True)
            if kind not in _ONLY_ON_HANDLES:
                yield ApplyOp(kind, sparse, on_handles=False)
