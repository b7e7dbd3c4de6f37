"""`KerasTensor`: what `Input` gives, and layers give for it, while a model is being described.

For shape inference, a layer runs on made-up values, twice, with other sizes for the unknown axes.
Those runs change no variable that existed before.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

from eagerflow import dtypes, errors, nest
from eagerflow.array.creation import zeros
from eagerflow.core.shapes import TensorShape
from eagerflow.core.tensor import Operand
from eagerflow.random import stateless_uniform
from eagerflow.variables.sandbox import Sandbox

# Sizes to try for the unknown axes after the first, until a layer takes them.
_SAMPLE_SIZES = ((32, 64), (2, 3), (256, 384))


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

    def __hash__(self) -> int:
        return id(self)  # no two are equal, so a dictionary never calls `==`, which is an op

    def __repr__(self) -> str:
        return f"<KerasTensor shape={self.shape}, dtype={self.dtype}, name={self.name}>"


def symbols_in(structure: Any) -> list[KerasTensor]:
    """Those among its leaves."""
    return [leaf for leaf in nest.flatten(structure) if isinstance(leaf, KerasTensor)]


def _sample(x: Any, batch: int, size: int) -> Any:
    if not isinstance(x, KerasTensor):
        return x
    shape = [n if n is not None else size if i else batch for i, n in enumerate(x.shape)]
    is_float = dtypes.as_dtype(x.dtype).is_floating  # zeros would make a matrix singular
    return stateless_uniform(shape, [0, 0], dtype=x.dtype) if is_float else zeros(shape, x.dtype)


def _run_on_samples(function: Callable[..., Any], arguments: Any) -> list[Any]:
    failures: list[Exception] = []
    has_free_axes = any(None in x.shape[1:] for x in symbols_in(arguments))
    for sizes in _SAMPLE_SIZES[: None if has_free_axes else 1]:
        results = []
        try:
            for batch, size in enumerate(sizes, 2):
                args, kwargs = nest.map_structure(
                    partial(_sample, batch=batch, size=size), arguments
                )
                with Sandbox().running():
                    results.append(function(*args, **kwargs))
            return results
        except (ValueError, errors.InvalidArgumentError) as failure:
            failures.append(failure)
    failures[0].add_note(
        "That was shape inference, on made-up values. If this needs a certain batch, give Input "
        "a batch_size; or give Lambda an output_shape, or the layer a compute_output_shape."
    )
    raise failures[0]


def call_on_symbols(
    function: Any, args: Any, kwargs: dict[str, Any], declared: Callable[[Any], Any] | None = None
) -> Any:
    """The symbols for what `function` returns. If shape inference fails, those `declared`."""
    try:
        first, second = _run_on_samples(function, (args, kwargs))
    except (ValueError, errors.InvalidArgumentError):
        if declared is None:
            raise
        shapes = nest.map_structure(operator.attrgetter("shape"), args[0])
        first = second = symbols_for(declared(shapes), function.compute_dtype)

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


_REFLECTED = ("add", "sub", "mul", "truediv", "pow", "matmul", "and", "or")
for _name in (*_REFLECTED, *"neg abs invert getitem eq ne lt le gt ge".split()):
    setattr(KerasTensor, f"__{_name}__", _operator(getattr(operator, f"__{_name}__"), 1))
    if _name in _REFLECTED:
        setattr(KerasTensor, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), -1))
