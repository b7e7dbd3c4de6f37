"""TensorFlow's raw apply ops, each made from its formula's signature."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from eagerflow import dtypes
from eagerflow.core.conversion import as_indices, as_tensor
from eagerflow.core.devices import CPU
from eagerflow.core.float_errors import quietly
from eagerflow.core.op import Inputs
from eagerflow.core.resource import is_handle, resource_of
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import numpy_dtype
from eagerflow.errors import InvalidArgumentError
from eagerflow.kernels import formulas
from eagerflow.kernels.formulas import New
from eagerflow.kernels.rule import Loop, Rule, parameters_of
from eagerflow.variables.hyperparameters import PACK_SCALARS, Packer
from eagerflow.variables.updates import Updates, by_rule, update_op
from eagerflow.variables.variable import Variable

Handle: TypeAlias = Tensor | Variable  # a raw op takes a variable in place of its handle

_WITH_SPARSE: dict[str, Callable[..., New]] = {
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
FORMULAS: dict[str, Callable[..., New]] = {
    "GradientDescent": formulas.gradient_descent,
    **_WITH_SPARSE,
    "Adam": formulas.adam,
    "AdamWithAmsgrad": formulas.adam_with_amsgrad,
    "AdaMax": formulas.ada_max,
    "AddSign": formulas.add_sign,
    "PowerSign": formulas.power_sign,
}
_ONLY_ON_HANDLES = ("KerasMomentum", "AdamWithAmsgrad")

_DTYPE_AND_DEVICE = operator.attrgetter("_array.dtype.name", "_array.device")  # of a handle
_NON_NEGATIVE = operator.ge, "non-negative"
_SIGNS = {
    "lr": (operator.gt, "positive"),
    "l1": _NON_NEGATIVE,
    "l2": _NON_NEGATIVE,
    "l2_shrinkage": _NON_NEGATIVE,
    "lr_power": (operator.le, "non-positive"),
}


def as_handle(value: Handle, what: str) -> Tensor:
    """The handle that a raw op was given, as itself or as its variable."""
    handle = value._handle if isinstance(value, Variable) else value
    if not is_handle(handle):
        raise InvalidArgumentError(f"{what} must be a variable's handle, not {value!r:.80}.")
    return handle


# Each op gets a real signature: Python binds keywords much faster than our own code could.
_FUNCTION = """\
def {name}(*, {states}, {scalars}, {sparse}, use_locking=False, {defaults} name=None):
    "Updates `var` and its slots in place, in one pass: see `kernels.formulas.{formula}`."
    run(({states},), [{scalars}], ({flags}), use_locking, {sparse})
    return {result}
"""


class _ApplyOp:
    """Checks the arguments of one raw op, and runs it."""

    def __init__(self, kind: str, sparse: bool, on_handles: bool) -> None:
        name = f"SparseApply{kind}" if sparse else f"Apply{kind}"
        self.name = f"Resource{name}" if on_handles else name
        self._formula = FORMULAS[kind]
        self._names = parameters_of(self._formula)
        self._sparse, self._on_handles = sparse, on_handles
        self._checks_signs = kind == "ProximalAdagrad" or (sparse and kind.startswith("Ftrl"))
        self._grad = "delta" if kind.endswith("GradientDescent") and not sparse else "grad"
        self._positions = tuple(range(len(self._names.scalars)))
        self._states_label = f"{self.name}: each of {self._names.states}"
        self._op = update_op(self.name)
        self._updates: dict[tuple[object, ...], Updates] = {}

    def function(self) -> Callable[..., Variable | None]:
        names = self._names
        source = _FUNCTION.format(
            name=self.name,
            states=", ".join(names.states),
            scalars=", ".join(names.scalars),
            sparse="grad, indices" if self._sparse else self._grad,
            defaults="".join(f"{flag}={names.defaults[flag]}, " for flag in names.flags),
            flags="".join(f"bool({flag}), " for flag in names.flags),
            formula=self._formula.__name__,
            result=None if self._on_handles else "var",
        )
        namespace: dict[str, Any] = {"run": self.run, "__name__": "eagerflow.raw_ops"}
        exec(source, namespace)
        return namespace[self.name]

    def run(
        self,
        states: tuple[Any, ...],
        scalars: list[TensorLike],
        flags: tuple[bool, ...],
        use_locking: bool,
        grad: TensorLike,
        indices: TensorLike = (),
    ) -> None:
        are_handles = self._on_handles and all(map(is_handle, states))
        handles = states if are_handles else self._handles(states)
        key = flags, *map(_DTYPE_AND_DEVICE, handles)
        if (updates := self._updates.get(key)) is None:
            updates = self._updates.setdefault(key, self._plan(handles, flags))

        dtype = handles[0]._array.dtype
        if type(grad) is not Tensor or grad._kind.dtype is not dtype:
            grad = self._operand(self._grad, grad, dtype)
        given = scalars[:]
        packed = self._pack(scalars, dtype)
        if self._checks_signs:
            values = packed._escape().tolist() if packed._kind.device is CPU else given
            self._check_signs(values, zero_rate_is_fine=any(flags))
        operands = (packed, grad, as_indices(indices)) if self._sparse else (packed, grad)
        self._op.run(handles + operands, (updates, use_locking))

    def _handles(self, states: tuple[Handle, ...]) -> Inputs:
        for state in states:
            if not self._on_handles and not isinstance(state, Variable):
                raise TypeError(f"{self.name} takes variables, not {state!r:.80}.")
        return tuple([as_handle(state, self._states_label) for state in states])

    def _plan(self, handles: Inputs, flags: tuple[bool, ...]) -> Updates:
        names, states = self._names, list(map(resource_of, handles))
        if len(set(map(_DTYPE_AND_DEVICE, handles))) > 1:
            described = ", ".join(each._describe() for each in handles)
            raise InvalidArgumentError(f"{self.name}({described}): dtypes or devices differ.")
        formula = partial(self._formula, **dict(zip(names.flags, flags, strict=True)))
        rule = Rule(formula, len(names.states), len(names.scalars))
        loop = Loop.ROWS if self._sparse else Loop.DENSE
        return Updates([by_rule(self.name, rule, loop, states, states[0].dtype)])

    def _operand(self, name: str, value: TensorLike, dtype: dtypes.DType) -> Tensor:
        tensor = as_tensor(value, dtype)
        if tensor._kind.dtype is not dtype:
            raise InvalidArgumentError(
                f"{self.name}: {name} must be {dtype.name}, not {tensor._describe()}."
            )
        return tensor

    def _pack(self, values: list[Any], dtype: dtypes.DType) -> Tensor:
        numbers = []
        for position, name in enumerate(self._names.scalars):
            value, wanted = values[position], dtypes.int64 if name == "global_step" else dtype
            if type(value) is float and wanted is dtype:
                numbers.append(position)
            elif type(value) is not Tensor or value._kind.dtype is not wanted or value._array.ndim:
                values[position] = value = self._operand(name, value, wanted)
                if value._array.ndim:
                    raise InvalidArgumentError(
                        f"{self.name}: {name} must be a scalar, not {value._describe()}."
                    )
        if not numbers:
            return PACK_SCALARS.run(tuple(values), (self._positions, self._positions))
        # As in TensorFlow, a Python number is first rounded to the variable's dtype.
        rounded = quietly(np.array, [values[i] for i in numbers], numpy_dtype(dtype))
        for position, number in zip(numbers, rounded.tolist(), strict=True):
            values[position] = number
        return Packer(values).packed()

    def _check_signs(self, values: list[TensorLike], zero_rate_is_fine: bool) -> None:
        for name, value in zip(self._names.scalars, values, strict=True):
            holds, word = _NON_NEGATIVE if name == "lr" and zero_rate_is_fine else _SIGNS[name]
            if isinstance(value, int | float) and not holds(value, 0):  # never wait for a GPU
                raise InvalidArgumentError(f"{self.name}: {name} = {value} is not {word}.")


def all_apply_ops() -> Iterator[Callable[..., Variable | None]]:
    """Every form that TensorFlow lists."""
    for kind in FORMULAS:
        for sparse in (False, True) if kind in _WITH_SPARSE else (False,):
            yield _ApplyOp(kind, sparse, on_handles=True).function()
            if kind not in _ONLY_ON_HANDLES:
                yield _ApplyOp(kind, sparse, on_handles=False).function()
