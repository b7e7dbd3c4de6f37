import itertools
import operator

import numpy as np
from scipy import special

from tests.helpers import FLOATS
from tests.op_table.rows import WIDE, WITH_COMPLEX, between, ints, real, row

AXES = [(None, False), (1, False), ((0, -1), True), ((0, 2), False), ((), False)]


def reduction(name, reference, sample=real, **options):
    for axis, keepdims in AXES:
        row(
            f"{name} over {axis}",
            lambda tf, x, a=axis, k=keepdims: operator.attrgetter(name)(tf)(x, a, keepdims=k),
            lambda x, a=axis, k=keepdims: reference(x, axis=a, keepdims=k),
            sample(2, 3, 2),
            **options,
        )
    row(f"{name} of a scalar", None, reference, sample(), **options)


reduction("reduce_sum", np.sum, dtypes=WITH_COMPLEX)
reduction("reduce_mean", np.mean, dtypes=WITH_COMPLEX)
reduction("reduce_prod", np.prod, dtypes=WITH_COMPLEX)
reduction("reduce_max", np.max)
reduction("reduce_min", np.min)
reduction("reduce_all", np.all, lambda *shape: between(0, 1, *shape) > 0.2, dtypes=["bool"])
reduction("reduce_any", np.any, lambda *shape: between(0, 1, *shape) > 0.8, dtypes=["bool"])
row("reduce_sum of nothing", None, np.sum, real(0, 2))
row("reduce_prod of nothing", None, np.prod, real(0, 2))
row("reduce_prod at zeros", None, np.prod, [2.0, 0, 3], unlike_tensorflow="its Hessian is NaN")
row("reduce_mean of integers", None, lambda x: -1, ints(-1, -2), dtypes=["int32"])
row("reduce_max of integers", None, np.max, ints(-1, -2), dtypes=["int32"])
row(
    "reduce_mean of long columns",
    lambda tf, x: tf.reduce_mean(x, [0, 2]),
    lambda x: x.mean((0, 2)),
    real(1300, 2, 3),
    dtypes=WIDE,
)
for name in ("argmax", "argmin"):
    reference = getattr(np, name)
    row(name, None, lambda x, f=reference: f(x, 0), real(3, 4), has_gradient=False)
    row(f"{name} on an axis", None, reference, real(3, 4), np.int32(-1), has_gradient=False)


def scanned(ufunc, x, exclusive, reverse):
    x = x[:, ::-1] if reverse else x
    running = ufunc.accumulate(np.insert(x, 0, ufunc.identity, 1), 1)
    running = running[:, :-1] if exclusive else running[:, 1:]
    return running[:, ::-1] if reverse else running


for flags in itertools.product([False, True], repeat=2):
    for name, ufunc in [("cumsum", np.add), ("cumprod", np.multiply)]:
        row(
            f"{name} {flags}",
            lambda tf, x, name=name, flags=flags: getattr(tf.math, name)(x, 1, *flags),
            lambda x, ufunc=ufunc, flags=flags: scanned(ufunc, x, *flags),
            real(2, 5),
            dtypes=WITH_COMPLEX if name == "cumsum" else FLOATS,
        )
row("math.cumprod at zeros", None, np.cumprod, [2.0, 0, 3, 0, 2], unlike_tensorflow="it divides")
row(
    "math.cumprod complex",
    None,
    np.cumprod,
    real(4),
    dtypes=["complex128"],
    unlike_tensorflow="its gradient lacks a conjugate",
)


def flipped(x, flip):
    return x.mT if flip else x


for (left, right), (flip_a, flip_b) in itertools.product(
    [((), ()), ((2,), ()), ((), (2,)), ((2, 1), (3,))], itertools.product([False, True], repeat=2)
):
    row(
        f"matmul {left} {right} {flip_a} {flip_b}",
        lambda tf, a, b, flags=(flip_a, flip_b): tf.matmul(a, b, *flags),
        lambda a, b, flip_a=flip_a, flip_b=flip_b: flipped(a, flip_a) @ flipped(b, flip_b),
        flipped(real(*left, 2, 3), flip_a),
        flipped(real(*right, 3, 4), flip_b),
        dtypes=WITH_COMPLEX,
    )
row(
    "matmul adjoint",
    lambda tf, a, b: tf.matmul(a, b, adjoint_a=True, adjoint_b=True),
    lambda a, b: a.conj().T @ b.conj().T,
    real(3, 2),
    real(4, 3),
    dtypes=WITH_COMPLEX,
)
row("matmul empty", None, np.matmul, real(2, 0), real(0, 3))
row("matmul large", None, np.matmul, real(70, 90) / 9, real(90, 80), dtypes=WIDE)

norm = np.linalg.norm
for limit in (1.0, 50.0):
    row(f"clip_by_norm {limit}", None, lambda x, c: x * min(1, c / norm(x)), real(2, 3), limit)
row(
    "clip_by_norm of rows",
    lambda tf, x: tf.clip_by_norm(x, 1.0, axes=[1]),
    lambda x: x / np.maximum(norm(x, axis=1, keepdims=True), 1),
    real(2, 3) * [[0.1], [2]],
)
row(
    "global_norm",
    lambda tf, x, y: tf.linalg.global_norm([x, None, y]),
    lambda x, y: np.hypot(norm(x), norm(y)),
    real(2, 3),
    real(20_000) / 100,
    dtypes=WIDE,
)
row(
    "clip_by_global_norm",
    lambda tf, x, y: tf.clip_by_global_norm([x, y], 1.5)[0],
    lambda x, y: [each * 1.5 / np.hypot(norm(x), norm(y)) for each in (x, y)],
    real(2, 3),
    real(2),
)

reduction("reduce_logsumexp", special.logsumexp)
reduction("math.reduce_variance", np.var, dtypes=WITH_COMPLEX)
reduction("math.reduce_euclidean_norm", lambda x, **over: np.sqrt(np.sum(x * x, **over)))
row("math.reduce_std", None, np.std, real(3, 4), np.int32(1))
row(
    "math.count_nonzero",
    None,
    np.count_nonzero,
    [[0.0, 1], [2, 3]],
    np.int32(0),
    has_gradient=False,
)
row("math.l2_normalize", None, lambda x, a: x / norm(x, axis=1, keepdims=True), real(2, 3), ints(1))


def segmented(function, empty):
    def reference(x, ids, count=4):
        parts = [x[ids == segment] for segment in range(count)]
        return np.array([function(p, 0) if len(p) else np.full(p.shape[1:], empty) for p in parts])

    return reference


for how, function in [
    ("sum", np.sum),
    ("mean", np.mean),
    ("prod", np.prod),
    ("max", np.max),
    ("min", np.min),
]:
    reference = segmented(function, float(how == "prod"))
    row(f"math.segment_{how}", None, reference, real(5, 2), ints(0, 0, 0, 1, 3))
    row(
        f"math.unsorted_segment_{how}",
        None,
        reference,
        real(2, 3, 2),
        ints([1, -1, 0], [1, 1, 0]),
        np.int32(2),
    )
row(
    "math.unsorted_segment_prod at zeros",
    None,
    segmented(np.prod, 1.0),
    [2.0, 0, 3, 0, 5, 0],
    ints(0, 0, 0, 1, 1, 1),
    np.int32(3),
)
row(
    "math.unsorted_segment_sqrt_n",
    None,
    segmented(lambda part, axis: part.sum(axis) / len(part) ** 0.5, 0.0),
    real(4),
    ints(2, 0, 2, 2),
    np.int32(3),
)
row("math.bincount", None, np.bincount, ints(3, 1, 3), dtypes=["int32"])
row(
    "math.bincount weighted",
    None,
    np.bincount,
    ints(3, 1, 3),
    real(3),
    unlike_tensorflow="no gradient",
)
row("math.confusion_matrix", None, lambda *_: ints([0, 2], [0, 1]), ints(0, 0, 1), ints(1, 1, 1))

for equation, *shapes in [
    ("ij,jk->ik", (2, 3), (3, 4)),
    ("bij,bkj", (2, 3, 4), (2, 1, 4)),
    ("...ij,...j->...i", (2, 1, 3, 4), (3, 4)),
    ("i,j->ji", (2,), (3,)),
    ("iji->j", (3, 2, 3)),
    ("ii", (3, 3)),
    ("ab,bc,cd,d->a", (2, 3), (3, 4), (4, 2), (2,)),
    ("ia,ib,ic->i", (2, 3), (2, 1), (2, 2)),
    (",i->i", (), (3,)),
]:
    row(
        f"einsum {equation}",
        lambda tf, *xs, equation=equation: tf.einsum(equation, *xs),
        lambda *xs, equation=equation: np.einsum(equation, *xs),
        *[real(*shape) / 2 for shape in shapes],
        dtypes=WITH_COMPLEX,
    )
for axes in (0, 2, [[2, 0], [1, -1]]):
    row(
        f"tensordot {axes}",
        lambda tf, a, b, axes=axes: tf.tensordot(a, b, axes),
        lambda a, b, axes=axes: np.tensordot(a, b, axes),
        real(2, 3, 4),
        real(3, 4, 2),
        dtypes=WITH_COMPLEX,
    )
