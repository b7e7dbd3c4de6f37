"""A resource: the buffer behind a variable, with snapshot reads and copy-on-write.

A read hands out the buffer itself, and every tensor, view and tape that comes from it holds a
reference to it. So its reference count tells a writer whether anyone could see the write. If
someone could, the writer moves the resource to a copy first.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from sys import getrefcount
from typing import TypeVar

from eagerflow import dtypes, errors
from eagerflow.core.devices import Device
from eagerflow.core.tensor import Tensor, wrap
from eagerflow.kernels import Array

_Result = TypeVar("_Result")

_LIVE: weakref.WeakSet[Resource] = weakref.WeakSet()
_UNSHARED = 2  # references to a buffer: the resource's, and that of `getrefcount`'s argument


class Resource:
    """A buffer, its lock, and whether it is initialised.

    The buffer is C-contiguous and owns its memory. While `writers` is above zero nobody shares it.
    """

    __slots__ = ("__weakref__", "buffer", "device", "dtype", "lock", "name", "writers")
    shape, size = (), 1  # `Op.run` sees a resource as the array of a scalar handle

    def __init__(self, dtype: dtypes.DType, device: Device, name: str) -> None:
        self.dtype = dtype
        self.device = device
        self.name = name
        self.buffer: Array = None
        self.lock = threading.RLock()
        self.writers = 0
        _LIVE.add(self)

    @property
    def dims(self) -> tuple[int, ...] | None:
        """The shape of the value, or None while there is none."""
        return getattr(self.buffer, "shape", None)

    def read(self) -> Array:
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

    def gather(self, take: Callable[..., Array], *args: object) -> Array:
        """`take(buffer, *args)`, which must copy what it returns."""
        with self.lock:
            self._check_initialized()
            return take(self.buffer, *args)

    def assign(self, value: Array) -> None:
        """Replaces the value with a copy of `value`."""
        with self.lock:
            self.writers += 1
            try:
                is_private = self.writers > 1 or getrefcount(self.buffer) == _UNSHARED
                if is_private and self.dims == value.shape:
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

    def describe(self) -> str:
        """For error messages."""
        shape = "" if self.dims is None else list(self.dims)
        return f"variable {self.name!r} {self.dtype.name}{shape}"

    def _unshare(self) -> None:
        """Copies the buffer for a registered writer, unless other writers are using it already."""
        try:
            self._check_initialized()
            if self.writers == 1:
                self.buffer = self.buffer.copy()
        except BaseException:
            self.writers -= 1  # still under the lock, or the next writer would skip this step
            raise

    def _check_initialized(self) -> None:
        if self.buffer is None:
            raise errors.FailedPreconditionError(
                f"Error while reading resource variable {self.name!r}: it is not initialized, or "
                "it was destroyed. Give it a value with assign() or initialize()."
            )


def write(
    resources: Sequence[Resource], use_locking: bool, change: Callable[..., _Result], *args: object
) -> _Result:
    """Calls `change(buffers, *args)`, which may write to the resources' buffers in place.

    With `use_locking`, their locks are held throughout. Without it, writers may interleave.
    """
    locked: list[Resource] = []
    buffers: list[Array] = []
    try:
        if use_locking:
            for resource in sorted(set(resources), key=id):  # one global order: no deadlock
                resource.lock.acquire()
                locked.append(resource)
        for resource in resources:
            with resource.lock:
                resource.writers += 1
                if getrefcount(resource.buffer) > _UNSHARED:  # true of None too
                    resource._unshare()
                buffers.append(resource.buffer)
        return change(buffers, *args)
    finally:
        registered = resources[: len(buffers)]
        buffers.clear()  # or the next writer would take us for a reader
        for resource in registered:
            resource.writers -= 1  # no call is involved, so the GIL makes this atomic
        for resource in locked:
            resource.lock.release()


@contextmanager
def holding_locks(resources: Iterable[Resource]) -> Iterator[None]:
    """Holds their locks inside the block. They are taken in the same order as in `write`."""
    with ExitStack() as stack:
        for resource in sorted(set(resources), key=id):
            stack.enter_context(resource.lock)
        yield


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
    """A forked child has none of the threads that held a lock or were writing."""
    for resource in _LIVE:
        resource.lock = threading.RLock()
        resource.writers = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
