"""Pooling."""

from __future__ import annotations

import math
from collections.abc import Callable

from eagerflow.array.casting import cast, widened
from eagerflow.array.creation import filled
from eagerflow.core.conversion import as_tensor
from eagerflow.core.derivatives import Derivative
from eagerflow.core.op import Kernels, Op
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import FLOAT, INDEX
from eagerflow.errors import InvalidArgumentError
from eagerflow.kernels import Kernel, windows
from eagerflow.kernels.cpu import pooling as on_cpu
from eagerflow.kernels.windows import Window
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
    Kernels(cpu=on_cpu.unpool),
    lambda g, argmax, window: PICK.run((g, argmax), (window,)),
)
PICK: Op[Tensor, Window] = _at_argmax(
    "MaxPoolGradGradWithArgmax",
    windows.pick,
    Kernels(),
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
    fast=Kernels(cpu=on_cpu.max_pool),
)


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
    images = layout.images(x)
    sizes = layout.pair(ksize, "ksize"), layout.pair(strides, "strides")
    window = layout.with_padding(Window(images._array.shape[1:3], *sizes, (1, 1)), padding)
    if any(max(margin) >= size for margin, size in zip(window.margins, window.size, strict=True)):
        raise InvalidArgumentError(f"{op_name}: the padding must be smaller than the window.")
    if op_name == "MaxPool":
        return layout.restored(MAX_POOL.run((images,), (window,))[0], x)

    def window_sums(each: Tensor) -> Tensor:
        ones = filled((*window.size, each._array.shape[3]), 1, each.dtype, x._kind.device)
        return DEPTHWISE.run((each, ones), (window,))

    images = widened(images)
    counts: Tensor | int = math.prod(window.size)
    if window.padded != window.image:
        counts = window_sums(filled((1, *window.image, 1), 1, images.dtype, x._kind.device))
    return layout.restored(cast(window_sums(images) / counts, x.dtype), x)


def max_pool(
    input: TensorLike,
    ksize: TensorLike,
    strides: TensorLike,
    padding: Padding,
    data_format: str | None = None,
    name: str | None = None,
) -> Tensor:
    """The maximum of each window, over sequences or images. In a tie, the first one wins."""
    return _pool("MaxPool", None, input, ksize, strides, padding, data_format)


def avg_pool(
    input: TensorLike,
    ksize: TensorLike,
    strides: TensorLike,
    padding: Padding,
    data_format: str | None = None,
    name: str | None = None,
) -> Tensor:
    """The mean of each window, over sequences or images. Padding does not count."""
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
    pool.__doc__ = f"`{general}` for {'sequences' if rank == 1 else 'images'}."
    pool.__name__ = pool.__qualname__ = f"{general}{rank}d"
    return pool


max_pool1d, max_pool2d = _of_rank("MaxPool", 1, "NWC"), _of_rank("MaxPool", 2, "NHWC")
avg_pool1d, avg_pool2d = _of_rank("AvgPool", 1, "NWC"), _of_rank("AvgPool", 2, "NHWC")
