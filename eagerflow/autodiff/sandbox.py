"""Runs a function in double precision, on copies of all the state that it touches.

Each tensor keeps the dtype that it would have had, so the function takes the same branches and
meets the same dtype checks. Only its array is wide. Random state is a variable like any other, so
each run draws the same numbers.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from eagerflow import dtypes
from eagerflow.array.casting import BITCAST, STOP_GRADIENT
from eagerflow.autodiff.custom import OVERRIDE, VariableWatcher
from eagerflow.autodiff.journal import differentiated_now, outputs_of
from eagerflow.autodiff.links import dtype_of
from eagerflow.core.devices import Kind
from eagerflow.core.op import Op
from eagerflow.core.recording import Recorder, note_beyond_ops, quietly, threads
from eagerflow.core.resource import Resource, is_handle
from eagerflow.core.tensor import Tensor, from_host, ids, wrap
from eagerflow.dtypes import DType, numpy_dtype
from eagerflow.kernels import Array
from eagerflow.variables import late_restores
from eagerflow.variables.updates import updated_by


def _wide(dtype: DType) -> DType:
    return dtypes.complex128 if dtype.is_complex else dtypes.float64 if dtype.is_floating else dtype


def _converted(array: Array, dtype: DType) -> Array:
    return quietly(array.astype, numpy_dtype(dtype), copy=False)


def _twin(tensor: Tensor, array: Any, kind: Kind) -> Tensor:
    """Another value under the same id, so tapes take it for the same tensor."""
    twin = wrap(array, kind)
    twin._id = tensor._id
    return twin


def wide_value(link: Tensor) -> np.ndarray:
    """The value of a tensor or handle on the host, in double precision."""
    array = link._array.read() if is_handle(link) else link._array
    return _converted(link._kind.device.backend.to_host(array), _wide(dtype_of(link)))


def _is_in_a_custom_gradient(recorders: tuple[Recorder, ...]) -> bool:
    """In such a function or its gradient, a `stop_gradient` says nothing about the true slope."""
    forward = differentiated_now()
    if forward is not None and forward.is_custom:
        return True
    return any(isinstance(recorder, VariableWatcher) for recorder in recorders)


class Sandbox(Recorder):
    """A mode for one run.

    Args:
        values: Other values for some variables, by the ids of their handles.
        held: What each `stop_gradient` gives, in order. The run appends those that are missing.
        widens: False only protects the state. That suits a first run, which may create variables.
    """

    def __init__(
        self, values: dict[int, np.ndarray], held: list[Tensor] | None, widens: bool = True
    ) -> None:
        self._values, self._held, self._widens = values, held, widens
        self._stops = 0
        self.escaped_as: DType | None = None  # the precision of the last float that went to Python
        self._start = next(ids)
        self._outer = threads.state.mode
        self._copies: dict[int, Tensor] = {}
        self._disguised: list[weakref.ref[Tensor]] = []

    @contextmanager
    def running(self, *recorders: Recorder) -> Iterator[None]:
        """Takes over the thread. The caller's tapes see nothing of it."""
        note_beyond_ops("it ran a function on trial", is_lasting=False)
        thread = threads.state
        before = thread.recorders, thread.mode, thread.backward_pass, thread.converting
        thread.recorders, thread.mode, thread.backward_pass = (self, *recorders), self, ((), ())
        thread.converting = self._converted_array if self._widens else None
        building, late_restores.postponed.ids = late_restores.postponed.ids, None
        try:
            yield
        finally:
            thread.recorders, thread.mode, thread.backward_pass, thread.converting = before
            late_restores.postponed.ids = building
            for reference in self._disguised:
                if (kept := reference()) is not None:  # it must be a real tensor from now on
                    kept._array = _converted(kept._array, kept.dtype)

    def tensor(self, value: np.ndarray, like: Tensor) -> Tensor:
        """A new tensor with a wide value, and the dtype and device of `like`."""
        device = like._kind.device
        result = wrap(device.backend.from_host(value), device.kinds[numpy_dtype(dtype_of(like))])
        self._disguised.append(weakref.ref(result))
        return result

    def escaped(self, tensor: Tensor) -> None:
        if tensor.dtype in dtypes.INEXACT:
            self.escaped_as = tensor.dtype.real_dtype

    def _converted_array(self, array: np.ndarray, dtype: DType | None) -> Tensor:
        """What NumPy computed from a wide value stays wide, under the dtype that it would have."""
        own = dtypes.as_dtype(array.dtype)
        if self.escaped_as is None or (dtype or own) not in dtypes.INEXACT:
            return from_host(np.array(array, numpy_dtype(dtype or own), order="C"))
        result = from_host(np.array(array, numpy_dtype(_wide(dtype or own)), order="C"))
        is_ours = dtype is None and own is _wide(own)
        self._disguise(result, self.escaped_as if is_ours else (dtype or own).real_dtype)
        return result

    def __call__(self, op: Op, inputs: tuple[Tensor, ...], attrs: tuple[Any, ...]) -> Any:
        if updated_by(attrs):
            raise ValueError(f"The function runs {op.name}. Check the loss, not the training step.")
        thread = threads.state
        recorders, thread.recorders = thread.recorders, ()
        try:
            is_held = op is STOP_GRADIENT and not _is_in_a_custom_gradient(recorders)
            output = self._run(op, (self._hold(inputs[0]),) if is_held else inputs, attrs)
        finally:
            thread.recorders = recorders
        thread.mode = self  # for the ops that forward mode runs now
        try:
            for recorder in recorders:
                recorder.record(op, inputs, output, attrs)
        finally:
            thread.mode = None
        return output

    def _run(self, op: Op, inputs: tuple[Tensor, ...], attrs: tuple[Any, ...]) -> Any:
        run: Callable[..., Any] = self._outer or Op.run
        if op is BITCAST or not self._widens:
            return run(op, tuple([self._narrow(x) for x in inputs]), attrs)
        wide_attrs = tuple([_wide(each) if type(each) is DType else each for each in attrs])
        output = run(op, tuple([self._widened(x) for x in inputs]), wide_attrs)
        if output is None and is_handle(inputs[0]) and self._is_new(inputs[0]):
            run(op, (inputs[0], *map(self._narrow, inputs[1:])), attrs)  # it may outlive the run
        declared = [each for each in attrs if type(each) is DType] + list(map(dtype_of, inputs))
        precision = next((each.real_dtype for each in declared if each in dtypes.INEXACT), None)
        for position, y in enumerate(outputs_of(output)):
            if op is OVERRIDE:
                precision = inputs[attrs[0] + position].dtype.real_dtype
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
        if y.dtype in dtypes.INEXACT and precision not in (None, dtypes.float64):
            dtype = dtypes.complex64 if y.dtype.is_complex else precision
            y._kind = y._kind.device.kinds[numpy_dtype(dtype)]
            self._disguised.append(weakref.ref(y))

    def protect_new_variables(self) -> None:
        """From now on, the variables that this run has made are copied like any others."""
        if not self._widens:
            self._start = next(ids)

    def _is_new(self, handle: Tensor) -> bool:
        return handle._id > self._start

    def _narrow(self, x: Tensor) -> Tensor:
        if is_handle(x):
            return x if self._is_new(x) else self._copy_of(x, dtype_of(x))
        return _twin(x, _converted(x._array, x.dtype), x._kind)

    def _widened(self, x: Tensor) -> Tensor:
        dtype = _wide(dtype_of(x))
        if is_handle(x):
            return self._copy_of(x, dtype)
        if dtype is x.dtype:
            return x
        return _twin(x, _converted(x._array, dtype), x._kind.device.kinds[numpy_dtype(dtype)])

    def _copy_of(self, handle: Tensor, dtype: DType) -> Tensor:
        if handle._id not in self._copies:
            real = handle._array
            copy = Resource(dtype, real.device, real.name)
            # Shared buffers are safe: a write copies first.
            if handle._id in self._values:
                copy.buffer = real.device.backend.from_host(self._values[handle._id])
            elif real.buffer is not None:
                copy.buffer = _converted(real.read(), dtype)
            self._copies[handle._id] = _twin(handle, copy, handle._kind)
        return self._copies[handle._id]
