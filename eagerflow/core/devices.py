"""Where tensors live, and which back end runs their kernels."""

from __future__ import annotations

import re
import threading
import warnings

import numpy as np

from eagerflow import dtypes
from eagerflow.core.interpreters import threads
from eagerflow.kernels import Array, Backend, Gpu, cuda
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
_NAME = r"(?:/?(?:job|replica|task):\w+)*/?(?:(?:device:)?([a-z_]+)(?::(\d+|\*))?)?"
_MOST_HOST_INTEGERS = 16


class DeviceSettings:
    """What `eagerflow.config` chooses, and the devices, once the first tensor has needed them."""

    def __init__(self) -> None:
        self.gpu: int | None = 0
        self.soft_placement = True
        self.devices: dict[str, Device] = {}
        self.default: Device | None = None
        self.gpu_backend: Gpu | None = None


settings = DeviceSettings()
_discovery = threading.Lock()


def available() -> dict[str, Device]:
    """The devices by short name. CuPy is imported here, not with the package."""
    if settings.default is not None:  # no lock, which a forked child might find held
        return settings.devices
    with _discovery:
        if settings.default is None:
            found = [CPU]
            if settings.gpu is not None and cuda.count_gpus()[0]:
                from eagerflow.kernels.cuda.backend import CudaBackend

                settings.gpu_backend = CudaBackend(settings.gpu)
                found.append(Device("GPU:0", settings.gpu_backend))
            settings.devices = {each.short_name: each for each in found}
            settings.default = found[-1]
    return settings.devices


def current_device() -> Device:
    """The device on which this thread makes new tensors: the GPU, if there is one."""
    return threads.state.device or settings.default or [*available().values()][-1]


def gpu_backend() -> Gpu:
    """The GPU's back end. Only call this with an array on the GPU at hand, so that there is one."""
    assert settings.gpu_backend is not None
    return settings.gpu_backend


def stays_on_host(array: Array) -> bool:
    """Whether to keep an array on the host: a few int32s are likely a shape, which Python reads."""
    return (
        type(array) is np.ndarray and array.size <= _MOST_HOST_INTEGERS and array.dtype == np.int32
    )


def transfer(array: Array, source: Device, target: Device) -> Array:
    """The array, copied from `source` to `target` if those differ."""
    return array if source is target else target.backend.from_host(source.backend.to_host(array))


def find(name: str | None) -> Device | None:
    """The device that a name such as "/GPU:0" means."""
    if name is None:
        return None
    match = re.fullmatch(_NAME, name, re.IGNORECASE) if isinstance(name, str) else None
    if match is None or (match[1] or "CPU").upper() not in ("CPU", "GPU", "TPU"):
        raise ValueError(f"{name!r} is not a device name such as '/CPU:0'.")
    if match[1] is None:
        return threads.state.device
    number = "0" if match[2] in (None, "*") else match[2]
    short_name = f"{match[1].upper()}:{number}"
    if short_name in available():
        return available()[short_name]
    why_no_gpu = cuda.count_gpus()[1] if short_name.startswith("GPU") else ""
    reason = why_no_gpu or f"It uses {list(available())}."
    message = f"eagerflow has no device {short_name}. {reason}"
    if not settings.soft_placement:
        raise RuntimeError(message)
    warnings.warn(f"{message} Using the CPU.", stacklevel=4)
    return CPU
