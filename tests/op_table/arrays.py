import numpy as np

from eagerflow.array.dynamic_slicing import ADD_AT, SET_AT, SLICE_AT, Index
from tests.op_table.rows import WITH_COMPLEX, ints, real, row

MARKED = np.outer([0, 1, 1], [0, 0, 1, 0])  # at [1:, -2]


def moving(name, function, reference, *inputs, **options):
    row(name, function, reference, *inputs, **{"dtypes": WITH_COMPLEX, **options})


moving("reshape", lambda tf, x: tf.reshape(x, [3, -1]), lambda x: x.reshape(3, 4), real(2, 3, 2))
moving("reshape by tensor", None, np.reshape, real(2, 3), ints(6))
moving("expand_dims", lambda tf, x: tf.expand_dims(x, -2), lambda x: x[:, None], real(2, 3))
moving("squeeze", None, np.squeeze, real(1, 3, 1))
moving("squeeze one", lambda tf, x: tf.squeeze(x, -1), lambda x: x[..., 0], real(1, 3, 1))
moving("transpose", None, np.transpose, real(2, 3, 4))
moving("transpose by perm", None, np.transpose, real(2, 3, 4), ints(1, 2, 0))
moving("adjoint", lambda tf, x: tf.transpose(x, conjugate=True), lambda x: x.conj().T, real(2, 3))
moving("broadcast_to", None, np.broadcast_to, real(3, 1), ints(2, 3, 4))
moving("broadcast_to large", None, np.broadcast_to, real(3, 1), ints(2, 3, 1000))
moving("fill", None, np.full, ints(2, 3), real())
for axis in (0, -1):
    moving(
        f"concat {axis}",
        lambda tf, x, y, axis=axis: tf.concat([x, y, x[:0] if axis == 0 else x], axis),
        lambda x, y, axis=axis: np.concatenate([x, y, x[:0] if axis == 0 else x], axis),
        real(2, 3),
        real(2, 3),
    )
    moving(
        f"stack {axis}",
        lambda tf, x, y, axis=axis: tf.stack([x, y, x], axis),
        lambda x, y, axis=axis: np.stack([x, y, x], axis),
        real(2, 3),
        real(2, 3),
    )
moving("unstack", lambda tf, x: tf.unstack(x, axis=1)[::2], lambda x: list(x.T[::2]), real(2, 3))
moving("iteration", lambda tf, x: list(x), list, real(3))
moving(
    "list of tensors",
    lambda tf, x, y: tf.convert_to_tensor([[x, 1.0], [y, x]]),
    lambda x, y: np.array([[x, 1], [y, x]]),
    real(),
    real(),
)
for key in [1, -1, np.s_[1:], np.s_[::-2, 1], np.s_[..., None, 1:3], np.s_[2, 1, 0], np.s_[5:]]:
    moving(f"slice {key}", lambda tf, x, key=key: x[key], lambda x, key=key: x[key], real(3, 2, 4))
moving(
    "slice by tensors", lambda tf, x, i: x[i, i:], lambda x, i: x[i, i:], real(3, 3), np.int32(1)
)
for name, op, reference, shapes in [
    ("slice at", SLICE_AT, lambda x, i: x[1:, i], [(3, 4)]),
    ("set at", SET_AT, lambda x, y, i: np.where(MARKED, np.r_[0, y][:, None], x), [(3, 4), (2,)]),
    ("add at", ADD_AT, lambda x, y, i: x + MARKED * np.r_[0, y][:, None], [(3, 4), (2,)]),
]:
    moving(
        name,
        lambda tf, *inputs, op=op: op.run(inputs, ((slice(1, None), Index.GIVEN),)),
        reference,
        *[real(*shape) for shape in shapes],
        np.int32(-2),
        unlike_tensorflow="only `function` makes this op",
    )
moving(
    "mask", lambda tf, x, m: x[m], lambda x, m: x[m], real(2, 2, 3), [[True, False], [True, True]]
)
moving(
    "boolean_mask on axis 1",
    lambda tf, x, m: tf.boolean_mask(x, m, axis=1),
    lambda x, m: x[:, m],
    real(2, 3),
    [True, False, True],
)

moving("gather", None, lambda x, i: x[i], real(4, 3), ints(2, 0, 2))
moving("gather matrix", None, lambda x, i: x[i], real(4, 3), ints([2, 0], [1, 1]))
moving("gather scalar", None, lambda x, i: x[i], real(4, 3), np.int64(3))
moving("gather none", None, lambda x, i: x[i], real(4, 3), ints())
moving(
    "gather on axis 1",
    lambda tf, x, i: tf.gather(x, i, axis=1),
    lambda x, i: x[:, i],
    real(2, 4, 3),
    ints([3, 3], [0, 1]),
)
moving(
    "gather in batches",
    lambda tf, x, i: tf.gather(x, i, axis=2, batch_dims=1),
    lambda x, i: np.stack([xb[:, ib] for xb, ib in zip(x, i, strict=True)]),
    real(2, 3, 4, 2),
    ints([3, 3, 1], [0, 2, 1]),
)
moving("gather_nd", None, lambda x, i: x[*i.T], real(3, 4, 2), ints([2, 0], [1, 3], [2, 0]))
moving(
    "gather_nd in batches",
    lambda tf, x, i: tf.gather_nd(x, i, batch_dims=1),
    lambda x, i: np.stack([xb[*ib.T] for xb, ib in zip(x, i, strict=True)]),
    real(2, 3, 4),
    ints([[2], [0], [2]], [[1], [1], [0]]),
)
moving(
    "scatter_nd",
    None,
    lambda i, u, shape: np.eye(4)[i[:, 0]].T @ u,
    ints([3], [0], [3]),
    real(3, 2),
    ints(4, 2),
)
moving("where", None, np.where, [[True], [False]], real(2, 3), real(3))
row("where true", None, np.argwhere, [[True, False], [True, True]], dtypes=["bool"])
row("one_hot", lambda tf, i: tf.one_hot(i, 3), lambda i: i[:, None] == range(3), ints(2, -1, 0, 7))
row(
    "one_hot with values",
    lambda tf, i, on, off: tf.one_hot(i, 3, on, off, axis=0),
    lambda i, on, off: np.where(i == np.arange(3)[:, None], on, off),
    ints(2, -1),
    real(),
    real(),
    unlike_tensorflow="it has no gradient for the values",
)
row("unique", None, lambda x: [ints(5, 2, 7), ints(0, 1, 0, 2, 1)], ints(5, 2, 5, 7, 2))

for name, function, expected in [
    ("zeros", lambda tf: tf.zeros([2, 3]), np.zeros((2, 3))),
    ("ones", lambda tf: tf.ones([2], tf.int64), np.ones(2)),
    ("constant filled", lambda tf: tf.constant(2.5, shape=[2]), [2.5, 2.5]),
    ("constant reshaped", lambda tf: tf.constant([1, 2], shape=[2, 1]), [[1], [2]]),
    ("range", lambda tf: tf.range(3), [0, 1, 2]),
    ("range of floats", lambda tf: tf.range(2, 0.9, -0.5), [2, 1.5, 1]),
    ("eye", lambda tf: tf.eye(2, 3, [2]), [np.eye(2, 3)] * 2),
]:
    row(name, function, lambda expected=expected: np.array(expected), dtypes=["float32"])
for name in ("zeros_like", "ones_like", "shape", "size"):
    row(
        name,
        None,
        lambda x, name=name: np.array(getattr(np, name)(x)),
        real(2, 3),
        has_gradient=False,
    )
row("rank", None, np.ndim, real(2, 3), has_gradient=False)

moving("split", lambda tf, x: tf.split(x, 3, 1)[1:], lambda x: np.split(x, 3, 1)[1:], real(2, 6))
moving("split by sizes", None, lambda x, _: np.split(x, [1, 4]), real(6, 2), ints(1, -1, 2))
moving("tile", None, np.tile, real(2, 3), ints(3, 2))
moving("repeat", None, np.repeat, real(2, 3), np.int32(2))
moving(
    "repeat each",
    lambda tf, x, n: tf.repeat(x, n, 0),
    lambda x, n: x.repeat(n, 0),
    real(3, 2),
    ints(2, 0, 1),
)
moving("reverse", None, lambda x, axes: x[::-1, :, ::-1], real(2, 3, 2), ints(0, -1))
moving("roll", None, np.roll, real(3, 4), ints(1, -6), ints(0, 1))
moving("slice", None, lambda x, *_: x[1:3, 2:], real(3, 4), ints(1, 2), ints(2, -1))
moving(
    "strided_slice",
    lambda tf, x: tf.strided_slice(x, [1, 0, 9, 0], [2, 0, 0, 0], [1, 1, -2, 1], 4, 4, 2, 8, 1),
    lambda x: x[1, ..., ::-2, None],
    real(2, 3, 4),
)
for mode in ("CONSTANT", "REFLECT", "SYMMETRIC"):
    row(
        f"pad {mode}",
        lambda tf, x, mode=mode: tf.pad(x, [[1, 0], [2, 1]], mode),
        lambda x, mode=mode: np.pad(x, [[1, 0], [2, 1]], mode.lower()),
        real(2, 3),
    )
row(
    "pad with a value",
    lambda tf, x, value: tf.pad(x, [[1, 2]], constant_values=value),
    lambda x, value: np.pad(x, [1, 2], constant_values=value),
    real(2),
    real(),
    unlike_tensorflow="it has no gradient for the value",
)
moving("meshgrid", None, np.meshgrid, real(2), real(3), real(4))
moving(
    "meshgrid ij",
    lambda tf, *v: tf.meshgrid(*v, indexing="ij"),
    lambda *v: np.meshgrid(*v, indexing="ij"),
    real(2),
    real(3),
)
row("linspace", None, np.linspace, real(), real(), np.int32(5))
row(
    "linspace of vectors",
    lambda tf, a, b: tf.linspace(a, b, 3, axis=-1),
    lambda a, b: np.linspace(a, b, 3, axis=-1),
    real(2),
    real(),
)
row("sequence_mask", None, lambda n: np.arange(3) < n[:, None], ints(1, 3, 0), dtypes=["bool"])
row(
    "bitcast",
    lambda tf, x: tf.bitcast(tf.bitcast(x, tf.uint8), x.dtype),
    np.positive,
    real(3),
    has_gradient=False,
)
row("bitcast bits", lambda tf: tf.bitcast(1.0, tf.int32), lambda: 0x3F800000, dtypes=["int32"])


def scattered(ufunc):
    def reference(x, indices, updates):
        result = x.copy()
        for index, update in zip(indices, updates, strict=True):
            result[*index] = ufunc(result[*index], update)
        return result

    return reference


for how, ufunc in [("add", np.add), ("sub", np.subtract), ("max", np.maximum), ("min", np.minimum)]:
    name = f"tensor_scatter_nd_{how}"
    row(name, None, scattered(ufunc), real(3, 2), ints([2], [0], [2]), 1.1 * real(3, 2))
replaced = scattered(lambda old, new: new)
moving("tensor_scatter_nd_update", None, replaced, real(3, 2), ints([2, 1], [0, 0]), real(2))
row(
    "tensor_scatter_nd_update twice",
    None,
    replaced,
    real(3, 2),
    ints([2], [0], [2]),
    real(3, 2),
    unlike_tensorflow="it gives a gradient to an update that was overwritten",
)

row("sort", None, np.sort, real(5))
row(
    "sort falling", lambda tf, x: tf.sort(x, 0, "DESCENDING"), lambda x: -np.sort(-x, 0), real(4, 2)
)
row("argsort", None, np.argsort, real(2, 5), has_gradient=False)
row(
    "math.top_k",
    None,
    lambda x, k: [-np.sort(-x)[:, :k], np.argsort(-x)[:, :k]],
    real(2, 5),
    np.int32(3),
)
row(
    "math.top_k ties",
    None,
    lambda x, k: [ints(2, 2, 1), ints(1, 3, 0)],
    ints(1, 2, 1, 2),
    np.int32(3),
)
row("unique_with_counts", None, lambda x: [ints(5, 2), ints(0, 1, 0), ints(2, 1)], ints(5, 2, 5))
for side in ("left", "right"):
    row(
        f"searchsorted {side}",
        lambda tf, s, v, side=side: tf.searchsorted(s, v, side),
        lambda s, v, side=side: np.array(
            [np.searchsorted(*p, side) for p in zip(s, v, strict=True)]
        ),
        [[1.0, 2, 2], [0, 3, 5]],
        [[2.0, 9], [-1, 3]],
        has_gradient=False,
    )
row(
    "several slices",
    lambda tf, x: x[1:] * x[:-1] + x[0, 1] + x[::-1][1:],
    lambda x: x[1:] * x[:-1] + x[0, 1] + x[::-1][1:],
    real(4, 3),
)
moving(
    "reverse_sequence",
    lambda tf, x, lengths: tf.reverse_sequence(x, lengths, 0, 1),
    lambda x, lengths: np.stack([x[[1, 0, 2], 0], x[::-1, 1]], 1),
    real(3, 2),
    ints(2, 3),
    dtypes=["float64"],
)
moving(
    "index arrays",
    lambda tf, x, i: x[:, i, i[::-1]],
    lambda x, i: x[:, i, i[::-1]],
    real(2, 3, 2),
    ints(1, -1, 0, 1),
    dtypes=["float64"],
    unlike_tensorflow="it takes no arrays as indices",
)
