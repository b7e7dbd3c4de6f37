"""Slopes by finite differences, with error bars, and with kinks and jumps told apart.

Five values along a line give a slope, and two leftovers that a parabola would not have. As the step
shrinks, the leftovers of a smooth function vanish until rounding shows; those of a kink shrink as
the step does; and those of a jump stay.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# Powers of two, relative to the input, so that each step is exact.
STEPS = [2.0**-power for power in range(5, 42, 6)]
USUAL_STEP = STEPS[2]
_EPSILON = np.finfo(np.float64).eps
_ROUNDING = 2.0**-17  # relative: a few dozen units of float32


class Smoothness:
    """What a function is like at the point.

    This is not an enum, because NumPy would probe one for attributes, and swallow a Ctrl-C there.
    """

    SMOOTH = 0
    UNKNOWN = 1
    KINK = 2
    JUMP = 3


class Estimate(NamedTuple):
    """A slope and its error bar for each output.

    `left` and `right` are the one-sided slopes; or at a jump, the values on the two sides.
    """

    slope: np.ndarray
    error: np.ndarray
    left: np.ndarray
    right: np.ndarray
    smoothness: np.ndarray


class Level:
    """The differences for one step. `along(t)` is the value at a distance `t`."""

    def __init__(
        self, along: Callable[[float], np.ndarray], value: np.ndarray, step: float
    ) -> None:
        a, b, c, d = (along(part * step) - value for part in (-1, -0.5, 0.5, 1))
        self.before, self.after = a, d
        self.slope = (8 * (c - b) - (d - a)) / (6 * step)
        self.left, self.right = (a - 4 * b) / step, (4 * c - d) / step
        self.leftover = abs(d - a - 2 * (c - b)) + abs(d + a - 4 * (c + b))
        self.change = np.maximum(np.maximum(abs(a), abs(b)), np.maximum(abs(c), abs(d)))
        self.rounding = 4 * _EPSILON * (abs(value) + self.change)
        self.error = (self.leftover + self.rounding) / step


def estimate(levels: list[Level], value: np.ndarray, may_round: bool) -> Estimate:
    """Combines the levels, one for each of `STEPS`, into the best estimate for each output."""
    steps, columns = np.array(STEPS)[:, None], np.arange(len(value))
    slope, left, right, leftover, change, rounding, own_error = (
        np.array([getattr(level, name) for level in levels])
        for name in ("slope", "left", "right", "leftover", "change", "rounding", "error")
    )
    # One level's leftovers can be small by chance. Noise would show in those of its neighbours.
    leftover = np.nan_to_num(leftover, nan=np.inf, posinf=np.inf)
    noise = np.maximum.accumulate(leftover[::-1])[::-1]
    noise[1:] = noise[:-1].copy()
    # What a function rounds away is flat, and so looks smooth, to steps that are small enough.
    least = np.where(change > 0, change, np.inf).min(0)
    is_quantum = least < (_ROUNDING if may_round else 2**12 * _EPSILON) * abs(value) + 64 * _EPSILON
    noise = np.maximum(noise, np.where(is_quantum & (change[-1] == 0), least, 0))
    noise = np.maximum(noise, np.where(change == 0, 4 * _EPSILON, 0))
    if may_round:
        is_rounding = leftover[1:] < _ROUNDING * (abs(value) + abs(slope[1]))
        noise = np.maximum(noise, np.where(is_rounding, leftover[1:], 0).max(0))
    apart = np.nan_to_num(abs(np.diff(slope, axis=0)), nan=np.inf, posinf=np.inf)
    apart = np.minimum(np.vstack([apart[:1], apart]), np.vstack([apart, apart[-1:]]))
    error = np.nan_to_num(np.maximum((noise + rounding) / steps, apart), nan=np.inf, posinf=np.inf)
    for k in reversed(range(len(STEPS) - 1)):  # a long step may jump over whole periods
        contradiction = np.nan_to_num(abs(slope[k] - slope[k + 1 :]) - 10 * error[k + 1 :])
        error[k] = np.maximum(error[k], contradiction.max(0))
    best = error.argmin(0)
    result = Estimate(
        slope[best, columns],
        error[best, columns],
        left[best, columns],
        right[best, columns],
        np.where(np.isfinite(error[best, columns]), Smoothness.SMOOTH, Smoothness.UNKNOWN),
    )

    gap = right - left
    is_steady = (abs(np.diff(gap, axis=0)) < 0.01 * abs(gap[1:])) & (
        abs(gap[1:]) > 100 * rounding[1:] / steps[1:]
    )
    for k in range(len(STEPS) - 1):
        # A kink nearby is none here: a smaller step gets past it.
        is_passed = (own_error[k + 2 :] < 0.05 * abs(gap[k + 1])).any(0)
        found = is_steady[k] & ~is_passed & (result.smoothness != Smoothness.KINK)
        result.smoothness[found] = Smoothness.KINK
        result.left[found], result.right[found] = left[k + 1, found], right[k + 1, found]

    stays = (abs(change[-1] - change[-2]) < 0.01 * change[-1]) & (
        change[-1] > 1e4 * np.maximum(rounding[-1], _EPSILON)
    )
    result.smoothness[stays] = Smoothness.JUMP
    result.left[stays] = (value + levels[-1].before)[stays]
    result.right[stays] = (value + levels[-1].after)[stays]
    return result
