import numpy as np
from scipy import special

from tests.op_table.rows import WIDE, between, ints, real, row

for name in ("softmax", "log_softmax"):
    reference = getattr(special, name)
    row(f"nn.{name}", None, lambda x, f=reference: f(x, -1), real(2, 3))
    row(
        f"nn.{name} on an axis", None, lambda x, a, f=reference: f(x, a), real(2, 3, 2), np.int32(1)
    )
    row(f"nn.{name} large", None, lambda x, f=reference: f(x, -1), real(40, 500), dtypes=WIDE)


def cross_entropy(labels, logits, axis=-1):
    return -(labels * special.log_softmax(logits, axis)).sum(axis)


def sparse_cross_entropy(labels, logits):
    return cross_entropy(np.eye(logits.shape[-1])[labels], logits)


row(
    "softmax cross-entropy",
    lambda tf, z, x: tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax(z), x),
    lambda z, x: cross_entropy(special.softmax(z, -1), x),
    real(2, 3),
    real(2, 3),
)
row(
    "softmax cross-entropy of any labels",
    lambda tf, z, x: tf.nn.softmax_cross_entropy_with_logits(z, x, axis=1),
    lambda z, x: cross_entropy(z, x, 1),
    between(0, 1, 2, 3, 2),
    real(2, 3, 2),
    unlike_tensorflow="its gradient assumes that the labels sum to 1",
)
for label, labels, logits in [
    ("", ints(2, 0), real(2, 3)),
    (" of one", np.int64(1), real(3)),
    (" in 3-D", ints([2, 0], [1, 1]), real(2, 2, 3)),
    (" of many classes", np.arange(0, 300, 10), real(30, 300)),
    (" of none", ints(), real(0, 3)),
]:
    row(
        f"nn.sparse_softmax_cross_entropy_with_logits{label}",
        None,
        sparse_cross_entropy,
        labels,
        logits,
    )
row("nn.embedding_lookup", None, lambda table, ids: table[ids], real(4, 3), ints([2, 0], [2, 1]))
row(
    "nn.embedding_lookup with max_norm",
    lambda tf, table, ids: tf.nn.embedding_lookup(table, ids, max_norm=0.5),
    lambda table, ids: 0.5 * table[ids] / np.linalg.norm(table[ids], axis=-1, keepdims=True),
    real(4, 3),
    ints(2, 0, 2),
)
