"""Wraps an optimizer's formula in its options, so that a whole step is still one pass."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from eagerflow.kernels.complex_scalars import ComplexScalar
from eagerflow.kernels.formulas import New, X
from eagerflow.kernels.rule import Rule, parameters_of

# The names of the options' own slots and scalars. They cannot clash with a rule's identifiers.
ACCUMULATOR, AVERAGE = "accumulated gradient", "moving average"
CALLS, PERIOD, LOSS_SCALE, NORM, PROCEED = "@calls", "@period", "@loss_scale", "@norm", "@proceed"


class RuleOptions(NamedTuple):
    """All that decides an optimizer's kernel. The options' values are passed at run time."""

    formula: Callable[..., X]
    flags: tuple[Hashable, ...]
    unscale: bool = False  # divide the gradient by `loss_scale`
    accumulate: bool = False
    clip_norm: bool = False
    clip_global_norm: bool = False
    clip_value: bool = False
    decay: bool = False
    average: bool = False
    overwrite: bool = False  # now and then, replace the variable with its average
    guarded: bool = False  # change nothing unless `proceed`
    lazy: bool = False
    is_complex: bool = False  # the variable holds complex numbers


_SCALARS = {
    "unscale": (LOSS_SCALE,),
    "clip_norm": (NORM, "clipnorm"),
    "clip_global_norm": (NORM, "global_clipnorm"),
    "clip_value": ("clipvalue",),
    "decay": ("weight_decay", "learning_rate"),
    "average": ("ema_momentum",),
    "overwrite": ("ema_overwrite_frequency",),
    "guarded": (PROCEED,),
}


class Fused(NamedTuple):
    """A rule with its options, and the names of the slots and scalars that it takes."""

    rule: Rule
    slots: tuple[str, ...]
    scalars: tuple[str, ...]
    skips_absent_rows: bool


def _either(condition: X, new: New, old: New) -> New:
    return tuple([np.where(condition, a, b) for a, b in zip(new, old, strict=True)])


def _clipped(grad: X, limit: X) -> X:
    """No larger than `limit` in magnitude. A complex number keeps its phase."""
    if isinstance(grad, ComplexScalar):
        return np.where(abs(grad) > limit, limit * np.sign(grad), grad)
    return np.clip(grad, -limit, limit)


def _with_options(
    formula: Callable[..., X], options: RuleOptions, states: New, grad: X, given: dict[str, X]
) -> New:
    """One step, in Keras's order. `CALLS` counts earlier steps; one in `PERIOD` is an update."""
    names = parameters_of(options.formula)
    own_count = len(names.states)
    own = states[:own_count]
    var, *slots = own
    period = given[PERIOD]
    updates = np.floor(given[CALLS] / period)
    if options.unscale:
        grad = grad * (1 / given[LOSS_SCALE])
    if options.accumulate:
        total = states[own_count] + grad
        grad = total * (1 / period)
    if options.clip_norm or options.clip_global_norm:
        norm, limit = given[NORM], given["clipnorm" if options.clip_norm else "global_clipnorm"]
        grad = grad * (np.where(norm <= limit, 1, limit / norm) + (norm - norm))  # inf gives NaN
    if options.clip_value:
        grad = _clipped(grad, given["clipvalue"])
    if options.decay:
        var = var - var * (given["weight_decay"] * given["learning_rate"])

    scalars = {**given, "step": updates + 1}
    new = formula(var, *slots, grad, *[scalars[name] for name in names.scalars])
    new = tuple(new) if isinstance(new, tuple | list) else (new,)

    if options.accumulate:
        is_due = (given[CALLS] + 1) % period == 0
        new = _either(is_due, (*new, 0), (*own, total))
    if options.average:
        momentum = np.where(updates == 0, 0, given["ema_momentum"])
        average = momentum * states[-1] + (1 - momentum) * new[0]
        if options.overwrite:
            is_time = (updates + 1) % given["ema_overwrite_frequency"] == 0
            new = (np.where(is_time, average, new[0]), *new[1:])
        new = (*new, average)
    return _either(given[PROCEED], new, states) if options.guarded else new


@lru_cache(maxsize=1024)
def fuse(options: RuleOptions) -> Fused:
    """The optimizer's formula and its options, as one rule."""
    names = parameters_of(options.formula)
    chosen = partial(options.formula, **dict(zip(names.flags, options.flags, strict=True)))
    bare = Rule(chosen, len(names.states), len(names.scalars))
    slots = names.states[1:]
    if options.accumulate:
        slots += (ACCUMULATOR,)
    if options.average:
        slots += (AVERAGE,)
    optional = [name for each in _SCALARS if getattr(options, each) for name in _SCALARS[each]]
    own = [name for name in names.scalars if name != "step"]
    scalars = tuple(dict.fromkeys([CALLS, PERIOD, *own, *optional]))
    count = 1 + len(slots)

    def step(*args: X) -> New:
        given = dict(zip(scalars, args[count + 1 :], strict=True))
        return _with_options(chosen, options, args[:count], args[count], given)

    changes_every_row = options.decay or options.accumulate or options.average
    skips = bare.rests_without_gradient() and not changes_every_row
    return Fused(Rule(step, count, len(scalars), options.is_complex), slots, scalars, skips)
