"""`function`: decides, for each call, whether to replay it, record it, or just run it."""

from __future__ import annotations

import functools
import inspect
import operator
import os
import threading
import types
import warnings
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from eagerflow import dtypes, errors, nest
from eagerflow.array.casting import identity
from eagerflow.config import functions_run_eagerly
from eagerflow.core.conversion import as_tensor
from eagerflow.core.indexed_slices import IndexedSlices
from eagerflow.core.interpreters import threads
from eagerflow.core.placement import Placement
from eagerflow.core.shapes import TensorShape, TensorSpec
from eagerflow.core.tensor import Tensor
from eagerflow.debugging.printing import Verbatim
from eagerflow.interrupts import entry_ref, with_lock
from eagerflow.namespaces import SEE_ALSO
from eagerflow.nest import Structure
from eagerflow.tracing import keys
from eagerflow.tracing.recordings import Recording
from eagerflow.tracing.replay import EarlyError
from eagerflow.tracing.signatures import fitted
from eagerflow.tracing.tracer import Tracer, is_tracing
from eagerflow.variables.variable import Variable

_TENSORS = frozenset({Tensor})
_MOST_KEYS = 64
_MOST_BRANCHES = 4  # recordings for one key, which differ in their guards
_FREE_ATTEMPTS = 4  # recordings in a row that were never replayed; after those, ever fewer are made
_MOST_CALLS_MAKING_VARIABLES = 3  # TensorFlow refuses a second call that makes variables
_EVICT_EVERY = 32  # calls with a new key, once the cache is full; the others run eagerly
_PLAIN_RESULTS = (type(None), str, bytes, dtypes.DType, TensorShape, Tensor, IndexedSlices)


def _as_results(result: Structure) -> Structure:
    """As in TensorFlow, numbers, arrays and variables come back as tensors."""
    if type(result) is Tensor or result is None:
        return result
    kinds = int | float | complex | np.ndarray | np.number | np.bool_ | Variable
    return nest.map_structure(lambda y: as_tensor(y) if isinstance(y, kinds) else y, result)


class _Entry:
    """All that is known of the calls with one key."""

    def __init__(self, reason: str) -> None:
        self.recordings: tuple[Recording, ...] = ()
        self.reason = reason  # for the next recording
        self.obstacle = ""  # why they all run eagerly
        self.misses = 0  # calls since the last replay
        self.calls_making_variables = 0  # in a row


class Function:
    """What `function` returns."""

    def __init__(
        self, python_function: Callable[..., Structure], input_signature: Sequence[Structure] | None
    ) -> None:
        functools.update_wrapper(self, python_function, updated=())
        self.python_function, self.input_signature = python_function, input_signature
        self._entries: OrderedDict[keys.CallKey, _Entry] = OrderedDict()
        self._bound: dict[int, Function] = {}
        self._log: deque[str] = deque(maxlen=12)
        self._lock = threading.RLock()  # so that two first calls do not both make the variables
        self._num_recordings = self._overflows = 0
        _LIVE[id(self)] = entry_ref(self, _LIVE, id(self))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method, it has recordings for each instance, which go when that does."""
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
            bound = Function(on_the_instance, self.input_signature)
            bound = self._bound.setdefault(id(instance), bound)
        return _Method(bound, instance)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy starts without recordings, which hold the variables of the original."""
        return Function, (self.python_function, self.input_signature)

    def __call__(self, *args: Structure, **kwargs: Structure) -> Structure:
        if functions_run_eagerly():
            return self.python_function(*args, **kwargs)
        if self.input_signature is not None:
            args, kwargs = fitted(self.input_signature, self.python_function, args, kwargs)
        thread = threads.state
        if kwargs or not _TENSORS.issuperset(map(type, args)):
            args, kwargs = keys.with_tensors((args, kwargs))
        interpreters = thread.stack.members
        if interpreters and not all(isinstance(each, Placement) for each in interpreters):
            if not is_tracing():
                self._note("ran eagerly: a tape, or another check, was following its ops")
            return self._eagerly(args, kwargs)
        tensors: list[Tensor] = []
        try:
            parts = [keys.key_of(each, tensors) for each in args]
            key = (
                (tuple, None, *parts),
                keys.key_of(kwargs, tensors) if kwargs else None,
                thread.device,
                *map(operator.call, keys.contexts),
            )
        except keys.Unrecordable as reason:
            self._note(f"ran eagerly: {reason}")
            return self._eagerly(args, kwargs)
        entry = self._entries.get(key) or with_lock(self._lock, self._new_entry, key)
        if entry is not None and not entry.obstacle:
            for recording in entry.recordings:
                if reason_to_drop := recording.staleness():
                    entry.recordings, entry.reason = (), reason_to_drop
                    break
                try:
                    arrays = recording.replay([tensor._array for tensor in tensors])
                except EarlyError:
                    return self._eagerly(args, kwargs)
                if arrays is not None:
                    entry.misses = 0
                    return recording.wrapped(arrays)
            if self._is_worth_recording(entry):
                return with_lock(self._lock, self._record, entry, args, kwargs)
        return self._eagerly(args, kwargs)

    def _eagerly(self, args: tuple[Structure, ...], kwargs: dict[str, Structure]) -> Structure:
        """As in a recording, a tensor that is passed twice is two, to a tape inside."""
        given = [x._id for x in nest.flatten((args, kwargs)) if type(x) is Tensor]
        if len(set(given)) < len(given):
            args, kwargs = keys.refilled((args, kwargs), identity)
        return _as_results(self.python_function(*args, **kwargs))

    def get_concrete_function(self, *args: object, **kwargs: object) -> NoReturn:
        """Left out: a recording is no graph, and cannot be exported."""
        raise errors.UnimplementedError(f"There are no concrete functions. Call it. {SEE_ALSO}")

    def _note(self, event: str) -> None:
        if event not in self._log:
            self._log.append(event)

    def _new_entry(self, key: keys.CallKey) -> _Entry | None:
        if len(self._entries) >= _MOST_KEYS:
            self._overflows += 1
            self._note(f"ran eagerly: it has had more than {_MOST_KEYS} kinds of arguments")
            if self._overflows % _EVICT_EVERY:
                return None
            self._entries.popitem(last=False)
        last = next(reversed(self._entries), None)
        reason = "the first call" if last is None else keys.difference(last, key)
        return self._entries.setdefault(key, _Entry(reason))

    def _is_worth_recording(self, entry: _Entry) -> bool:
        entry.misses += 1
        if entry.recordings:
            guards = entry.recordings[0].guards
            others = " or a later one" if len(guards) > 1 else ""
            entry.reason = f"a guard failed: {guards[0]}{others}"
            if len(entry.recordings) >= _MOST_BRANCHES:
                entry.obstacle, entry.recordings = f"{guards[0]} keeps changing", ()
                return False
        is_power_of_two = entry.misses.bit_count() == 1
        return entry.misses <= _FREE_ATTEMPTS or is_power_of_two

    def _record(
        self, entry: _Entry, args: tuple[Structure, ...], kwargs: dict[str, Structure]
    ) -> Structure:
        tracer = Tracer()
        args, kwargs = keys.refilled((args, kwargs), tracer.argument)
        self._num_recordings += 1
        self._note(f"recorded: {entry.reason}")
        with tracer:
            result = _as_results(self.python_function(*args, **kwargs))
        for leaf in nest.flatten(result):
            if not isinstance(leaf, _PLAIN_RESULTS):
                tracer.beyond_ops(f"it returns a {type(leaf).__name__}, which may hold tensors")
        program = tracer.program(keys.tensors_in(result))
        entry.calls_making_variables = (
            entry.calls_making_variables + 1 if tracer.made_variable else 0
        )
        if entry.calls_making_variables == _MOST_CALLS_MAKING_VARIABLES and not tracer.obstacle:
            warnings.warn(
                f"This function makes a variable ({tracer.made_variable!r}) in every call, so each "
                "starts afresh. Make layers, optimizers and variables once, outside it.",
                stacklevel=4,
            )
        # A first call may do things that no later one does. What a third call does, all will do.
        if tracer.reason_to_discard and not (
            tracer.obstacle and entry.calls_making_variables >= _MOST_CALLS_MAKING_VARIABLES
        ):
            entry.reason = f"the last recording was discarded, because {tracer.reason_to_discard}"
        elif tracer.obstacle:
            entry.obstacle, entry.recordings = tracer.obstacle, ()
        else:
            entry.recordings += (Recording(tracer, program, result),)
        return result

    def experimental_get_tracing_count(self) -> int:
        """How many calls were recorded."""
        return self._num_recordings

    def explain(self) -> str:
        """Why it recorded or ran eagerly, and the program that it replays for each kind of call."""
        lines = [f"function {getattr(self, '__name__', type(self.python_function).__name__)}"]
        lines += [f"  {event}" for event in self._log] or ["  It has not been called."]
        for (args, kwargs, *_), entry in list(self._entries.items()):
            named = f" and {keys.described(kwargs)}" if kwargs else ""
            lines.append(f"For {keys.described(args)}{named}:")
            if not entry.recordings:
                lines.append(f"  It runs eagerly: {entry.obstacle or entry.reason}.")
            for recording in entry.recordings:
                before, after = recording.program, recording.replay.program
                counts = f"{len(before.instructions)} ops became {len(after.instructions)} steps"
                lines.append(f"  {counts}, replayed {recording.replays} times:")
                lines += [f"    {line}" for line in str(after).splitlines()]
        return Verbatim("\n".join(lines))


_LIVE: dict[int, weakref.ref[Function]] = {}


def _renew_locks() -> None:
    """A forked child lacks the thread that was recording."""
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
    """Decorates a function, so that calls like an earlier one replay its ops as fused kernels.

    Calls are alike if their structure, shapes, dtypes, devices, Python values and variables are.
    Whatever else the function reads in Python is frozen, and plain Python side effects are not
    replayed. A call that a replay could get wrong runs eagerly; `explain()` says why.

    `input_signature` has a `TensorSpec` for each argument, which is converted and checked. The
    other options do not affect results, and change nothing here.
    """
    if input_signature is not None and not (
        isinstance(input_signature, list | tuple)
        and all(isinstance(spec, TensorSpec) for spec in nest.flatten(input_signature))
    ):
        raise TypeError(f"input_signature must list TensorSpecs, not {input_signature!r:.80}.")
    if func is None:
        return functools.partial(function, input_signature=input_signature)
    if not callable(func):
        raise TypeError(f"function needs something to call, not {func!r:.80}.")
    return Function(func, input_signature)
