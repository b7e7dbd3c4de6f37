"""`KerasTensor`: what `Input` gives, and layers give for it, while a model is being described.

To learn the shape of its result, a layer runs on zeros, twice, with other sizes for the unknown
axes. Those runs change no variable that existed before.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from eagerflow import dtypes, errors, nest
from eagerflow.array.creation import zeros
from eagerflow.core.shapes import TensorShape
from eagerflow.core.tensor import Operand
from eagerflow.test.sandbox import Sandbox

# Sizes to try for the unknown axes after the first, until a layer takes them.
_TRIAL_SIZES = ((32, 64), (2, 3), (256, 384))


class Call(NamedTuple):
    """One use of a layer, or of an operator, on symbols."""

    function: Any
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    outputs: list[KerasTensor]


class KerasTensor:
    """A shape and a dtype, and the call that gives them."""

    __array_priority__ = 100

    def __init__(self, shape: Any, dtype: Any, name: str | None = None) -> None:
        self.shape, self.dtype, self.name = tuple(shape), dtypes.as_dtype(dtype).name, name
        self._call: Any = None

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            "A KerasTensor has no value, so only layers and operators take it. Wrap other ops in "
            "layers.Lambda, or in the call method of a layer."
        )

    __array__ = __bool__ = __iter__ = _refuse

    def __repr__(self) -> str:
        return f"<KerasTensor shape={self.shape}, dtype={self.dtype}, name={self.name}>"


def symbols_in(structure: Any) -> list[KerasTensor]:
    """Those among its leaves."""
    return [leaf for leaf in nest.flatten(structure) if isinstance(leaf, KerasTensor)]


def _trial(function: Callable[..., Any], arguments: Any, batch: int, size: int) -> Any:
    def sample(x: Any) -> Any:
        if not isinstance(x, KerasTensor):
            return x
        return zeros(
            [n if n is not None else size if i else batch for i, n in enumerate(x.shape)], x.dtype
        )

    args, kwargs = nest.map_structure(sample, arguments)
    with Sandbox({}, None, widens=False).running():
        return function(*args, **kwargs)


def call_on_symbols(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The symbols for what `function` returns."""
    failures: list[Exception] = []
    has_free_axes = any(None in x.shape[1:] for x in symbols_in((args, kwargs)))
    for sizes in _TRIAL_SIZES[: None if has_free_axes else 1]:
        try:
            first, second = (
                _trial(function, (args, kwargs), *each) for each in enumerate(sizes, 2)
            )
            break
        except (ValueError, errors.InvalidArgumentError) as failure:
            failures.append(failure)
    else:
        raise failures[0]

    def symbol(a: Any, b: Any) -> Any:
        if not isinstance(a, Operand):
            return a
        shape = [m if m == n else None for m, n in zip(a.shape, b.shape, strict=True)]
        return KerasTensor(shape, a._as_tensor().dtype)

    result = nest.map_structure(symbol, first, second)
    call = Call(function, (args, kwargs), nest.flatten(result))
    for each in symbols_in(result):
        each._call = call
    return result


def shapes_of(inputs: Any) -> Any:
    """What `build` gets: a shape for each tensor, and None for anything else."""
    has_shape = Operand | KerasTensor
    return nest.map_structure(
        lambda x: TensorShape(x.shape) if isinstance(x, has_shape) else None, inputs
    )


def symbols_for(shapes: Any, dtype: Any) -> Any:
    """Undoes `shapes_of`."""
    if isinstance(shapes, dict):
        return {key: symbols_for(value, dtype) for key, value in shapes.items()}
    if all(size is None or hasattr(size, "__index__") for size in shapes):
        return KerasTensor(shapes, dtype)
    return [symbols_for(each, dtype) for each in shapes]


def _operator(function: Callable[..., Any], order: int) -> Callable[..., Any]:
    return lambda *operands: call_on_symbols(function, operands[::order], {})


for _name in ("add", "sub", "mul", "truediv", "pow", "matmul", "neg", "abs", "getitem"):
    setattr(KerasTensor, f"__{_name}__", _operator(getattr(operator, _name), 1))
    if _name not in ("neg", "abs", "getitem"):
        setattr(KerasTensor, f"__r{_name}__", _operator(getattr(operator, _name), -1))
