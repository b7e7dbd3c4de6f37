"""Ops on variables and random state. The reads' gradients are tested with the tape."""

import os

import numpy as np

from tests.op_table.rows import ints, positive, real, row


def writing(name, write, reference, *inputs):
    def function(tf, start, *tensors):
        variable = tf.Variable(start)
        write(tf, variable, *tensors)
        return variable.read_value()

    def expected(start, *arrays):
        changed = start.copy()
        reference(changed, *arrays)
        return changed

    row(name, function, expected, real(4, 2), *inputs, has_gradient=False)


def in_order(combine, to_key):
    def reference(table, indices, updates):
        for index, update in zip(indices, updates, strict=True):
            table[to_key(index)] = combine(table[to_key(index)], update)

    return reference


writing("assign", lambda tf, v, x: v.assign(x), np.copyto, real(4, 2))
writing("assign_add", lambda tf, v, x: v.assign_add(x), np.ndarray.__iadd__, real(4, 2))
writing("assign_sub", lambda tf, v, x: v.assign_sub(x), np.ndarray.__isub__, real(4, 2))
writing(
    "slice assign", lambda tf, v, x: v[1::2].assign(x), lambda v, x: np.copyto(v[1::2], x), real(2)
)
for how, combine in [
    ("update", lambda old, new: new),
    ("add", np.add),
    ("sub", np.subtract),
    ("min", np.minimum),
    ("max", np.maximum),
    ("mul", np.multiply),
    ("div", np.divide),
]:
    writing(
        f"scatter_{how}",
        lambda tf, v, i, u, how=how: getattr(v, f"scatter_{how}")(tf.IndexedSlices(u, i)),
        in_order(combine, int),
        ints(3, 0, 3),
        positive(3, 2),
    )
    if how not in ("mul", "div"):
        writing(
            f"scatter_nd_{how}",
            lambda tf, v, i, u, how=how: getattr(v, f"scatter_nd_{how}")(i, u),
            in_order(combine, tuple),
            ints([3, 1], [0, 0], [3, 1]),
            real(3),
        )
row(
    "partial reads",
    lambda tf, x, i: [tf.Variable(x).sparse_read(i), tf.Variable(x)[1:, 0]],
    lambda x, i: [x[i], x[1:, 0]],
    real(4, 2),
    ints(3, 3, 0),
    has_gradient=False,
)


def life_of_a_resource(tf):
    handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[2])
    seen = [tf.raw_ops.VarIsInitializedOp(resource=handle)]
    tf.raw_ops.ZeroVarInitializer(handle, tf.float32, [2])
    seen.append(tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32))
    tf.raw_ops.DestroyResourceOp(resource=handle)
    return [*seen, tf.raw_ops.VarIsInitializedOp(resource=handle)]


def moments_of_draws(tf):
    tf.random.set_seed(1)
    n = [200_000]
    draws = [
        tf.random.uniform(n, 1, 3),
        tf.cast(tf.random.uniform(n, 0, 3, tf.int32), tf.float32),
        tf.random.normal(n, 1, 0.5),
        tf.random.truncated_normal(n),
        tf.random.shuffle(tf.range(400_000.0) / 400_000)[: n[0]],
    ]
    moments = [[tf.reduce_mean(x), tf.reduce_mean((x - tf.reduce_mean(x)) ** 2)] for x in draws]
    return tf.convert_to_tensor(moments)


def scaled_step(tf):
    variable = tf.Variable([1.0, 2.0])
    optimizer = tf.keras.mixed_precision.LossScaleOptimizer(
        tf.optimizers.SGD(0.5, clipnorm=9.0), 4.0
    )
    optimizer.apply_gradients([(tf.constant([4.0, 8.0]), variable)])
    return variable.read_value()


row(
    "life of a resource",
    life_of_a_resource,
    lambda: [False, np.zeros(2), False],
    dtypes=["float32"],
    unlike_tensorflow="it has no ZeroVarInitializer",
)
row(
    "moments of draws",
    moments_of_draws,
    lambda: np.array([[2, 1 / 3], [1, 2 / 3], [1, 1 / 4], [0, 0.77374], [1 / 2, 1 / 12]]),
    dtypes=["bfloat16"],  # for its tolerance
)
row(
    "norm of repeated rows",
    lambda tf, x: tf.linalg.global_norm([tf.IndexedSlices(x, tf.constant([2, 0, 2]), [3, 2])]),
    lambda x: np.linalg.norm([x[0] + x[2], x[1]]),
    real(3, 2),
    unlike_tensorflow="it does not sum repeated rows",
)
row("scaled step", scaled_step, lambda: np.array([0.5, 1]), dtypes=["float32"])


def frequencies(tf):
    tf.random.set_seed(1)
    logits = tf.math.log([[0.2, 0.0, 0.8]])
    by_row, by_column = (
        tf.random.categorical(logits, 50_000),
        tf.random.categorical(tf.tile(logits, [50_000, 1]), 1),
    )
    return [tf.reduce_mean(tf.one_hot(tf.reshape(x, [-1]), 3), 0) for x in (by_row, by_column)]


def checked_and_printed(tf, x):
    tf.debugging.assert_near(x, x)
    tf.print(x, output_stream=f"file://{os.devnull}")
    return tf.debugging.assert_all_finite(x, "x")


row("categorical", frequencies, lambda: [np.array([0.2, 0, 0.8])] * 2, dtypes=["bfloat16"])
row("check_numerics", lambda tf, x: tf.debugging.check_numerics(x, "x"), np.positive, real(2))
row("checked and printed", checked_and_printed, np.positive, real(2), dtypes=["float32"])
