"""`Op`: one declaration for each operation, and the one place where all of them run."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from eagerflow import dtypes, errors
from eagerflow.core.devices import CPU, Device, Kind, transfer
from eagerflow.core.recording import note_beyond_ops, threads
from eagerflow.core.tensor import Tensor, ids, wrap
from eagerflow.kernels import SMALL, Backend, Kernel
from eagerflow.kernels.precision import in_float32

# `derivative(gradient of the output, *kept values, *attrs)` is the gradient of one input.
Derivative = Callable[..., Any]
# `keeps(inputs, output)` picks what the derivatives need. A tape holds on to nothing else.
Keeps = Callable[[tuple[Tensor, ...], Any], tuple[Any, ...]]
# A kernel; another for a small first operand, if there is one; and the kind for a result's dtype.
Plan = tuple[Kernel, Kernel | None, Callable[[np.dtype], Kind]]

OPS: dict[str, Op] = {}
_MOST_CACHED_OPERANDS = 256
kind_of, _array_of = operator.attrgetter("_kind"), operator.attrgetter("_array")


def keep_nothing(inputs: tuple[Tensor, ...], output: Any) -> tuple[Any, ...]:
    return ()


def keep_inputs(inputs: tuple[Tensor, ...], output: Any) -> tuple[Any, ...]:
    return inputs


def keep_output(inputs: tuple[Tensor, ...], output: Any) -> tuple[Any, ...]:
    return (output,)


def keep_all(inputs: tuple[Tensor, ...], output: Any) -> tuple[Any, ...]:
    return *inputs, output


def keep_shape(inputs: tuple[Tensor, ...], output: Any) -> tuple[Any, ...]:
    return (inputs[0]._array.shape,)


def keep_indices(inputs: tuple[Tensor, ...], output: Any) -> tuple[Any, ...]:
    """The shape of the first input, and the second."""
    return inputs[0]._array.shape, inputs[1]


def passthrough(gradient: Any, *attrs: Any) -> Any:
    """The derivative of an input that reaches the output unchanged."""
    return gradient


def not_implemented(what: str) -> Derivative:
    """A derivative that exists in mathematics, but not here."""

    def refuse(*args: Any) -> Any:
        raise LookupError(f"The gradient of {what} is not implemented.")

    return refuse


class Joint:
    """One function for the gradients of all inputs, where their number varies or they share work.

    `function(gradient, wanted, *kept values, *attrs)` returns a gradient or None for each input.
    `wanted` has a bool for each.
    """

    __slots__ = ("function",)

    def __init__(self, function: Callable[..., Sequence[Any]]) -> None:
        self.function = function


class Op:
    """An operation on tensors.

    Args:
        name: TensorFlow's name for it, where there is one.
        kernel: `kernel(*arrays, *attrs)` returns an array, a tuple of arrays, or None. Written
            with NumPy's functions, it serves every device; a back end may substitute its own.
        accepts: The dtypes that each input may have; the last entry stands for any further
            inputs. Inputs with the same entry must have the same dtype.
        derivatives: One for each input, None where it is not differentiable. They are written in
            ops, so they can be differentiated in turn. An op with several outputs gets a tuple of
            gradients, with None for the outputs that have none.
        keeps: What the derivatives need.
        linear: The op is linear in its differentiable inputs, with real coefficients.
        holomorphic: The derivatives are written as for real numbers, and the tape conjugates
            around them for complex ones.
        broadcasts: The inputs broadcast, and the tape sums each gradient to its input's shape.
        widens: 16-bit floats are computed in float32.
        tangent: `tangent(the inputs' tangents, *inputs, *attrs)` for forward mode. Linear and
            elementwise ops need none, and without one the derivatives are transposed.
        elementwise: The kernel is a formula over scalars. See `core.elementwise`.
        has_effect: It returns something, and also changes state: each run must happen, once.
        shape_varies: The shape of its first output depends on the inputs' values.
        may_fail: It may raise for some floats, so a replay runs it even if nothing uses its result.
        allocates: Its result is always new memory, which a replay may reuse once it is dead.

    There are no subclasses: Python's attribute caches in `run` would miss on every other op.
    """

    __slots__ = (
        "_pair_plans",
        "_plans",
        "accepts",
        "allocates",
        "broadcasts",
        "derivatives",
        "elementwise",
        "has_effect",
        "holomorphic",
        "keeps",
        "kernel",
        "linear",
        "may_fail",
        "name",
        "shape_varies",
        "tangent",
        "widens",
    )

    def __init__(
        self,
        name: str,
        kernel: Kernel,
        accepts: Sequence[dtypes.Family],
        derivatives: Sequence[Derivative | None] | Joint = (),
        keeps: Keeps = keep_nothing,
        *,
        linear: bool = False,
        holomorphic: bool = False,
        broadcasts: bool = False,
        widens: bool = False,
        tangent: Callable[..., Tensor] | None = None,
        elementwise: bool = False,
        has_effect: bool = False,
        shape_varies: bool = False,
        may_fail: bool = False,
        allocates: bool = False,
    ) -> None:
        if OPS.setdefault(name, self) is not self:
            raise ValueError(f"There is an op named {name} already.")
        self.name = name
        self.kernel = kernel
        self.accepts = accepts
        self.derivatives: Any = derivatives
        self.keeps = keeps
        self.linear = linear
        self.holomorphic = holomorphic
        self.broadcasts = broadcasts
        self.widens = widens
        self.tangent = tangent
        self.elementwise = elementwise
        self.has_effect = has_effect
        self.shape_varies = shape_varies
        self.may_fail = may_fail
        self.allocates = allocates or isinstance(kernel, np.ufunc)
        # By the operands' kinds. Pairs are apart, since one kind, which hashes fast, keys both.
        self._plans: dict[Any, Plan] = {}
        self._pair_plans: dict[Any, Plan] = {}

    def run(self, inputs: tuple[Tensor, ...], attrs: tuple[Any, ...] = ()) -> Any:
        """Runs the kernel, wraps its result, and tells the thread's recorders."""
        thread = threads.state
        if thread.mode is not None:
            mode, thread.mode = thread.mode, None
            try:
                return mode(self, inputs, attrs)
            finally:
                thread.mode = mode
        try:
            # The common cases are spelt out: building lists would double the cost of a small op.
            if len(inputs) == 2:
                x, y = inputs
                key: Any = x._kind if x._kind is y._kind else (x._kind, y._kind)
                kernel, small, kind_for = self._pair_plans.get(key) or self._plan(key, inputs)
                if small is not None and x._array.size < SMALL:
                    kernel = small
                if attrs:
                    result = thread.quietly(kernel, x._array, y._array, *attrs)
                else:
                    result = thread.quietly(kernel, x._array, y._array)
            elif len(inputs) == 1:
                x = inputs[0]
                kernel, small, kind_for = self._plans.get(x._kind) or self._plan(x._kind, inputs)
                if small is not None and x._array.size < SMALL:
                    kernel = small
                if attrs:
                    result = thread.quietly(kernel, x._array, *attrs)
                else:
                    result = thread.quietly(kernel, x._array)
            else:
                key = tuple(map(kind_of, inputs))
                kernel, _, kind_for = self._plans.get(key) or self._plan(key, inputs)
                result = thread.quietly(kernel, *map(_array_of, inputs), *attrs)
        except errors.OpError:
            note_beyond_ops(f"it caught an error of {self.name}")
            raise
        except errors.KERNEL_ERRORS as error:
            note_beyond_ops(f"it caught an error of {self.name}")
            raise errors.from_kernel_error(error, self._describe(inputs)) from None
        except RuntimeError as error:
            if "cannot enter context" not in str(error):
                raise
            thread.renew_context()  # we are in a signal handler that interrupted a kernel
            return self.run(inputs, attrs)
        if type(result) is ndarray:
            output = Tensor()  # `wrap`, less the cost of a call
            output._array = result
            output._kind = kind_for(result.dtype)
            output._id = next(ids)
        else:
            output = _wrap(result, kind_for)
        for recorder in thread.recorders:
            recorder.record(self, inputs, output, attrs)
        return output

    def kernel_for(self, inputs: tuple[Tensor, ...]) -> Kernel:
        """The kernel that `run` calls on the arrays of these inputs."""
        key = tuple(map(kind_of, inputs))
        kernel, small, _ = self._plans_for(inputs).get(key) or self._plan(key, inputs)
        is_small = len(inputs) in (1, 2) and inputs[0]._array.size < SMALL
        return small if small is not None and is_small else kernel

    def _plans_for(self, inputs: tuple[Tensor, ...]) -> dict[Any, Plan]:
        return self._pair_plans if len(inputs) == 2 else self._plans

    def _plan(self, key: Any, inputs: tuple[Tensor, ...]) -> Plan:
        """Checks a combination of dtypes and devices, once, and picks the kernel for it."""
        chosen: dict[int, dtypes.DType] = {}
        for position, x in enumerate(inputs if self.accepts else ()):
            family = self.accepts[min(position, len(self.accepts) - 1)]
            if chosen.setdefault(id(family), x.dtype) is not x.dtype:
                raise ValueError("the operands must have the same dtype; use cast()")
            if x.dtype not in family:
                names = ", ".join(sorted(dtype.name for dtype in family))
                raise ValueError(f"input {position} is {x.dtype.name}, not one of {names}")
        device = self._device_for(inputs)
        worker = CPU if device.backend.runs_on_host(self.name) else device
        kernel = self._device_kernel(worker.backend, inputs)
        if worker is not device or any(x._kind.device is not device for x in inputs):
            kernel = _with_transfers(kernel, [x._kind for x in inputs], worker, device)
        plan = kernel, getattr(kernel, "for_small", None), device.kinds.__getitem__
        if len(inputs) <= _MOST_CACHED_OPERANDS:
            self._plans_for(inputs)[key] = plan
        return plan

    def _device_for(self, inputs: tuple[Tensor, ...]) -> Device:
        """That of a variable, which cannot move; or else the GPU, if any operand is there."""
        if self.name == "Copy":
            return inputs[1]._kind.device
        if self.accepts and inputs[0].dtype is dtypes.resource:
            return inputs[0]._kind.device
        return next((x._kind.device for x in inputs if x._kind.device is not CPU), CPU)

    def _device_kernel(self, backend: Backend, inputs: tuple[Tensor, ...]) -> Kernel:
        if self.elementwise:
            return backend.elementwise(self.kernel, tuple([x._array.dtype for x in inputs]))
        kernel = backend.kernel(self.name, self.kernel)
        halves = [x.dtype for x in inputs if x._kind.is_half]
        if self.widens and halves:
            return in_float32(kernel, dtypes.numpy_dtype(halves[0]), len(inputs))
        return kernel

    def _describe(self, inputs: tuple[Tensor, ...]) -> str:
        operands = [x._describe() for x in inputs]
        if len(operands) > 8:
            operands = [*list(dict.fromkeys(operands))[:8], "..."]
        return f"{self.name}({', '.join(operands)})"

    def __repr__(self) -> str:
        return f"<Op {self.name}>"


def _with_transfers(kernel: Kernel, kinds: list[Kind], worker: Device, home: Device) -> Kernel:
    """`kernel`, with its operands copied to `worker`, and its results from there to `home`."""

    def returned(result: Any) -> Any:
        if isinstance(result, tuple):
            return tuple(map(returned, result))
        return result if result is None else transfer(as_array(result), worker, home)

    def moving(*args: Any) -> Any:
        arrays = [
            array if kind.dtype is dtypes.resource else transfer(array, kind.device, worker)
            for array, kind in zip(args, kinds, strict=False)
        ]
        return returned(kernel(*arrays, *args[len(kinds) :]))

    return moving


def _wrap(result: Any, kind_for: Callable[[np.dtype], Kind]) -> Any:
    if result is None:
        return None
    if isinstance(result, tuple):
        return tuple([wrap(as_array(part), kind_for(part.dtype)) for part in result])
    return wrap(as_array(result), kind_for(result.dtype))


def as_array(result: Any) -> Any:
    """A kernel's result as an array: for rank 0, NumPy gives a scalar."""
    return np.asarray(result) if isinstance(result, np.generic) else result
