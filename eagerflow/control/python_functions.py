"""`numpy_function` and `py_function`: the user's Python, as an op that every replay calls.

Eagerly, a `py_function` is simply called, and tapes see its ops. In a recording or a batch it runs
inside one op, under a tape of its own. Its gradient is then another such op, which walks that tape
back. A token, which is a tensor, tells each run of the gradient which tape is its own.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from eagerflow import dtypes, errors
from eagerflow.array.casting import identity
from eagerflow.autodiff.backward import walk_back
from eagerflow.autodiff.batch_rules import RULES
from eagerflow.autodiff.batcher import in_a_loop
from eagerflow.autodiff.custom import Override, with_gradient
from eagerflow.autodiff.links import holds_floats
from eagerflow.autodiff.recorder import TapeRecorder
from eagerflow.core.conversion import as_tensor
from eagerflow.core.devices import CPU
from eagerflow.core.interpreters import active, find, is_varying, note_beyond_ops
from eagerflow.core.op import AnyOp, Attrs, Effect, Inputs, Output
from eagerflow.core.program import ProgramRecorder
from eagerflow.core.resource import is_handle
from eagerflow.core.shapes import TensorSpec
from eagerflow.core.tensor import Convertible, Stateful, Tensor, TensorLike, ids, wrap
from eagerflow.data.interleaving import InnerCall
from eagerflow.dtypes import DType, DTypeLike
from eagerflow.nest import Structure
from eagerflow.tracing.bodies import zeros_for
from eagerflow.tracing.callbacks import CALLBACK, STATELESS_CALLBACK, Callback, CatchUp, Outcome
from eagerflow.tracing.speculation import Abandoned, Speculation
from eagerflow.variables.sandbox import Sandbox
from eagerflow.variables.substitution import Substitution

_Types: TypeAlias = DTypeLike | TensorSpec | Sequence[DTypeLike | TensorSpec]

RULES.update({STATELESS_CALLBACK: in_a_loop})


def _breadth(dtype: DType) -> int:
    """Orders bools, integers, floats and complex numbers. Each kind can hold the earlier ones."""
    return [dtype is dtypes.bool, dtype.is_integer, dtype.is_floating, dtype.is_complex].index(True)


def _as_result(value: Structure, dtype: DType) -> Tensor:
    if isinstance(value, Convertible | list | tuple):
        tensor = as_tensor(value, dtype)
        is_widened = tensor.dtype in dtypes.INEXACT and find(Sandbox) is not None  # by the checker
        if tensor.dtype is not dtype and not is_widened:
            raise TypeError(f"it is {tensor._describe()}")
        return identity(tensor)
    array = np.asarray(value)
    if _breadth(dtypes.as_dtype(array.dtype)) > _breadth(dtype):
        raise TypeError(f"it is {array.dtype}{list(array.shape)}")
    return as_tensor(array.astype(dtypes.numpy_dtype(dtype), copy=False), dtype)


@dataclass(frozen=True)
class _UserFunction:
    """A function from tensors to tensors of the dtypes that the user declared."""

    func: Callable[..., Structure]
    types: tuple[DType, ...]
    takes_arrays: bool

    @property
    def name(self) -> str:
        kind = "numpy_function" if self.takes_arrays else "py_function"
        return f"{kind}({getattr(self.func, '__name__', type(self.func).__name__)})"

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        try:
            result = self.func(*(map(Tensor.numpy, inputs) if self.takes_arrays else inputs))
        except errors.KERNEL_ERRORS as error:  # as for any op, but with the user's name
            raise errors.from_kernel_error(error, f"{self.name}: {type(error).__name__}") from error
        if not self.types:
            return []
        values = result if isinstance(result, list | tuple) else [] if result is None else [result]
        if len(values) != len(self.types):
            raise errors.InvalidArgumentError(
                f"{self.name} returned {len(values)} values, but Tout has {len(self.types)}."
            )
        try:
            return list(map(_as_result, values, self.types))
        except (TypeError, ValueError) as error:
            names = [dtype.name for dtype in self.types]
            raise errors.InvalidArgumentError(
                f"A result of {self.name} does not fit its Tout of {names}: {error}"
            ) from None


class _InnerTape(TapeRecorder):
    """Records one run. It watches the inputs, and all else of floats that comes from outside.

    The tape of a gradient goes on from the one that it differentiates, so any order works.
    """

    def __init__(self, earlier: _InnerTape | None, inputs: Sequence[Tensor], start: int) -> None:
        super().__init__()
        self._start = start if earlier is None else 0  # a gradient takes nothing new from outside
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.captured: dict[int, Tensor] = {}
        self.read: dict[int, Stateful] = {}  # the trainable variables
        if earlier is not None:
            self.records, self.kept = earlier.records[:], earlier.kept[:]
            self.tracked, self.watched = dict(earlier.tracked), set(earlier.watched)
            self.inputs, self.captured = earlier.inputs[:], dict(earlier.captured)
        self.inputs += inputs
        for x in filter(holds_floats, inputs):
            self.watch(x)

    def variable_accessed(self, variable: Stateful) -> None:
        self.read[variable._handle._id] = variable

    def record(self, op: AnyOp, inputs: Inputs, output: Output, attrs: Attrs) -> None:
        for x in inputs if op.derivatives else ():
            is_outer = x._id < self._start or (op.effect is Effect.READ and is_handle(x))
            if is_outer and x._id not in self.tracked and holds_floats(x):
                self.captured[x._id] = x
                self.watch(x)
        super().record(op, inputs, output, attrs)


# By token. A tape lives as long as the outer tape's record of its run, or as its replay.
_TAPES: weakref.WeakValueDictionary[int, _InnerTape] = weakref.WeakValueDictionary()
_tokens = itertools.count(1)


@dataclass(frozen=True)
class _OnArrays:
    """The function of a `Callback`. Its last result is the token, or 0 without a tape."""

    function: Callable[..., list[Tensor]]
    is_taped: bool = False
    is_gradient: bool = False  # its last input is a token, whose tape `function` gets first

    def __call__(self, *arrays: np.ndarray) -> tuple[tuple[np.ndarray, ...], _InnerTape | None]:
        function, earlier, tape, token, start = self.function, None, None, 0, next(ids)
        if self.is_gradient:
            earlier, arrays = _TAPES[int(arrays[-1])], arrays[:-1]
            function = functools.partial(function, earlier)
        inputs = [wrap(x, CPU.kinds[x.dtype]) for x in arrays]
        if self.is_taped:
            with _InnerTape(earlier, inputs, start) as tape:
                outputs = tape.outputs = function(*inputs)
            _TAPES[token := next(_tokens)] = tape
        else:
            outputs = function(*inputs)
        return (*[y._peek() for y in outputs], np.array(token, np.int64)), tape


def _as_op(
    name: str, function: _OnArrays, inputs: Sequence[Tensor], stateful: bool = True
) -> tuple[list[Tensor], Tensor, list[Outcome]]:
    """Runs the callback op. Returns its results, its token, and an outcome for each example."""
    if find(Speculation) is not None:  # only a call could tell the shapes, and none is due
        raise Abandoned
    outcomes: list[Outcome] = []
    op = CALLBACK if stateful else STATELESS_CALLBACK
    *results, token = op.run(tuple(inputs), (Callback(name, function, outcomes),))
    used = [x for each in outcomes for x in each.used]
    if any(map(is_varying, used)):
        note_beyond_ops(f"{name} uses a tensor that it was not given", "Pass that in `inp`.")
    for each in active():
        if isinstance(each, Substitution) and any(x._id in each.values for x in used):
            raise ValueError(f"{name} cannot see the values that replace variables. Pass them in.")
    return results, token, outcomes


def _differentiably(
    name: str,
    function: Callable[..., list[Tensor]],
    inputs: Sequence[Tensor],
    earlier_inputs: Sequence[Tensor] = (),
    earlier_token: Tensor | None = None,
) -> list[Tensor]:
    """Runs `function(*inputs)` as an op that has a gradient.

    If `function` is itself such a gradient, the last two arguments name the run that it is for.
    """
    is_taped = any(each.differentiates for each in active())
    given = [*inputs] if earlier_token is None else [*inputs, earlier_token]
    on_arrays = _OnArrays(function, is_taped, earlier_token is not None)
    results, token, outcomes = _as_op(name, on_arrays, given)
    if not is_taped or not any(map(holds_floats, results)):
        return results
    tapes = [each.memo for each in outcomes if isinstance(each.memo, _InnerTape)]
    for variable in [variable for tape in tapes for variable in tape.read.values()]:
        for interpreter in active():
            interpreter.variable_accessed(variable)
    own = [*earlier_inputs, *inputs]
    by_id = {key: x for tape in tapes for key, x in tape.captured.items()}
    captured = [by_id[key] for key in sorted(by_id)]  # in whatever order a run has used them

    def backward(g: list[Tensor | None], wanted: Sequence[bool]) -> list[Tensor | None]:
        _ = tapes  # this closure keeps them alive, for their tokens
        weights = {i: y for i, y in enumerate(g) if y is not None and holds_floats(y)}
        places = [i for i, x in enumerate(own + captured) if wanted[i] and holds_floats(x)]
        gradient = functools.partial(_inner_gradients, list(weights), places, captured)
        found = _differentiably(
            f"the gradient of {name}", gradient, [*weights.values()], own, token
        )
        return list(map(dict(zip(places, found, strict=True)).get, range(len(wanted))))

    return with_gradient(own + captured, results, Override(name, len(own + captured), backward))


def _inner_gradients(
    weighted: list[int],
    places: list[int],
    captured: list[Tensor],
    tape: _InnerTape,
    *weights: Tensor,
) -> list[Tensor]:
    """From the weights of some outputs, the gradients for those inputs and captured tensors."""
    sources = [(tape.inputs + captured)[place] for place in places]
    seeds = [(tape.outputs[i]._id, g) for i, g in zip(weighted, weights, strict=True)]
    found = walk_back(tape, tape.records, tape.kept[:], seeds, {x._id for x in sources})
    # Zeros and not None, since the next replay may take another way through the Python.
    return [
        identity(found[x._id]._as_tensor()) if x._id in found else zeros_for(x) for x in sources
    ]


def _call_on_tensors(function: _UserFunction, inputs: list[Tensor]) -> list[Tensor]:
    is_batched = any(each.batches for each in active())
    needs_op = any(isinstance(each, ProgramRecorder | CatchUp | InnerCall) for each in active())
    if find(Substitution) is not None:
        reason = f"it has {function.name}, where values replace variables"
        note_beyond_ops(reason, "Call it outside functional_call and the stateless methods.")
        needs_op = False
    if needs_op or is_batched:
        return _differentiably(function.name, function, inputs)
    return function(*inputs)


def _python_function(
    func: Callable[..., Structure] | None,
    inp: Iterable[TensorLike] | None,
    types: _Types | None,
    takes_arrays: bool,
    stateful: bool,
) -> Structure:
    if types is None:
        raise TypeError("Tout is missing. Give the dtype of the result, or a list of dtypes.")
    if (func is None) != (inp is None):
        raise TypeError("Give both func and inp, or neither to get a decorator.")
    is_listed = isinstance(types, list | tuple)
    declared: Structure = types if is_listed else [types]
    out = tuple([x.dtype if isinstance(x, TensorSpec) else dtypes.as_dtype(x) for x in declared])

    def decorator(func: Callable[..., Structure]) -> Callable[..., Structure]:
        if not callable(func):
            raise ValueError(f"func must be callable, not {func!r:.80}.")
        function = _UserFunction(func, out, takes_arrays)

        @functools.wraps(func, updated=())
        def call(*args: TensorLike) -> Structure:
            inputs = list(map(as_tensor, args))
            if takes_arrays:
                results = _as_op(function.name, _OnArrays(function), inputs, stateful)[0]
            else:
                results = _call_on_tensors(function, inputs)
            return results if is_listed else results[0]

        return call

    return decorator if func is None or inp is None else decorator(func)(*inp)


def numpy_function(
    func: Callable[..., Structure] | None = None,
    inp: Iterable[TensorLike] | None = None,
    Tout: _Types | None = None,
    stateful: bool = True,
    name: str | None = None,
) -> Structure:
    """`func(*inp)` on NumPy copies of the inputs, as an op that each replay calls once.

    `Tout` is the dtype of the result, or a list of dtypes for a list of results. There is no
    gradient: `define_op` can have one. Without `stateful`, `func` must depend on its inputs alone
    and have no effects, and a replay may call it more or less often. With `Tout` alone, this is a
    decorator.
    """
    return _python_function(func, inp, Tout, True, bool(stateful))


def py_function(
    func: Callable[..., Structure] | None = None,
    inp: Iterable[TensorLike] | None = None,
    Tout: _Types | None = None,
    name: str | None = None,
) -> Structure:
    """`func(*inp)`, run eagerly on tensors, as an op that each replay calls once.

    `Tout` is the dtype of the result, or a list of dtypes for a list of results. Gradients follow
    the ops in `func`, to the inputs and to the variables that it reads. With `Tout` alone, this is
    a decorator.
    """
    return _python_function(func, inp, Tout, False, True)
