"""The ops of the sweep, each as an expression for eagerflow and one for PyTorch.

`x` and `y` are floats of the case's shape, `v` is a vector like their last axis, and `w` a matrix
that fits it; the gradients for those are timed too. `ids` has a row number for each row, `labels` a
place along the last axis for each, and `mask` a bool for each element.
"""

from typing import NamedTuple

import numpy as np

SHAPES = {
    "small": (25, 40),
    "wide": (250, 2000),
    "narrow": (166_000, 3),
    "image": (16, 32, 32, 32),
}


class Pair(NamedTuple):
    ours: str
    theirs: str
    shapes: tuple[str, ...] = tuple(SHAPES)
    dtype: str = "float32"
    samples: tuple[np.ndarray, ...] = ()  # `x` and `y` take their values from these


# PyTorch's names for elementwise rows of the op table, where they differ from TensorFlow's.
_RENAMED = {
    "bessel_i0e": "torch.special.i0e",
    "bessel_i1e": "torch.special.i1e",
    "floormod": "torch.remainder",
    "log_sigmoid": "F.logsigmoid",
    "ndtri": "torch.special.ndtri",
    "xlog1py": "torch.special.xlog1py",
    **{name: f"F.{name}" for name in "softplus softsign elu selu relu6 silu gelu".split()},
}
# These do nothing to real numbers, give complex ones, or are not elementwise.
_LEFT_OUT = ("conj", "real", "angle", "complex", "softmax", "log_softmax")
_ALSO_IN_DOUBLE = ("exp", "log", "sin", "tanh", "pow", "gelu")
_MATRICES = ("small", "wide", "narrow")


def _elementwise(torch_names: set[str]) -> dict[str, Pair]:
    """From the op table, so that a new elementwise op joins the sweep by itself."""
    from tests.op_table import ROWS
    from tests.op_table.elementwise import LARGE

    pairs = {}
    for row_name, row in ROWS.items():
        path, _, label = row_name.partition(" ")
        name = path.rpartition(".")[2]
        is_elementwise = label == "large" and all(x.shape == LARGE for x in row.inputs)
        is_shared = name in _RENAMED or name in torch_names
        if is_elementwise and is_shared and "float32" in row.dtypes and name not in _LEFT_OUT:
            args = ", ".join("xy"[: len(row.inputs)])
            theirs = _RENAMED.get(name, f"torch.{name}")
            pair = Pair(f"tf.{path}({args})", f"{theirs}({args})", ("small", "wide"))
            pairs[name] = pair._replace(samples=row.inputs)
            if name in _ALSO_IN_DOUBLE:
                pairs[f"{name} float64"] = pairs[name]._replace(dtype="float64", shapes=("wide",))
    return pairs


def _reductions() -> dict[str, Pair]:
    names = {
        "reduce_sum": "x.sum({})",
        "reduce_mean": "x.mean({})",
        "reduce_max": "x.amax({})",
        "reduce_min": "x.amin({})",
        "reduce_std": "x.std({}, correction=0)",
        "reduce_logsumexp": "x.logsumexp({})",
        "reduce_variance": "x.var({}, correction=0)",
        "reduce_euclidean_norm": "torch.linalg.vector_norm(x, dim={})",
    }
    axes = {"all": "tuple(range(x.ndim))", "first": "0", "last": "-1"}
    pairs = {
        f"{name} {label}": Pair(f"tf.math.{name}(x, {axis})", theirs.format(axis))
        for name, theirs in names.items()
        for label, axis in axes.items()
    }
    for name in ("reduce_sum", "reduce_mean", "reduce_max"):
        theirs = names[name].format("(1, 2)")
        pairs[f"{name} middle"] = Pair(f"tf.{name}(x, (1, 2))", theirs, ("image",))
    for label in ("first", "last"):
        axis = axes[label]
        pairs[f"argmax {label}"] = Pair(f"tf.argmax(x, {axis})", f"x.argmax({axis})")
        pairs[f"cumsum {label}"] = Pair(f"tf.cumsum(x, {axis})", f"x.cumsum({axis})")
    return pairs


_FLAT = ("small", "wide")
_OTHERS = {
    "x ** 3": Pair("x**3", "x**3", _FLAT),
    "x * 2": Pair("x * 2.0", "x * 2.0", _FLAT),
    "x > y": Pair("x > y", "x > y", _FLAT),
    "leaky_relu": Pair("tf.nn.leaky_relu(x)", "F.leaky_relu(x, 0.2)", _FLAT),
    "gelu approximate": Pair("tf.nn.gelu(x, True)", "F.gelu(x, approximate='tanh')", _FLAT),
    "clip_by_value": Pair("tf.clip_by_value(x, -1.0, 1.0)", "x.clamp(-1, 1)", _FLAT),
    "where": Pair("tf.where(mask, x, y)", "torch.where(mask, x, y)", _FLAT),
    "cast": Pair("tf.cast(x, tf.float64)", "x.double()", _FLAT),
    "add a row": Pair("x + v", "x + v"),
    "times a column": Pair("x * y[..., :1]", "x * y[..., :1]"),
    "pairwise distances": Pair(
        "tf.reduce_sum((x[:400, None] - y[:400]) ** 2, -1)",
        "((x[:400, None] - y[:400]) ** 2).sum(-1)",
        ("narrow",),
    ),
    "reduce_prod last": Pair("tf.reduce_prod(x, -1)", "x.prod(-1)", ("small", "narrow", "image")),
    "cumprod last": Pair("tf.math.cumprod(x, -1)", "x.cumprod(-1)", ("small", "narrow", "image")),
    "softmax": Pair("tf.nn.softmax(x)", "x.softmax(-1)"),
    "softmax float64": Pair("tf.nn.softmax(x)", "x.softmax(-1)", ("wide",), "float64"),
    "log_softmax": Pair("tf.nn.log_softmax(x)", "x.log_softmax(-1)"),
    "cross-entropy": Pair(
        "tf.nn.softmax_cross_entropy_with_logits(tf.stop_gradient(y), x)",
        "F.cross_entropy(x, y.detach(), reduction='none')",
        _MATRICES,
    ),
    "sparse cross-entropy": Pair(
        "tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x)",
        "F.cross_entropy(x, labels, reduction='none')",
        _MATRICES,
    ),
    "sigmoid cross-entropy": Pair(
        "tf.nn.sigmoid_cross_entropy_with_logits(tf.stop_gradient(y), x)",
        "F.binary_cross_entropy_with_logits(x, y.detach(), reduction='none')",
        _FLAT,
    ),
    "l2_normalize": Pair("tf.math.l2_normalize(x, -1)", "F.normalize(x, dim=-1)"),
    "dropout": Pair("tf.nn.dropout(x, 0.1)", "F.dropout(x, 0.1)", _FLAT),
    "random.normal": Pair("tf.random.normal(x.shape)", "torch.randn(x.shape)", _FLAT),
    "random.uniform": Pair("tf.random.uniform(x.shape)", "torch.rand(x.shape)", _FLAT),
    "top_k": Pair("tf.math.top_k(x, min(5, len(v) - 1))[0]", "x.topk(min(5, len(v) - 1))[0]"),
    "sort": Pair("tf.sort(x)", "x.sort()[0]"),
    "gather": Pair("tf.gather(x, ids)", "x.index_select(0, ids)"),
    "gather in batches": Pair(
        "tf.gather(x, labels[:, None], batch_dims=1)", "x.gather(1, labels[:, None])", _MATRICES
    ),
    "unsorted_segment_sum": Pair(
        "tf.math.unsorted_segment_sum(x, ids, len(x))", "torch.zeros_like(x).index_add_(0, ids, x)"
    ),
    "tensor_scatter_nd_add": Pair(
        "tf.tensor_scatter_nd_add(y, ids[:, None], x)", "y.index_add(0, ids, x)"
    ),
    "boolean_mask": Pair("tf.boolean_mask(x, mask)", "x[mask]", _FLAT),
    "one_hot": Pair("tf.one_hot(labels, len(v))", "F.one_hot(labels, len(v)).float()"),
    "transpose": Pair("tf.reshape(tf.transpose(x), [-1])", "x.T.reshape(-1)", _MATRICES),
    "channels first": Pair(
        "tf.reshape(tf.transpose(x, (0, 3, 1, 2)), [-1])",
        "x.permute(0, 3, 1, 2).reshape(-1)",
        ("image",),
    ),
    "concat first": Pair("tf.concat([x, y], 0)", "torch.cat([x, y], 0)"),
    "concat last": Pair("tf.concat([x, y], -1)", "torch.cat([x, y], -1)"),
    "stack last": Pair("tf.stack([x, y], -1)", "torch.stack([x, y], -1)"),
    "slices": Pair("x[..., 1:] - x[..., :-1]", "x[..., 1:] - x[..., :-1]"),
    "pad": Pair("tf.pad(x, [[1, 1]] * x.ndim)", "F.pad(x, [1, 1] * x.ndim)"),
    "tile": Pair("tf.tile(x, [2] + [1] * (x.ndim - 1))", "x.repeat([2] + [1] * (x.ndim - 1))"),
    "reverse": Pair("tf.reverse(x, [-1]) + y", "x.flip(-1) + y"),
    "matmul": Pair("x @ w", "x @ w"),
    "matvec": Pair("tf.linalg.matvec(x, v)", "x @ v"),
    "small matrices": Pair(
        "tf.reshape(x, [-1, 4, 4]) @ tf.reshape(y, [-1, 4, 4])",
        "x.reshape(-1, 4, 4) @ y.reshape(-1, 4, 4)",
        ("wide",),
    ),
    "cholesky": Pair(
        "tf.linalg.cholesky(tf.matmul(x, x, transpose_b=True))",
        "torch.linalg.cholesky(x @ x.T)",
        _FLAT,
    ),
    "solve": Pair(
        "tf.linalg.solve(tf.matmul(x, x, transpose_b=True), y)",
        "torch.linalg.solve(x @ x.T, y)",
        _FLAT,
    ),
    "triangular_solve": Pair(
        "tf.linalg.triangular_solve(x[:, : len(x)] * 0.01 + tf.eye(len(x)), y)",
        "torch.linalg.solve_triangular(x[:, : len(x)] * 0.01 + torch.eye(len(x)), y, upper=False)",
        _FLAT,
    ),
    "inv": Pair(
        "tf.linalg.inv(tf.matmul(x, x, transpose_b=True))", "torch.linalg.inv(x @ x.T)", _FLAT
    ),
    "slogdet": Pair(
        "tf.linalg.slogdet(x[:, : len(x)])[1]", "torch.linalg.slogdet(x[:, : len(x)])[1]", _FLAT
    ),
    "singular values": Pair(
        "tf.linalg.svd(x[:, : len(x)], compute_uv=False)",
        "torch.linalg.svdvals(x[:, : len(x)])",
        _FLAT,
    ),
    "einsum": Pair(
        "tf.einsum('bihd,bjhd->bhij', x, y)", "torch.einsum('bihd,bjhd->bhij', x, y)", ("image",)
    ),
    "attention": Pair(
        "tf.nn.dot_product_attention(x, y, y)",
        "F.scaled_dot_product_attention(*[z.transpose(1, 2) for z in (x, y, y)]).transpose(1, 2)",
        ("image",),
    ),
    "gather_nd": Pair("tf.gather_nd(x, tf.stack([ids, labels], 1))", "x[ids, labels]", _MATRICES),
    "unsorted_segment_max": Pair(
        "tf.maximum(tf.math.unsorted_segment_max(x, ids, len(x)), y)",
        "y.scatter_reduce(0, ids.view(-1, *[1] * (x.ndim - 1)).expand_as(x), x, 'amax')",
    ),
    "roll": Pair("tf.roll(x, 1, -1)", "x.roll(1, -1)"),
    "conv2d": Pair(
        "tf.nn.conv2d(x, y[:3, :3], 1, 'SAME')",
        "F.conv2d(x.permute(0, 3, 1, 2), y[:3, :3].permute(3, 2, 0, 1), padding=1)"
        ".permute(0, 2, 3, 1)",
        ("image",),
    ),
    "max_pool2d": Pair(
        "tf.nn.max_pool2d(x, 2, 2, 'VALID')",
        "F.max_pool2d(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)",
        ("image",),
    ),
    "avg_pool2d": Pair(
        "tf.nn.avg_pool2d(x, 2, 2, 'VALID')",
        "F.avg_pool2d(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)",
        ("image",),
    ),
    "conv3d": Pair(
        "tf.nn.conv3d(x[None], tf.stack([y[:3, :3]] * 3), [1] * 5, 'SAME')",
        "F.conv3d(x[None].movedim(4, 1), torch.stack([y[:3, :3]] * 3).permute(4, 3, 0, 1, 2), "
        "padding=1).movedim(1, 4)",
        ("image",),
    ),
    **{
        f"{kind}_pool3d": Pair(
            f"tf.nn.{kind}_pool3d(x[None], 2, 2, 'VALID')",
            f"F.{kind}_pool3d(x[None].movedim(4, 1), 2).movedim(1, 4)",
            ("image",),
        )
        for kind in ("max", "avg")
    },
    **{
        f"image.resize, {method}": Pair(
            f"tf.image.resize(x, (50, 20), '{method}', antialias={antialias})",
            f"F.interpolate(x.movedim(3, 1), (50, 20), mode='{mode}', antialias={antialias})"
            ".movedim(1, 3)",
            ("image",),
        )
        for method, mode, antialias in [
            ("nearest", "nearest-exact", False),
            ("bilinear", "bilinear", False),
            ("bicubic", "bicubic", True),
        ]
    },
    "image.extract_patches": Pair(
        "tf.image.extract_patches(x, [1, 3, 3, 1], [1] * 4, [1] * 4, 'VALID')",
        "x.unfold(1, 3, 1).unfold(2, 3, 1).movedim(3, 5).flatten(3)",
        ("image",),
    ),
    "rfft and irfft": Pair(
        "tf.signal.irfft(tf.signal.rfft(x))", "torch.fft.irfft(torch.fft.rfft(x))", _FLAT
    ),
    "rfft2d and irfft2d": Pair(
        "tf.signal.irfft2d(tf.signal.rfft2d(x))",
        "torch.fft.irfft2(torch.fft.rfft2(x))",
        ("small", "wide", "image"),
    ),
    "fft2d": Pair(
        "tf.math.real(tf.signal.fft2d(tf.complex(x, y)))",
        "torch.fft.fft2(torch.complex(x, y)).real",
        ("small", "wide", "image"),
    ),
    "stft": Pair(
        "tf.abs(tf.signal.stft(x, 256, 64))",
        "torch.stft(x, 256, 64, window=torch.hann_window(256), center=False, return_complex=True)"
        ".abs().mT",
        ("wide",),
    ),
    "eigvals": Pair(
        "tf.reduce_sum(tf.abs(tf.linalg.eigvals(x[:, : len(x)])))",
        "torch.linalg.eigvals(x[:, : len(x)]).abs().sum()",
        _FLAT,
    ),
    "lu": Pair(
        "tf.linalg.lu(x[:, : len(x)])[0]", "torch.linalg.lu_factor(x[:, : len(x)])[0]", _FLAT
    ),
    "random.gamma": Pair(
        "tf.random.gamma([], x * x + 0.5)", "torch._standard_gamma(x * x + 0.5)", _FLAT
    ),
    "rows by an array": Pair("x[ids]", "x[ids]"),
    "elements by two arrays": Pair("x[ids, labels]", "x[ids, labels]", _MATRICES),
}
RANDOM = ("dropout", "random.")  # their results cannot be compared


def pairs(torch_names: set[str]) -> dict[str, Pair]:
    """All of them. `torch_names` are the functions that `torch` has."""
    return _elementwise(torch_names) | _reductions() | _OTHERS
