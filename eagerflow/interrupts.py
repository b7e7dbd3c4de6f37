"""What keeps Ctrl-C from leaving anything half done.

Python raises `KeyboardInterrupt` after any call, at the end of a loop's turn, and on entering any
function, even an `__exit__`. In a weak reference's callback it prints the exception and drops it.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import signal
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, MutableMapping
from types import FrameType, ModuleType, TracebackType
from typing import ClassVar, Generic, ParamSpec, TypeVar, TypeVarTuple

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_Target = TypeVar("_Target")
_Key = TypeVar("_Key", bound=Hashable)
_Arguments = TypeVarTuple("_Arguments")

_RLock = type(threading.RLock())
acquire, release = _RLock.acquire, _RLock.release


_MOST_SECONDS_IN_A_LOOP = 1.0


class _Holder:
    """Takes the place of the handler of Ctrl-C, and passes the signal on later."""

    waiting: ClassVar[dict[_Holder, tuple[float, FrameType | None]]] = {}  # when and where it came

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self._handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.waiting.setdefault(self, (time.monotonic(), frame))

    def pass_on(self) -> None:
        if self in self.waiting:
            self._handler(signal.SIGINT, self.waiting.pop(self)[1])


def let_overdue_interrupt_in() -> None:
    """Passes on a Ctrl-C that has waited too long. For replayed loops, which may never end."""
    if _Holder.waiting and threading.current_thread() is threading.main_thread():
        for holder, (arrival, _) in list(_Holder.waiting.items()):
            if time.monotonic() - arrival > _MOST_SECONDS_IN_A_LOOP:
                holder.pass_on()


def uninterrupted(
    function: Callable[_Parameters, _Result], *args: _Parameters.args, **kwargs: _Parameters.kwargs
) -> _Result:
    """Calls a function. Ctrl-C takes effect when it has returned. This costs some microseconds."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        return function(*args, **kwargs)
    holder = _Holder(handler)
    try:
        signal.signal(signal.SIGINT, holder)
        return function(*args, **kwargs)
    finally:
        signal.signal(signal.SIGINT, handler)
        holder.pass_on()


@functools.cache
def imported(name: str) -> ModuleType:
    """Imports a module with Ctrl-C held back: an interrupted import may never load again."""
    return uninterrupted(importlib.import_module, name)


def with_lock(
    lock: threading.RLock, function: Callable[[*_Arguments], _Result], *args: *_Arguments
) -> _Result:
    """Calls a function under a lock. From Python 3.14 on, Ctrl-C can make `with` keep a lock."""
    # Python checks for Ctrl-C after a call, but not between the start of a loop's turn and `try`.
    for _ in map(acquire, (lock,)):
        try:
            return function(*args)
        finally:
            lock.release()
    raise AssertionError


def entry_ref(
    target: _Target, table: MutableMapping[_Key, _Result], key: _Key
) -> weakref.ref[_Target]:
    """A weak reference that removes `table[key]` when its target dies, and runs no Python then."""
    remove: Callable[..., object] = functools.partial(table.pop, key)
    return weakref.ref(target, remove)


class Block:
    """A context manager that is closed even if Ctrl-C strikes in `__enter__` or `__exit__`.

    A `with` statement fetches `__exit__` before it enters, and drops it when it is over, however
    that happens. If the block is still open then, a weak reference to what was fetched closes it.
    """

    _watch: weakref.ref[Callable[..., bool | None]] | None = None

    def _is_open(self) -> bool:
        raise NotImplementedError

    def _close(self, error: BaseException | None) -> bool | None:
        """Does the work of `__exit__`. If it is interrupted, it is called again."""
        raise NotImplementedError

    def _exit(
        self,
        kind: type[BaseException] | None = None,
        error: BaseException | None = None,
        traceback: TracebackType | None = None,
    ) -> bool | None:
        is_handled = self._close(error)
        self._watch = None
        return is_handled

    def _abandoned(self, watch: object) -> None:
        self._watch = None
        if self._is_open():
            self._close(KeyboardInterrupt())

    class _WatchedExit:
        def __get__(self, block: Block | None, owner: type[Block]) -> Callable[..., None]:
            if block is None:
                return owner._exit  # type: ignore[return-value]
            fetched = functools.partial(owner._exit, block)
            if not block._is_open():
                block._watch = weakref.ref(fetched, block._abandoned)
            return fetched  # type: ignore[return-value]

    __exit__ = _WatchedExit()


class GeneratorBlock(Block, Generic[_Result]):
    """The `Block` that a function decorated with `block` returns."""

    def __init__(self, manager: contextlib._GeneratorContextManager[_Result]) -> None:
        self._manager = manager

    def __enter__(self) -> _Result:
        return self._manager.__enter__()

    def __call__(self, function: Callable[_Parameters, _Target]) -> Callable[_Parameters, _Target]:
        """As a decorator, it runs each call in such a block."""
        return self._manager(function)

    def _is_open(self) -> bool:
        return self._manager.gen.gi_suspended  # type: ignore[attr-defined]

    def _close(self, error: BaseException | None) -> bool | None:
        if error is None:
            return self._manager.__exit__(None, None, None)
        return self._manager.__exit__(type(error), error, error.__traceback__)


def block(
    generator: Callable[_Parameters, Iterator[_Result]],
) -> Callable[_Parameters, GeneratorBlock[_Result]]:
    """`contextlib.contextmanager`, for a `Block`."""
    manager = contextlib.contextmanager(generator)

    @functools.wraps(generator)
    def make(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> GeneratorBlock[_Result]:
        return GeneratorBlock(manager(*args, **kwargs))

    return make
