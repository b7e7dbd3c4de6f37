"""`Substitution`: reads of some variables give other values, and writes change only those."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol, cast

from eagerflow.array import casting
from eagerflow.core.conversion import convert_to_tensor
from eagerflow.core.interpreters import Interpreter
from eagerflow.core.op import AnyOp, Attrs, Effect, Inputs, Output
from eagerflow.core.resource import is_handle, new_handle, resource_of
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.variables import resource_ops
from eagerflow.variables.mixed_precision import MixedPrecisionVariable
from eagerflow.variables.variable import Variable


class Overriding(Protocol):
    """The part of `autodiff.custom.Override`, which lies in a higher layer, that is used here."""

    backward: Callable[..., object]
    rerun: Callable[..., object] | None
    _replace: Callable[..., object]


class Substitution(Interpreter):
    """Runs ops on given values in place of some variables, which stay unchanged.

    Tapes above it see the variables. Those below it see the values that take their places.
    """

    is_barrier = True

    def __init__(self, variables: Sequence[Variable], values: Sequence[TensorLike]) -> None:
        if len(variables) != len(values):
            raise ValueError(f"There are {len(variables)} variables, but {len(values)} values.")
        self.values: dict[int, Tensor] = {}  # by the ids of the handles
        for variable, value in zip(variables, values, strict=True):
            if not isinstance(variable, Variable):
                raise TypeError(f"Only a variable can be given a value, not {variable!r:.80}.")
            value = value._master_copy() if isinstance(value, Variable) else value
            if isinstance(variable, MixedPrecisionVariable) and isinstance(value, Tensor):
                is_read = value.dtype is variable.read_dtype  # as `grad` gives it
                value = casting.cast(value, variable.dtype) if is_read else value
            tensor = convert_to_tensor(value, variable.dtype)
            if not variable.shape.is_compatible_with(tensor.shape):
                raise ValueError(
                    f"{variable.name!r} has the shape {variable.shape}, not {tensor.shape}."
                )
            self.values[variable._handle._id] = tensor

    def values_of(self, variables: Sequence[Variable]) -> list[Tensor]:
        """The values that stand for these variables at present."""
        return [self.values[variable._handle._id] for variable in variables]

    def process(self, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
        is_unconcerned = self.values.keys().isdisjoint([x._id for x in inputs])
        if op.overrides_gradient:
            override = self._remembered_in(cast(Overriding, attrs[0]), is_unconcerned)
            return op.run(self._replaced(inputs), (override,))
        # Hyperparameters are always packed in ops, so that a gradient reaches each of them.
        if is_unconcerned and not (op.effect is Effect.READ and op.on_values):
            return op.run(inputs, attrs)
        if op.is_view:  # a read that `recompute_grad` repeats
            return op.run(self._replaced(inputs), attrs)
        if op.effect is Effect.READ and op.tangent is not None:
            # A read is linear, so the formula for its tangent reads any value in the same way.
            return op.tangent([casting.identity(self.values[inputs[0]._id])], *inputs, *attrs)
        if op.on_values is not None:
            new = op.on_values(*self._values_for(inputs), *attrs)
            if op.effect is Effect.READ:
                return new[0]
            self._store(list(filter(is_handle, inputs)), new)
            return None
        return self._on_copies(op, inputs, attrs) if op.writes else op.run(inputs, attrs)

    def _replaced(self, inputs: Inputs) -> Inputs:
        return tuple([self.values.get(x._id, x) for x in inputs])

    def _values_for(self, inputs: Inputs) -> list[Tensor]:
        replaced = self._replaced(inputs)
        return [resource_ops.READ.run((x,)) if is_handle(x) else x for x in replaced]

    def _store(self, handles: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        for handle, value in zip(handles, values, strict=True):
            if handle._id in self.values:
                self.values[handle._id] = value
            else:
                resource_ops.ASSIGN.run((handle, value), (False,))

    def _on_copies(self, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
        """Runs a write without `on_values` on copies of the variables. No gradient follows it."""
        copies = {}
        for x in inputs:
            if x._id in self.values:
                real = resource_of(x)
                copies[x._id] = new_handle(real.dtype, real.device, real.name)
                resource_ops.ASSIGN.run((copies[x._id], self.values[x._id]), (False,))
        output = op.run(tuple([copies.get(x._id, x) for x in inputs]), attrs)
        self.values |= {key: resource_ops.READ.run((copy,)) for key, copy in copies.items()}
        return output

    def _remembered_in(self, override: Overriding, has_same_inputs: bool) -> object:
        """Wraps a custom gradient so that it reads the present values, even after this block."""
        values = dict(self.values)

        def later(function: Callable[..., object], *args: object) -> object:
            with Substitution([], []) as then:
                then.values = dict(values)
                return function(*args)

        rerun = override.rerun if has_same_inputs else None
        return override._replace(
            backward=partial(later, override.backward), rerun=rerun and partial(later, rerun)
        )
