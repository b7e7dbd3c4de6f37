"""A tape outside `vmap` sees whole batches, and one inside sees examples. Neither sees both.

Asked about the other kind of tensor, it would find no gradient. These checks raise instead.
"""

from __future__ import annotations

from collections.abc import Iterable

from eagerflow.core.examples import BatchedValueError, is_batched
from eagerflow.core.interpreters import Interpreter, active
from eagerflow.core.tensor import Tensor


def batcher_below(recorder: Interpreter) -> Interpreter | None:
    """The batcher of the innermost `vmap` that this active tape began inside, if any."""
    members = active()
    below = members[: members.index(recorder)]
    return next((each for each in reversed(below) if each.batches and each.is_barrier), None)


def require_inside(interpreter: Interpreter, values: Iterable[object], title: str) -> None:
    """Refuses the examples of a `vmap` that began while the interpreter was active."""
    members = active()
    above = members[members.index(interpreter) + 1 :] if interpreter in members else ()
    for x in values if above else ():
        if isinstance(x, Tensor) and is_batched(x) and x._array.owner in above:
            raise BatchedValueError(
                f"This {title} began outside vmap or vectorized_map, so it follows whole batches, "
                f"and no {x._describe()} of one example. Use it after that call, or begin another "
                f"{title} inside."
            )


def require_unfinished(batcher: Interpreter) -> None:
    """Refuses a tape that recorded inside this batcher's `vmap`, once that call has returned."""
    if batcher not in active():
        raise BatchedValueError(
            "This tape recorded inside vmap or vectorized_map, so it followed single examples, and "
            "not the results of that call. Ask it inside, or put the tape around the call."
        )
