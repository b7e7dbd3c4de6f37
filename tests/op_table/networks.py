import numpy as np
from scipy import special

from eagerflow.nn.attention import ATTENTION
from eagerflow.nn.recurrent import SEQUENCE
from tests.op_table.rows import ROWS, WIDE, between, ints, real, row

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

row("nn.bias_add", None, np.add, real(2, 3), real(3))
row(
    "bias_add first",
    lambda tf, x, b: tf.nn.bias_add(x, b, "NCHW"),
    lambda x, b: x + b[:, None, None],
    real(2, 3, 1, 2),
    real(3),
)
row("nn.moments", None, lambda x, axes: [x.mean(0), x.var(0)], real(4, 2), ints(0))
row("nn.l2_loss", None, lambda x: (x * x).sum() / 2, real(2, 3))
row(
    "batch_normalization",
    lambda tf, *xs: tf.nn.batch_normalization(*xs, 0.125),
    lambda x, mean, variance, offset, scale: (
        (x - mean) / (variance + 0.125) ** 0.5 * scale + offset
    ),
    real(3, 2),
    real(2),
    between(1, 2, 2),
    real(2),
    real(2),
)
row(
    "nn.weighted_cross_entropy_with_logits",
    None,
    lambda z, x, w: -w * z * special.log_expit(x) - (1 - z) * special.log_expit(-x),
    between(0, 1, 2, 3),
    real(2, 3),
    between(1, 2, 3),
)
row("nn.log_poisson_loss", None, lambda z, x: np.exp(x) - z * x, [0.5, 2, 3], real(3), dtypes=WIDE)
row(
    "log_poisson_loss",
    lambda tf, z, x: tf.nn.log_poisson_loss(z, x, True),
    lambda z, x: np.exp(x) - z * x + (z > 1) * (z * np.log(z) - z + np.log(2 * np.pi * z) / 2),
    [0.5, 2, 3],
    real(3),
    dtypes=["float32"],
)
row(
    "log_poisson_loss double",
    ROWS["log_poisson_loss"].function,
    ROWS["log_poisson_loss"].reference,
    [0.5, 2, 3],
    real(3),
    dtypes=["float64"],
)
row(
    "nn.compute_average_loss",
    None,
    lambda x, w: (x * w).mean(),
    real(3),
    [0.5, 2.0, 1.0],
    dtypes=["float32"],
)
row(
    "nn.in_top_k",
    None,
    lambda *_: np.array([True, False, True]),
    ints(0, 1, 2),
    [[2.0, 1, 3], [2, 1, 3], [1, 1, 1]],
    np.int32(2),
    dtypes=["float32"],
    has_gradient=False,
)


def dropped(tf, x):
    tf.random.set_seed(0)
    y = tf.nn.dropout(x, 0.5)
    return tf.where(y == 0, 2 * x, y)


row("dropout", dropped, lambda x: 2 * x, real(9))


def looped(tf, x):
    def body(i, total, array):
        total = tf.cond(x[i] > 0, lambda: total * x[i], lambda: total + x[i] ** 2)
        return i + 1, total, array.write(i, total)

    start = [0, tf.ones([], x.dtype), tf.TensorArray(x.dtype, 0, dynamic_size=True)]
    return tf.while_loop(lambda i, *_: i < len(x), body, start)[2].stack()


row(
    "while_loop",
    looped,
    lambda x: np.array([x[0], x[0] + x[1] ** 2, (x[0] + x[1] ** 2) * x[2]]),
    [1.5, -0.5, 2],
)
row(
    "map_fn",
    lambda tf, x: tf.map_fn(lambda r: r * tf.reduce_sum(r), x),
    lambda x: x * x.sum(1)[:, None],
    real(3, 2),
)
row(
    "scan",
    lambda tf, x: tf.scan(tf.multiply, x, reverse=True),
    lambda x: np.cumprod(x[::-1])[::-1],
    real(4),
)
row(
    "foldl",
    lambda tf, x, s: tf.foldl(tf.multiply, x, s),
    lambda x, s: s * x.prod(),
    real(3),
    real(),
)


def customised(tf, x, y):
    @tf.custom_gradient
    def product_and_exp(x, y):
        e = tf.exp(x)
        return (x * y, e), lambda g, h: (g * y + h * e, g * x)

    return product_and_exp(x, y)


row("custom_gradient", customised, lambda x, y: [x * y, np.exp(x)], real(3), real(3))
row(
    "recompute_grad",
    lambda tf, x, y: tf.recompute_grad(lambda x, y: tf.sin(x * y) * x)(x, y),
    lambda x, y: np.sin(x * y) * x,
    real(3),
    real(3),
)


def attended(query, key, value, bias=0.0, mask=True, is_causal=False):
    key, value = [np.repeat(x, query.shape[2] // x.shape[2], 2) for x in (key, value)]
    scores = np.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[3] ** 0.5 + bias
    weights = np.exp(scores) * mask * (np.tri(*scores.shape[2:]) if is_causal else 1)
    weights /= np.maximum(weights.sum(3, keepdims=True), 1e-300)
    return np.einsum("bhqk,bkhd->bqhd", weights, value)


for label, (length, count) in {"": (3, 4), " large": (53, 45)}.items():
    operands = real(2, length, 2, 5), real(2, count, 1, 5), real(2, count, 1, 3)
    allowed = between(0, 1, 2, 1, length, count) < 0.7
    allowed[0, 0, 1] = False
    for name, extras, is_causal in [
        ("causal", (), True),
        ("masked", (real(length, count), allowed), False),
    ]:
        row(
            f"attention {name}{label}",
            lambda tf, *xs, c=is_causal: tf.nn.dot_product_attention(*xs, is_causal=c),
            lambda *xs, c=is_causal: attended(*xs, is_causal=c),
            *operands,
            *extras,
            dtypes=WIDE,
            unlike_tensorflow="it has no such function",
        )

row(
    "attention in one op",
    lambda tf, *xs: ATTENTION.run(
        (*xs, tf.zeros([], xs[0].dtype), tf.constant(True), tf.zeros([], xs[0].dtype)), (0.5, True)
    ),
    lambda *xs: attended(*xs, is_causal=True),
    *[real(1, 3, 2, 4) for _ in range(3)],
    dtypes=WIDE,
    unlike_tensorflow="it has no such function",
)


def recurred(projected, weights, bias, mask, *states):
    history = []
    for time in range(projected.shape[1]):
        x, inner = [
            np.split(each, 2 + len(states), 1)
            for each in (projected[:, time], states[0] @ weights + bias)
        ]
        gates = special.expit(np.add(x, inner))
        if len(states) == 2:
            cell = gates[1] * states[1] + gates[0] * np.tanh(x[2] + inner[2])
            new = gates[3] * np.tanh(cell), cell
        else:
            new = [gates[0] * states[0] + (1 - gates[0]) * np.tanh(x[2] + gates[1] * inner[2])]
        states = np.where(mask[:, time, None], new, states)
        history.append(states)
    return list(np.stack(history, 2))


for name, count in [("GRU", 1), ("LSTM", 2)]:
    width = (2 + count) * 3
    row(
        f"{name} sequence",
        lambda tf, *inputs: SEQUENCE.run(inputs)[:-1],
        recurred,
        *(
            real(2, 3, width),
            real(3, width) / 2,
            real(width),
            [[True, False, True], [False, True, True]],
        ),
        *[real(2, 3) for _ in range(count)],
        dtypes=WIDE,
        unlike_tensorflow="it has no such function",
    )
