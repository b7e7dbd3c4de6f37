"""Linear algebra."""

from eagerflow.array.creation import eye
from eagerflow.linalg.decompositions import eig, eigh, eigvals, eigvalsh, matrix_rank, qr, svd
from eagerflow.linalg.elimination import lu, lu_matrix_inverse, lu_reconstruct, lu_solve
from eagerflow.linalg.matrices import (
    adjoint,
    band_part,
    cross,
    diag,
    diag_part,
    matrix_transpose,
    matvec,
    set_diag,
    tensor_diag,
    tensor_diag_part,
    trace,
)
from eagerflow.linalg.norms import norm, normalize
from eagerflow.linalg.solvers import (
    cholesky,
    cholesky_solve,
    det,
    expm,
    inv,
    logdet,
    lstsq,
    pinv,
    slogdet,
    solve,
    sqrtm,
    triangular_solve,
)
from eagerflow.math.clipping import global_norm
from eagerflow.math.contractions import einsum, tensordot
from eagerflow.math.products import matmul
from eagerflow.math.statistics import l2_normalize

__all__ = [
    "adjoint",
    "band_part",
    "cholesky",
    "cholesky_solve",
    "cross",
    "det",
    "diag",
    "diag_part",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "einsum",
    "expm",
    "eye",
    "global_norm",
    "inv",
    "l2_normalize",
    "logdet",
    "lstsq",
    "lu",
    "lu_matrix_inverse",
    "lu_reconstruct",
    "lu_solve",
    "matmul",
    "matrix_rank",
    "matrix_transpose",
    "matvec",
    "norm",
    "normalize",
    "pinv",
    "qr",
    "set_diag",
    "slogdet",
    "solve",
    "sqrtm",
    "svd",
    "tensor_diag",
    "tensor_diag_part",
    "tensordot",
    "trace",
    "triangular_solve",
]
