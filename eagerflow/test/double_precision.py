"""Runs a function in double precision, in a sandbox.

Each tensor keeps the dtype that it would have had, so the function takes the same branches and
meets the same dtype checks. Only its array is wide.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator

import numpy as np

from eagerflow import dtypes
from eagerflow.autodiff.custom import VariableWatcher
from eagerflow.autodiff.links import value_dtype
from eagerflow.autodiff.records import differentiated_now
from eagerflow.core.float_errors import quietly
from eagerflow.core.interpreters import find
from eagerflow.core.op import AnyOp, Attrs, Inputs, Output, outputs_of
from eagerflow.core.resource import is_handle, new_handle, resource_of
from eagerflow.core.tensor import Tensor, from_host, wrap
from eagerflow.dtypes import DType, numpy_dtype
from eagerflow.interrupts import block
from eagerflow.kernels import Array
from eagerflow.variables.sandbox import Sandbox


def _wide(dtype: DType) -> DType:
    return dtypes.complex128 if dtype.is_complex else dtypes.float64 if dtype.is_floating else dtype


def _converted(array: Array, dtype: DType) -> Array:
    return quietly(array.astype, numpy_dtype(dtype), copy=False)


def _narrowed(x: Tensor) -> Tensor:
    return wrap(_converted(x._array, x.dtype), x._kind)


def wide_value(link: Tensor) -> np.ndarray:
    """The value of a tensor or handle on the host, in double precision."""
    array = resource_of(link).read() if is_handle(link) else link._array
    return _converted(link._kind.device.backend.to_host(array), _wide(value_dtype(link)))


def _is_in_a_custom_gradient() -> bool:
    """In such a function or its gradient, a `stop_gradient` says nothing about the true slope."""
    forward = differentiated_now()
    if forward is not None and forward.is_custom:
        return True
    return find(VariableWatcher) is not None


class DoublePrecision(Sandbox):
    """The sandbox for one run in double precision.

    Args:
        values: Other values for some variables, by the ids of their handles.
        held: What each `stop_gradient` gives, in order. The run appends those that are missing.
    """

    def __init__(self, values: dict[int, np.ndarray], held: list[Tensor] | None) -> None:
        super().__init__()
        self._values, self._held = values, held
        self._stops = 0
        self.escaped_as: DType | None = None  # the precision of the last float that went to Python
        self._disguised: list[weakref.ref[Tensor]] = []

    @block
    def running(self) -> Iterator[None]:
        try:
            with super().running():
                yield
        finally:
            for reference in self._disguised:
                if (kept := reference()) is not None:  # it must be a real tensor from now on
                    kept._array = _converted(kept._array, kept.dtype)

    def finish_building(self) -> None:
        """Nothing changes: this sandbox computes on wide copies of new variables too."""

    def tensor(self, value: np.ndarray, like: Tensor) -> Tensor:
        """A new tensor with a wide value, and the dtype and device of `like`."""
        device = like._kind.device
        result = wrap(device.backend.from_host(value), device.kinds[numpy_dtype(value_dtype(like))])
        self._disguised.append(weakref.ref(result))
        return result

    def escaped(self, tensor: Tensor) -> None:
        if tensor.dtype in dtypes.INEXACT:
            self.escaped_as = tensor.dtype.real_dtype

    def imported(self, tensor: Tensor, array: np.ndarray, dtype: DType | None) -> Tensor:
        """What NumPy computed from a wide value stays wide, under the dtype that it would have."""
        own = dtypes.as_dtype(array.dtype)
        if self.escaped_as is None or not {own, dtype or own} <= dtypes.INEXACT:
            return tensor
        result = from_host(np.array(array, numpy_dtype(_wide(dtype or own)), order="C"))
        is_ours = dtype is None and own is _wide(own)
        self._disguise(result, self.escaped_as if is_ours else (dtype or own).real_dtype)
        return result

    def _run(self, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
        if op.kernel is None and op.composite is not None:
            with self:  # it may hold a program, whose constants and dtypes must be widened too
                return op.composite(*inputs, *attrs)
        if op.reads_bits:
            return op.run(tuple(map(_narrowed, inputs)), attrs)
        if op.stops_gradient and not _is_in_a_custom_gradient():
            inputs = (self._hold(inputs[0]),)
        wide_attrs = [
            _wide(each) if type(each) is DType and op.is_builtin else each for each in attrs
        ]
        output = op.run(tuple(map(self._widened, inputs)), tuple(wide_attrs))
        if op.writes and output is None and self._is_new(inputs[0]):  # it may outlive the run
            op.run((inputs[0], *map(_narrowed, inputs[1:])), attrs)
        outputs = outputs_of(output)
        if op.is_view:
            for x, y in zip(inputs[-len(outputs) :], outputs, strict=True):
                self._disguise(y, x.dtype.real_dtype)
            return output
        declared = [each for each in attrs if type(each) is DType] + list(map(value_dtype, inputs))
        precision = next((each.real_dtype for each in declared if each in dtypes.INEXACT), None)
        for y in outputs:
            self._disguise(y, precision)
        return output

    def _hold(self, x: Tensor) -> Tensor:
        if (held := self._held) is None:
            return x
        if self._stops == len(held):
            held.append(self._widened(x))
        earlier, self._stops = held[self._stops], self._stops + 1
        fits = earlier._array.shape == x._array.shape and earlier.dtype is _wide(x.dtype)
        return wrap(earlier._array, x._kind) if fits else x

    def _disguise(self, y: Tensor, precision: DType | None) -> None:
        """Labels a wide result with the dtype that it would have had outside the checker."""
        if y.dtype in dtypes.INEXACT and precision not in (None, dtypes.float64):
            dtype = dtypes.complex64 if y.dtype.is_complex else precision
            y._kind = y._kind.device.kinds[numpy_dtype(dtype)]
            self._disguised.append(weakref.ref(y))

    def _widened(self, x: Tensor) -> Tensor:
        if is_handle(x):
            return self._copy_of(x)
        dtype = _wide(x.dtype)
        if dtype is x.dtype:
            return x
        return wrap(_converted(x._array, dtype), x._kind.device.kinds[numpy_dtype(dtype)])

    def _new_copy(self, handle: Tensor) -> Tensor:
        real = resource_of(handle)
        copy = new_handle(_wide(real.dtype), real.device, real.name)
        if handle._id in self._values:  # sharing is safe: a write copies first
            resource_of(copy).buffer = real.device.backend.from_host(self._values[handle._id])
        elif real.buffer is not None:
            resource_of(copy).buffer = _converted(real.read(), _wide(real.dtype))
        return copy
