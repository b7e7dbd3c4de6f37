"""Fashion-MNIST: ten kinds of clothing, by Zalando (MIT licence)."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np

from eagerflow.keras.datasets import files
from eagerflow.train.atomic import PathLike

__all__ = ["load_data"]

_CHECKSUMS = {
    "train-images-idx3-ubyte.gz": (
        "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84"
    ),
    "train-labels-idx1-ubyte.gz": (
        "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845"
    ),
    "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
    "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
}


def load_data(*, folder: PathLike | None = None) -> tuple[files.Split, files.Split]:
    """`(x_train, y_train), (x_test, y_test)`: 60,000 and 10,000 uint8 images of 28 by 28.

    The four files are read from `folder`, or without one from `$EAGERFLOW_DATA_DIR`, Keras's cache
    or eagerflow's. If they are missing, they are downloaded to `folder`, or else to eagerflow's.
    """
    paths = files.fetch(_CHECKSUMS, files.places(folder, "fashion-mnist"))
    x, y, x_test, y_test = map(_read_idx, paths)
    return files.labelled(x, y, paths[0]), files.labelled(x_test, y_test, paths[2])


def _read_idx(path: Path) -> np.ndarray:
    """An IDX file holds a type code, a rank, the sizes, and then the values."""
    import gzip
    import zlib

    try:
        with gzip.open(path) as file:
            header = file.read(4)
            if len(header) < 4 or header[:3] != b"\0\0\x08":
                raise ValueError("it is not an IDX file of bytes")
            shape = np.frombuffer(file.read(4 * header[3]), ">u4").tolist()
            values = np.frombuffer(file.read(), np.uint8)
        if len(values) != math.prod(shape):
            raise ValueError(f"it has {len(values)} values for the shape {shape}")
        return values.reshape(shape).copy()  # so that it can be written to
    except (gzip.BadGzipFile, zlib.error, EOFError, ValueError) as error:
        raise files.damaged(path, error) from None
