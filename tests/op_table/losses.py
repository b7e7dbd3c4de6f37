"""The elementwise parts of Keras's losses, away from their kinks."""

import numpy as np

from tests.op_table.rows import WIDE, ints, row

TARGETS = np.array([[0.2, 0.5, 0.3], [0.7, 0.1, 0.2]])
SHARES = np.array([[0.6, 0.1, 0.4], [0.3, 0.25, 0.55]])
SCORES = np.array([[1.9, -0.2, 0.8], [-1.1, 0.6, 6.5]])


def loss(name, reference, *inputs):
    row(f"keras.losses.{name}", None, reference, *inputs, dtypes=WIDE)


def huber(t, p):
    return np.where(abs(p - t) <= 1, (p - t) ** 2 / 2, abs(p - t) - 0.5).mean(-1)


def binary_crossentropy(t, p):
    return -(t * np.log(p) + (1 - t) * np.log(1 - p)).mean(-1)


def shares(p):
    return p / p.sum(-1, keepdims=True)


loss("mse", lambda t, p: np.square(p - t).mean(-1), TARGETS, SCORES)
loss("mae", lambda t, p: abs(p - t).mean(-1), TARGETS, SCORES)
loss("mape", lambda t, p: 100 * abs(p / t - 1).mean(-1), SCORES, SHARES)
loss("msle", lambda t, p: np.square(np.log1p(p) - np.log1p(t)).mean(-1), TARGETS, SHARES)
loss("huber", huber, TARGETS, SCORES)
loss("hinge", lambda t, p: np.maximum(1 - t * p, 0).mean(-1), TARGETS, SCORES)
loss("kld", lambda t, p: (t * np.log(t / p)).sum(-1), TARGETS, SHARES)
loss("binary_crossentropy", binary_crossentropy, TARGETS, SHARES)
loss("categorical_crossentropy", lambda t, p: -(t * np.log(shares(p))).sum(-1), TARGETS, SHARES)
loss(
    "sparse_categorical_crossentropy",
    lambda t, p: -np.log(shares(p)[[0, 1], t]),
    ints(2, 0),
    SHARES,
)
