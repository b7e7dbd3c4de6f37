"""Reads and checks the arguments that the image functions share."""

from __future__ import annotations

import numpy as np

from eagerflow.core.conversion import as_int, as_tensor
from eagerflow.core.examples import may_differ
from eagerflow.core.tensor import Convertible, Tensor, TensorLike
from eagerflow.errors import InvalidArgumentError

HEIGHT, WIDTH = -3, -2  # the axes


def as_images(
    value: TensorLike,
    caller: str,
    ranks: tuple[int, ...] | None = (3, 4),
    error: type[Exception] = ValueError,
) -> Tensor:
    """A tensor of `[..., height, width, channels]`. Without `ranks`, any axes may come first."""
    x = as_tensor(value)
    if x.ndim < 3 or (ranks is not None and x.ndim not in ranks):
        allowed = "3 or more" if ranks is None else " or ".join(map(str, ranks))
        raise error(
            f"{caller} takes images of {allowed} axes, of which the last are height, width and "
            f"channels, not {x._describe()}."
        )
    if 0 in x._array.shape[-3:]:
        raise error(f"{caller}: the images {x._describe()} have no pixels, or no channels.")
    return x


def size_of(images: Tensor) -> tuple[int, int]:
    """The height and the width."""
    return images._array.shape[HEIGHT], images._array.shape[WIDTH]


def target_size(height: TensorLike, width: TensorLike, caller: str) -> tuple[int, int]:
    """`target_height` and `target_width` as positive integers."""
    size = as_int(height), as_int(width)
    if min(size) <= 0:
        raise ValueError(f"{caller}: target_height and target_width must be > 0, not {size}.")
    return size


def is_known(value: TensorLike) -> bool:
    """Whether Python may read the value: it is the same in each replay and example of `vmap`."""
    return not (isinstance(value, Convertible) and may_differ(as_tensor(value)))


def for_checks(value: TensorLike) -> np.ndarray:
    """The numbers in `value`, or none at all if it is not known. Only errors may depend on them."""
    if not isinstance(value, Convertible):
        return np.asarray(value)
    return as_tensor(value)._peek() if is_known(value) else np.empty(0)


def error_for(*values: TensorLike) -> type[Exception]:
    """The class of error that TensorFlow raises, which differs for tensors and Python's numbers."""
    has_tensor = any(isinstance(value, Convertible) for value in values)
    return InvalidArgumentError if has_tensor else ValueError
