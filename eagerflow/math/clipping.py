"""Limits on the values and the norms of tensors."""

from __future__ import annotations

from collections.abc import Sequence

from eagerflow import dtypes
from eagerflow.array.casting import cast, widened
from eagerflow.array.selecting import where
from eagerflow.array.sorting import merge_rows, summed_rows
from eagerflow.core.aliases import Usually
from eagerflow.core.composites import in_one_pass
from eagerflow.core.conversion import as_tensor
from eagerflow.core.derivatives import Gradient, keep_inputs
from eagerflow.core.elementwise import operands
from eagerflow.core.indexed_slices import IndexedSlices
from eagerflow.core.op import Op
from eagerflow.core.tensor import AxesLike, Tensor, TensorLike
from eagerflow.kernels.precision import half_sum_of_squares
from eagerflow.math.arithmetic import maximum, minimum
from eagerflow.math.lengths import GLOBAL_NORM, length_of, rescaled, safe_scale
from eagerflow.math.reductions import as_axes

L2_LOSS: Op[Tensor] = Op(
    "L2Loss", half_sum_of_squares, [dtypes.FLOAT], [lambda g, x: g * x], keep_inputs, widens=True
)


_clipped = in_one_pass("ClipByValue")(lambda x, low, high: maximum(minimum(x, high), low))


def clip_by_value(
    t: TensorLike, clip_value_min: TensorLike, clip_value_max: TensorLike, name: str | None = None
) -> Usually[Tensor]:
    """`t` held between two bounds, which broadcast to its shape."""
    if isinstance(t, IndexedSlices):
        return t._with_values(clip_by_value(t.values, clip_value_min, clip_value_max))
    t = as_tensor(t)
    clipped = _clipped(*operands("ClipByValue", (t, clip_value_min, clip_value_max)))
    t.shape.assert_is_compatible_with(clipped.shape)
    return clipped


def _old_and_new(length: Tensor, scale: float, clip_norm: TensorLike) -> tuple[Tensor, Tensor]:
    """The divisor and the factor that clip a tensor whose norm is `length / scale`."""
    limit = cast(clip_norm, length.dtype) * scale
    # Where the limit is zero or infinite, `limit / maximum(length, limit)` is 0/0 or inf/inf.
    within = (length < limit) | (length == 0.0)
    return where(within, 1.0, length), where(within, 1.0, limit)


def _rescaled(t: Gradient, old: Tensor, new: Tensor) -> Gradient:
    if isinstance(t, IndexedSlices):
        return t._with_values(rescaled(t.values, old, new))
    return rescaled(t, old, new)


def _elements(t: Gradient) -> Tensor:
    """A tensor with the same norm as the dense form of `t`, in at least float32."""
    return summed_rows(widened(t.values), t.indices) if isinstance(t, IndexedSlices) else widened(t)


def _global_length(tensors: Sequence[Gradient | None], is_scaled: bool) -> tuple[Tensor, float]:
    """Returns `scale * global_norm` and `scale`: 1, or with `is_scaled` one against overflow."""
    parts = [_elements(t) for t in tensors if t is not None] or [as_tensor(0.0)]
    scale = safe_scale(sum([x._array.size for x in parts])) if is_scaled else 1.0
    return GLOBAL_NORM.run(operands("GlobalNorm", parts), (scale,)), scale


def clip_by_norm(
    t: TensorLike, clip_norm: TensorLike, axes: AxesLike = None, name: str | None = None
) -> Usually[Tensor]:
    """`t` scaled down so that its L2 norm over `axes` is at most `clip_norm`.

    An `IndexedSlices` stays sparse, and its norm is that of its dense form.
    """
    if isinstance(t, IndexedSlices):
        if axes is None:
            return _rescaled(t, *_old_and_new(*_global_length([t], is_scaled=True), clip_norm))
        merged = merge_rows(t)
        return merged._with_values(clip_by_norm(merged.values, clip_norm, axes))
    t = as_tensor(t)
    scale = safe_scale(t._array.size)
    length = length_of(t, as_axes(axes, t.ndim, "ClipByNorm"), scale)
    clipped = rescaled(t, *_old_and_new(length, scale, clip_norm))
    t.shape.assert_is_compatible_with(clipped.shape)
    return clipped


def _as_list(t_list: Sequence[TensorLike | None]) -> list[Gradient | None]:
    if not isinstance(t_list, Sequence) or isinstance(t_list, str):
        raise TypeError(f"t_list must be a sequence of tensors, not {t_list!r:.80}.")
    return [t if t is None or isinstance(t, IndexedSlices) else as_tensor(t) for t in t_list]


def _narrowed(norm: Tensor, tensors: list[Gradient | None]) -> Tensor:
    found = {t.dtype for t in tensors if t is not None}
    return cast(norm, found.pop()) if len(found) == 1 else norm


def global_norm(t_list: Sequence[TensorLike | None], name: str | None = None) -> Tensor:
    """The L2 norm of all the tensors together. None is skipped; repeated sparse rows add up."""
    tensors = _as_list(t_list)
    return _narrowed(_global_length(tensors, is_scaled=False)[0], tensors)


def clip_by_global_norm(
    t_list: Sequence[TensorLike | None],
    clip_norm: TensorLike,
    use_norm: TensorLike | None = None,
    name: str | None = None,
) -> tuple[list[Usually[Tensor]], Tensor]:
    """The tensors, scaled alike so that their global norm is at most `clip_norm`, and that norm.

    If any element is not finite, or `use_norm` is not, every element becomes NaN.
    """
    tensors = _as_list(t_list)
    if use_norm is None:
        length, scale = _global_length(tensors, is_scaled=True)
    else:
        is_double = any(t is not None and t.dtype.real_dtype is dtypes.float64 for t in tensors)
        length, scale = as_tensor(use_norm, dtypes.float64 if is_double else dtypes.float32), 1.0
    old, new = _old_and_new(length, scale, clip_norm)
    new = new + (length - length)  # NaN unless the norm is finite
    clipped = [None if t is None else _rescaled(t, old, new) for t in tensors]
    return clipped, _narrowed(length / scale, tensors)
