"""The older ways to ask for a GPU. See `config.list_physical_devices`."""

from eagerflow import config, errors


def gpu_device_name() -> str:
    """The name of the GPU in use, or "" without one."""
    return "".join(each.name for each in config.list_logical_devices("GPU"))


def is_gpu_available(cuda_only: bool = False, min_cuda_compute_capability: None = None) -> bool:
    """Whether a GPU is in use. `cuda_only` changes nothing, since only CUDA is supported."""
    if min_cuda_compute_capability is not None:
        raise errors.UnimplementedError("min_cuda_compute_capability is not supported.")
    return bool(gpu_device_name())
