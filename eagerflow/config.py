"""Which devices there are, and which of them eagerflow uses: the CPU, and at most one GPU."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from eagerflow.core import devices
from eagerflow.kernels import cuda

if TYPE_CHECKING:
    import logging

__all__ = [
    "LogicalDevice",
    "PhysicalDevice",
    "experimental",
    "functions_run_eagerly",
    "get_visible_devices",
    "list_logical_devices",
    "list_physical_devices",
    "run_functions_eagerly",
    "set_soft_device_placement",
    "set_visible_devices",
]

_functions_run_eagerly = False


class PhysicalDevice(NamedTuple):
    """A processor of this machine."""

    name: str
    device_type: str


class LogicalDevice(NamedTuple):
    """A device that `device` takes."""

    name: str
    device_type: str


def list_physical_devices(device_type: str | None = None) -> list[PhysicalDevice]:
    """The CPU, and the GPUs that CuPy can use; or those of one type, "CPU" or "GPU"."""
    gpu_count, _ = cuda.count_gpus()
    found = [PhysicalDevice("/physical_device:CPU:0", "CPU")]
    found += [PhysicalDevice(f"/physical_device:GPU:{i}", "GPU") for i in range(gpu_count)]
    return [each for each in found if device_type in (None, each.device_type)]


def list_logical_devices(device_type: str | None = None) -> list[LogicalDevice]:
    """The devices in use. After this call, they cannot be changed."""
    found = [LogicalDevice(f"/device:{name}", name[:3]) for name in devices.available()]
    return [each for each in found if device_type in (None, each.device_type)]


def get_visible_devices(device_type: str | None = None) -> list[PhysicalDevice]:
    """The CPU, and the GPU that eagerflow uses or will use."""
    chosen = f"/physical_device:GPU:{devices.settings.gpu}"
    listed = list_physical_devices(device_type)
    return [each for each in listed if each.device_type == "CPU" or each.name == chosen]


def _checked(listed: PhysicalDevice | Sequence[PhysicalDevice]) -> list[PhysicalDevice]:
    given = [listed] if isinstance(listed, PhysicalDevice) else list(listed)
    if unknown := [each for each in given if each not in list_physical_devices()]:
        raise ValueError(f"{unknown} are not among list_physical_devices().")
    return given


def set_visible_devices(
    devices: PhysicalDevice | Sequence[PhysicalDevice], device_type: str | None = None
) -> None:
    """Uses the first of these GPUs, or none. Call it before the first tensor is made."""
    gpus = [each for each in _checked(devices) if each.device_type == "GPU"]
    if device_type in (None, "GPU"):
        _choose_gpu(int(gpus[0].name.rpartition(":")[2]) if gpus else None)


def _choose_gpu(ordinal: int | None) -> None:
    if devices.settings.devices and ordinal != devices.settings.gpu and cuda.count_gpus()[0]:
        raise RuntimeError("The visible devices cannot change once a tensor has been made.")
    devices.settings.gpu = ordinal


def set_soft_device_placement(enabled: bool) -> None:
    """Sets what `device` does for a missing device: warn and use the CPU if True, else raise."""
    devices.settings.soft_placement = bool(enabled)


def run_functions_eagerly(run_eagerly: bool) -> None:
    """With True, `function` records nothing and just calls what it decorates, for debugging."""
    global _functions_run_eagerly
    _functions_run_eagerly = bool(run_eagerly)


def functions_run_eagerly() -> bool:
    """Whether `run_functions_eagerly` has turned recording off."""
    return _functions_run_eagerly


def get_logger() -> logging.Logger:
    """The `logging.Logger` of this package. It is for your own use: eagerflow logs nothing."""
    import logging

    return logging.getLogger("eagerflow")


def set_memory_growth(device: PhysicalDevice, enable: bool) -> None:
    """Accepts True: memory is always taken from the GPU as it is needed, never all at once."""
    if _checked(device)[0].device_type != "GPU" or not enable:
        raise ValueError("Memory growth applies to GPUs, and cannot be turned off.")


def enable_tensor_float_32_execution(enabled: bool) -> None:
    """Sets whether a GPU may round the factors of float32 products to 10 bits of fraction.

    It may by default.
    """
    cuda.settings.uses_tensor_float_32 = bool(enabled)


def tensor_float_32_execution_enabled() -> bool:
    """Whether a GPU may use TensorFloat-32: see `enable_tensor_float_32_execution`."""
    return cuda.settings.uses_tensor_float_32


experimental = sys.modules[f"{__name__}.experimental"] = ModuleType(
    f"{__name__}.experimental", "What TensorFlow keeps under this name."
)
_EXPERIMENTAL = (
    enable_tensor_float_32_execution,
    list_logical_devices,
    list_physical_devices,
    set_memory_growth,
    set_visible_devices,
    tensor_float_32_execution_enabled,
)
vars(experimental).update({each.__name__: each for each in _EXPERIMENTAL})
vars(experimental)["__all__"] = [each.__name__ for each in _EXPERIMENTAL]
