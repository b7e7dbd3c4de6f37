"""What each thread knows while it runs ops: who listens, and where new tensors go."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from eagerflow.core.devices import Device
    from eagerflow.core.op import Op
    from eagerflow.core.tensor import Tensor

# Takes an op's place: `mode(op, inputs, attrs)` returns its output. It is off while it runs.
Mode = Callable[["Op", tuple["Tensor", ...], tuple[Any, ...]], Any]


class Recorder:
    """Hears of everything that its thread does with tensors, such as a gradient tape."""

    __slots__ = ()

    def record(
        self, op: Op, inputs: tuple[Tensor, ...], output: Any, attrs: tuple[Any, ...]
    ) -> None:
        """`op` has run. `output` is a tensor, a tuple of them, or None."""

    def variable_accessed(self, variable: Any) -> None:
        """A trainable variable is about to be read."""

    def escaped(self, tensor: Tensor) -> None:
        """The value of `tensor` went to Python, where no op can follow it."""


class ThreadState:
    """One thread's recorders, mode and device."""

    __slots__ = ("device", "mode", "quietly", "recorders")

    def __init__(self) -> None:
        self.recorders: tuple[Recorder, ...] = ()
        self.mode: Mode | None = None
        self.device: Device | None = None
        # NumPy keeps its error settings in a context variable. Kernels run in a context of their
        # own, which costs a thirtieth of `np.errstate` and leaves the user's settings alone.
        context = contextvars.Context()
        context.run(np.seterr, all="ignore")
        self.quietly: Callable[..., Any] = context.run

    def push(self, recorder: Recorder) -> None:
        """Makes `recorder` hear this thread's ops."""
        self.recorders += (recorder,)

    def remove(self, recorder: Recorder) -> None:
        """Undoes `push`, in any order."""
        self.recorders = tuple([other for other in self.recorders if other is not recorder])


class _Threads(threading.local):
    def __init__(self) -> None:
        self.state = ThreadState()


threads = _Threads()
