import numpy as np
import scipy.linalg

from tests.helpers import gradient
from tests.op_table.rows import WITH_COMPLEX, real, row

LAPACK = ["float32", "float64", "complex128"]
la = np.linalg


def lapack(name, function, reference, *inputs, **options):
    row(name, function, reference, *inputs, **{"dtypes": LAPACK, **options})


def regular(*shape):
    """Well conditioned, with singular values that are well apart."""
    rows, columns = shape[-2:]
    return real(*shape) / 4 + np.eye(rows, columns) * (2 + 1.5 * np.arange(columns))


def dagger(x):
    return x.conj().mT


def gram(tf, x):
    return tf.matmul(x, x, adjoint_b=True)


lapack("linalg.solve", None, la.solve, regular(2, 3, 3), real(2, 3, 2))
lapack(
    "solve adjoint",
    lambda tf, a, b: tf.linalg.solve(a, b, True),
    lambda a, b: la.solve(dagger(a), b),
    regular(3, 3),
    real(3, 2),
)
for batch in ((), (5,)):
    for lower in (False, True):
        for adjoint in (False, True):
            lapack(
                f"triangular_solve {batch} {lower} {adjoint}",
                lambda tf, a, b, flags=(lower, adjoint): tf.linalg.triangular_solve(a, b, *flags),
                lambda a, b, part=np.tril if lower else np.triu, adjoint=adjoint: la.solve(
                    dagger(part(a)) if adjoint else part(a), b
                ),
                regular(*batch, 3, 3),
                real(3, 2),
            )
lapack(
    "cholesky",
    lambda tf, x: tf.linalg.cholesky(gram(tf, x)),
    lambda x: la.cholesky(x @ dagger(x)),
    regular(2, 3, 3),
)
lapack(
    "linalg.cholesky_solve",
    None,
    lambda c, b: la.solve(np.tril(c) @ dagger(np.tril(c)), b),
    regular(3, 3),
    real(3, 2),
)
lapack(
    "cofactors",
    lambda tf, x: gradient(tf.linalg.det, x, module=tf),
    lambda x: la.det(x) * la.inv(x).T,
    regular(3, 3) / 3,
    dtypes=LAPACK[:2],
)
lapack("linalg.inv", None, la.inv, regular(2, 3, 3))
lapack("linalg.det", None, la.det, regular(2, 3, 3) / 3, dtypes=LAPACK[:2])
lapack("linalg.slogdet", None, lambda x: list(la.slogdet(x)), -regular(2, 3, 3), dtypes=LAPACK[:2])
for name, reference in [("det", la.det), ("slogdet", lambda x: list(la.slogdet(x)))]:
    row(
        f"linalg.{name} complex",
        None,
        reference,
        regular(3, 3) / 3,
        dtypes=LAPACK[2:],
        unlike_tensorflow="its gradient is wrong",
    )
lapack(
    "logdet",
    lambda tf, x: tf.linalg.logdet(gram(tf, x)),
    lambda x: 2 * la.slogdet(x)[1],
    regular(2, 3, 3),
)
lapack("linalg.expm", None, scipy.linalg.expm, real(2, 3, 3) / 2)
lapack("linalg.eigvalsh", None, la.eigvalsh, regular(2, 3, 3), dtypes=LAPACK[:2])


def weighted(vectors, others, matmul):
    """A function of the vectors that does not depend on their signs or phases."""
    return matmul(vectors * np.arange(1.0, vectors.shape[-1] + 1), others)


def eigh_in(tf, x):
    values, vectors = tf.linalg.eigh(x + tf.linalg.adjoint(x))
    return values, weighted(vectors, tf.linalg.adjoint(vectors), tf.matmul)


def eigh_reference(x):
    values, vectors = la.eigh(x + dagger(x))
    return values, weighted(vectors, dagger(vectors), np.matmul)


lapack("eigh", eigh_in, eigh_reference, regular(2, 3, 3))


def svd_in(tf, x, full=False):
    s, u, v = tf.linalg.svd(x, full_matrices=full)
    count, adjoint = s.shape[-1], tf.linalg.adjoint
    pairs = [(u, u), (v, v), (u[..., :count], v[..., :count])]
    return s, *[weighted(a, adjoint(b), tf.matmul) for a, b in pairs]


def svd_reference(x, full=False):
    u, s, vh = la.svd(x, full_matrices=full)
    count, v = s.shape[-1], dagger(vh)
    pairs = [(u, u), (v, v), (u[..., :count], v[..., :count])]
    return s, *[weighted(a, dagger(b), np.matmul) for a, b in pairs]


for shape in [(2, 3, 3), (4, 2), (2, 4)]:
    lapack(f"svd {shape}", svd_in, svd_reference, regular(*shape))
    lapack(f"linalg.qr {shape}", None, lambda x: list(la.qr(x)), regular(*shape), dtypes=LAPACK[:2])
    row(
        f"linalg.qr complex {shape}",
        None,
        lambda x: list(la.qr(x)),
        regular(*shape),
        dtypes=LAPACK[2:],
        unlike_tensorflow="its phases differ",
    )
    lapack(f"linalg.pinv {shape}", None, la.pinv, regular(*shape), dtypes=LAPACK[:2])
    lapack(
        f"linalg.lstsq {shape}",
        None,
        lambda a, b: la.pinv(a) @ b,
        regular(*shape),
        real(*shape[:-1], 2),
        dtypes=LAPACK[:2],
    )
for shape in [(3, 2), (2, 3)]:
    lapack(
        f"svd full {shape}",
        lambda tf, x: svd_in(tf, x, True),
        lambda x: svd_reference(x, True),
        regular(*shape),
        dtypes=LAPACK[:2],
    )
lapack(
    "linalg.pinv of the identity",
    None,
    la.pinv,
    np.eye(3, 2),
    unlike_tensorflow="its gradient is wrong",
)
lapack(
    "lstsq slow",
    lambda tf, a, b: tf.linalg.lstsq(a, b, fast=False),
    lambda a, b: la.pinv(a) @ b,
    regular(4, 2),
    real(4, 1),
    unlike_tensorflow="no gradient",
)
lapack(
    "lstsq ridge",
    lambda tf, a, b: tf.linalg.lstsq(a, b, 0.5),
    lambda a, b: la.solve(a.T @ a + np.eye(2) / 2, a.T @ b),
    regular(4, 2),
    real(4, 1),
    dtypes=LAPACK[:2],
)
row(
    "linalg.matrix_rank",
    None,
    lambda x: 1,
    [[1.0, 2], [2, 4]],
    dtypes=LAPACK[:2],
    has_gradient=False,
)

for order, axis in [
    ("euclidean", None),
    (1, 1),
    (3, -1),
    (np.inf, 0),
    *[(o, (2, 1)) for o in ("fro", 1, 2, np.inf)],
]:
    lapack(
        f"norm {order} {axis}",
        lambda tf, x, order=order, axis=axis: tf.norm(x, order, axis),
        lambda x, order=order, axis=axis: la.norm(x, None if order == "euclidean" else order, axis),
        real(2, 3, 2),
    )
lapack("linalg.normalize", None, lambda x: [x / la.norm(x), la.norm(x, keepdims=True)], real(3))

for name, reference, *inputs in [
    ("diag", lambda x: x[..., None] * np.eye(3), real(2, 3)),
    ("diag_part", lambda x: x.diagonal(0, 1, 2), real(2, 3, 4)),
    ("set_diag", lambda x, d: np.where(np.eye(2, 3), d[:, None], x), real(2, 3), real(2)),
    ("band_part", lambda x, *_: np.triu(x, -1), real(2, 4, 3), np.int32(1), np.int32(-1)),
    ("trace", lambda x: x.trace(0, 1, 2), real(2, 3, 3)),
    ("matrix_transpose", np.matrix_transpose, real(2, 3, 4)),
    ("adjoint", dagger, real(2, 3)),
    ("matvec", np.matvec, real(2, 3, 4), real(4)),
]:
    row(f"linalg.{name}", None, reference, *inputs, dtypes=WITH_COMPLEX)
row("linalg.cross", None, np.cross, real(2, 3), real(2, 3))
row(
    "diag above, padded",
    lambda tf, x: tf.linalg.diag(x, k=1, num_rows=2, padding_value=7),
    lambda x: np.array([[7, x[0], 7], [7, 7, x[1]]]),
    real(2),
)
row(
    "diag_part below",
    lambda tf, x: tf.linalg.diag_part(x, k=-1),
    lambda x: x.diagonal(-1),
    real(3, 4),
)
row(
    "pinv truncated",
    lambda tf, x: tf.linalg.pinv(x, 0.8),
    lambda x: la.pinv(x, 0.8),
    regular(4, 3),
    dtypes=["float32"],
)
