"""`function`: decides, for each call, whether to replay it, record it, or just run it."""

from __future__ import annotations

import functools
import inspect
import operator
import os
import threading
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self, TypeAlias

from eagerflow import dtypes, errors, nest
from eagerflow.array.casting import identity
from eagerflow.autodiff.forward import ForwardAccumulator
from eagerflow.autodiff.recorder import TapeRecorder
from eagerflow.config import functions_run_eagerly
from eagerflow.core.callers import warn_user
from eagerflow.core.interpreters import active, threads
from eagerflow.core.no_value import twin
from eagerflow.core.program import Program
from eagerflow.core.shapes import TensorShape, TensorSpec
from eagerflow.core.sparse_form import SparseForm
from eagerflow.core.tensor import Tensor, wrap
from eagerflow.debugging.printing import Verbatim
from eagerflow.interrupts import entry_ref, with_lock
from eagerflow.namespaces import SEE_ALSO
from eagerflow.nest import Structure
from eagerflow.tracing import keys
from eagerflow.tracing.callbacks import Diverged
from eagerflow.tracing.calls import DifferentiatedRecording
from eagerflow.tracing.compiling import Account
from eagerflow.tracing.entries import Entry
from eagerflow.tracing.guards import GuardFailed
from eagerflow.tracing.keys import Unrecordable
from eagerflow.tracing.pullbacks import let_go_of_tensors
from eagerflow.tracing.recordings import Recording
from eagerflow.tracing.replay import EarlyError
from eagerflow.tracing.signatures import fitted
from eagerflow.tracing.tracer import Tracer, is_tracing
from eagerflow.tracing.values import as_results

_TENSORS = frozenset({Tensor})
_MOST_KEYS = 256
_EVICT_EVERY = 32  # calls with a new key, once the cache is full; the others run eagerly
_LEAST_OPS_UNDER_A_TAPE = 16  # with fewer, the eager call is faster than a replay
_PLAIN_RESULTS = (type(None), str, bytes, dtypes.DType, TensorShape, Tensor, SparseForm)
_Arguments: TypeAlias = tuple[tuple[Structure, ...], dict[str, Structure]]


class Function:
    """A Python function with its recordings: what `function` returns."""

    def __init__(
        self,
        python_function: Callable[..., Structure],
        input_signature: Sequence[Structure] | None,
        jit_compile: bool = False,
    ) -> None:
        functools.update_wrapper(self, python_function, updated=())
        self.python_function, self.input_signature = python_function, input_signature
        self._account = Account(jit_compile)
        self._warns = True  # once, the first time that it has to run eagerly
        self._entries: OrderedDict[keys.CallKey, Entry] = OrderedDict()
        self._bound: dict[int, Function] = {}
        self._log: deque[str] = deque(maxlen=12)
        self._lock = threading.RLock()  # so that two first calls do not both make the variables
        self._num_recordings = self._overflows = 0
        _LIVE[id(self)] = entry_ref(self, _LIVE, id(self))

    @property
    def __signature__(self) -> inspect.Signature:
        """Without it, `inspect.getfullargspec` takes anything with `__get__` for a built-in."""
        return inspect.signature(self.python_function)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method, it keeps separate recordings for each instance, which die with that."""
        if instance is None:
            return self
        try:
            reference = entry_ref(instance, self._bound, id(instance))
        except TypeError:
            return types.MethodType(self, instance)
        if (bound := self._bound.get(id(instance))) is None:
            method = self.python_function

            @functools.wraps(method)
            def on_the_instance(*args: Structure, **kwargs: Structure) -> Structure:
                return method(reference(), *args, **kwargs)

            on_the_instance.__signature__ = inspect.signature(types.MethodType(method, instance))  # type: ignore[attr-defined]
            bound = Function(on_the_instance, self.input_signature, self._account.compiles_at_once)
            bound = self._bound.setdefault(id(instance), bound)
        return _Method(bound, instance)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy starts without recordings, which hold the variables of the original."""
        return Function, (
            self.python_function,
            self.input_signature,
            self._account.compiles_at_once,
        )

    def __call__(self, *args: Structure, **kwargs: Structure) -> Structure:
        if functions_run_eagerly():
            return self.python_function(*args, **kwargs)
        if self.input_signature is not None:
            args, kwargs = fitted(self.input_signature, self.python_function, args, kwargs)
        thread = threads.state
        if kwargs or not _TENSORS.issuperset(map(type, args)):
            args, kwargs = keys.with_tensors((args, kwargs))
        is_differentiated = False
        for each in thread.stack.members:
            if not each.takes_programs or type(each) is Tracer:
                if not is_tracing():
                    self._note("ran eagerly: vmap, or a check, was following each of its ops")
                return self._eagerly(args, kwargs)
            is_differentiated |= each.differentiates
        tensors: list[Tensor] = []
        objects: list[object] = []
        try:
            key = (
                (tuple, None, *[keys.key_of(each, tensors, objects) for each in args]),
                keys.key_of(kwargs, tensors, objects) if kwargs else None,
                is_differentiated,
                thread.device,
                *map(operator.call, keys.contexts),
            )
        except Unrecordable as obstacle:
            self._note(f"ran eagerly: {obstacle}")
            self._warn(obstacle)
            return self._eagerly(args, kwargs)
        entry = self._entries.get(key) or with_lock(self._lock, self._new_entry, key, objects)
        if entry is not None and not entry.obstacle:
            for recording in entry.recordings:
                try:
                    result = recording(tensors)
                except Diverged as diverged:
                    self._note(f"finished eagerly: {diverged}")
                    entry.note_divergence(recording, str(diverged))
                    with diverged.catching_up():
                        return self._eagerly(args, kwargs)
                except GuardFailed:
                    continue
                except EarlyError:
                    return self._eagerly(args, kwargs)
                if recording.replays == 1:
                    entry.misses = 0
                return result
            if (hopeless := entry.note_miss()) is not None:
                self._give_up(entry, hopeless)
            elif entry.is_worth_recording():
                return with_lock(self._lock, self._record, entry, (args, kwargs), is_differentiated)
        return self._eagerly(args, kwargs)

    def _eagerly(self, args: tuple[Structure, ...], kwargs: dict[str, Structure]) -> Structure:
        """Runs the Python. A tensor that is passed twice gets two ids, as in a recording."""
        given = [x._id for x in nest.flatten((args, kwargs)) if type(x) is Tensor]
        if len(set(given)) < len(given):
            args, kwargs = keys.refilled((args, kwargs), identity)
        return self._in_python(args, kwargs)

    def _in_python(self, args: tuple[Structure, ...], kwargs: dict[str, Structure]) -> Structure:
        thread = threads.state
        outer = thread.is_in_function
        try:
            thread.is_in_function = True
            return as_results(self.python_function(*args, **kwargs))
        finally:
            thread.is_in_function = outer

    def get_concrete_function(self, *args: object, **kwargs: object) -> NoReturn:
        """Raises `UnimplementedError`: a recording is no graph. See `tf.export.to_onnx`."""
        raise errors.UnimplementedError(f"There are no concrete functions. Call it. {SEE_ALSO}")

    def _note(self, event: str) -> None:
        if event not in self._log:
            self._log.append(event)

    def _warn(self, obstacle: Unrecordable) -> None:
        if self._warns:
            self._warns = False
            warn_user(
                f"The function {self._name()} runs eagerly, because {obstacle}. {obstacle.fix}"
            )

    def _name(self) -> str:
        return getattr(self, "__name__", type(self.python_function).__name__)

    def _new_entry(self, key: keys.CallKey, objects: list[object]) -> Entry | None:
        """The entry for a new key. None if the cache is full, and the call is to run eagerly."""
        if len(self._entries) >= _MOST_KEYS:
            self._overflows += 1
            reason = f"it has had more than {_MOST_KEYS} kinds of arguments"
            self._note(f"ran eagerly: {reason}")
            self._warn(Unrecordable(reason, "Pass numbers as tensors, and pad to fewer shapes."))
            if self._overflows % _EVICT_EVERY:
                return None
            self._entries.popitem(last=False)
        last = next(reversed(self._entries), None)
        self._account.is_steady &= last is None
        entry = Entry("the first call" if last is None else keys.difference(last, key))
        for each in objects:  # their ids must not be reused while the entry exists
            has_references = hasattr(type(each), "__weakref__") or inspect.isfunction(each)
            entry.owners.append(entry_ref(each, self._entries, key) if has_references else each)
        return self._entries.setdefault(key, entry)

    def _give_up(self, entry: Entry, obstacle: Unrecordable) -> None:
        entry.give_up(str(obstacle))
        self._warn(obstacle)

    def _record(self, entry: Entry, arguments: _Arguments, is_differentiated: bool) -> Structure:
        """Runs the call eagerly under a tracer, and keeps the program if it can be replayed."""
        tracer = Tracer(is_differentiated)
        tapes = [(x, len(x.records)) for x in active() if isinstance(x, TapeRecorder)]
        self._num_recordings += 1
        self._note(f"recorded: {entry.reason}")
        arguments = keys.refilled(arguments, identity if is_differentiated else _renamed)
        for each in keys.tensors_in(arguments):
            tracer.take_argument(each)
        with tracer:
            result = self._in_python(*arguments)
        for leaf in nest.flatten(result):
            if not isinstance(leaf, _PLAIN_RESULTS):
                reason = f"it returns a {type(leaf).__name__}, which may hold tensors"
                tracer.beyond_ops(reason, "Return tensors, in a tuple, a named tuple or a dict.")
        program = tracer.program(keys.tensors_in(result))
        if any(isinstance(each, ForwardAccumulator) for each in active()):
            tracer.made.clear()  # no twins here: a tangent dies with its tensor's object
        if entry.discards(tracer) or not self._keep(entry, tracer, program, result):
            return result
        # A replay invalidates each tensor that the function's Python kept, as it would be stale.
        # So the tapes and the caller get twins: other objects with the same ids and values.
        for tape, start in tapes:
            let_go_of_tensors(tape, start)
        result = keys.refilled(result, twin) if tracer.made else result
        kept = self._account.kept_by_python
        kept[:] = [each for each in kept + tracer.made if each() is not None]
        return result

    def _keep(self, entry: Entry, tracer: Tracer, program: Program, result: Structure) -> bool:
        """Adds a recording to the entry, or gives up on it. Returns whether it added one."""
        if tracer.obstacle:
            self._give_up(entry, tracer.obstacle)
            return False
        is_short = len(program.instructions) < _LEAST_OPS_UNDER_A_TAPE
        try:
            if not tracer.is_differentiated:
                entry.recordings += (Recording(tracer, program, result, self._account),)
            elif is_short and not any(each.bodies for each in program.instructions):
                entry.give_up("for so few ops, that is faster")
            else:
                recording = DifferentiatedRecording(
                    tracer,
                    program,
                    result,
                    self._account,
                    functools.partial(_derived, self._account.compiles_at_once),
                )
                entry.recordings += (recording,)
        except Unrecordable as obstacle:
            self._give_up(entry, obstacle)
        return not entry.obstacle

    def experimental_get_tracing_count(self) -> int:
        """How many calls were recorded."""
        return self._num_recordings

    def explain(self) -> str:
        """Says why calls were recorded or ran eagerly, and shows each program that is replayed."""
        lines = [f"function {self._name()}"]
        lines += [f"  {event}" for event in self._log] or ["  It has not been called."]
        for (args, kwargs, is_differentiated, *_), entry in list(self._entries.items()):
            named = f" and {keys.described(kwargs)}" if kwargs else ""
            context = ", under a tape or an accumulator" if is_differentiated else ""
            lines.append(f"For {keys.described(args)}{named}{context}:")
            if not entry.recordings:
                lines.append(f"  It runs eagerly: {entry.obstacle or entry.reason}.")
            for runner in [runner for each in entry.recordings for runner in each.runners]:
                lines += [f"  {line}" for line in str(runner).splitlines()]
        return Verbatim("\n".join(lines))


def _renamed(tensor: Tensor) -> Tensor:
    """A new tensor for an argument, since another argument or a closure might be the same."""
    return wrap(tensor._array, tensor._kind)


def _derived(jit_compile: bool, python_function: Callable[..., Structure]) -> Function:
    """A `Function` for the derivatives of another. The user did not write it, so it never warns."""
    derived = Function(python_function, None, jit_compile)
    derived._warns = False
    return derived


_LIVE: dict[int, weakref.ref[Function]] = {}


def _renew_locks() -> None:
    """After a fork, the thread that held a lock is gone, so each function gets a new one."""
    for each in filter(None, [reference() for reference in _LIVE.copy().values()]):
        each._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)


class _Method(functools.partial[Structure]):
    """Keeps an instance alive while its `Function` is called."""

    def __new__(cls, bound: Function, instance: object) -> Self:
        method = super().__new__(cls, bound)
        vars(method)["__self__"] = instance
        return method

    def __getattr__(self, name: str) -> object:
        return getattr(self.func, name)


def function(
    func: Callable[..., Structure] | None = None,
    input_signature: Sequence[Structure] | None = None,
    autograph: bool = True,
    jit_compile: bool | None = None,
    reduce_retracing: bool = False,
    experimental_implements: object = None,
    experimental_autograph_options: object = None,
    experimental_attributes: object = None,
    experimental_relax_shapes: bool | None = None,
    experimental_compile: bool | None = None,
    experimental_follow_type_hints: bool | None = None,
) -> Any:
    """Decorates a function, so that calls like an earlier one replay its ops as compiled code.

    Calls are alike if their structure, shapes, dtypes, devices, Python values and variables are.
    Whatever else the function reads in Python is frozen, and plain Python side effects are not
    replayed. A call that a replay could get wrong runs eagerly; `explain()` says why.

    `input_signature` has a `TensorSpec` for each argument, which is converted and checked. With
    `jit_compile`, a recording is compiled at its first replay, and not when that has become worth
    the time. The other options do not affect results, and change nothing here.
    """
    if input_signature is not None and not (
        isinstance(input_signature, list | tuple)
        and all(isinstance(spec, TensorSpec) for spec in nest.flatten(input_signature))
    ):
        raise TypeError(f"input_signature must list TensorSpecs, not {input_signature!r:.80}.")
    compiles = bool(jit_compile or experimental_compile)
    if func is None:
        return functools.partial(function, input_signature=input_signature, jit_compile=compiles)
    if not callable(func):
        raise TypeError(f"function needs something to call, not {func!r:.80}.")
    return Function(func, input_signature, compiles)
