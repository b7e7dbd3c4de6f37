"""What each thread knows while it runs ops: who listens, and where new tensors go."""

from __future__ import annotations

import contextvars
import operator
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from eagerflow.core.devices import Device
    from eagerflow.core.op import Op
    from eagerflow.core.tensor import Tensor

# Takes an op's place: `mode(op, inputs, attrs)` returns its output. It is off while it runs.
Mode = Callable[["Op", tuple["Tensor", ...], tuple[Any, ...]], Any]


_RUNS_OPS = operator.attrgetter("runs_ops")


# NumPy keeps its error settings in a context variable. Kernels run in a context of their own, which
# costs a thirtieth of `np.errstate` and leaves the user's settings alone.
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")


def quietly(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a function without NumPy's warnings."""
    return _QUIET.copy().run(function, *args, **kwargs)


class Recorder:
    """Hears of everything that its thread does with tensors, such as a gradient tape."""

    __slots__ = ()
    runs_ops = False  # such a recorder comes last: the others must hear of an op before its sequel
    observes = False  # such a recorder hears even of the ops that are hidden from tapes
    traces = False  # such a recorder means to replay them

    def record(
        self, op: Op, inputs: tuple[Tensor, ...], output: Any, attrs: tuple[Any, ...]
    ) -> None:
        """`op` has run. `output` is a tensor, a tuple of them, or None."""

    def variable_accessed(self, variable: Any) -> None:
        """A trainable variable is about to be read."""

    def escaped(self, tensor: Tensor) -> None:
        """The value of `tensor` went to Python, where no op can follow it."""

    def imported(self, tensor: Tensor) -> None:
        """`tensor` was made from NumPy data. Only a recorder that `observes` hears of it."""

    def beyond_ops(self, reason: str, is_lasting: bool = True) -> None:
        """Something happened that ops do not show. Unless `is_lasting`, it may not happen again."""

    def differentiates(self, first_id: int) -> None:
        """A backward pass starts, for a tape that began just before the tensor with this id."""


def note_beyond_ops(reason: str, is_lasting: bool = True) -> None:
    """Tells this thread's recorders: see `Recorder.beyond_ops`."""
    for recorder in threads.state.recorders:
        recorder.beyond_ops(reason, is_lasting)


def unrecorded(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function whose ops no tape hears of."""
    thread = threads.state
    outer = thread.recorders
    thread.recorders = tuple([recorder for recorder in outer if recorder.observes])
    try:
        return function(*args)
    finally:
        thread.recorders = outer


class _FunctionSettings:
    run_eagerly = False
    # Whether a replay must have the bits of an eager call, since other ranks may be making that.
    rounds_exactly = False
    # What running layers pass on to those that they call, on which a recording depends too.
    context: Callable[[], Any] = type(None)


function_settings = _FunctionSettings()


class ThreadState:
    """One thread's recorders, mode and device."""

    __slots__ = (
        "backward_pass",
        "converting",
        "device",
        "mode",
        "name_scope",
        "quietly",
        "recorders",
    )

    def __init__(self) -> None:
        self.recorders: tuple[Recorder, ...] = ()
        self.mode: Mode | None = None
        self.device: Device | None = None
        # Takes the place of the conversion of NumPy's floats: see `eagerflow.autodiff.sandbox`.
        self.converting: Callable[[np.ndarray, Any], Tensor] | None = None
        self.name_scope = ""
        # For recorders: the records being differentiated, and the values of those still to come.
        self.backward_pass: tuple[Sequence[Any], Sequence[Any]] = (), ()
        self.renew_context()

    def renew_context(self) -> None:
        """`self.quietly` is `quietly` without the copy, so it cannot be called inside itself."""
        self.quietly: Callable[..., Any] = _QUIET.copy().run

    def push(self, recorder: Recorder) -> None:
        """Makes `recorder` hear this thread's ops."""
        listed = (*self.recorders, recorder)
        self.recorders = tuple(sorted(listed, key=_RUNS_OPS)) if self.recorders else listed

    def remove(self, recorder: Recorder) -> None:
        """Undoes `push`, in any order."""
        self.recorders = tuple([other for other in self.recorders if other is not recorder])


class _Threads(threading.local):
    def __init__(self) -> None:
        self.state = ThreadState()


threads = _Threads()


def executing_eagerly() -> bool:
    """Always true."""
    return True
