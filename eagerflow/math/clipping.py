"""Limits on the values and the norms of tensors."""

from __future__ import annotations

from collections.abc import Sequence

from eagerflow import dtypes
from eagerflow.array.casting import cast, widened
from eagerflow.array.selecting import drop_where, where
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
from eagerflow.math.arithmetic import add_n, maximum, minimum, scalar_mul, square
from eagerflow.math.exponentials import sqrt
from eagerflow.math.reductions import reduce_sum

L2_LOSS: Op[Tensor] = Op(
    "L2Loss", half_sum_of_squares, [dtypes.FLOAT], [lambda g, x: g * x], keep_inputs, widens=True
)


@in_one_pass("NormFromSquares")
def norm_from_squares(x: Tensor) -> Tensor:
    """The root of a sum of squares. At 0 its gradient is 0, where that of `sqrt` is infinite."""
    is_zero = x == 0.0
    return drop_where(is_zero, sqrt(where(is_zero, 1.0, x)))


def squared_norm(t: TensorLike) -> Tensor:
    """The sum of the squares of the dense form of `t`, in at least float32."""
    x = summed_rows(widened(t.values), t.indices) if isinstance(t, IndexedSlices) else t
    return L2_LOSS.run((widened(as_tensor(x)),)) * 2.0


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


def _clip_factor(norm: Tensor, clip_norm: TensorLike) -> Tensor:
    limit = cast(clip_norm, norm.dtype)
    # Where the limit is zero or infinite, `limit / maximum(norm, limit)` could be 0/0 or inf/inf.
    within = (norm < limit) | (norm == 0.0)
    return where(within, 1.0, limit) / where(within, 1.0, norm)


def clip_by_norm(
    t: TensorLike, clip_norm: TensorLike, axes: AxesLike = None, name: str | None = None
) -> Usually[Tensor]:
    """`t` scaled down so that its L2 norm over `axes` is at most `clip_norm`.

    An `IndexedSlices` stays sparse, and its norm is that of its dense form.
    """
    if isinstance(t, IndexedSlices):
        if axes is None:
            factor = _clip_factor(norm_from_squares(squared_norm(t)), clip_norm)
            return cast(scalar_mul(factor, cast(t, factor.dtype)), t.dtype)
        merged = merge_rows(t)
        return merged._with_values(clip_by_norm(merged.values, clip_norm, axes))
    t = as_tensor(t)
    x = widened(t)
    squares = squared_norm(x) if axes is None else reduce_sum(square(x), axes, keepdims=True)
    clipped = x * _clip_factor(norm_from_squares(squares), clip_norm)
    t.shape.assert_is_compatible_with(clipped.shape)
    return cast(clipped, t.dtype)


def _as_list(t_list: Sequence[TensorLike | None]) -> list[Gradient | None]:
    if not isinstance(t_list, Sequence) or isinstance(t_list, str):
        raise TypeError(f"t_list must be a sequence of tensors, not {t_list!r:.80}.")
    return [t if t is None or isinstance(t, IndexedSlices) else as_tensor(t) for t in t_list]


def _wide_global_norm(tensors: list[Gradient | None]) -> Tensor:
    squares = [squared_norm(t) for t in tensors if t is not None]
    return norm_from_squares(add_n(squares or [0.0]))


def _narrowed(norm: Tensor, tensors: list[Gradient | None]) -> Tensor:
    found = {t.dtype for t in tensors if t is not None}
    return cast(norm, found.pop()) if len(found) == 1 else norm


def global_norm(t_list: Sequence[TensorLike | None], name: str | None = None) -> Tensor:
    """The L2 norm of all the tensors together. None is skipped; repeated sparse rows add up."""
    tensors = _as_list(t_list)
    return _narrowed(_wide_global_norm(tensors), tensors)


def clip_by_global_norm(
    t_list: Sequence[TensorLike | None],
    clip_norm: TensorLike,
    use_norm: TensorLike | None = None,
    name: str | None = None,
) -> tuple[list[Usually[Tensor]], Tensor]:
    """The tensors, scaled alike so that their global norm is at most `clip_norm`, and that norm.

    If the norm is not finite, every element becomes NaN.
    """
    tensors = _as_list(t_list)
    norm = _wide_global_norm(tensors) if use_norm is None else as_tensor(use_norm, dtypes.float32)
    factor = _clip_factor(norm, clip_norm) + (norm - norm)  # NaN unless the norm is finite
    clipped = [None if t is None else scalar_mul(cast(factor, t.dtype), t) for t in tensors]
    return clipped, _narrowed(norm, tensors)
