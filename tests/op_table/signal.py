"""Rows for `signal`. The breadth of arguments is in tests/parity/test_signal.py."""

import numpy as np
import scipy.fft

from tests.op_table.rows import WIDE, real, row


def frames_of(x, length, step):
    return np.stack([x[i : i + length] for i in range(0, len(x) - length + 1, step)])


def overlapped(x, step):
    return sum(np.pad(each, (i * step, (len(x) - 1 - i) * step)) for i, each in enumerate(x))


row("signal.ifft2d", None, np.fft.ifft2, real(2, 2, 3), dtypes=["complex128"])
row(
    "signal.rfft padded to an even length",
    lambda tf, x: tf.signal.rfft(x, [6]),
    lambda x: np.fft.rfft(x, 6),
    real(2, 5),
    dtypes=WIDE,
)
row(
    "signal.irfft3d cropped, and padded to an odd length",
    lambda tf, x: tf.signal.irfft3d(x, [2, 3, 5]),
    lambda x: np.fft.irfftn(x, [2, 3, 5], [0, 1, 2]),
    real(3, 2, 2),
    dtypes=["complex128"],
    unlike_tensorflow="it has no gradient for real transforms that crop, or in three dimensions",
)
row(
    "signal.dct of each type",
    lambda tf, x: [tf.signal.dct(x, kind) for kind in (1, 2, 3, 4)],
    lambda x: [scipy.fft.dct(x, kind) for kind in (1, 2, 3, 4)],
    real(2, 3),
    dtypes=["float64"],
)
row(
    "signal.frame",
    lambda tf, x: tf.signal.frame(x, 3, 2, axis=0),
    lambda x: frames_of(x, 3, 2),
    real(8, 2),
    dtypes=["float64"],
)
row(
    "signal.overlap_and_add",
    lambda tf, x: tf.signal.overlap_and_add(x, 2),
    lambda x: overlapped(x, 2),
    real(3, 5),
    dtypes=["float16", "float64"],
)
