"""MNIST: handwritten digits, by Yann LeCun and Corinna Cortes (CC BY-SA 3.0)."""

from __future__ import annotations

import os

import numpy as np

from eagerflow.keras.datasets import files
from eagerflow.train.atomic import PathLike

__all__ = ["load_data"]

_CHECKSUMS = {"mnist.npz": "731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1"}


def load_data(
    path: PathLike = "mnist.npz", *, folder: PathLike | None = None
) -> tuple[files.Split, files.Split]:
    """`(x_train, y_train), (x_test, y_test)`: 60,000 and 10,000 uint8 images of 28 by 28.

    The file `path` is read from `folder`, or without one from `$EAGERFLOW_DATA_DIR`, Keras's cache
    or eagerflow's. If it is missing, it is downloaded to `folder`, or else to eagerflow's cache.
    """
    import zipfile
    import zlib

    (found,) = files.fetch(_CHECKSUMS, files.places(folder), os.fspath(path))
    with open(found, "rb") as file:
        try:
            archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
            x, y, x_test, y_test = (
                np.asarray(archive[name]) for name in ("x_train", "y_train", "x_test", "y_test")
            )
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError) as error:
            raise files.damaged(found, error) from None
    return files.labelled(x, y, found), files.labelled(x_test, y_test, found)
