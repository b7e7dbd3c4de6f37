"""A resource: the buffer behind a variable, with snapshot reads and copy-on-write.

A read hands out the buffer itself, and every tensor, view and tape that comes from it holds a
reference to it. So its reference count tells a writer whether anyone could see the write. If
someone could, the writer moves the resource to a copy first.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eagerflow import dtypes, errors
from eagerflow.core.devices import Device
from eagerflow.core.shapes import TensorShape, known_shape
from eagerflow.core.tensor import Tensor

_LIVE: weakref.WeakSet[Resource] = weakref.WeakSet()


class Resource:
    """A buffer, its lock, and whether it is initialised.

    The buffer is C-contiguous and owns its memory. While `writers` is above zero nobody shares it.
    """

    __slots__ = ("__weakref__", "buffer", "device", "dtype", "lock", "name", "writers")

    def __init__(self, dtype: dtypes.DType, device: Device, name: str) -> None:
        self.dtype = dtype
        self.device = device
        self.name = name
        self.buffer: Any = None
        self.lock = threading.RLock()
        self.writers = 0
        _LIVE.add(self)

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The shape of the value, or None while there is none."""
        return getattr(self.buffer, "shape", None)

    def read(self) -> Any:
        """A snapshot of the value."""
        # No lock: we take our reference before we look for writers, and a writer registers before
        # it counts references, so at least one of the two sees the other.
        buffer = self.buffer
        if not self.writers and buffer is not None:
            return buffer
        del buffer
        with self.lock:
            self._check_initialized()
            return self.buffer.copy() if self.writers else self.buffer

    def gather(self, take: Callable[..., Any], *args: Any) -> Any:
        """`take(buffer, *args)`, which must copy what it returns."""
        with self.lock:
            self._check_initialized()
            return take(self.buffer, *args)

    def assign(self, value: Any) -> None:
        """Replaces the value with a copy of `value`."""
        with self.lock:
            self.writers += 1
            try:
                if self.shape == value.shape and (self.writers > 1 or not self._is_shared()):
                    self.buffer[...] = value
                else:
                    self.buffer = value.copy(order="C")
            finally:
                self.writers -= 1

    def zero_initialize(self, shape: tuple[int, ...]) -> None:
        """Gives a resource without a value one of zeros."""
        with self.lock:
            if self.buffer is not None:
                raise errors.InvalidArgumentError(
                    f"ZeroVarInitializer: input is already initialized (variable {self.name!r})."
                )
            self.buffer = self.device.backend.zeros(shape, dtypes.numpy_dtype(self.dtype))

    def destroy(self) -> bool:
        """Drops the value, and returns whether there was one."""
        with self.lock:
            existed, self.buffer = self.buffer is not None, None
            return existed

    def _begin_write(self) -> Any:
        with self.lock:
            self.writers += 1
            try:
                if self.buffer is None:
                    self._check_initialized()
                if self.writers == 1 and self._is_shared():
                    self.buffer = self.buffer.copy()
            except BaseException:
                self.writers -= 1
                raise
            return self.buffer

    def _is_shared(self) -> bool:
        return sys.getrefcount(self.buffer) > 2  # ours, and the argument's

    def _check_initialized(self) -> None:
        if self.buffer is None:
            raise errors.FailedPreconditionError(
                f"Error while reading resource variable {self.name!r}: it is not initialized, or "
                "it was destroyed. Give it a value with assign() or initialize()."
            )


def write(
    resources: Sequence[Resource], use_locking: bool, change: Callable[..., Any], *args: Any
) -> Any:
    """Calls `change(buffers, *args)`, which may write to the resources' buffers in place.

    With `use_locking`, their locks are held throughout. Without it, writers may interleave.
    """
    locked: list[Resource] = []
    buffers: list[Any] = []
    try:
        if use_locking:
            for resource in sorted(set(resources), key=id):  # one global order: no deadlock
                resource.lock.acquire()
                locked.append(resource)
        for resource in resources:
            buffers.append(resource._begin_write())
        return change(buffers, *args)
    finally:
        begun = resources[: len(buffers)]
        buffers.clear()  # or the next writer would take us for a reader
        for resource in begun:
            with resource.lock:
                resource.writers -= 1
        for resource in locked:
            resource.lock.release()


class Handle(Tensor):
    """The scalar tensor that stands for a resource. Its array is the `Resource` itself."""

    __slots__ = ()
    _array: Resource

    def __init__(self, resource: Resource) -> None:
        super().__init__(resource, resource.device.handle_kind)

    @property
    def shape(self) -> TensorShape:
        """Always that of a scalar."""
        return known_shape(())

    def _escape(self) -> np.ndarray:
        raise TypeError("A resource handle has no value. Read it with raw_ops.ReadVariableOp.")

    def _describe(self) -> str:
        resource = self._array
        shape = "" if resource.shape is None else list(resource.shape)
        return f"variable {resource.name!r} {resource.dtype.name}{shape}"

    def __repr__(self) -> str:
        return f"<tf.Tensor: shape=(), dtype=resource, {self._describe()}>"

    __str__ = __repr__


def _forget_other_threads() -> None:
    """A forked child has none of the threads that held a lock or were writing."""
    for resource in _LIVE:
        resource.lock = threading.RLock()
        resource.writers = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
