"""`check_gradients`: finds a function's inputs, checks each order in turn, and names the cause."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypedDict, Unpack

import numpy as np

from eagerflow import dtypes, nest
from eagerflow.autodiff.custom import VariableWatcher
from eagerflow.autodiff.links import value_dtype
from eagerflow.core.conversion import as_tensor
from eagerflow.core.indexed_slices import IndexedSlices
from eagerflow.core.resource import resource_of
from eagerflow.core.tensor import Tensor, ids
from eagerflow.nest import Structure
from eagerflow.random import streams
from eagerflow.test.culprits import Inquiry, Suspect
from eagerflow.test.double_precision import wide_value
from eagerflow.test.probes import VERDICTS, Finding, Prober, gravest
from eagerflow.test.problems import Problem, floats_in
from eagerflow.test.report import Report
from eagerflow.variables.sandbox import Sandbox
from eagerflow.variables.variable import Variable

_NEGLIGIBLE = 1e-15
_MODES = ("reverse", "forward")
_HEADLINES = {
    "wrong": "a derivative of order {} disagrees with finite differences.",
    "kink": "there is no derivative of order {} at this point. Check at another.",
    "discontinuous": "there is no derivative of order {} at this point. Check at another.",
    "inconclusive": "finite differences cannot confirm the derivative of order {}.",
}


def _leaf_names(value: Structure, name: str) -> list[str]:
    if not nest.is_nested(value):
        return [name]
    keys = sorted(value) if isinstance(value, Mapping) else range(len(nest._children(value)))
    pairs = zip(keys, nest._children(value), strict=True)
    return [each for key, child in pairs for each in _leaf_names(child, f"{name}[{key!r}]")]


def _as_argument(value: Structure, real: dtypes.DType | None) -> Structure:
    """A list of plain numbers is one tensor. Python's floats take the other arguments' dtype."""
    leaves = nest.flatten(value)
    is_numbers = all(isinstance(leaf, int | float | complex) for leaf in leaves)
    if isinstance(value, list) and is_numbers and not all(isinstance(x, int) for x in leaves):
        return as_tensor(value, None if any(isinstance(x, complex) for x in leaves) else real)
    if nest.is_nested(value):
        return nest._rebuild(value, [_as_argument(each, real) for each in nest._children(value)])
    if isinstance(value, np.ndarray | np.inexact | complex | IndexedSlices):
        return as_tensor(value)
    return as_tensor(value, real) if isinstance(value, float) else value


def _problem(f: Callable[..., Structure], args: Sequence[Structure], holds: bool) -> Problem:
    given_dtypes = [dtypes.as_dtype(x.dtype) for x in nest.flatten(args) if hasattr(x, "dtype")]
    real = next((each for each in given_dtypes if each.is_floating), None)
    arguments = tuple([_as_argument(each, real) for each in args])
    leaves, leaf_names = nest.flatten(arguments), _leaf_names(arguments, "args")
    places = [
        i for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.dtype in dtypes.INEXACT
    ]
    # The first run may create variables. Those that the second still reads are inputs.
    for _ in range(2):
        start, watcher = next(ids), VariableWatcher()
        with Sandbox().running(), watcher:
            floats_in(f(*arguments))
        if all(key < start for key in watcher.variables):
            break
    given = {x._handle._id: x for x in leaves if isinstance(x, Variable)}
    variables = {**given, **{key: v for key, v in watcher.variables.items() if key < start}}
    handles = [v._handle for v in variables.values() if value_dtype(v._handle) in dtypes.INEXACT]

    def function(links: list[Tensor]) -> list[Tensor]:
        moved = dict(zip(places, links, strict=False))
        others = [moved.get(place, leaf) for place, leaf in enumerate(leaves)]
        return floats_in(f(*nest.pack_sequence_as(arguments, others)))

    links = [leaves[place] for place in places] + handles
    if not links:
        raise ValueError("There is nothing to check: no float argument, and no trainable variable.")
    names = [leaf_names[place] for place in places] + [
        repr(resource_of(each).name) for each in handles
    ]
    problem = Problem(function, links, list(map(wide_value, links)), names, holds)
    if not problem.results:
        raise ValueError("There is nothing to check: the function returns no tensor of floats.")
    return problem


class _Check:
    def __init__(self, modes: Sequence[str], rtol: float, seed: int) -> None:
        self._modes, self._rtol, self._rng = modes, rtol, np.random.default_rng(seed)
        self._notes: dict[str, None] = {}

    def report(self, first: Problem, order: int) -> Report:
        if not np.array_equal(first.value, first.moved(0, np.zeros(())), equal_nan=True):
            headline = "two calls gave different results. Draw random numbers with tf.random."
            return Report(Finding("inconclusive"), headline, None, [])
        problems = [first]
        for current in range(1, order + 1):
            probers = [Prober(each, self._modes, self._rtol, self._rng) for each in problems]
            outcomes = [self._outcome(prober, current) for prober in probers]
            finding = gravest([finding for finding, _ in outcomes])
            if finding.verdict != "correct":
                suspect = next(suspect for each, suspect in outcomes if each is finding)
                headline = _HEADLINES[finding.verdict].format(current)
                return Report(finding, headline, suspect, list(self._notes))
            if current < order:
                problems = [p.problem.derivative(m, self._rng) for p in probers for m in p.modes]
        count = sum(each.size for each in first.point)
        headline = f"{count} values in {len(first.point)} inputs, to order {order}."
        return Report(Finding("correct"), headline, None, list(self._notes))

    def _outcome(self, prober: Prober, order: int) -> tuple[Finding, Suspect | None]:
        findings = [Finding("correct", is_vague=True)]
        for finding in prober.findings():
            findings.append(finding)
            if finding.verdict == "wrong":
                break
        finding = gravest(findings)
        doubts = [each for each in findings if each.is_vague and abs(each.computed) > _NEGLIGIBLE]
        if finding in doubts:  # nothing at all was confirmed
            finding = finding._replace(verdict="inconclusive")
        for mode, reason in prober.unavailable.items():
            self._notes[f"Not checked in {mode} mode at order {order}: {reason}"] = None
        if finding.verdict != "wrong" and (not prober.modes or "reverse" in prober.unavailable):
            return Finding("inconclusive"), None
        if finding.verdict == "correct" and not (doubts or prober.problem.stops_gradients):
            return finding, None
        inquiry = Inquiry(prober, self._rtol, self._rng)
        for cut in inquiry.cuts() if prober.problem.holds else ():
            if cut.node and cut.node.op.stops_gradient:
                note = f"The result of stop_gradient{cut.node.place} was held constant."
                self._notes[note] = None
        if finding.verdict == "correct" and not doubts:
            return finding, None
        return _blamed(finding, inquiry)


def _blamed(finding: Finding, inquiry: Inquiry) -> tuple[Finding, Suspect | None]:
    """The final finding and its culprit. Each op is checked, as a kink can hide a wrong one."""
    irregular: list[tuple[Finding, Suspect]] = []
    for suspect in inquiry.suspects():
        assert isinstance(suspect.evidence, Finding)
        if suspect.evidence.verdict != "wrong":
            irregular.append((suspect.evidence, suspect))
        elif finding.verdict == "wrong" or suspect.matters:
            return finding if finding.verdict == "wrong" else Finding("wrong"), suspect
    if finding.verdict == "wrong" and (other := next(inquiry.without_a_faulty_op(), None)):
        return finding, other
    if finding.verdict == "wrong":  # but every op is right, and so is the chain rule
        if not irregular:
            return finding._replace(verdict="inconclusive"), None
        return irregular[-1][0]._replace(what=""), irregular[-1][1]
    alike = [suspect for each, suspect in irregular if each.verdict == finding.verdict]
    return finding, alike[-1] if alike else None


def check_gradients(
    f: Callable[..., Structure],
    args: Sequence[Structure] = (),
    order: int = 1,
    modes: Sequence[str] = _MODES,
    *,
    rtol: float = 1e-6,
    seed: int = 0,
    hold_stop_gradients: bool = True,
) -> Report:
    """Compares the derivatives of `f(*args)` with finite differences, in float64.

    It checks those for each float in `args`, which may be nested, and for each trainable variable
    that `f` reads. No variable changes, and each call of `f` draws the same random numbers.

    Args:
        order: Check derivatives of derivatives too, in each combination of the modes.
        modes: "reverse", "forward", or both.
        rtol: The relative error to allow, beyond that of the finite differences.
        seed: For the random directions along which large inputs move.
        hold_stop_gradients: Take the result of `stop_gradient` as the constant that it claims to
            be. If False, a `stop_gradient` that changes the gradient is "wrong".
    """
    if not isinstance(args, list | tuple):
        raise TypeError("args must be a tuple of the function's arguments: write (x,) for one.")
    modes = [modes] if isinstance(modes, str) else list(dict.fromkeys(modes))
    if not modes or not set(modes) <= set(_MODES):
        raise ValueError(f"modes must hold 'reverse', 'forward' or both, not {modes}.")
    if not isinstance(order, int) or order < 1 or not rtol >= 0:
        raise ValueError(f"order must be an integer from 1 and rtol not negative: {order}, {rtol}.")
    with np.errstate(all="ignore"), streams.put_back():
        return _Check(modes, rtol, seed).report(_problem(f, args, hold_stop_gradients), order)


class _Options(TypedDict, total=False):
    rtol: float
    seed: int
    hold_stop_gradients: bool


def assert_gradients(
    f: Callable[..., Structure],
    args: Sequence[Structure] = (),
    order: int = 1,
    modes: Sequence[str] = _MODES,
    *,
    allow: Collection[str] = (),
    **options: Unpack[_Options],
) -> Report:
    """`check_gradients`, which raises its report as an `AssertionError` unless it is "correct".

    `allow` lists other verdicts that pass, such as "kink".
    """
    __tracebackhide__ = True  # pytest shows the caller's line
    allowed = {"correct", *([allow] if isinstance(allow, str) else allow)}
    if not allowed <= set(VERDICTS):
        raise ValueError(f"allow must list some of {VERDICTS}, not {allow!r}.")
    report = check_gradients(f, args, order, modes, **options)
    if report.verdict not in allowed:
        raise AssertionError(str(report))
    return report
