"""From a signal to its frames, and back."""

from __future__ import annotations

from eagerflow.autodiff.batch_rules import RULES, shifted
from eagerflow.core.conversion import as_int, as_tensor
from eagerflow.core.derivatives import keep_shape
from eagerflow.core.op import Kernels, Op
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import ANY, NUMERIC
from eagerflow.kernels import Shape, ceil_divide, frames
from eagerflow.signal.arguments import as_length, require_rank, resized


def _frame_gradient(g: Tensor, shape: Shape, axis: int, length: int, step: int) -> Tensor:
    return OVERLAP_AND_ADD.run((g,), (axis, shape[axis], step))


def _overlap_gradient(g: Tensor, shape: Shape, axis: int, size: int, step: int) -> Tensor:
    count, length = shape[axis : axis + 2]
    # An empty signal has room for a frame of no samples, even if none went into it.
    return resized(FRAME.run((g,), (axis, length, step)), axis, count)


FRAME: Op[Tensor, int, int, int] = Op(
    "Frame",
    frames.frames,
    [ANY],
    [_frame_gradient],
    keep_shape,
    attrs=("axis", "length", "step"),
    fast=Kernels(cpu=frames.frames_on_cpu),
    linear=True,
)
OVERLAP_AND_ADD: Op[Tensor, int, int, int] = Op(
    "OverlapAndAdd",
    frames.overlap_and_add,
    [NUMERIC],
    [_overlap_gradient],
    keep_shape,
    attrs=("axis", "size", "step"),
    linear=True,
    widens=True,
)
RULES.update(dict.fromkeys([FRAME, OVERLAP_AND_ADD], shifted))


def frame(
    signal: TensorLike,
    frame_length: TensorLike,
    frame_step: TensorLike,
    pad_end: bool = False,
    pad_value: TensorLike = 0,
    axis: TensorLike = -1,
    name: str | None = None,
) -> Tensor:
    """Replaces `axis` with two: frames that start `frame_step` apart, and their samples.

    Frames that would pass the end are dropped, or with `pad_end` filled up with `pad_value`.
    """
    x, axis = require_rank(as_tensor(signal), 1, "frame"), as_int(axis)
    length, step = as_length(frame_length, "frame_length"), as_length(frame_step, "frame_step", 1)
    if not -x.ndim <= axis < x.ndim:
        raise IndexError(f"frame({x._describe()}): there is no axis {axis}.")
    if pad_end:
        count = ceil_divide(x.shape[axis], step)
        x = resized(x, axis, max((count - 1) * step + length, 0), pad_value)
    return FRAME.run((x,), (axis % x.ndim, length, step))


def overlap_and_add(signal: TensorLike, frame_step: TensorLike, name: str | None = None) -> Tensor:
    """The sum of the frames in `[..., frames, samples]`, each `frame_step` later than the last."""
    x = require_rank(as_tensor(signal), 2, "overlap_and_add")
    if not as_tensor(frame_step).dtype.is_integer:
        raise ValueError(f"frame_step must be an integer, not {frame_step!r}.")
    step, (count, length) = as_length(frame_step, "frame_step", 1), x._array.shape[-2:]
    return OVERLAP_AND_ADD.run((x,), (x.ndim - 2, max((count - 1) * step + length, 0), step))
