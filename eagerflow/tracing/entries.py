"""`Entry`: the recordings for one kind of call, and the policy for making and dropping them."""

from __future__ import annotations

from collections.abc import Sequence

from eagerflow.core.callers import warn_user
from eagerflow.tracing.keys import Unrecordable
from eagerflow.tracing.recordings import Recording
from eagerflow.tracing.tracer import Tracer

_MOST_BRANCHES = 8  # recordings for one key, which differ in their guards
_MOST_CALLS_MAKING_VARIABLES = 3  # TensorFlow refuses a second call that makes variables
_FIX_FOR_GUARDS = (
    "Use tf.cond, tf.where or tf.while_loop with fixed shapes, or tf.print; or return the value, "
    "and look at it outside the function."
)


class Entry:
    """All that a `function` knows of its calls with one key."""

    def __init__(self, reason: str) -> None:
        self.recordings: tuple[Recording, ...] = ()
        self.reason = reason  # why the next recording is needed
        self.obstacle = ""  # if it is set, why all these calls run eagerly
        self.misses = 0  # calls that no recording fitted, since a new one was last replayed
        self.calls_making_variables = 0  # in a row
        self.owners: list[object] = []  # the objects that the key names by id, or weak references

    def give_up(self, obstacle: str) -> None:
        """From now on, these calls run eagerly."""
        self.obstacle, self.recordings = obstacle, ()

    def note_divergence(self, recording: Recording, reason: str) -> None:
        """Drops a recording if more of its replays have stopped at a callback than finished."""
        recording.divergences += 1
        if recording.divergences > recording.replays:
            self.recordings = tuple([each for each in self.recordings if each is not recording])
            self.reason = reason

    def note_miss(self) -> Unrecordable | None:
        """No recording fitted a call. Drops useless ones, and returns any reason to give up."""
        self.misses += 1
        recordings = sorted(self.recordings, key=lambda each: -each.replays)
        if reason := next(filter(None, [each.staleness() for each in recordings]), ""):
            self.recordings, self.reason = (), reason
        elif recordings and recordings[0].guards:
            guard, *others = recordings[0].guards
            self.reason = f"a guard failed: {guard}{' or a later one' if others else ''}"
            if len(recordings) >= _MOST_BRANCHES:
                if self.misses > sum([each.replays for each in recordings]):
                    return Unrecordable(f"{_changing(recordings)} keeps changing", _FIX_FOR_GUARDS)
                recordings = [each for each in recordings if each.replays]
            self.recordings = tuple(recordings)
        return None

    def is_worth_recording(self) -> bool:
        """Whether to record the call that missed. After many misses, only at each power of two."""
        is_due = self.misses <= _MOST_BRANCHES or self.misses.bit_count() == 1
        return is_due and len(self.recordings) < _MOST_BRANCHES

    def discards(self, tracer: Tracer) -> bool:
        """Whether to drop what the tracer recorded, and try again at the next call."""
        self.calls_making_variables = self.calls_making_variables + 1 if tracer.made_variable else 0
        if self.calls_making_variables == _MOST_CALLS_MAKING_VARIABLES and not tracer.obstacle:
            warn_user(
                f"This function makes a variable ({tracer.made_variable!r}) in every call, so each "
                "starts afresh. Make layers, optimizers and variables once, outside it."
            )
        # A first call may meet an obstacle that no later one does. If a third does, all will.
        is_final = tracer.obstacle and self.calls_making_variables >= _MOST_CALLS_MAKING_VARIABLES
        if not tracer.reason_to_discard or is_final:
            return False
        self.reason = f"the last recording was discarded, because {tracer.reason_to_discard}"
        return True


def _changing(recordings: Sequence[Recording]) -> str:
    """The description of the first guard on which the recordings differ."""
    for guards in zip(*[each.expectations for each in recordings], strict=False):
        if len(set(guards)) > 1:
            return guards[0][1]
    return recordings[0].guards[0]
