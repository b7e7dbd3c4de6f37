"""A resource: the buffer behind a variable, with snapshot reads and copy-on-write.

A read hands out the buffer itself, and every tensor, view and tape that comes from it holds a
reference to it. So its reference count tells a writer whether anyone could see the write. If
someone could, the writer moves the resource to a copy first.

Ctrl-C can strike after any call, and on entering any Python function. So the clean-ups here call
nothing from Python.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, repeat, takewhile
from operator import attrgetter
from sys import getrefcount
from typing import TypeAlias, TypeVar

from eagerflow import dtypes, errors
from eagerflow.core.devices import Device
from eagerflow.core.tensor import Tensor, wrap
from eagerflow.interrupts import acquire, entry_ref, release, with_lock
from eagerflow.kernels import Array

_Result = TypeVar("_Result")

_LIVE: dict[int, weakref.ref[Resource]] = {}
_UNSHARED = 2  # references to a buffer: the resource's, and that of `getrefcount`'s argument
_HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()
_lock_of, _buffer_of = attrgetter("lock"), attrgetter("buffer")
# A token for one write: a list that is not empty while the write lasts. Emptying it ends the write
# for all its resources at once.
_Writer: TypeAlias = list[bool]


class Resource:
    """A buffer, its lock, and whether it is initialised.

    The buffer is C-contiguous and owns its memory. While any of `writers` lasts, nobody shares it.
    """

    __slots__ = ("__weakref__", "buffer", "device", "dtype", "lock", "name", "writers")
    shape, size = (), 1  # `Op.run` sees a resource as the array of a scalar handle

    def __init__(self, dtype: dtypes.DType, device: Device, name: str) -> None:
        self.dtype = dtype
        self.device = device
        self.name = name
        self.buffer: Array = None
        self.lock = threading.RLock()
        self.writers: tuple[_Writer, ...] = ()
        _LIVE[id(self)] = entry_ref(self, _LIVE, id(self))

    @property
    def dims(self) -> tuple[int, ...] | None:
        """The shape of the value, or None while there is none."""
        return getattr(self.buffer, "shape", None)

    def read(self) -> Array:
        """A snapshot of the value."""
        # No lock: we take our reference before we look for writers, and a writer registers before
        # it counts references, so one of the two sees the other. Only the GIL ensures that.
        buffer = self.buffer
        if not any(self.writers) and buffer is not None and _HAS_GIL:
            return buffer
        del buffer
        return self.gather(lambda buffer: buffer.copy() if any(self.writers) else buffer)

    def gather(self, take: Callable[..., Array], *args: object) -> Array:
        """`take(buffer, *args)` under the lock. It must copy what it returns."""
        return with_lock(self.lock, lambda: take(self._initialized_buffer(), *args))

    def assign(self, value: Array) -> None:
        """Replaces the value with a copy of `value`."""
        with_lock(self.lock, self._assign, value)

    def _assign(self, value: Array) -> None:
        others = self.writers
        try:
            self.writers = (*others, [True])
            is_private = any(others) or getrefcount(self.buffer) == _UNSHARED
            if is_private and self.dims == value.shape:
                self.buffer[...] = value
            else:
                self.buffer = value.copy(order="C")
        finally:
            self.writers = others

    def zero_initialize(self, shape: tuple[int, ...]) -> None:
        """Gives a resource without a value one of zeros."""
        with_lock(self.lock, self._zero_initialize, shape)

    def _zero_initialize(self, shape: tuple[int, ...]) -> None:
        if self.buffer is not None:
            raise errors.InvalidArgumentError(
                f"ZeroVarInitializer: input is already initialized (variable {self.name!r})."
            )
        self.buffer = self.device.backend.zeros(shape, dtypes.numpy_dtype(self.dtype))

    def destroy(self) -> bool:
        """Drops the value, and returns whether there was one."""
        return with_lock(self.lock, self._destroy)

    def _destroy(self) -> bool:
        existed, self.buffer = self.buffer is not None, None
        return existed

    def describe(self) -> str:
        """The variable's name, dtype and shape, for error messages."""
        shape = "" if self.dims is None else list(self.dims)
        return f"variable {self.name!r} {self.dtype.name}{shape}"

    def _unshare(self, others: tuple[_Writer, ...]) -> None:
        """Copies the buffer for a registered writer, unless other writers are using it already."""
        buffer = self._initialized_buffer()
        if not any(others):
            self.buffer = buffer.copy()

    def _initialized_buffer(self) -> Array:
        if self.buffer is None:
            raise errors.FailedPreconditionError(
                f"Error while reading resource variable {self.name!r}: it is not initialized, or "
                "it was destroyed. Give it a value with assign() or initialize()."
            )
        return self.buffer


def write(
    resources: Sequence[Resource], use_locking: bool, change: Callable[..., _Result], *args: object
) -> _Result:
    """Calls `change(buffers, *args)`, which may write to the resources' buffers in place.

    With `use_locking`, their locks are held throughout. Without it, writers may interleave.
    """
    if use_locking:
        return with_locks(resources, write_alone, resources, change, *args)
    buffers: list[Array] = []
    writer = [True]
    alone = (writer,)
    try:
        # The iterator takes each lock, so that Ctrl-C cannot strike before `try`: see `with_lock`.
        for resource, _ in zip(resources, map(acquire, map(_lock_of, resources))):  # noqa: B905
            others = resource.writers
            try:
                resource.writers = (*filter(None, others), writer) if any(others) else alone
                if getrefcount(resource.buffer) > _UNSHARED:  # a missing buffer lands here too
                    resource._unshare(others)
                buffers.append(resource.buffer)
            except BaseException:
                resource.writers = others  # under the lock, or the next writer would not copy
                raise
            finally:
                resource.lock.release()
        return change(buffers, *args)
    finally:
        del buffers[:]  # or the next writer would take us for a reader
        del writer[:]


def write_alone(
    resources: Sequence[Resource], change: Callable[..., _Result], *args: object
) -> _Result:
    """A faster `write`, for a caller that holds the resources' locks already."""
    buffers: list[Array] = []
    writer = [True]
    try:
        _register(writer, resources)
        buffers += map(_buffer_of, resources)
        return change(buffers, *args)
    finally:
        del buffers[:], writer[:]


def _register(writer: _Writer, resources: Sequence[Resource]) -> None:
    """Marks the resources as being written, and copies the buffers that a read still shares.

    The loop must not stand in the caller's `try`: in Python 3.14, Ctrl-C at the end of a loop that
    ends in an `if` skips the `finally` around it.
    """
    alone = (writer,)
    for resource in resources:
        others = resource.writers
        resource.writers = (*filter(None, others), writer) if any(others) else alone
        if getrefcount(resource.buffer) > _UNSHARED:
            resource._unshare(others)


def with_locks(
    resources: Iterable[Resource], function: Callable[..., _Result], *args: object
) -> _Result:
    """Calls a function while holding the locks of all the resources.

    It takes all the locks or none, and holds none while it waits, so it cannot deadlock.
    """
    locks = list(map(_lock_of, resources))
    while True:
        held: list[threading.RLock] = []
        releases = map(release, held)
        try:
            were_free = takewhile(bool, map(acquire, locks, repeat(False)))
            held.extend(compress(locks, were_free))  # one call takes each lock and notes it
            if len(held) == len(locks):
                return function(*args)
        finally:
            _ = [*releases]
        with_lock(locks[len(held)], bool)  # waits until that one is free


def new_handle(dtype: dtypes.DType, device: Device, name: str) -> Tensor:
    """The scalar tensor that stands for a new resource. Kernels get the `Resource` for it."""
    return wrap(Resource(dtype, device, name), device.handle_kind)


def resource_of(handle: Tensor) -> Resource:
    """The resource behind a handle. Nothing outside `core` reads a handle's `_array`."""
    return handle._array


def is_handle(value: object) -> bool:
    """Whether `value` came from `new_handle`."""
    return type(value) is Tensor and value._kind.dtype is dtypes.resource


def _forget_other_threads() -> None:
    """Resets all locks and writers in a forked child, where the threads that held them are gone."""
    for resource in filter(None, [each() for each in _LIVE.copy().values()]):
        resource.lock = threading.RLock()
        resource.writers = ()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
