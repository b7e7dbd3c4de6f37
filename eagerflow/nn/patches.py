"""The pixels under a window at each position: `[images, rows, columns, taps, depth]`."""

from __future__ import annotations

from eagerflow.array.joining import stack, unstack
from eagerflow.array.slicing import STRIDED_SLICE, SUM_OF_SLICES, Key
from eagerflow.array.tiling import pad
from eagerflow.core.derivatives import keep_nothing
from eagerflow.core.devices import CPU
from eagerflow.core.op import Kernels, Op
from eagerflow.core.tensor import Tensor
from eagerflow.dtypes import FLOAT
from eagerflow.kernels import cuda, windows
from eagerflow.kernels.windows import Window


def _tap_keys(window: Window) -> tuple[Key, ...]:
    """For each place in the window, the key for the pixels of a padded image that it meets."""
    rows, columns = [
        [slice(i * gap, i * gap + count * stride, stride) for i in range(size)]
        for size, gap, stride, count in zip(
            window.size, window.dilations, window.strides, window.positions, strict=True
        )
    ]
    return tuple([(slice(None), row, column) for row in rows for column in columns])


def _sliced(x: Tensor, window: Window) -> Tensor:
    padded = pad(x, [(0, 0), *window.margins, (0, 0)]) if window.padded != window.image else x
    return stack([STRIDED_SLICE.run((padded,), (key,)) for key in _tap_keys(window)], 3)


def _summed(patches: Tensor, window: Window) -> Tensor:
    shape = (len(patches), *window.padded, patches.shape[4])
    padded = SUM_OF_SLICES.run(tuple(unstack(patches, axis=3)), (_tap_keys(window), shape))
    (top, _), (left, _) = window.margins
    return padded[:, top : top + window.image[0], left : left + window.image[1]]


# These ops are for a GPU, where slices would cost a launch each. The CPU uses the slices, which can
# join a replay's native code.
UNFOLD: Op[Tensor, Window] = Op(
    "Unfold",
    windows.unfold,
    [FLOAT],
    [lambda g, window: FOLD.run((g,), (window,))],
    keep_nothing,
    attrs=("window",),
    fast=Kernels(cuda=cuda.kernel("windows.unfold")),
    composite=_sliced,
    linear=True,
)
FOLD: Op[Tensor, Window] = Op(
    "Fold",
    windows.fold,
    [FLOAT],
    [lambda g, window: UNFOLD.run((g,), (window,))],
    keep_nothing,
    attrs=("window",),
    fast=Kernels(cuda=cuda.kernel("windows.fold")),
    composite=_summed,
    linear=True,
    widens=True,
)


def patches_of(x: Tensor, window: Window) -> Tensor:
    return _sliced(x, window) if x._kind.device is CPU else UNFOLD.run((x,), (window,))


def from_patches(patches: Tensor, window: Window) -> Tensor:
    """The transpose of `patches_of`."""
    on_cpu = patches._kind.device is CPU
    return _summed(patches, window) if on_cpu else FOLD.run((patches,), (window,))
