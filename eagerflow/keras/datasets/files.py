"""Finds the files of a dataset, or downloads them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TypeAlias

import numpy as np

from eagerflow.keras.downloads import download, keras_home
from eagerflow.kernels.disk_cache import cache_folder
from eagerflow.train.atomic import PathLike

Split: TypeAlias = tuple[np.ndarray, np.ndarray]

ORIGIN = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/"
_MOST_BYTES = 2**27  # several times the largest file


def places(folder: PathLike | None, subfolder: str = "") -> list[Path]:
    """Where to look, in order. Downloads go to the last."""
    named = (os.environ.get("EAGERFLOW_DATA_DIR") or None) if folder is None else folder
    found = [] if named is None else [Path(named, subfolder), Path(named)]
    if folder is None:
        found += [keras_home() / "datasets" / subfolder, cache_folder() / "datasets" / subfolder]
    return [path.expanduser() for path in found]


def fetch(checksums: dict[str, str], folders: list[Path], alias: str | None = None) -> list[Path]:
    """The files of these names, all from one folder. `alias` is the local name of a single one."""
    for folder in folders:
        paths = [folder / (alias or name) for name in checksums]
        if all(map(os.path.isfile, paths)):
            return paths
    # No folder has them all, so `paths` is in the last one, where downloads go.
    for path, (name, checksum) in zip(paths, checksums.items(), strict=True):
        try:
            if not path.is_file():
                download(ORIGIN + name, path, checksum, most_bytes=_MOST_BYTES)
        except OSError as error:
            raise OSError(
                f"Could not download {ORIGIN}{name}: {error}\n"
                f"To work offline, put {', '.join(each.name for each in paths)} in {path.parent}, "
                "or name their folder with load_data(folder=...) or EAGERFLOW_DATA_DIR."
            ) from error
    return paths


def damaged(path: Path, reason: object) -> ValueError:
    """The error for a file that is there, but cannot be used."""
    return ValueError(f"{path} is damaged: {reason}. Replace it, or delete it to download it anew.")


def labelled(images: np.ndarray, labels: np.ndarray, path: Path) -> Split:
    """The two arrays, if they are images of 28 by 28 bytes and a byte for each."""
    fits = labels.ndim == 1 and images.shape == (len(labels), 28, 28)
    if not fits or images.dtype != np.uint8 or labels.dtype != np.uint8:
        found = " and ".join(f"{x.dtype}{list(x.shape)}" for x in (images, labels))
        raise damaged(path, f"{found} are not images with their labels")
    return images, labels
