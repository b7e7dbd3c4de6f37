"""`Op`: one declaration for each operation, and the one place where all of them run."""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar, TypeVarTuple, overload

import numpy as np
from numpy import ndarray

from eagerflow import dtypes, errors
from eagerflow.core.derivatives import (
    BY_COMPOSITE,
    Derivatives,
    Keeps,
    keep_all,
    keep_inputs,
    keep_nothing,
)
from eagerflow.core.devices import CPU, Device, Kind, transfer
from eagerflow.core.interpreters import note_beyond_ops, only, threads
from eagerflow.core.tensor import Tensor, ids, wrap
from eagerflow.kernels import SMALL, Array, Kernel
from eagerflow.kernels.matrices import Product
from eagerflow.kernels.precision import in_float32

# Four aliases for code that handles any op. Code that runs one op gets that op's own types.
AnyOp: TypeAlias = "Op[Any, *tuple[Any, ...]]"
Inputs: TypeAlias = tuple[Tensor, ...]
Attrs: TypeAlias = tuple[object, ...]
Output: TypeAlias = Tensor | tuple[Tensor, ...] | None

_Output = TypeVar("_Output", bound=Output)
_Attrs = TypeVarTuple("_Attrs")
# A kernel; another for a small first input, if there is one; and the kind for a result's dtype.
_Plan: TypeAlias = tuple[Kernel, Kernel | None, dict[np.dtype, Kind]]
_PlanKey: TypeAlias = Kind | tuple[Kind, ...]

OPS: dict[str, AnyOp] = {}  # the built-in ops, by name
_SMALL_PAIR = 1 << 18  # the product of two sizes, which bounds what they can broadcast to
_MOST_PLANS = 128  # for each op
kind_of, _array_of = operator.attrgetter("_kind"), operator.attrgetter("_array")


class Effect(enum.Enum):
    """What an op does besides computing its outputs. The resources concerned are its inputs."""

    NONE = enum.auto()
    PROBE = enum.auto()  # asks whether a resource has a value
    READ = enum.auto()
    GUARD = enum.auto()  # ends a replay that does not fit the call
    LOCK = enum.auto()  # a program with this op holds the resource's lock from start to end
    UNINTERRUPTED = enum.auto()  # Ctrl-C waits for the end of a program with this op
    WRITE = enum.auto()  # changes a value in place
    UPDATE = enum.auto()  # a step of training, which may change many values in place
    ASSIGN = enum.auto()  # replaces a whole value, so that nothing of the old one is left
    ALLOCATE = enum.auto()  # gives a resource its memory, or frees it
    DRAW = enum.auto()  # reads a random stream, and advances it
    EXTERNAL = enum.auto()  # prints, asserts, or talks to other processes


_WITHOUT_EFFECT = (
    Effect.NONE,
    Effect.PROBE,
    Effect.READ,
    Effect.GUARD,
    Effect.LOCK,
    Effect.UNINTERRUPTED,
)


class Location(enum.Enum):
    """Where an op's kernel runs. Inputs that are elsewhere are copied there."""

    INPUTS = enum.auto()  # at its variable, which cannot move; else on the GPU if any input is
    HOST = enum.auto()  # the same to the user, but a GPU's arrays go to the CPU and come back
    LAST_INPUT = enum.auto()
    ANYWHERE = enum.auto()  # nothing is copied: the kernel takes each input where it is


class Kernels(NamedTuple):
    """Kernels for one device, which take the place of an op's portable one there."""

    cpu: Kernel | None = None
    cpu_small: Kernel | None = None  # for inputs below `SMALL`, to save a Python call
    cuda: Kernel | None = None  # it takes 16-bit floats as they are, even if the op `widens`
    cpu_half: Kernel | None = None  # for 16-bit floats, where `widens` would round too many results
    # For a replay's native code, if the CPU's kernel cannot take the arrays of `kernels.native`.
    native: Kernel | None = None


@dataclass(slots=True, eq=False, repr=False)
class Op(Generic[_Output, *_Attrs]):
    """An operation on tensors, with all that any transform needs to know of it.

    Its type names its output and its attrs: `Op[Tensor, Axes, bool]`. There are no subclasses,
    because Python's attribute caches in `run` would miss on every other op.
    """

    # TensorFlow's name for it, where there is one.
    name: str
    # `kernel(*arrays, *attrs)` returns an array, a tuple of arrays, or None. For a handle it gets
    # the `Resource`. Written with NumPy's functions, it serves every device.
    kernel: Kernel | None
    # The dtypes that each input may have. The last entry stands for any further inputs, and inputs
    # with the same entry must have the same dtype. Without entries, the kernel checks.
    accepts: Sequence[dtypes.Family]
    # One for each input, or None where that is not differentiable. They are written in ops, so they
    # can be differentiated in turn. An op with several outputs gets a tuple of gradients, with None
    # for the outputs that have none.
    derivatives: Derivatives = ()
    keeps: Keeps = keep_nothing
    _: KW_ONLY
    # The names of its arguments that are not tensors. Their values must never change.
    attrs: tuple[str, ...] = ()

    # How it runs.
    fast: Kernels = Kernels()  # noqa: RUF009 - it is immutable
    location: Location = Location.INPUTS
    host_inputs: int = 0  # its kernels read this many leading inputs on the host, as for a seed
    widens: bool = False  # 16-bit floats are computed in float32
    allocates: bool = False  # its result is always new memory, which a replay may reuse
    # `lower(reused inputs, *attrs)` makes a kernel for one instruction of a replay. That kernel may
    # write its results over the reused inputs.
    lower: Callable[..., Kernel] | None = None
    in_place: Kernel | None = None  # the kernel, but it writes its result over its first input
    # `part_for(positions of some handles, *attrs)` describes a smaller run of the op, which writes
    # the same to those handles and skips what it can of the others. It returns the positions of
    # that run's inputs, and its attrs.
    part_for: Callable[..., tuple[Sequence[int], Attrs]] | None = None
    # `for_program(*attrs)` gives the attrs to store in a program, if the given ones are valid for
    # only one run.
    for_program: Callable[..., Attrs] | None = None

    # What it computes.
    # `composite(*inputs, *attrs)` is the same in other ops. It stands in for a missing kernel, and
    # for missing derivatives. Whatever it reads or needs a gradient for must be among the inputs.
    composite: Callable[..., Output] | None = None
    # `formula(*scalars, *attrs)` is one element of the result, for floats and bools. It can fuse.
    formula: Callable[..., object] | None = None
    # With one of the next two fields, a fused elementwise kernel can become part of this op.
    # `combines` says how a reduction or a write combines elements: "mean", "replace", or a ufunc's
    # name. `factors(*arrays, *attrs)` describes the op as a matrix product.
    combines: str = ""
    factors: Callable[..., Product] | None = None
    # `on_values(*inputs, *attrs)` is the op with values in its handles' places. It gives the
    # new value of each, or the output of a read.
    on_values: Callable[..., Sequence[Tensor]] | None = None
    elementwise: bool = False  # the kernel itself is such a formula: see `core.elementwise`
    is_view: bool = False  # its outputs equal its last inputs whenever their shapes match
    # Each element of the result depends only on the inputs' elements at that position. Any op with
    # a formula is pointwise.
    pointwise: bool = False
    selects: bool = False  # the first input chooses between the others, whose gradients get masks
    reads_bits: bool = False  # the result depends on how its floats are stored
    # It reads one triangle of a matrix, which its derivatives take to be symmetric.
    reads_one_triangle: bool = False
    effect: Effect = Effect.NONE
    shape_varies: bool = False  # the shapes of its outputs depend on the values of its inputs
    may_fail: bool = False  # it may raise for some floats, so a replay runs it even if it is unused
    only_checks: bool = False  # its one effect is to raise for some values
    # If False, its name need not be unique, and a replay checks what it returns.
    is_builtin: bool = True

    # How it is differentiated.
    linear: bool = False  # it is linear in its differentiable inputs, with real coefficients
    holomorphic: bool = False  # derivatives are as for reals, and the tape conjugates around them
    broadcasts: bool = False  # the tape sums each gradient to the shape of its input
    # `first_gradients(gradient, wanted, inputs, output, *attrs)` is a fast way to the gradients of
    # the composite, for when nothing differentiates those in turn. It may return None to decline.
    # Outputs that only it needs come last, and the composite leaves them out.
    first_gradients: Callable[..., Sequence[Tensor | None] | None] | None = None
    # `hidden_size(*kept, *attrs)` counts the elements of the gradients that its derivatives make on
    # the way, if those may be far more than its inputs. A jacobian sizes its chunks by it.
    hidden_size: Callable[..., int] | None = None
    # `tangent(the inputs' tangents, *inputs, *attrs)`, for forward mode. Linear and elementwise ops
    # need none, and for other ops without one the derivatives are transposed.
    tangent: Callable[..., Tensor] | None = None
    # `tangents(the inputs' tangents, *kept, *attrs)` is the same for several outputs.
    tangents: Callable[..., Sequence[Tensor | None]] | None = None
    # `drops_terms(gradients, outputs)`, on host arrays: whether the derivatives leave terms out.
    drops_terms: Callable[..., bool] | None = None
    # It stands for a call, a branch or a loop, whose inner ops may cut a gradient.
    hides_ops: bool = False
    # The user wrote its gradient, which may return None or compute in NumPy.
    has_user_gradient: bool = False
    # It replaces the gradient of a function with that in its one attr: see `autodiff.custom`.
    overrides_gradient: bool = False

    # The plans, by the inputs' kinds. Two inputs of one kind are keyed by that kind alone, which
    # hashes fast, so pairs need a table of their own.
    _plans: dict[_PlanKey, _Plan] = field(default_factory=dict, init=False)
    _pair_plans: dict[_PlanKey, _Plan] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if self.is_builtin and OPS.setdefault(self.name, self) is not self:
            raise ValueError(f"There is an op named {self.name} already.")
        self.allocates |= isinstance(self.kernel, np.ufunc)
        if self.elementwise:
            self.formula = self.kernel
        self.pointwise |= self.formula is not None
        if self.composite is not None and not self.derivatives:
            self.derivatives = BY_COMPOSITE
            self.keeps = keep_all if self.first_gradients else keep_inputs

    @property
    def has_effect(self) -> bool:
        """Whether each run must happen, once and in order."""
        return self.effect not in _WITHOUT_EFFECT

    @property
    def writes(self) -> bool:
        """Whether it changes the resources among its inputs."""
        return self.has_effect and self.effect is not Effect.EXTERNAL

    @property
    def stops_gradient(self) -> bool:
        """Whether it passes its input on, as a constant."""
        return self.is_view and not self.derivatives

    def named(self, attrs: Attrs) -> dict[str, object]:
        """The values of its attrs, by name."""
        return dict(zip(self.attrs, attrs, strict=True))

    @overload
    def run(self: Op[_Output], inputs: Inputs) -> _Output: ...
    @overload
    def run(self, inputs: Inputs, attrs: tuple[*_Attrs]) -> _Output: ...
    def run(self, inputs: Inputs, attrs: Attrs = ()) -> Output:
        """Hands the op to the top interpreter; or runs its kernel, and tells the recorders."""
        thread = threads.state
        stack = thread.stack
        if stack.below is not None:
            try:
                thread.stack = stack.below
                return stack.members[-1].process(self, inputs, attrs)
            finally:
                thread.stack = stack
        quietly = thread.quietly  # Python calls a local faster than a slot
        try:
            # The common cases are spelt out: building lists would double the cost of a small op.
            if len(inputs) == 2:
                x, y = inputs
                key = x._kind if x._kind is y._kind else (x._kind, y._kind)
                plan = self._pair_plans.get(key) or self._plan(key, (x._kind, y._kind))
                kernel, small, kind_for = plan
                a, b = x._array, y._array
                if small is not None and (
                    (size := a.size) * b.size < _SMALL_PAIR or (size < SMALL and a.shape == b.shape)
                ):
                    kernel = small
                result = quietly(kernel, a, b, *attrs) if attrs else quietly(kernel, a, b)
            elif len(inputs) == 1:
                x = inputs[0]
                plan = self._plans.get(x._kind) or self._plan(x._kind, (x._kind,))
                kernel, small, kind_for = plan
                if small is not None and x._array.size < SMALL:
                    kernel = small
                result = quietly(kernel, x._array, *attrs) if attrs else quietly(kernel, x._array)
            else:
                kinds = tuple(map(kind_of, inputs))
                kernel, _, kind_for = self._plans.get(kinds) or self._plan(kinds, kinds)
                result = quietly(kernel, *map(_array_of, inputs), *attrs)
        except BaseException as error:
            return self._after_failure(error, inputs, attrs)
        output: Output
        if type(result) is ndarray:
            output = Tensor()  # `wrap`, less the cost of a call
            output._array = result
            output._kind = kind_for[result.dtype]
            output._id = next(ids)
        else:
            output = None if result is None else _wrap(result, kind_for)
        for recorder in stack.recorders:
            recorder.record(self, inputs, output, attrs)
        return output

    def _after_failure(self: AnyOp, error: BaseException, inputs: Inputs, attrs: Attrs) -> Output:
        """Raises the error in the user's terms, unless the op can run after all."""
        if not isinstance(error, Exception):
            threads.state.renew_context()  # Ctrl-C may have cut short a change of NumPy's settings
            raise error
        if isinstance(error, RuntimeError) and "cannot enter context" in str(error):
            threads.state.renew_context()  # we are in a signal handler that interrupted a kernel
            return self.run(inputs, attrs)
        note_beyond_ops(f"it caught an error of {self.name}", "Test for the case with tf.cond.")
        if isinstance(error, errors.OpError) or not isinstance(error, errors.KERNEL_ERRORS):
            raise error
        cause = None if self.is_builtin else error  # the traceback of a user's kernel helps
        raise errors.from_kernel_error(error, self._describe(inputs)) from cause

    def kernel_for(self, kinds: tuple[Kind, ...], largest: int) -> Kernel:
        """The kernel that `run` calls for inputs of these kinds, and arrays up to this size."""
        plans = self._pair_plans if len(kinds) == 2 else self._plans
        kernel, small, _ = plans.get(kinds) or self._plan(kinds, kinds)
        is_small = len(kinds) in (1, 2) and largest < SMALL
        return small if small is not None and is_small else kernel

    def _plan(self, key: _PlanKey, kinds: tuple[Kind, ...]) -> _Plan:
        """Checks a combination of dtypes and devices, once, and picks the kernel for it."""
        self._check_dtypes([kind.dtype for kind in kinds])
        home = self._device_for(kinds)
        worker = CPU if self.location is Location.HOST else home
        kernel, small = self._kernels_on(worker, kinds)
        places = [CPU if i < self.host_inputs else worker for i in range(len(kinds))]
        is_in_place = worker is home and places == [kind.device for kind in kinds]
        if not is_in_place and self.location is not Location.ANYWHERE:
            kernel, small = _with_transfers(kernel, kinds, places, worker, home), None
        plans = self._pair_plans if len(kinds) == 2 else self._plans
        if len(plans) >= _MOST_PLANS:
            plans.clear()
        plan = plans[key] = kernel, small, home.kinds
        return plan

    def _check_dtypes(self, given: list[dtypes.DType]) -> None:
        chosen: dict[int, dtypes.DType] = {}
        for position, dtype in enumerate(given if self.accepts else ()):
            family = self.accepts[min(position, len(self.accepts) - 1)]
            if chosen.setdefault(id(family), dtype) is not dtype:
                raise ValueError("the operands must have the same dtype; use cast()")
            if dtype not in family:
                names = ", ".join(sorted(each.name for each in family))
                raise ValueError(f"input {position} is {dtype.name}, not one of {names}")

    def _device_for(self, kinds: tuple[Kind, ...]) -> Device:
        if self.location is Location.LAST_INPUT:
            return kinds[-1].device
        if self.accepts and kinds[0].dtype is dtypes.resource:
            return kinds[0].device
        return next((x.device for x in kinds[self.host_inputs :] if x.device is not CPU), CPU)

    def _kernels_on(self, device: Device, kinds: tuple[Kind, ...]) -> tuple[Kernel, Kernel | None]:
        """The kernel for a device, and that for a small first input if there is one."""
        if self.kernel is None:
            return functools.partial(self._run_composite, device, kinds), None
        if self.elementwise:
            operands = tuple([dtypes.numpy_dtype(kind.dtype) for kind in kinds])
            kernel = device.backend.elementwise(self.kernel, operands)
            return kernel, getattr(kernel, "for_small", None)
        halves = [kind.dtype for kind in kinds if kind.is_half]
        if halves and device is CPU and self.fast.cpu_half is not None:
            return self.fast.cpu_half, None
        own = self.fast.cpu if device is CPU else self.fast.cuda
        kernel = device.backend.on_device(own or self.kernel)
        if self.widens and halves and (device is CPU or own is None):
            return in_float32(kernel, dtypes.numpy_dtype(halves[0]), len(kinds)), None
        return kernel, self.fast.cpu_small if device is CPU else None

    def _run_composite(self, device: Device, kinds: tuple[Kind, ...], *args: Array) -> object:
        """The kernel of an op that has none. Like any kernel, it runs below all interpreters."""
        assert self.composite is not None
        inputs = [
            wrap(x, kind if kind.dtype is dtypes.resource else device.kinds[x.dtype])
            for x, kind in zip(args, kinds, strict=False)
        ]
        threads.state.renew_context()  # this very call is running in the present context
        with only(()):
            output = self.composite(*inputs, *args[len(kinds) :])
        arrays = [transfer(y._array, y._kind.device, device) for y in outputs_of(output)]
        return arrays[0] if isinstance(output, Tensor) else tuple(arrays) or None

    def _describe(self, inputs: Inputs) -> str:
        operands = [x._describe() for x in inputs]
        if len(operands) > 8:
            operands = [*list(dict.fromkeys(operands))[:8], "..."]
        return f"{self.name}({', '.join(operands)})"

    def __repr__(self) -> str:
        return f"<Op {self.name}>"


def outputs_of(output: Output) -> tuple[Tensor, ...]:
    """What an op returned, as a tuple."""
    return (output,) if isinstance(output, Tensor) else output or ()


def _with_transfers(
    kernel: Kernel, kinds: Sequence[Kind], places: Sequence[Device], worker: Device, home: Device
) -> Kernel:
    """`kernel`, with operands copied to their places, and results from `worker` to `home`."""

    def transferring(*args: Array) -> Array | tuple[Array, ...] | None:
        arrays = [
            array if kind.dtype is dtypes.resource else transfer(array, kind.device, place)
            for array, kind, place in zip(args, kinds, places, strict=False)
        ]
        result = kernel(*arrays, *args[len(kinds) :])
        if isinstance(result, tuple):
            return tuple([transfer(as_array(part), worker, home) for part in result])
        return result if result is None else transfer(as_array(result), worker, home)

    return transferring


def _wrap(result: Array | tuple[Array, ...], kind_for: dict[np.dtype, Kind]) -> Output:
    if isinstance(result, tuple):
        return tuple([wrap(as_array(part), kind_for[part.dtype]) for part in result])
    return wrap(as_array(result), kind_for[result.dtype])


def as_array(result: Array | np.generic) -> Array:
    """A kernel's result as an array: for rank 0, NumPy gives a scalar."""
    return np.asarray(result) if isinstance(result, np.generic) else result
