"""Rows for `tf.image`. It has one op of its own; tests/test_images.py has the rest."""

import numpy as np

from eagerflow.image.filters import resizing_taps
from eagerflow.image.resampling import resample
from tests.op_table.rows import real, row

# Bilinear, from 2 pixels to 4, and from 3 to 2.
DOUBLING = np.array([[1, 0], [0.75, 0.25], [0.25, 0.75], [0, 1]])
SHRINKING = np.array([[0.75, 0.25, 0], [0, 0.25, 0.75]])


def resized(x):
    return np.einsum("ih,jw,...hwc->...ijc", DOUBLING, SHRINKING, x)


row(
    "image.resize",
    lambda tf, x: tf.image.resize(x, (4, 2)),
    resized,
    real(2, 2, 3, 2),
    dtypes=["float32"],
)
row(
    "resample",
    lambda tf, x: resample(
        x, resizing_taps("bilinear", 2, 4, False), resizing_taps("bilinear", 3, 2, False)
    ),
    resized,
    real(2, 3, 2),
    dtypes=["float64"],
    unlike_tensorflow="it is the op inside image.resize, before the cast to float32",
)
