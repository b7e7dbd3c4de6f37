"""`KerasTensor`: what `Input` gives, and layers give for it, while a model is being described.

For shape inference, a layer runs on made-up values, twice, with other sizes for the unknown axes.
Those runs change no variable that existed before. The back end for the real Keras has a slower and
more thorough form of this, in `keras_eagerflow/src/shape_inference.py`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple, NoReturn, TypeAlias

from eagerflow import dtypes, errors, nest
from eagerflow.array.creation import zeros
from eagerflow.core.aliases import Usually
from eagerflow.core.shapes import TensorShape
from eagerflow.core.tensor import Operand
from eagerflow.dtypes import DTypeLike
from eagerflow.nest import Structure
from eagerflow.random import stateless_uniform
from eagerflow.variables.sandbox import Sandbox

# Sizes to try for the unknown axes after the first, until a layer takes them.
_SAMPLE_SIZES = ((32, 64), (2, 3), (256, 384))
_BATCH_SIZES = (2, 3)

InputShape: TypeAlias = TensorShape | Sequence[Usually[int]]  # an unknown size is None
Arguments: TypeAlias = tuple[tuple[Structure, ...], dict[str, Structure]]  # `args` and `kwargs`


class Call(NamedTuple):
    """One use of a layer, or of an operator, on symbols."""

    function: Callable[..., Structure]
    arguments: Arguments
    outputs: list[KerasTensor]


def _operator(function: Callable[..., object]) -> Callable[..., Structure]:
    return lambda *operands: call_on_symbols(function, (operands, {}))


def _reflected(function: Callable[..., object]) -> Callable[..., Structure]:
    return lambda right, left: call_on_symbols(function, ((left, right), {}))


class KerasTensor:
    """A shape and a dtype, and the call that gives them."""

    __array_priority__ = 100
    _call: Call  # whoever makes the symbol sets it

    def __init__(
        self, shape: Iterable[int | None], dtype: DTypeLike, name: str | None = None
    ) -> None:
        self.shape, self.dtype, self.name = tuple(shape), dtypes.as_dtype(dtype).name, name

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError(
            "A KerasTensor has no value, so only layers and operators take it. Wrap other ops in "
            "layers.Lambda, or in the call method of a layer."
        )

    __array__ = __bool__ = __iter__ = _refuse
    __add__, __radd__ = _operator(operator.add), _reflected(operator.add)
    __sub__, __rsub__ = _operator(operator.sub), _reflected(operator.sub)
    __mul__, __rmul__ = _operator(operator.mul), _reflected(operator.mul)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _reflected(operator.truediv)
    __pow__, __rpow__ = _operator(operator.pow), _reflected(operator.pow)
    __matmul__, __rmatmul__ = _operator(operator.matmul), _reflected(operator.matmul)
    __and__, __rand__ = _operator(operator.and_), _reflected(operator.and_)
    __or__, __ror__ = _operator(operator.or_), _reflected(operator.or_)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)
    __neg__, __abs__ = _operator(operator.neg), _operator(operator.abs)
    __invert__, __getitem__ = _operator(operator.invert), _operator(operator.getitem)

    def __hash__(self) -> int:
        return id(self)  # no two are equal, so a dictionary never calls `==`, which is an op

    def __repr__(self) -> str:
        return f"<KerasTensor shape={self.shape}, dtype={self.dtype}, name={self.name}>"


def symbols_in(structure: Structure) -> list[KerasTensor]:
    """The leaves that are symbols."""
    return [leaf for leaf in nest.flatten(structure) if isinstance(leaf, KerasTensor)]


def _sample(x: object, batch: int, size: int) -> object:
    """A made-up value for a symbol. Anything else stays as it is."""
    if not isinstance(x, KerasTensor):
        return x
    stand_ins = [batch] + [size] * x.ndim
    shape = [stand_ins[axis] if n is None else n for axis, n in enumerate(x.shape)]
    is_float = dtypes.as_dtype(x.dtype).is_floating  # zeros would make a matrix singular
    return stateless_uniform(shape, [0, 0], dtype=x.dtype) if is_float else zeros(shape, x.dtype)


def _run_on_samples(function: Callable[..., Structure], arguments: Arguments) -> list[Structure]:
    failures: list[Exception] = []
    has_free_axes = any(None in x.shape[1:] for x in symbols_in(arguments))
    for sizes in _SAMPLE_SIZES if has_free_axes else _SAMPLE_SIZES[:1]:
        results = []
        try:
            for batch, size in zip(_BATCH_SIZES, sizes, strict=True):
                sample = partial(_sample, batch=batch, size=size)
                args, kwargs = nest.map_structure(sample, arguments)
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
    function: Callable[..., Structure],
    arguments: Arguments,
    fallback: Callable[[], Structure] | None = None,
) -> Structure:
    """The symbols for what `function` returns. If shape inference fails, `fallback` gives them."""
    try:
        first, second = _run_on_samples(function, arguments)
    except (ValueError, errors.InvalidArgumentError):
        if fallback is None:
            raise
        first = second = fallback()

    def symbol(a: object, b: Operand) -> object:
        if not isinstance(a, Operand):
            return a
        shape = [m if m == n else None for m, n in zip(a.shape, b.shape, strict=True)]
        return KerasTensor(shape, a._as_tensor().dtype)

    result = nest.map_structure(symbol, first, second)
    call = Call(function, arguments, nest.flatten(result))
    for each in symbols_in(result):
        each._call = call
    return result


def shape_tuples(symbols: Structure) -> Structure:
    """The shape of each symbol."""
    return nest.map_structure(operator.attrgetter("shape"), symbols)


def shapes_of(inputs: Structure) -> Structure:
    """What `build` gets: a shape for each tensor, and None for anything else."""
    has_shape = Operand | KerasTensor
    return nest.map_structure(
        lambda x: TensorShape(x.shape) if isinstance(x, has_shape) else None, inputs
    )


def symbols_for(shapes: Structure, dtype: DTypeLike) -> Structure:
    """Undoes `shapes_of`."""
    if isinstance(shapes, dict):
        return {key: symbols_for(value, dtype) for key, value in shapes.items()}
    if all(size is None or hasattr(size, "__index__") for size in shapes):
        return KerasTensor(shapes, dtype)
    return [symbols_for(each, dtype) for each in shapes]
