"""What a running layer passes on: `training`, and the dtype in which weights are read."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import TypeAlias

from eagerflow import dtypes
from eagerflow.core.tensor import Operand
from eagerflow.nest import Structure
from eagerflow.tracing import keys
from eagerflow.variables.mixed_precision import MixedPrecisionVariable

Training: TypeAlias = "bool | Operand | None"  # None leaves it to the caller


class _Context:
    """What a thread's innermost running layer passes on to those that it calls."""

    __slots__ = ("dtype", "number", "training")

    def __init__(self) -> None:
        self.number = 0  # the time at which the outermost call began, or 0 outside any
        self.training: Training = None
        self.dtype: dtypes.DType | None = None


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.current = _Context()


contexts = _Contexts()


def _passed_on() -> str:
    """The context as a key: a `function` keeps a recording for each `training` and dtype."""
    context = contexts.current
    return f"training={bool(context.training)} in {context.dtype and context.dtype.name}"


keys.contexts.append(_passed_on)


class Weight(MixedPrecisionVariable):
    """Reads in the compute dtype of the layer that is running, and otherwise as its master copy."""

    @property
    def _read_dtype(self) -> dtypes.DType:
        running = contexts.current.dtype
        return running if running is not None and running.is_floating else self.dtype

    @_read_dtype.setter
    def _read_dtype(self, dtype: dtypes.DType) -> None:
        """Ignores the dtype that the base class sets."""

    def __reduce__(self) -> tuple[object, ...]:
        return Weight, (self._master, self.dtype)


@functools.lru_cache(maxsize=1024)
def _training_position(call: Callable[..., object]) -> int | None:
    """The position of `call`'s parameter `training`: None if absent, and huge if keyword-only."""
    parameters = list(inspect.signature(call).parameters.values())[1:]
    for position, each in enumerate(parameters):
        if each.name == "training":
            return position if each.kind is each.POSITIONAL_OR_KEYWORD else sys.maxsize
    return None


def pass_on_training(
    call: Callable[..., object],
    outer: Training,
    args: tuple[Structure, ...],
    kwargs: dict[str, Structure],
) -> Training:
    """The `training` of this call. It is left among the arguments if `call` takes it."""
    position = _training_position(call)
    if position is not None and position < len(args):
        return args[position]
    given = kwargs.pop("training", None)
    training = outer if given is None else given
    if position is not None and training is not None:
        kwargs["training"] = training
    return training
