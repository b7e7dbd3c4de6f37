"""Where tensors live, and which back end runs their kernels."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from eagerflow import dtypes
from eagerflow.core.recording import threads
from eagerflow.kernels import Backend
from eagerflow.kernels.cpu import CpuBackend


class Kind:
    """A dtype on a device. Each exists once, so one dictionary lookup picks an op's kernel."""

    __slots__ = ("device", "differentiable", "dtype", "is_half")

    def __init__(self, dtype: dtypes.DType, device: Device) -> None:
        self.dtype = dtype
        self.device = device
        self.differentiable = dtype in dtypes.INEXACT or dtype is dtypes.resource
        self.is_half = dtype in dtypes.HALF


class _Kinds(dict[np.dtype, Kind]):
    def __init__(self, device: Device) -> None:
        self.device = device

    def __missing__(self, numpy_dtype: np.dtype) -> Kind:
        return self.setdefault(numpy_dtype, Kind(dtypes.as_dtype(numpy_dtype), self.device))


class Device:
    """A place for arrays. `kinds` maps an array's dtype to its `Kind` here."""

    def __init__(self, short_name: str, backend: Backend) -> None:
        self.short_name = short_name
        self.name = f"/job:localhost/replica:0/task:0/device:{short_name}"
        self.backend = backend
        self.kinds = _Kinds(self)
        self.handle_kind = Kind(dtypes.resource, self)


CPU = Device("CPU:0", CpuBackend())
DEVICES = {CPU.short_name: CPU}
_NAME = r"(?:/?(?:job|replica|task):\w+)*/?(?:(?:device:)?([a-z_]+)(?::(\d+|\*))?)?"


def current_device() -> Device:
    """The device on which this thread makes new tensors."""
    return threads.state.device or CPU


def _find(name: Any) -> Device | None:
    if name is None:
        return None
    match = re.fullmatch(_NAME, name, re.IGNORECASE) if isinstance(name, str) else None
    if match is None or (match[1] or "CPU").upper() not in ("CPU", "GPU", "TPU"):
        raise ValueError(f"{name!r} is not a device name such as '/CPU:0'.")
    if match[1] is None:
        return threads.state.device
    short_name = f"{match[1].upper()}:{(match[2] or '0').replace('*', '0')}"
    if short_name not in DEVICES:
        # TensorFlow's soft placement, made audible.
        warnings.warn(f"eagerflow has no device {short_name}; using the CPU.", stacklevel=4)
    return DEVICES.get(short_name, CPU)


@contextmanager
def device(device_name: str | None) -> Iterator[None]:
    """Makes new tensors and variables on a device, such as `"/CPU:0"`, in this thread."""
    thread = threads.state
    outer, thread.device = thread.device, _find(device_name)
    try:
        yield
    finally:
        thread.device = outer
