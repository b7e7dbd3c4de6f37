"""`custom_gradient`: lets a function replace the gradient of its own ops.

The function runs as usual. Then its results pass through one more op, `OVERRIDE`, whose derivative
calls the user's gradient function and sends nothing back into the function's ops.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import NamedTuple

from eagerflow import nest
from eagerflow.array.casting import cast, identity
from eagerflow.array.creation import filled
from eagerflow.core.conversion import as_tensor
from eagerflow.core.derivatives import Gradient, Joint, not_implemented
from eagerflow.core.devices import Device
from eagerflow.core.indexed_slices import IndexedSlices
from eagerflow.core.interpreters import Marker, active
from eagerflow.core.op import Op
from eagerflow.core.resource import is_handle, resource_of
from eagerflow.core.tensor import Convertible, Stateful, Tensor, TensorLike
from eagerflow.dtypes import DType
from eagerflow.kernels import Array, Shape
from eagerflow.nest import Structure
from eagerflow.variables.variable import Variable

# From a gradient for each output, and whether each input needs one, to those of the inputs.
Backward = Callable[[list[Tensor | None], Sequence[bool]], Sequence[Gradient | None]]


class Override(NamedTuple):
    """A function's own gradient. `rerun` calls the function on other inputs, for the checker."""

    name: str
    num_inputs: int
    backward: Backward
    rerun: Callable[[Sequence[Tensor]], object] | None = None
    is_recomputed: bool = False  # the gradient is that of the function's own ops
    hidden_size: int = 0  # the elements of those ops' results

    def __repr__(self) -> str:
        return self.name


def _pass_results_on(*args: Array) -> tuple[Array, ...]:
    *arrays, override = args
    return tuple(arrays[override.num_inputs :])


def _own_gradients(
    g: tuple[Tensor | None, ...], wanted: list[bool], override: Override
) -> Sequence[Gradient | None]:
    return override.backward(list(g), wanted[: override.num_inputs])


def _without_closure(override: Override) -> tuple[Override]:
    """What a recorded program keeps: not the gradient function, which holds one call's values."""
    refuse = not_implemented(f"{override.name} in a recorded program")
    return (Override(override.name, override.num_inputs, refuse),)


# Its inputs are those of a function, and then that function's results, which it passes on.
OVERRIDE: Op[tuple[Tensor, ...], Override] = Op(
    "CustomGradient",
    _pass_results_on,
    (),
    Joint(_own_gradients),
    attrs=("override",),
    for_program=_without_closure,
    is_view=True,
    hidden_size=lambda override: override.hidden_size,
    has_user_gradient=True,
    overrides_gradient=True,
)


def with_gradient(inputs: Sequence[Tensor], result: Structure, override: Override) -> Structure:
    """`result` as new tensors, whose gradients reach `inputs` through `override` alone."""
    leaves = nest.flatten(result)
    tensors = [as_tensor(leaf) for leaf in leaves if leaf is not None]
    outputs = iter(OVERRIDE.run((*inputs, *tensors), (override,)) if tensors else ())
    return nest.pack_sequence_as(
        result, [leaf if leaf is None else next(outputs) for leaf in leaves]
    )


class VariableWatcher(Marker):
    """Notes the trainable variables that are read, as by a function with a custom gradient."""

    differentiates = True

    def __init__(self) -> None:
        self.variables: dict[int, Variable] = {}

    def variable_accessed(self, variable: Stateful) -> None:
        assert isinstance(variable, Variable)
        self.variables.setdefault(variable._handle._id, variable)


class _GradientSpec(NamedTuple):
    """What a gradient has in common with its tensor or variable."""

    shape: Shape
    dtype: DType
    device: Device

    @classmethod
    def of(cls, tensor: Tensor) -> _GradientSpec:
        if is_handle(tensor):
            resource = resource_of(tensor)
            return cls(resource.dims or (), resource.dtype, resource.device)
        return cls(tensor._array.shape, tensor.dtype, tensor._kind.device)


def checked_gradient(
    gradient: TensorLike | None, shape: Shape, dtype: DType, function_name: str
) -> Gradient | None:
    """Converts what a user's gradient function returned to `dtype`, and checks its shape."""
    if gradient is None:
        return None
    if isinstance(gradient, IndexedSlices):
        return IndexedSlices(cast(gradient.values, dtype), gradient.indices, shape)
    tensor = cast(gradient, dtype)
    if any(not each.differentiates for each in active()):
        tensor = identity(tensor)  # it may come from NumPy, and no op would have seen it
    if tensor._array.shape != shape:
        raise ValueError(
            f"The gradient function of {function_name} returned the shape {tensor.shape} for an "
            f"input of shape {shape}. If that input was broadcast, sum over those axes."
        )
    return tensor


def _takes_variables(function: Callable[..., object]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(each.name == "variables" or each.kind is each.VAR_KEYWORD for each in parameters)


def _call(
    f: Callable[..., Structure], args: tuple[Structure, ...], kwargs: dict[str, Structure]
) -> Structure:
    """Calls `f`, and attaches the gradient function that it returns to its result."""
    name = getattr(f, "__name__", "a custom gradient")
    order = list(inspect.signature(f).parameters) if kwargs else []
    keys = sorted(kwargs, key=lambda key: order.index(key) if key in order else len(order))
    positional, named = nest.flatten(args), nest.flatten([kwargs[key] for key in keys])
    arguments = positional + named
    places = [place for place, each in enumerate(arguments) if isinstance(each, Convertible)]
    inputs = [as_tensor(arguments[place]) for place in places]
    # `grad_fn` may return gradients for the positional arguments only, for the tensors among the
    # keyword arguments too, or for all arguments. Their number tells which.
    first = list(range(len(positional)))
    layouts = [first, first + [p for p in places if p >= len(first)], list(range(len(arguments)))]

    with VariableWatcher() as watcher:
        returned = f(*args, **kwargs)
    if not (isinstance(returned, tuple | list) and len(returned) == 2 and callable(returned[1])):
        raise TypeError(f"{name} must return its result and a gradient function.")
    result, grad_fn = returned
    given = {each._handle._id for each in arguments if isinstance(each, Variable)}
    variables = [v for key, v in sorted(watcher.variables.items()) if key not in given]
    if variables and not _takes_variables(grad_fn):
        raise TypeError(
            f"{name} reads the variables {[each.name for each in variables]}, so its gradient "
            "function must take `variables`, and return (for the inputs, for the variables)."
        )
    inputs += [variable._handle for variable in variables]
    result = nest.map_structure(lambda y: y if y is None else as_tensor(y), result)
    input_specs = list(map(_GradientSpec.of, inputs))
    output_specs = [_GradientSpec.of(y) for y in nest.flatten(result) if y is not None]

    def backward(g: list[Tensor | None], wanted: Sequence[bool]) -> list[Gradient | None]:
        upstream = [
            filled(shape, 0, dtype, device) if each is None else each
            for each, (shape, dtype, device) in zip(g, output_specs, strict=True)
        ]
        if variables:
            for_inputs, for_variables = map(nest.flatten, grad_fn(*upstream, variables=variables))
        else:
            for_inputs, for_variables = nest.flatten(grad_fn(*upstream)), []
        layout = next((each for each in layouts if len(each) == len(for_inputs)), None)
        if layout is None or len(for_variables) != len(variables):
            raise ValueError(
                f"The gradient function of {name} must return {len(layouts[1])} gradients for the "
                f"inputs and {len(variables)} for variables, not {len(for_inputs)} and "
                f"{len(for_variables)}."
            )
        by_place = dict(zip(layout, for_inputs, strict=True))
        found = zip([*map(by_place.get, places), *for_variables], input_specs, wanted, strict=True)
        return [
            checked_gradient(each, like.shape, like.dtype, name) if needed else None
            for each, like, needed in found
        ]

    def rerun(others: Sequence[Tensor]) -> Structure:
        given = dict(zip(places, others, strict=False))  # variables follow, and need no passing
        leaves = [given.get(place, each) for place, each in enumerate(arguments)]
        new_args, values = nest.pack_sequence_as((args, [kwargs[key] for key in keys]), leaves)
        return _call(f, new_args, dict(zip(keys, values, strict=True)))

    return with_gradient(inputs, result, Override(name, len(inputs), backward, rerun))


class _WithCustomGradient:
    def __init__(self, f: Callable[..., Structure]) -> None:
        self._function = f
        functools.update_wrapper(self, f, updated=())

    def __call__(self, *args: Structure, **kwargs: Structure) -> Structure:
        return _call(self._function, args, kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """For `inspect.getfullargspec`, which does not follow `__wrapped__`."""
        return inspect.signature(self._function)

    def __get__(self, instance: object, owner: type | None = None) -> _WithCustomGradient:
        """As a method, it expects no gradient for `self`."""
        if instance is None:
            return self
        return _WithCustomGradient(self._function.__get__(instance, owner))


def custom_gradient(f: Callable[..., Structure] | None = None) -> Callable[..., Structure]:
    """Decorates a function that returns `(result, grad_fn)`, so that it returns the result.

    `grad_fn` takes the gradient of each tensor in the result, and returns one for each positional
    argument; those for keyword arguments may follow, in the order of the signature. If the function
    reads other trainable variables, `grad_fn` takes `variables` too, and returns a pair: the
    gradients for the arguments, and those for the variables. Higher orders differentiate `grad_fn`.
    """
    return custom_gradient if f is None else _WithCustomGradient(f)


def grad_pass_through(f: Callable[..., Structure]) -> Callable[..., Structure]:
    """`f`, with the gradient of the identity: that of each result goes to the same argument."""

    def passing(*args: Structure, **kwargs: Structure) -> Structure:
        def grad_fn(*upstream: Tensor, variables: list[Variable] | None = None) -> Structure:
            return upstream if variables is None else (upstream, [None] * len(variables))

        return f(*args, **kwargs), grad_fn

    passing.__name__ = f"grad_pass_through({getattr(f, '__name__', '...')})"
    return functools.wraps(f, updated=())(lambda *args, **kwargs: _call(passing, args, kwargs))
