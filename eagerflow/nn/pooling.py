"""Pooling."""

from __future__ import annotations

import math
from collections.abc import Callable

from eagerflow.array.casting import cast, widened
from eagerflow.array.creation import filled
from eagerflow.core.conversion import as_tensor
from eagerflow.core.derivatives import Derivative
from eagerflow.core.interpreters import is_for_any_size
from eagerflow.core.op import Kernels, Op
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import FLOAT, INDEX
from eagerflow.errors import InvalidArgumentError
from eagerflow.kernels import Kernel, cuda, windows
from eagerflow.kernels.cpu import pooling as on_cpu
from eagerflow.kernels.windows import Window
from eagerflow.nn import volumes
from eagerflow.nn.convolutions import DEPTHWISE
from eagerflow.nn.windows import Layout, Padding


def _at_argmax(
    name: str, kernel: Kernel, fast: Kernels, derivative: Derivative
) -> Op[Tensor, Window]:
    """A linear op whose second input has the position of each window's maximum."""
    return Op(
        name,
        kernel,
        [FLOAT, INDEX],
        [derivative, None],
        lambda inputs, output: inputs[1:],
        attrs=("window",),
        fast=fast,
        linear=True,
        widens=True,
        allocates=True,
    )


UNPOOL: Op[Tensor, Window] = _at_argmax(
    "MaxPoolGradWithArgmax",
    windows.unpool,
    Kernels(cpu=on_cpu.unpool, cuda=cuda.kernel("windows.unpool")),
    lambda g, argmax, window: PICK.run((g, argmax), (window,)),
)
PICK: Op[Tensor, Window] = _at_argmax(
    "MaxPoolGradGradWithArgmax",
    windows.pick,
    Kernels(cuda=cuda.kernel("windows.pick")),
    lambda g, argmax, window: UNPOOL.run((g, argmax), (window,)),
)
MAX_POOL: Op[tuple[Tensor, Tensor], Window] = Op(
    "MaxPoolWithArgmax",
    windows.max_pool,
    [FLOAT],
    [lambda g, argmax, window: UNPOOL.run((g[0], argmax), (window,))],
    lambda inputs, output: output[1:],
    widens=True,
    allocates=True,
    attrs=("window",),
    fast=Kernels(cpu=on_cpu.max_pool, cuda=cuda.kernel("windows.max_pool")),
)


def _maxima(images: Tensor, window: Window) -> Tensor:
    return MAX_POOL.run((images,), (window,))[0]


def _means(images: Tensor, window: Window) -> Tensor:
    dtype, device = images.dtype, images._kind.device

    def window_sums(each: Tensor) -> Tensor:
        ones = filled((*window.size, each._array.shape[3]), 1, dtype, device)
        return DEPTHWISE.run((each, ones), (window,))

    counts: Tensor | int = math.prod(window.size)
    if window.padded != window.image or is_for_any_size():
        counts = window_sums(filled((1, *window.image, 1), 1, dtype, device))
    return window_sums(images) / counts


def _pool(
    op_name: str,
    rank: int | None,
    input: TensorLike,
    ksize: TensorLike,
    strides: TensorLike,
    padding: Padding,
    data_format: str | None,
) -> Tensor:
    x = as_tensor(input)
    layout = Layout.of(op_name, x.ndim - 2 if rank is None else rank, data_format)
    images = layout.images(x) if op_name == "MaxPool" else widened(layout.images(x))

    def pooled(images: Tensor, window: Window) -> Tensor:
        if any(max(pair) >= size for pair, size in zip(window.margins, window.size, strict=True)):
            raise InvalidArgumentError(f"{op_name}: the padding must be smaller than the window.")
        return (_maxima if op_name == "MaxPool" else _means)(images, window)

    if layout.rank == 3:
        lengths, size = images._array.shape[1:4], layout.per_axis(ksize, "ksize")
        y = volumes.pooled(
            images, *volumes.windows(layout, lengths, size, strides, padding), pooled
        )
    else:
        sizes = layout.pair(ksize, "ksize"), layout.pair(strides, "strides")
        window = Window(images._array.shape[1:3], *sizes, (1, 1))
        y = pooled(images, layout.with_padding(window, padding))
    return layout.restored(cast(y, x.dtype), x)


def max_pool(
    input: TensorLike,
    ksize: TensorLike,
    strides: TensorLike,
    padding: Padding,
    data_format: str | None = None,
    name: str | None = None,
) -> Tensor:
    """The maximum of each window, over sequences, images or volumes. In a tie, the first wins."""
    return _pool("MaxPool", None, input, ksize, strides, padding, data_format)


def avg_pool(
    input: TensorLike,
    ksize: TensorLike,
    strides: TensorLike,
    padding: Padding,
    data_format: str | None = None,
    name: str | None = None,
) -> Tensor:
    """The mean of each window, over sequences, images or volumes. Padding does not count."""
    return _pool("AvgPool", None, input, ksize, strides, padding, data_format)


def _of_rank(op_name: str, rank: int, default_format: str) -> Callable[..., Tensor]:
    def pool(
        input: TensorLike,
        ksize: TensorLike,
        strides: TensorLike,
        padding: Padding,
        data_format: str = default_format,
        name: str | None = None,
    ) -> Tensor:
        return _pool(op_name, rank, input, ksize, strides, padding, data_format)

    general = f"{op_name[:3].lower()}_pool"
    pool.__doc__ = f"`{general}` for {('sequences', 'images', 'volumes')[rank - 1]}."
    pool.__name__ = pool.__qualname__ = f"{general}{rank}d"
    return pool


max_pool1d, max_pool2d = _of_rank("MaxPool", 1, "NWC"), _of_rank("MaxPool", 2, "NHWC")
avg_pool1d, avg_pool2d = _of_rank("AvgPool", 1, "NWC"), _of_rank("AvgPool", 2, "NHWC")
max_pool3d, avg_pool3d = _of_rank("MaxPool", 3, "NDHWC"), _of_rank("AvgPool", 3, "NDHWC")
