"""`compute_gradient`: TensorFlow's pair of jacobians."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from eagerflow.array.casting import imag, real
from eagerflow.array.joining import stack
from eagerflow.autodiff.tape import GradientTape
from eagerflow.core.conversion import as_tensor
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.nest import Structure

Jacobians = tuple[np.ndarray, ...]


def _reals(array: np.ndarray) -> np.ndarray:
    """A flat view, with each complex number as two reals."""
    return array.reshape(-1).view(array.real.dtype)


def _by_tape(f: Callable[..., Structure], xs: list[Tensor], position: int) -> np.ndarray:
    with GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(xs[position])
        y = as_tensor(f(*xs))
        parts = stack([real(y), imag(y)], -1) if y.dtype.is_complex else y
    jacobian = _reals(np.array(tape.jacobian(parts, xs[position], "zero")))
    return jacobian.reshape(parts._array.size, _reals(np.array(xs[position])).size)


def _by_differences(
    f: Callable[..., Structure], xs: list[Tensor], position: int, delta: float, like: np.ndarray
) -> np.ndarray:
    def moved(column: int, step: float) -> np.ndarray:
        x = np.array(xs[position])
        _reals(x)[column] += step
        return _reals(np.array(as_tensor(f(*xs[:position], as_tensor(x), *xs[position + 1 :]))))

    jacobian = np.zeros_like(like)
    for column in range(jacobian.shape[1]):
        jacobian[:, column] = (moved(column, delta) - moved(column, -delta)) / (2 * delta)
    return jacobian


def compute_gradient(
    f: Callable[..., Structure], x: Sequence[TensorLike], delta: float | None = None
) -> tuple[Jacobians, Jacobians]:
    """The jacobians of `f` for each of its arguments `x`: by a tape, and by central differences.

    Each has a row for each element of the result, and a complex element counts as two. All is
    computed in the arguments' own dtypes, with a step `delta` of 1/1024. See `check_gradients`.
    """
    if not isinstance(x, list | tuple):
        raise ValueError(f"x must be a list or tuple of the function's arguments, not {x!r:.80}.")
    xs = [as_tensor(np.array(as_tensor(each))) for each in x]
    if refused := [each._describe() for each in xs if not each._kind.differentiable]:
        raise ValueError(f"compute_gradient needs floats or complex numbers, not {refused[0]}.")
    theoretical = tuple([_by_tape(f, xs, position) for position in range(len(xs))])
    step = 1 / 1024 if delta is None else delta
    numerical = [_by_differences(f, xs, i, step, like) for i, like in enumerate(theoretical)]
    return theoretical, tuple(numerical)
