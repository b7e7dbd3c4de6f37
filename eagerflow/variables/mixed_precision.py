"""`MixedPrecisionVariable`: reads in one dtype, while the master copy stays in another."""

from __future__ import annotations

import operator

from eagerflow import dtypes
from eagerflow.array.casting import cast
from eagerflow.core.op import AnyOp, Attrs, Inputs
from eagerflow.core.tensor import Tensor
from eagerflow.dtypes import DTypeLike
from eagerflow.variables.variable import Variable


class MixedPrecisionVariable(Variable):
    """A view of `var` that reads as `read_dtype`.

    It shares the handle, name, shape, `dtype` and `trainable` of `var`. Writes go to the master
    copy, and the gradient for either of the two arrives in the master's dtype.
    """

    # Every read asks for this, and `attrgetter` answers without a Python call.
    _trainable = property(operator.attrgetter("_master._trainable"))

    def __init__(self, var: Variable, read_dtype: DTypeLike) -> None:
        if not isinstance(var, Variable):
            raise ValueError(f"var must be a Variable, not {var!r:.80}.")
        try:
            read_dtype = dtypes.as_dtype(read_dtype)
        except TypeError as error:
            raise ValueError(f"read_dtype must be a dtype: {error}") from None
        if read_dtype is not var.dtype and not {read_dtype, var.dtype} <= dtypes.FLOAT:
            raise ValueError(
                f"Mixed precision needs float dtypes, not {var.dtype.name} and {read_dtype.name}."
            )
        vars(self).update(vars(var))
        self._master = var._master_copy()
        self._read_dtype = read_dtype

    @property
    def read_dtype(self) -> dtypes.DType:
        """The dtype of every read."""
        return self._read_dtype

    def _master_copy(self) -> Variable:
        return self._master

    def _as_tensor(self) -> Tensor:
        return cast(super()._as_tensor(), self._read_dtype)

    def _read_part(self, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Tensor:
        return cast(super()._read_part(op, inputs, attrs), self._read_dtype)

    def __reduce__(self) -> tuple[object, ...]:
        return MixedPrecisionVariable, (self._master, self._read_dtype)
