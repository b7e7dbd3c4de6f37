"""Derivatives as functions of functions, in the form that JAX made familiar.

An argument may be a tensor, a variable (which is read), an array, a number, a list of numbers, or a
nested structure of those. A derivative that is unconnected is zero, never None.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

from eagerflow import nest
from eagerflow.array.casting import cast, identity
from eagerflow.array.creation import ones_like
from eagerflow.array.shaping import transpose
from eagerflow.autodiff.forward import ForwardAccumulator
from eagerflow.autodiff.tape import GradientTape
from eagerflow.core.callers import warn_user
from eagerflow.core.conversion import as_tensor, convert_to_tensor
from eagerflow.core.interpreters import Recorder
from eagerflow.core.op import AnyOp, Attrs, Effect, Inputs, Output
from eagerflow.core.tensor import Tensor
from eagerflow.nest import Structure
from eagerflow.variables.substitution import Substitution
from eagerflow.variables.variable import Variable

TensorFunction = Callable[..., Structure]
Argnums = int | Sequence[int]


def _fresh(value: Structure) -> Structure:
    """The value with a new id for each tensor, so that other uses of it get no derivative."""
    if isinstance(value, list) and not any(hasattr(x, "dtype") for x in nest.flatten(value)):
        value = as_tensor(value)
    if nest.is_nested(value):
        return nest._rebuild(value, [_fresh(child) for child in nest._children(value)])
    tensor = identity(as_tensor(value))
    if not tensor._kind.differentiable:
        raise TypeError(f"Only floats have derivatives, not {tensor._describe()}. Write 2.0 for 2.")
    return tensor


def _fitted(like: Structure, values: Structure) -> list[Tensor]:
    """`values` as a flat list of tensors, one for each leaf of `like` and in its dtype."""
    return [
        convert_to_tensor(x._master_copy() if isinstance(x, Variable) else x, leaf.dtype)
        for leaf, x in zip(nest.flatten(like), _for_each_leaf(like, values), strict=True)
    ]


def _for_each_leaf(like: Structure, values: Structure) -> list[Structure]:
    """The part of `values` in the place of each leaf of `like`. It may be a list of numbers."""
    if not nest.is_nested(like):
        return [values]
    children = nest._children(like)
    if not nest.is_nested(values) or len(nest._children(values)) != len(children):
        raise ValueError(f"Expected a structure of {len(children)} parts, got {values!r:.80}.")
    if isinstance(like, Mapping) and like.keys() != getattr(values, "keys", set)():
        raise ValueError(f"Expected the keys {list(like)}, got {values!r:.80}.")
    pairs = zip(children, nest._children(values), strict=True)
    return [leaf for pair in pairs for leaf in _for_each_leaf(*pair)]


def _dense(gradients: Structure) -> Structure:
    return nest.map_structure(as_tensor, gradients)


def _chosen(args: tuple[Structure, ...], argnums: Argnums) -> tuple[list[Structure], Structure]:
    """Returns all arguments, with `_fresh` ones at `argnums`; and those fresh ones alone."""
    positions = list(argnums) if isinstance(argnums, Iterable) else [argnums]
    if not all(hasattr(position, "__index__") for position in positions):
        raise TypeError(f"argnums must be an integer or a list of integers, not {argnums!r:.80}.")
    if not all(-len(args) <= position < len(args) for position in positions):
        raise TypeError(f"argnums={argnums} does not fit {len(args)} positional arguments.")
    listed = list(args)
    for position in positions:
        listed[position] = _fresh(args[position])
    chosen = tuple([listed[position] for position in positions])
    return listed, chosen if isinstance(argnums, Iterable) else chosen[0]


class _Reads(Recorder):
    """Notes the variables that are read. A read that `functional_call` answers never gets here."""

    differentiates = True

    def __init__(self) -> None:
        self.handles: set[int] = set()

    def record(self, op: AnyOp, inputs: Inputs, output: Output, attrs: Attrs) -> None:
        if op.effect is Effect.READ:
            self.handles.add(inputs[0]._id)
        elif op.overrides_gradient:  # `recompute_grad` hides its reads, and shows their handles
            self.handles.update([x._id for x in inputs])


def _call(
    f: TensorFunction,
    given: Sequence[Structure],
    arguments: Sequence[Structure],
    kwargs: Mapping[str, Structure],
) -> Structure:
    """Calls `f`, and warns if it reads a variable itself whose value it got as an argument."""
    replaced = [old for old, new in zip(given, arguments, strict=True) if old is not new]
    variables = [x for x in nest.flatten(replaced) if isinstance(x, Variable)]
    if not variables:
        return f(*arguments, **kwargs)
    with _Reads() as reads:
        result = f(*arguments, **kwargs)
    if read := [x.name for x in variables if x._handle._id in reads.handles]:
        warn_user(
            f"The function reads the variable {read[0]!r} itself, and no derivative follows that "
            "read: only its argument counts. Put the argument in the variable's place with "
            "autodiff.functional_call, or use a GradientTape."
        )
    return result


def functional_call(
    f: TensorFunction,
    variables: Structure,
    values: Structure,
    /,
    *args: Structure,
    **kwargs: Structure,
) -> Structure:
    """`f(*args, **kwargs)`, where reads of the variables on this thread give the values.

    Gradients reach the values. A write changes what later reads of the call give, and no variable.
    """
    with Substitution(nest.flatten(variables), _for_each_leaf(variables, values)):
        return nest.map_structure(_read, f(*args, **kwargs))


def _read(result: Structure) -> Structure:
    return result._as_tensor() if isinstance(result, Variable) else result


def value_and_grad(
    f: TensorFunction, argnums: Argnums = 0, has_aux: bool = False
) -> TensorFunction:
    """A function that returns the scalar `f(...)` and its gradient for the arguments `argnums`.

    With `has_aux`, `f` returns a pair of which the first is differentiated.
    """

    @functools.wraps(f, updated=())
    def both(*args: Structure, **kwargs: Structure) -> tuple[Structure, Structure]:
        arguments, sources = _chosen(args, argnums)
        with GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources)
            value = _call(f, args, arguments, kwargs)
            if has_aux and isinstance(value, Tensor) and not value.ndim:
                raise TypeError("With has_aux, the function must return a pair: (scalar, extra).")
            target = as_tensor(value[0] if has_aux else value)
        if target.ndim:
            raise ValueError(
                f"grad needs a scalar, not {target._describe()}. See vjp and jacobian."
            )
        return value, _dense(tape.gradient(target, sources, unconnected_gradients="zero"))

    return both


def grad(f: TensorFunction, argnums: Argnums = 0, has_aux: bool = False) -> TensorFunction:
    """A function that returns the gradient of the scalar `f(...)` for the arguments `argnums`.

    With `has_aux`, `f` returns `(scalar, extra)`, and the new function `(gradient, extra)`.
    """
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f, updated=())
    def gradient(*args: Structure, **kwargs: Structure) -> Structure:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def _arguments(primals: Sequence[Structure]) -> tuple[Structure, ...]:
    if not isinstance(primals, list | tuple):
        raise TypeError("primals must be a tuple of the function's arguments: write (x,) for one.")
    return _fresh(tuple(primals))


def jvp(
    f: TensorFunction, primals: Sequence[Structure], tangents: Sequence[Structure]
) -> tuple[Structure, Structure]:
    """The Jacobian-vector product: `f(*primals)`, and its derivative along the `tangents`."""
    arguments = _arguments(primals)
    with ForwardAccumulator(nest.flatten(arguments), _fitted(arguments, tangents)) as accumulator:
        result = _dense(_call(f, primals, arguments, {}))
    return result, accumulator.jvp(result, "zero")


def vjp(f: TensorFunction, *primals: Structure) -> tuple[Structure, TensorFunction]:
    """Returns `f(*primals)`, and a function for its vector-Jacobian products.

    That function takes a weight for each element of the result, and returns a tuple with the
    gradient for each primal.
    """
    arguments = _arguments(primals)
    with GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(arguments)
        result = _dense(_call(f, primals, arguments, {}))

    def pull_back(weights: Structure) -> tuple[Structure, ...]:
        return _dense(tape.gradient(result, arguments, _fitted(result, weights), "zero"))

    return result, pull_back


def hvp(
    f: TensorFunction, primals: Sequence[Structure], tangents: Sequence[Structure]
) -> tuple[Structure, ...]:
    """The Hessian of the scalar `f(*primals)` times the tangents: a tuple like the primals."""
    return jvp(grad(f, range(len(_arguments(primals)))), primals, tangents)[1]


def hessian(f: TensorFunction, argnums: Argnums = 0) -> TensorFunction:
    """A function that returns the second derivatives of the scalar `f(...)`.

    For a tensor, their shape is its shape twice. For a structure, each leaf holds that structure.
    """

    @functools.wraps(f, updated=())
    def second(*args: Structure, **kwargs: Structure) -> Structure:
        arguments, sources = _chosen(args, argnums)
        with GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(sources)
            first = _call(grad(f, argnums), args, arguments, kwargs)
        return nest.map_structure(lambda each: tape.jacobian(each, sources, "zero"), first)

    return second


def jacobian(f: TensorFunction, argnums: Argnums = 0) -> TensorFunction:
    """A function that returns the jacobian of `f(...)` for the arguments `argnums`.

    Its shape is that of the result, and then that of the argument. For a structure of results,
    each leaf holds the structure of the arguments. `f` runs once. Then batched passes find the
    rows, in reverse mode; or the columns, in forward mode, if those are far fewer.
    """

    @functools.wraps(f, updated=())
    def derivatives(*args: Structure, **kwargs: Structure) -> Structure:
        arguments, sources = _chosen(args, argnums)
        with GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(sources)
            results = _dense(_call(f, args, arguments, kwargs))
        inputs = nest.flatten(sources)
        # A gradient of the user's may not be linear, or not made of ops.
        is_plain = not any(op.has_user_gradient for op, *_ in tape._recorder.records)

        def of_result(y: Tensor) -> Structure:
            is_real = all(x.dtype.is_floating for x in (y, *inputs))
            if is_plain and is_real and 2 * sum([x._array.size for x in inputs]) < y._array.size:
                return nest.pack_sequence_as(sources, _by_columns(tape, y, inputs))
            return tape.jacobian(y, sources, "zero")

        return nest.map_structure(of_result, results)

    return derivatives


def _by_columns(tape: GradientTape, y: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    """Jacobians in forward mode, found by differentiating a gradient for the target's weights."""
    weights = ones_like(y)
    with GradientTape(persistent=True, watch_accessed_variables=False) as outer:
        outer.watch(weights)
        gradients = _dense(tape.gradient(y, inputs, weights, "zero"))

    def transposed(g: Tensor) -> Tensor:
        columns = cast(outer.jacobian(g, weights, "zero"), g.dtype)  # as reverse mode has it
        return transpose(columns, [*range(g.ndim, g.ndim + y.ndim), *range(g.ndim)])

    return list(map(transposed, gradients))
