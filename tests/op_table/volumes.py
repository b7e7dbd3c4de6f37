"""Convolution and pooling of volumes, against sums over each window."""

import numpy as np

from tests.op_table.rows import WIDE, real, row


def blocks(x, size, strides, margins, dilations=(1, 1, 1), fill=0.0):
    """`[batch, *positions, depth, *places in the window]`."""
    spans = [(k - 1) * d + 1 for k, d in zip(size, dilations, strict=True)]
    x = np.pad(x, [(0, 0), *margins, (0, 0)], constant_values=fill)
    views = np.lib.stride_tricks.sliding_window_view(x, spans, (1, 2, 3))
    return views[:, *[slice(None, None, step) for step in (*strides, 1, *dilations)]]


def convolved(x, w, *geometry):
    return np.einsum("ndhwcijk,ijkco->ndhwo", blocks(x, w.shape[:3], *geometry), w)


def transposed(g, w, shape, *geometry):
    units = np.eye(np.prod(shape)).reshape(-1, *shape)
    return np.reshape([np.vdot(convolved(x, w, *geometry), g) for x in units], shape)


STRIDES, SAME = (2, 1, 2), [(1, 1), (0, 1), (0, 0)]  # for [3, 2, 2] windows in [3, 2, 2] volumes
row(
    "conv3d",
    lambda tf, x, w: tf.nn.conv3d(x, w, [1, *STRIDES, 1], "SAME"),
    lambda x, w: convolved(x, w, STRIDES, SAME),
    real(2, 3, 2, 2, 2),
    real(3, 2, 2, 2, 1),
    dtypes=WIDE,
)
row(
    "conv3d_transpose",
    lambda tf, g, w: tf.nn.conv3d_transpose(g, w, [1, 3, 2, 2, 2], STRIDES),
    lambda g, w: transposed(g, w, (1, 3, 2, 2, 2), STRIDES, SAME),
    real(1, 2, 2, 1, 1),
    real(3, 2, 2, 2, 1),
    dtypes=WIDE,
)
for name, combine in [("max_pool3d", np.nanmax), ("avg_pool3d", np.nanmean)]:
    row(
        name,
        lambda tf, x, name=name: getattr(tf.nn, name)(x, (3, 2, 2), STRIDES, "SAME"),
        lambda x, f=combine: f(blocks(x, (3, 2, 2), STRIDES, SAME, fill=np.nan), (5, 6, 7)),
        real(1, 3, 2, 2, 2),
        dtypes=WIDE,
        unlike_tensorflow="it pools no volumes of float64",
    )
