"""Assertions. Those on values are ops, so the values never escape to Python."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from eagerflow import dtypes
from eagerflow.core.conversion import as_int, as_tensor, convert_to_tensor
from eagerflow.core.elementwise import operands
from eagerflow.core.op import Effect, Kernels, Location, Op
from eagerflow.core.tensor import Convertible, Tensor, TensorLike
from eagerflow.dtypes import DTypeLike
from eagerflow.errors import InvalidArgumentError
from eagerflow.kernels import Array, Shape, usually
from eagerflow.math import comparisons
from eagerflow.math.arithmetic import abs
from eagerflow.nest import Structure


def _check(holds: Array, *args: Any) -> None:
    *arrays, claim, labels, summarize = args
    if not usually(holds):
        count = 3 if summarize is None else summarize
        if count < 0:
            count = None  # all of them
        lines = [claim]
        if holds.ndim:
            lines.append(f"It fails first at {np.argwhere(~holds)[:count].tolist()}.")
        for label, array in zip(labels, arrays, strict=True):
            shown = array[~holds] if array.shape == holds.shape else array.ravel()
            lines.append(f"{label}{shown[:count].tolist()}")
        raise InvalidArgumentError("\n".join(lines))


ASSERT: Op[None, str, Sequence[str], int | None] = Op(
    "Assert",
    _check,
    (),
    attrs=("claim", "labels", "summarize"),
    fast=Kernels(native=_check),
    location=Location.HOST,
    effect=Effect.EXTERNAL,
    only_checks=True,
)


def _with_message(message: str | None, text: str) -> str:
    return f"{message}\n{text}" if message else text


def _require(
    holds: Tensor, claim: str, message: str | None, summarize: int | None, **shown: Tensor
) -> None:
    text = _with_message(message, f"Condition {claim} did not hold.")
    labels = tuple([f"{name}: " for name in shown])
    ASSERT.run((holds, *shown.values()), (text, labels, summarize))


def Assert(
    condition: TensorLike,
    data: Sequence[TensorLike | str],
    summarize: int | None = None,
    name: str | None = None,
) -> None:
    """Raises `InvalidArgumentError`, showing `data`, unless the condition holds."""
    words = " ".join(each for each in data if isinstance(each, str))
    tensors = [as_tensor(each) for each in data if not isinstance(each, str)]
    attrs = f"Expected the condition to be true. {words}", ("",) * len(tensors), summarize
    ASSERT.run((convert_to_tensor(condition, dtypes.bool), *tensors), attrs)


def _comparing(compare: Callable[..., Tensor], symbol: str) -> Callable[..., None]:
    def check(
        x: TensorLike,
        y: TensorLike,
        message: str | None = None,
        summarize: int | None = None,
        name: str | None = None,
    ) -> None:
        x, y = operands(compare.__name__, (x, y))
        _require(compare(x, y), f"x {symbol} y", message, summarize, x=x, y=y)

    check.__doc__ = f"Raises `InvalidArgumentError` unless `x {symbol} y` everywhere."
    return check


def _signed(compare: Callable[..., Tensor], symbol: str) -> Callable[..., None]:
    def check(
        x: TensorLike,
        message: str | None = None,
        summarize: int | None = None,
        name: str | None = None,
    ) -> None:
        x = as_tensor(x)
        _require(compare(x, 0), f"x {symbol} 0", message, summarize, x=x)

    check.__doc__ = f"Raises `InvalidArgumentError` unless `x {symbol} 0` everywhere."
    return check


assert_equal = _comparing(comparisons.equal, "==")
assert_less = _comparing(comparisons.less, "<")
assert_less_equal = _comparing(comparisons.less_equal, "<=")
assert_greater = _comparing(comparisons.greater, ">")
assert_greater_equal = _comparing(comparisons.greater_equal, ">=")
assert_negative = _signed(comparisons.less, "<")
assert_non_positive = _signed(comparisons.less_equal, "<=")
assert_positive = _signed(comparisons.greater, ">")
assert_non_negative = _signed(comparisons.greater_equal, ">=")


def assert_none_equal(
    x: TensorLike,
    y: TensorLike,
    summarize: int | None = None,
    message: str | None = None,
    name: str | None = None,
) -> None:
    """Raises `InvalidArgumentError` unless `x != y` everywhere."""
    _comparing(comparisons.not_equal, "!=")(x, y, message, summarize)


def assert_near(
    x: TensorLike,
    y: TensorLike,
    rtol: TensorLike | None = None,
    atol: TensorLike | None = None,
    message: str | None = None,
    summarize: int | None = None,
    name: str | None = None,
) -> None:
    """Raises unless `abs(x - y) <= atol + rtol * abs(y)`. Both are ten epsilons by default."""
    x, y = operands("AssertNear", (x, y))
    if x.dtype not in dtypes.INEXACT:
        raise ValueError(f"assert_near needs floats, not {x._describe()}. Use assert_equal.")
    default = 10 * dtypes.epsilon(x.dtype)
    limit = abs(y) * (default if rtol is None else rtol) + (default if atol is None else atol)
    distance = abs(x - y)
    # An infinite `y` makes the limit infinite too, and would be near to everything.
    is_near = (distance <= limit) & comparisons.is_finite(distance)
    _require(is_near, "x near y", message, summarize, x=x, y=y)


def assert_all_finite(x: TensorLike, message: str, name: str | None = None) -> Tensor:
    """Returns `x`. Raises `InvalidArgumentError` if it holds NaN or infinity."""
    x = as_tensor(x)
    _require(comparisons.is_finite(x), "is_finite(x)", message, None, x=x)
    return x


def _fail(error: type[Exception], message: str | None, x: Tensor, expected: str) -> None:
    raise error(_with_message(message, f"Expected {expected}, got {x._describe()}."))


def assert_rank(
    x: TensorLike, rank: TensorLike, message: str | None = None, name: str | None = None
) -> None:
    """Raises `ValueError` unless `x` has this rank."""
    if (x := as_tensor(x)).ndim != as_int(rank):
        _fail(ValueError, message, x, f"rank {rank}")


def assert_rank_at_least(
    x: TensorLike, rank: TensorLike, message: str | None = None, name: str | None = None
) -> None:
    """Raises `ValueError` if `x` has a lower rank."""
    if (x := as_tensor(x)).ndim < as_int(rank):
        _fail(ValueError, message, x, f"rank {rank} or more")


def assert_scalar(tensor: TensorLike, message: str | None = None, name: str | None = None) -> None:
    """Raises `ValueError` unless `tensor` has rank 0."""
    assert_rank(tensor, 0, message)


def assert_type(
    tensor: TensorLike, tf_type: DTypeLike, message: str | None = None, name: str | None = None
) -> None:
    """Raises `TypeError` unless `tensor` has this dtype."""
    if (x := as_tensor(tensor)).dtype != tf_type:
        _fail(TypeError, message, x, dtypes.as_dtype(tf_type).name)


def assert_integer(x: TensorLike, message: str | None = None, name: str | None = None) -> None:
    """Raises `TypeError` unless `x` has an integer dtype."""
    if not (x := as_tensor(x)).dtype.is_integer:
        _fail(TypeError, message, x, "integers")


def _fits(shape: Shape, sizes: Iterable[Hashable] | None, symbols: dict[Hashable, int]) -> bool:
    """See `assert_shapes`. The symbols that it meets for the first time join `symbols`."""
    listed = () if sizes is None else sizes
    wanted = [as_int(size) if isinstance(size, Convertible) else size for size in listed]
    is_open = bool(wanted) and wanted[0] in (..., "*")
    if is_open:
        del wanted[0]
    if not shape and len(wanted) == 1:
        shape = (1,)  # as in TensorFlow, a scalar counts as a vector of one
    fits = len(shape) >= len(wanted) if is_open or sizes is None else len(shape) == len(wanted)
    for size, found in zip(wanted[::-1], shape[::-1], strict=False):
        if size not in (None, "."):
            expected = int(str(size)) if str(size).isdigit() else symbols.setdefault(size, found)
            fits = fits and found == expected
    return fits


def assert_shapes(
    shapes: Structure,
    data: object = None,
    summarize: int | None = None,
    message: str | None = None,
    name: str | None = None,
) -> None:
    """Raises `ValueError` unless each `(tensor, sizes)` pair fits.

    A size is an integer, a symbol that must mean the same everywhere, or None or "." for any. A
    first size of `...` or "*" stands for any leading axes.
    """
    symbols: dict[Hashable, int] = {}
    for value, sizes in shapes.items() if isinstance(shapes, Mapping) else shapes:
        x = as_tensor(value)
        if not _fits(x._array.shape, sizes, symbols):
            details = f"the shape {sizes} with {symbols}" + (
                f" ({data})" if data is not None else ""
            )
            _fail(ValueError, message, x, details)
