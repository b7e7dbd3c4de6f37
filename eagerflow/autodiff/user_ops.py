"""`define_op`: an op of your own, from a function over NumPy arrays and its gradient in ops."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eagerflow import dtypes, nest
from eagerflow.array.creation import zeros_like
from eagerflow.autodiff.custom import checked_gradient
from eagerflow.autodiff.user_kernels import as_formula, as_result, call_on_copies, in_precision
from eagerflow.core.conversion import as_tensor
from eagerflow.core.derivatives import Gradient, Joint, keep_all
from eagerflow.core.op import AnyOp, Attrs, Inputs, Location, Op
from eagerflow.core.program import attr_key
from eagerflow.core.tensor import Convertible, Tensor, TensorLike
from eagerflow.kernels import Shape
from eagerflow.math.reductions import unbroadcast

_MOST_FORMULAS = 64  # of one op, for different static arguments


class UserOp:
    """The callable op that `define_op` returns."""

    def __init__(
        self,
        function: Callable[..., object],
        gradient: Callable[..., nest.Structure] | None,
        name: str,
        static_names: tuple[str, ...],
        num_outputs: int | None,
        elementwise: bool,
        shape_varies: bool,
    ) -> None:
        self._definition = function, gradient, name, static_names, num_outputs
        self._function, self._gradient, self._name = function, gradient, name
        self._static_names, self._num_outputs = static_names, num_outputs
        self._elementwise, self._shape_varies = elementwise, shape_varies
        self._static_positions, self._defaults = _find_parameters(function, static_names, name)
        self._formula_ops: dict[object, AnyOp] = {}
        self._op: AnyOp = Op(
            name,
            self._kernel,
            (),
            Joint(self._input_gradients),
            keep_all,
            attrs=static_names,
            location=Location.HOST,
            widens=True,
            allocates=True,
            shape_varies=shape_varies,
            may_fail=True,
            is_builtin=False,
            has_user_gradient=True,
        )
        self.__name__, self.__doc__ = name, getattr(function, "__doc__", None)

    def __call__(self, *args: nest.Structure, **kwargs: object) -> nest.Structure:
        values, statics = self._split(args, kwargs)
        inputs = _as_inputs(self._name, values)
        if self._elementwise:
            return self._formula_op(len(inputs), statics).run(inputs, ())
        return self._op.run(inputs, statics)

    def __reduce__(self) -> tuple[object, ...]:
        return UserOp, (*self._definition, self._elementwise, self._shape_varies)

    def __repr__(self) -> str:
        return f"<op {self._name}>"

    def _split(
        self, args: Sequence[nest.Structure], kwargs: dict[str, object]
    ) -> tuple[list[TensorLike], Attrs]:
        """A call's arguments, as the inputs and the values of the static ones."""
        if unknown := [key for key in kwargs if key not in self._static_names]:
            raise TypeError(
                f"{self._name} takes its inputs by position. If {unknown[0]!r} is not a tensor, "
                "list it in static_argnames."
            )
        values: list[TensorLike] = []
        given = {**self._defaults, **kwargs}
        for position, value in enumerate(args):
            if (key := self._static_positions.get(position)) is None:
                values.append(value)
            elif key in kwargs:
                raise TypeError(f"{self._name} got two values for {key!r}.")
            else:
                given[key] = value
        if missing := [key for key in self._static_names if key not in given]:
            raise TypeError(f"{self._name} needs a value for {missing[0]!r}.")
        return values, tuple([_frozen(self._name, key, given[key]) for key in self._static_names])

    def _bound(self, statics: Attrs) -> Callable[..., object]:
        """The user's function with its static arguments filled in."""

        def call(*inputs: object) -> object:
            args, kwargs = list(inputs), self._op.named(statics)
            for position, key in self._static_positions.items():
                if position <= len(args):
                    args.insert(position, kwargs.pop(key))
            return self._function(*args, **kwargs)

        return call if statics else self._function

    def _kernel(self, *args: np.ndarray) -> np.ndarray | tuple[np.ndarray, ...]:
        count = len(args) - len(self._static_names)
        arrays, call = args[:count], self._bound(args[count:])
        # A ufunc writes only to new arrays, unless it gets outputs after its inputs.
        is_safe = isinstance(call, np.ufunc) and call.nin == count
        result = call(*arrays) if is_safe else call_on_copies(self._name, call, arrays)
        precision = _precision([dtypes.as_dtype(array.dtype) for array in arrays])
        # The function might keep what it returns, and change it later.
        convert = functools.partial(as_result, self._name, precision=precision, copy=not is_safe)
        if self._num_outputs is None:
            return convert(result)
        if not isinstance(result, tuple | list) or len(result) != self._num_outputs:
            raise TypeError(
                f"The function of the op {self._name} must return a tuple of {self._num_outputs} "
                f"arrays, not {result!r:.60}."
            )
        return tuple(map(convert, result))

    def _formula_op(self, num_inputs: int, statics: Attrs) -> AnyOp:
        """The elementwise op for these static values, which are constants in its formula."""
        key = num_inputs, attr_key(statics)
        if (op := self._formula_ops.get(key)) is None:
            op = Op(
                self._name,
                as_formula(self._name, self._bound(statics), num_inputs),
                [dtypes.FLOAT],
                Joint(lambda *args: self._input_gradients(*args, *statics)),
                keep_all,
                elementwise=True,
                allocates=True,
                is_builtin=False,
                has_user_gradient=True,
            )
            if len(self._formula_ops) >= _MOST_FORMULAS:
                self._formula_ops.clear()
            self._formula_ops[key] = op
        return op

    def _input_gradients(
        self, g: Tensor | tuple[Tensor | None, ...], wanted: list[bool], *kept: Any
    ) -> list[Gradient | None]:
        """`kept` has the inputs, the output and the static arguments."""
        if self._gradient is None:
            raise LookupError(
                f"The op {self._name} was defined without a gradient. Give define_op one, or use "
                "stop_gradient on the op's result."
            )
        count = len(wanted)
        inputs, output, statics = kept[:count], kept[count], kept[count + 1 :]
        if isinstance(g, tuple):
            pairs = zip(g, output, strict=True)
            g = tuple([zeros_like(y) if each is None else each for each, y in pairs])
        returned = self._gradient(g, output, *inputs, **self._op.named(statics))
        gradients = returned if isinstance(returned, tuple | list) else [returned]
        if returned is None or len(gradients) != count:
            given = "None" if returned is None else len(gradients)
            raise ValueError(
                f"The gradient function of {self._name} must return {count} gradients, one for "
                f"each input, not {given}. Use a tuple, with None for an input that has none."
            )
        shapes = [y._array.shape for y in nest.flatten(output)]
        return [
            self._fitted(gradient, x, shapes) if needed else None
            for gradient, x, needed in zip(gradients, inputs, wanted, strict=True)
        ]

    def _fitted(
        self, gradient: TensorLike | None, x: Tensor, shapes: list[Shape]
    ) -> Gradient | None:
        """Sums a gradient that has an output's shape over the axes along which `x` broadcasts."""
        shape = x._array.shape
        if isinstance(gradient, Tensor) and (full := gradient._array.shape) != shape:
            pairs = zip(reversed(shape), reversed(full), strict=False)
            broadcasts = len(shape) <= len(full) and all(own in (1, size) for own, size in pairs)
            if broadcasts and full in shapes:
                gradient = unbroadcast(gradient, shape)
        return checked_gradient(gradient, shape, x.dtype, self._name)


def _find_parameters(
    function: Callable[..., object], names: Sequence[str], op_name: str
) -> tuple[dict[int, str], dict[str, object]]:
    """For the static parameters `names`: their names by position, and their defaults by name."""
    try:
        parameters = list(inspect.signature(function).parameters.values()) if names else []
    except ValueError:  # some compiled functions have no signature, so keywords must do
        return {}, {}
    if all(each.kind is not each.VAR_KEYWORD for each in parameters):
        for name in set(names).difference(each.name for each in parameters):
            raise ValueError(f"The function of the op {op_name} has no parameter {name!r}.")
    static = {position: each for position, each in enumerate(parameters) if each.name in names}
    return (
        {place: each.name for place, each in static.items() if each.kind < each.VAR_POSITIONAL},
        {each.name: each.default for each in static.values() if each.default is not each.empty},
    )


def _frozen(op_name: str, key: str, value: object) -> object:
    """A copy of a static argument, since the backward pass and replays use it after the call."""
    if isinstance(value, Convertible):
        raise TypeError(f"The argument {key!r} of {op_name} is static, so it holds no tensor.")
    if isinstance(value, np.ndarray):
        copy = value.copy()
        copy.flags.writeable = False
        return copy
    if type(value) is list or type(value) is tuple:
        return type(value)([_frozen(op_name, key, each) for each in value])
    if type(value) is dict:
        return {name: _frozen(op_name, key, each) for name, each in value.items()}
    return value


def _precision(given: Sequence[dtypes.DType]) -> dtypes.DType | None:
    """The real dtype of the first float or complex dtype in the list."""
    return next((dtype.real_dtype for dtype in given if dtype in dtypes.INEXACT), None)


def _as_inputs(op_name: str, values: Sequence[TensorLike]) -> Inputs:
    """As for an operator, numbers and arrays of floats take the precision of the tensors."""
    if not values:
        raise TypeError(f"{op_name} needs at least one input.")
    inputs = list(map(as_tensor, values))
    pairs = list(zip(values, inputs, strict=True))
    of_tensors = [x.dtype for value, x in pairs if isinstance(value, Convertible)]
    of_arrays = [x.dtype for value, x in pairs if hasattr(value, "dtype")]
    precision = _precision([*of_tensors, *of_arrays, *[x.dtype for x in inputs]])
    for position, (value, x) in enumerate(pairs):
        if precision is not None and (x.dtype in dtypes.INEXACT or type(value) is int):
            wanted = in_precision(x.dtype.is_complex, precision)
            inputs[position] = x if x.dtype is wanted else as_tensor(value, wanted)
            if inputs[position].dtype.real_dtype is not precision:
                operands = ", ".join(each._describe() for each in inputs)
                raise TypeError(f"{op_name}({operands}): floats must have one precision. Use cast.")
    return tuple(inputs)


def define_op(
    function: Callable[..., object],
    gradient: Callable[..., nest.Structure] | None = None,
    *,
    name: str | None = None,
    static_argnames: str | Sequence[str] = (),
    num_outputs: int | None = None,
    elementwise: bool = False,
    shape_varies: bool = False,
) -> UserOp:
    """Turns a NumPy, SciPy or Numba function into a function of tensors, variables and numbers.

    Args:
        function: Takes an array for each input, and returns an array or a number. It must not
            change its inputs, and must give the same result whenever it gets the same arguments.
        gradient: `gradient(g, output, *inputs, **static arguments)` returns the gradient of the
            input, or a tuple with a gradient or None for each. Write it in ops, and derivatives of
            every order work in both modes. Without it, differentiating raises `LookupError`.
        name: For errors, reports and programs. By default, the function's own.
        static_argnames: Parameters that take Python values, such as an axis, and not tensors.
        num_outputs: The function returns a tuple of so many arrays. Then `g` and `output` are
            tuples too. A ufunc needs none.
        elementwise: The function is a formula in operators and NumPy's elementwise functions. It
            is compiled for each device, and fuses with its neighbours under `function`.
        shape_varies: The shape of a result depends on the values of the inputs.
    """
    if not callable(function) or not (gradient is None or callable(gradient)):
        raise TypeError("define_op takes a function, and its gradient as a function or None.")
    if num_outputs is None and isinstance(function, np.ufunc) and function.nout > 1:
        num_outputs = function.nout
    if num_outputs is not None and (type(num_outputs) is not int or num_outputs < 1):
        raise ValueError(f"num_outputs must be a positive integer or None, not {num_outputs!r}.")
    if elementwise and (num_outputs is not None or shape_varies):
        raise ValueError("An elementwise op has one output, of the shape of its inputs.")
    name = name or getattr(function, "__name__", type(function).__name__)
    names = (static_argnames,) if isinstance(static_argnames, str) else static_argnames
    statics = tuple(dict.fromkeys(names))
    return UserOp(function, gradient, name, statics, num_outputs, elementwise, shape_varies)
