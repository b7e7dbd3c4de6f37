"""Values by name, in files that no object is restored from."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from eagerflow import dtypes, errors
from eagerflow.core.conversion import as_tensor
from eagerflow.core.interpreters import note_beyond_ops
from eagerflow.core.tensor import Tensor, TensorLike, from_host
from eagerflow.interrupts import uninterrupted
from eagerflow.train import files, index
from eagerflow.train.atomic import PathLike
from eagerflow.variables.variable import Variable


def _file_in(place: PathLike) -> PathLike:
    if os.path.isdir(place):
        return index.latest_checkpoint(place) or place
    return place


def list_variables(ckpt_dir_or_file: PathLike) -> list[tuple[str, list[int]]]:
    """The name and shape of each value in a checkpoint, or in the latest of a folder."""
    return sorted(load_checkpoint(ckpt_dir_or_file).get_variable_to_shape_map().items())


def load_variable(ckpt_dir_or_file: PathLike, name: str) -> np.ndarray:
    """One value, by its name in `list_variables`."""
    with files.opened(_file_in(ckpt_dir_or_file)) as reader:
        if name not in reader.entries:
            raise errors.NotFoundError(f"{reader.path} has no {name!r}. See train.list_variables.")
        return reader.read(name)


class CheckpointReader:
    """What `load_checkpoint` returns. It reads a value when that is asked for."""

    def __init__(self, place: PathLike) -> None:
        with files.opened(_file_in(place)) as reader:
            self._path, self._entries = reader.path.absolute(), reader.entries

    def has_tensor(self, tensor_str: str) -> bool:
        """Whether there is a value of this name."""
        return tensor_str in self._entries

    def get_tensor(self, tensor_str: str) -> np.ndarray:
        """The value of this name."""
        return load_variable(self._path, tensor_str)

    def get_variable_to_shape_map(self) -> dict[str, list[int]]:
        """The shape of each value."""
        return {name: list(shape) for name, (_, shape) in self._entries.items()}

    def get_variable_to_dtype_map(self) -> dict[str, dtypes.DType]:
        """The dtype of each value."""
        return {name: dtypes.as_dtype(dtype) for name, (dtype, _) in self._entries.items()}


def load_checkpoint(ckpt_dir_or_file: PathLike) -> CheckpointReader:
    """A reader for the values of a checkpoint, or of the latest of a folder."""
    return CheckpointReader(ckpt_dir_or_file)


def load_tensors(path: PathLike) -> dict[str, Tensor]:
    """All tensors of a safetensors file by name, whoever wrote it."""
    with files.opened(_file_in(path)) as reader:
        arrays = reader.read_all()
    # Nobody else has these arrays, so the tensors need no copies of them.
    return {name: from_host(arrays.pop(name)) for name in list(arrays)}


def save_tensors(path: PathLike, tensors: Mapping[str, TensorLike]) -> None:
    """Writes tensors, variables or arrays by name, as a plain safetensors file at this path."""
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise TypeError("save_tensors takes a path, and then a dictionary with strings as keys.")
    note_beyond_ops("it saves tensors", "Do that outside the function.")
    arrays = {}
    for name, value in tensors.items():
        tensor = as_tensor(value._master_copy() if isinstance(value, Variable) else value)
        if tensor.dtype is dtypes.complex128 or name == "__metadata__":
            raise ValueError(f"safetensors cannot hold {name!r}, a {tensor._describe()}.")
        arrays[name] = np.asarray(tensor._escape(), order="C")
    uninterrupted(files.write_plain, Path(path), arrays)
