"""The checkpoint file: safetensors, with a manifest. docs/checkpoint-format.md describes it."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from eagerflow import dtypes, errors
from eagerflow.interrupts import block, imported
from eagerflow.train.atomic import PathLike, replacing

if TYPE_CHECKING:
    from safetensors import safe_open

VERSION = 1
SUFFIX = ".safetensors"
FROM_TENSORFLOW = (
    "eagerflow cannot read TensorFlow's own checkpoints. To convert one, load it in TensorFlow, "
    "call numpy.savez('weights.npz', *model.get_weights()) there, and here "
    "model.set_weights(list(numpy.load('weights.npz').values()))."
)
_FOREIGN_STARTS = (b"\x89HDF", b"PK\x03\x04")  # Keras's .h5 and .keras files
_FOREIGN_NAMES = r"checkpoint|.*\.(index|pb|weights\.json|data-\d+-of-\d+)"
_DTYPE_NAMES = {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"} | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind in ("float", "int", "uint")
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}


def _bytes_checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


def write(path: Path, arrays: dict[str, np.ndarray], extras: dict[str, object]) -> None:
    """Saves named arrays, and further entries of the manifest, all at once or not at all."""
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    entries = {
        name: {"dtype": array.dtype.name, "shape": array.shape, "crc32": _bytes_checksum(array)}
        for name, array in arrays.items()
    }
    manifest = json.dumps({"tensors": entries, **extras})
    metadata = {
        "eagerflow_format": str(VERSION),
        "manifest": manifest,
        "manifest_crc32": str(zlib.crc32(manifest.encode())),
    }
    stored = {
        name: array[..., None].view(np.float64) if array.dtype == np.complex128 else array
        for name, array in arrays.items()
    }
    write_plain(path, stored, metadata)


def write_plain(
    path: Path, arrays: dict[str, np.ndarray], metadata: dict[str, str] | None = None
) -> None:
    """Saves contiguous arrays as they are, all at once or not at all."""
    imported("safetensors.numpy")
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    with replacing(path) as draft:
        try:
            save_file(arrays, draft, metadata)
        except SafetensorError as error:
            raise OSError(f"Could not write {path}: {error}") from None


def is_from_tensorflow(folder: Path) -> bool:
    """Whether a folder holds TensorFlow's checkpoints, or a SavedModel."""
    return (folder / "saved_model.pb").exists() or any(folder.glob("*.data-?????-of-?????"))


def find(name: PathLike, is_exact: bool) -> Path:
    """The file that a path stands for: itself, or the one that a save made of that prefix."""
    given = Path(name)
    suffixed = Path(f"{given}{SUFFIX}")
    for path in (given, suffixed) if is_exact else (suffixed, given):
        if path.is_file():
            return path
    if Path(f"{given}.index").exists() or is_from_tensorflow(given):
        raise errors.UnimplementedError(f"{given}: {FROM_TENSORFLOW}")
    hint = " It is a folder: see train.latest_checkpoint." if given.is_dir() else ""
    raise errors.NotFoundError(f"There is no checkpoint at {given}.{hint}")


class Reader:
    """An open file whose header is sound. `entries` has each array's dtype and shape."""

    def __init__(self, path: Path, file: safe_open) -> None:
        self.path, self._file = path, file
        metadata = file.metadata() or {}
        self.is_checkpoint = not metadata.keys().isdisjoint(("eagerflow_format", "manifest_crc32"))
        parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 - no mapping
        stored = {name: (part.get_dtype(), tuple(part.get_shape())) for name, part in parts.items()}
        if unknown := {kind for kind, _ in stored.values()} - _DTYPE_NAMES.keys():
            raise errors.UnimplementedError(f"{path} holds the dtypes {sorted(unknown)}.")
        self.entries = {name: (_DTYPE_NAMES[kind], shape) for name, (kind, shape) in stored.items()}
        self.manifest = self._checked_manifest(metadata) if self.is_checkpoint else {}

    def _damaged(self, reason: str) -> errors.DataLossError:
        return errors.DataLossError(f"{self.path} was altered or damaged: {reason}.")

    def _checked_manifest(self, metadata: dict[str, str]) -> dict[str, Any]:
        version, text = metadata.get("eagerflow_format", ""), metadata.get("manifest", "")
        if version.isdecimal() and int(version[:9]) > VERSION:
            raise errors.UnimplementedError(
                f"{self.path} has format version {version[:9]}, and this eagerflow reads up to "
                f"{VERSION}. Upgrade eagerflow."
            )
        checksum = str(zlib.crc32(text.encode()))
        if version != str(VERSION) or checksum != metadata.get("manifest_crc32"):
            raise self._damaged("its manifest fails the checksum")
        manifest = json.loads(text)
        listed = {name: (e["dtype"], tuple(e["shape"])) for name, e in manifest["tensors"].items()}
        as_stored = {
            name: ("float64", (*shape, 2)) if dtype == "complex128" else (dtype, shape)
            for name, (dtype, shape) in listed.items()
        }
        if as_stored != self.entries:
            raise self._damaged("its tensors are not those that its manifest lists")
        self.entries = listed
        return manifest

    def read(self, name: str) -> np.ndarray:
        """One array, which has passed its checksum."""
        dtype, shape = self.entries[name]
        numpy_dtype = dtypes.numpy_dtype(dtypes.as_dtype(dtype))  # NumPy learns of bfloat16 here
        array = self._file.get_tensor(name)
        if self.is_checkpoint and _bytes_checksum(array) != self.manifest["tensors"][name]["crc32"]:
            raise self._damaged(f"{name!r} fails its checksum")
        return array.view(numpy_dtype).reshape(shape)

    def read_all(self) -> dict[str, np.ndarray]:
        """All arrays. Damage is found before more than one of them is in memory."""
        for name in self.entries if self.is_checkpoint else ():
            self.read(name)
        return {name: self.read(name) for name in self.entries}


@block
def opened(name: PathLike, is_exact: bool = False) -> Iterator[Reader]:
    """A reader for a checkpoint, or for any other safetensors file."""
    imported("safetensors.numpy")
    from safetensors import SafetensorError, safe_open

    path = find(name, is_exact)
    with path.open("rb") as raw:
        start = raw.read(9)
    if start.startswith(_FOREIGN_STARTS):
        raise errors.UnimplementedError(f"{path} is a Keras or zip file. {FROM_TENSORFLOW}")
    try:
        # Not mapped: the pages of the file would stay in memory, beside the arrays from them.
        with safe_open(path, "numpy", backend="pread") as file:
            yield Reader(path, file)
    except SafetensorError as error:
        if re.fullmatch(_FOREIGN_NAMES, path.name):
            raise errors.UnimplementedError(f"{path}: {FROM_TENSORFLOW}") from None
        header_end = 8 + int.from_bytes(start[:8], "little")
        is_short = path.stat().st_size < header_end or "incomplete" in str(error)
        starts_well = start[8:] in (b"{", b"")
        cause = "truncated" if is_short and starts_well else "damaged, or is no checkpoint"
        raise errors.DataLossError(f"{path} is {cause} ({error}).") from None
