"""Convolution, pooling and normalisation, against loops over the output's pixels."""

import numpy as np

from eagerflow.nn.affine import AFFINE, RECTIFIED_AFFINE
from eagerflow.nn.normalization import normalized
from tests.op_table.rows import WIDE, real, row


def patches(x, size, strides, padding, dilations=(1, 1), fill=0.0):
    """`[batch, row, column, window row, window column, depth]`."""
    spans = [(k - 1) * d + 1 for k, d in zip(size, dilations, strict=True)]
    if isinstance(padding, str):
        sizes = zip(x.shape[1:3], strides, spans, strict=True)
        totals = [max(span - (n % s or s), 0) * (padding == "SAME") for n, s, span in sizes]
        padding = [(0, 0), *[(t // 2, t - t // 2) for t in totals], (0, 0)]
    x = np.pad(x, padding, constant_values=fill)
    views = np.lib.stride_tricks.sliding_window_view(x, spans, (1, 2))
    views = views[:, :: strides[0], :: strides[1], :, :: dilations[0], :: dilations[1]]
    return np.moveaxis(views, 3, 5)


def convolved(x, w, strides, padding, dilations=(1, 1)):
    groups = x.shape[3] // w.shape[2]
    seen = np.split(patches(x, w.shape[:2], strides, padding, dilations), groups, 5)
    pairs = zip(seen, np.split(w, groups, 3), strict=True)
    return np.concatenate([np.tensordot(a, b, 3) for a, b in pairs], 3)


EXPLICIT = [[0, 0], [1, 0], [1, 1], [0, 0]]
for label, x, w, strides, padding, dilations, dtypes in [
    ("valid", (2, 4, 5, 2), (3, 2, 2, 3), (1, 1), "VALID", (1, 1), None),
    ("same, strided", (1, 5, 4, 2), (3, 3, 2, 2), (2, 3), "SAME", (1, 1), None),
    ("explicit, dilated", (1, 5, 5, 1), (2, 2, 1, 2), (1, 1), EXPLICIT, (2, 3), WIDE),
    ("wide", (3, 7, 6, 19), (3, 3, 19, 70), (1, 2), "SAME", (1, 1), ["float64"]),
    ("of no images", (0, 3, 3, 2), (2, 2, 2, 2), (1, 1), "SAME", (1, 1), WIDE),
    ("in groups", (1, 3, 3, 4), (2, 2, 2, 6), (1, 1), "SAME", (1, 1), WIDE),
    ("in groups of one", (1, 3, 3, 2), (2, 2, 1, 4), (1, 1), "SAME", (1, 1), WIDE),
]:
    row(
        f"conv2d {label}",
        lambda tf, x, w, a=(strides, padding, "NHWC", dilations): tf.nn.conv2d(x, w, *a),
        lambda x, w, a=(strides, padding, dilations): convolved(x, w, *a),
        real(*x) / 2,
        real(*w) / 2,
        **({"dtypes": dtypes} if dtypes else {}),
        unlike_tensorflow="it has no such gradient on the CPU"
        * ("groups" in label or "dila" in label),
    )
row(
    "conv2d channels first, in batches",
    lambda tf, x, w: tf.nn.conv2d(x, w, [1, 1, 2, 1], "SAME", "NCHW"),
    lambda x, w: np.stack(
        [convolved(np.moveaxis(y, 1, 3), w, (2, 1), "SAME").transpose(0, 3, 1, 2) for y in x]
    ),
    real(2, 1, 2, 4, 3),
    real(2, 2, 2, 3),
    dtypes=WIDE,
    unlike_tensorflow="it has no NCHW on the CPU",
)
row(
    "conv1d",
    lambda tf, x, w: tf.nn.conv1d(x, w, 2, "SAME"),
    lambda x, w: convolved(x[:, None], w[None], (1, 2), "SAME")[:, 0],
    real(2, 5, 2),
    real(3, 2, 2),
    dtypes=WIDE,
)
for multiplier, depth in [(1, 19), (2, 2)]:
    row(
        f"depthwise_conv2d times {multiplier}",
        lambda tf, x, w: tf.nn.depthwise_conv2d(x, w, [1, 2, 2, 1], "SAME"),
        lambda x, w: convolved(x, w.reshape(3, 2, 1, -1), (2, 2), "SAME"),
        real(2, 4, 3, depth),
        real(3, 2, depth, multiplier),
        dtypes=WIDE,
    )


def transposed(g, w, shape, padding):
    units = np.eye(np.prod(shape)).reshape(-1, *shape)
    return np.reshape([np.vdot(convolved(x, w, (2, 2), padding), g) for x in units], shape)


for padding, shape in [("SAME", (1, 4, 5, 2)), ("VALID", (1, 6, 7, 2))]:
    row(
        f"conv2d_transpose {padding}",
        lambda tf, g, w, a=(shape, 2, padding): tf.nn.conv2d_transpose(g, w, *a),
        lambda g, w, a=(shape, padding): transposed(g, w, *a),
        real(1, 2, 3, 3),
        real(3, 3, 2, 3),
        dtypes=WIDE,
    )
for name, combine in [("max", np.nanmax), ("avg", np.nanmean)]:
    for x, size, strides, padding in [
        ((1, 4, 5, 1), (2, 2), (2, 2), "VALID"),
        ((2, 5, 4, 19), (3, 2), (2, 1), "SAME"),
        *[((1, 3, 3, 2), (2, 2), (1, 1), EXPLICIT)] * (name == "max"),
    ]:
        row(
            f"{name}_pool2d {padding}",
            lambda tf, x, f=name, a=(size, strides, padding): getattr(tf.nn, f"{f}_pool2d")(x, *a),
            lambda x, f=combine, a=(size, strides, padding): f(patches(x, *a, fill=np.nan), (3, 4)),
            real(*x),
            **({} if padding == "VALID" else {"dtypes": WIDE}),
        )
    row(
        f"{name}_pool of sequences",
        lambda tf, x, f=name: getattr(tf.nn, f"{f}_pool")(x, 2, 2, "VALID"),
        lambda x, f=combine: f(x.reshape(2, 3, 2, 2), 2),
        real(2, 6, 2),
        dtypes=WIDE,
    )


def twice_through_a_pool(tf, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.nn.max_pool2d(x, 2, 2, "VALID") ** 2
    return tape.gradient(y, x)


row(
    "max_pool gradient",
    twice_through_a_pool,
    lambda x: 2 * x * (x == x.max()),
    real(1, 2, 2, 1),
    dtypes=WIDE,
)
for shape, axes, sizes in [
    ((3, 4), (1,), (4,)),
    ((2, 3, 2), (0, 2), (1, 3, 1)),
    ((300, 37), (1,), (37,)),
    ((20, 30, 19), (0, 1), (19,)),
]:
    row(
        f"normalized {shape}",
        lambda tf, *inputs, axes=axes: normalized(*inputs, axes, 0.01),
        lambda x, scale, offset, a=axes: [
            (x - x.mean(a, keepdims=True)) / np.sqrt(x.var(a, keepdims=True) + 0.01) * scale
            + offset,
            x.mean(a, keepdims=True),
            x.var(a, keepdims=True),
        ],
        real(*shape),
        real(*sizes),
        real(*sizes),
        dtypes=WIDE,
        unlike_tensorflow="it has no such function",
    )
for op, activation in [(AFFINE, lambda y: y), (RECTIFIED_AFFINE, lambda y: np.maximum(y, 0))]:
    row(
        op.name,
        lambda tf, *inputs, op=op: op.run(inputs),
        lambda x, w, bias, activation=activation: activation(x @ w + bias),
        real(4, 3),
        real(3, 5),
        real(5),
        dtypes=WIDE,
        unlike_tensorflow="it has no such function",
    )
