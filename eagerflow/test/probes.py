"""Compares each mode's derivatives with finite differences, along one direction after another."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from eagerflow.errors import InvalidArgumentError
from eagerflow.test.differences import STEPS, USUAL_STEP, Estimate, Level, Smoothness, estimate
from eagerflow.test.problems import Problem, element_name, joined, random_weights, reals

VERDICTS = ["wrong", "discontinuous", "kink", "inconclusive", "correct"]  # the gravest first
_FAULTS = ("wrong", "discontinuous", "kink")
_ONE_BY_ONE = 16  # inputs with more reals get random directions
_MARGIN = 10  # error bars
_CANCELLATION = 1e-12  # what a derivative's own rounding may leave, relative to the largest slope
_LOOSEST = 1e-3  # a wider error bar, relative to the slope, confirms nothing
_NOTHING = 1e-8  # a narrower one, relative to the value, confirms that the slope is slight


class Finding(NamedTuple):
    """The outcome for one direction. `output` is a position in the value, or None for a mix."""

    verdict: str
    mode: str = ""
    output: int | None = None
    computed: float = 0.0
    expected: float = 0.0
    error: float = 0.0
    sides: tuple[float, float] | None = None
    is_vague: bool = False  # correct, but only in that both slopes are near the rounding error
    what: str = ""


def gravest(findings: Sequence[Finding]) -> Finding:
    """The worst of the findings, which decides the verdict."""
    return min(
        findings,
        key=lambda each: (
            VERDICTS.index(each.verdict),
            each.is_vague,
            -abs(each.computed) if each.is_vague else 0,
        ),
    )


def _power_of_two(sizes: np.ndarray) -> np.ndarray:
    return np.ldexp(0.5, np.frexp(sizes)[1])


class Prober:
    """Checks one problem. `weights` mix its outputs for reverse mode."""

    def __init__(
        self,
        problem: Problem,
        modes: Sequence[str],
        rtol: float,
        rng: np.random.Generator,
        weights: np.ndarray | None = None,
    ) -> None:
        self.problem, self.modes, self._rtol, self._rng = problem, list(modes), rtol, rng
        self.weights = random_weights(len(problem.value), rng) if weights is None else weights
        self.unavailable: dict[str, str] = {}
        self._gradients: dict[bytes, list[np.ndarray]] = {}
        self._sizes = [reals(each).size for each in problem.results]

    def findings(self, narrows: bool = True) -> Iterator[Finding]:
        """A finding for each input. The first fault is narrowed down to one element."""
        for position, array in enumerate(self.problem.point if len(self.problem.value) else ()):
            x = reals(array)
            if 0 < x.size <= _ONE_BY_ONE:
                yield gravest([self._at_element(position, index) for index in range(x.size)])
            elif x.size:
                finding, direction = self._at_random(position, x)
                if narrows and finding.verdict in _FAULTS:
                    finding, narrows = self._narrowed(position, direction, finding), False
                yield finding

    def is_linear(self) -> bool:
        """Whether the gradient scales with the upstream gradient, as every true one does."""
        once, scaled = (joined(self.problem.pulled_back(k * self.weights)) for k in (1, -2))
        return np.allclose(-2 * once, scaled, 1e-5, 1e-9 * abs(once).max(initial=0), equal_nan=True)

    def _at_element(self, position: int, index: int) -> Finding:
        x = reals(self.problem.point[position])
        size = float(_power_of_two(abs(x[index]))) if x[index] else 1.0
        direction = np.zeros_like(x)
        findings: list[Finding] = []
        for scale in dict.fromkeys([size, 1.0]):  # a step in proportion to a tiny input may be lost
            direction[index] = scale
            finding = self._along(position, direction)
            findings.append(self._named(finding, position, index, scale))
            if finding.verdict != "inconclusive" and not finding.is_vague:
                break
        is_settled = findings[-1].verdict in ("wrong", "correct")
        return findings[-1] if is_settled or findings[0].verdict == "inconclusive" else findings[0]

    def _at_random(self, position: int, x: np.ndarray) -> tuple[Finding, np.ndarray]:
        sizes = np.where(np.isfinite(x), abs(x), 0)
        typical = float(_power_of_two(sizes.mean())) if sizes.any() else 1.0
        scales = [np.where(sizes > 0, _power_of_two(sizes), typical), typical, 1.0]
        tried: list[tuple[Finding, np.ndarray]] = []
        for scale in scales:
            is_settled = any(each.verdict == "correct" and not each.is_vague for each, _ in tried)
            if len(tried) == 2 and (is_settled or typical == 1):
                break
            direction = random_weights(x.size, self._rng) * scale
            finding = self._named(self._along(position, direction), position, None, 1.0)
            if finding.verdict in _FAULTS and (len(tried) < 2 or finding.verdict == "wrong"):
                return finding, direction
            tried.append((finding, direction))
        return next((each for each in tried if each[0].verdict == "correct"), tried[0])

    def _named(self, finding: Finding, position: int, index: int | None, scale: float) -> Finding:
        """The finding with its input and output named, and its numbers scaled to a step of 1."""
        problem = self.problem
        moved = f"{problem.names[position]} along a random direction"
        if index is not None:
            moved = element_name(problem.names[position], problem.point[position], index)
        output = finding.output if len(problem.value) > 1 else 0
        result = "a mix of the outputs" if output is None else problem.output_name(output)
        sides = finding.sides
        if sides is not None and finding.verdict == "kink":
            sides = sides[0] / scale, sides[1] / scale
        numbers = {
            name: getattr(finding, name) / scale for name in ("computed", "expected", "error")
        }
        return finding._replace(what=f"{result} for {moved}", sides=sides, **numbers)

    def _narrowed(self, position: int, direction: np.ndarray, finding: Finding) -> Finding:
        """Halves the direction until one element is left, with one step size only."""

        def evidence(start: int, stop: int) -> float:
            part = np.zeros_like(direction)
            part[start:stop] = direction[start:stop]
            step = USUAL_STEP if finding.verdict == "wrong" else STEPS[4]
            level = self._level(position, part, step)
            chosen = slice(None) if finding.output is None else finding.output
            if finding.verdict != "wrong":
                return float(np.sum(level.leftover[chosen]))
            if finding.mode == "forward":
                found = (self.problem.pushed_forward(position, part) - level.slope)[chosen]
            else:
                weights = np.where(np.isfinite(level.slope), self.weights, 0)
                expected = weights @ np.nan_to_num(level.slope)
                found = self._reverse(position, part, weights) - expected
            return float(np.nan_to_num(abs(found), nan=np.inf))

        start, stop = 0, len(direction)
        whole = evidence(start, stop)
        while stop - start > 1:
            middle = (start + stop) // 2
            if (half := evidence(start, middle)) >= whole / 4:
                stop, whole = middle, half
            else:
                start = middle
        single = self._at_element(position, start)
        return single if single.verdict == finding.verdict else finding

    def _level(self, position: int, direction: np.ndarray, step: float) -> Level:
        def along(distance: float) -> np.ndarray:
            try:
                return self.problem.moved(position, distance * direction)
            except InvalidArgumentError:  # the step left the function's domain
                return np.full_like(self.problem.value, np.nan)

        return Level(along, self.problem.value, step)

    def _reverse(self, position: int, direction: np.ndarray, weights: np.ndarray) -> float:
        if (key := weights.tobytes()) not in self._gradients:
            if len(self._gradients) > 2:
                del self._gradients[list(self._gradients)[-1]]
            self._gradients[key] = self.problem.pulled_back(weights)
        changed = direction != 0
        return float(self._gradients[key][position][changed] @ direction[changed])

    def _along(self, position: int, direction: np.ndarray) -> Finding:
        """Compares the derivatives along one direction: with one step, and with all if in doubt."""
        level = functools.cache(functools.partial(self._level, position, direction))
        tangent = functools.cache(lambda: self.problem.pushed_forward(position, direction))
        usual = level(USUAL_STEP)
        error = np.where(usual.change == 0, 0, usual.error)
        smooth = np.full(error.shape, Smoothness.SMOOTH)
        quick = Estimate(usual.slope, error, usual.left, usual.right, smooth)

        def compared(found: Estimate, is_quick: bool) -> list[Finding]:
            findings = []
            for mode in self.modes[:]:
                try:
                    if mode == "forward":
                        findings.append(self._elementwise(tangent(), found, is_quick))
                    else:
                        plain, *evened = [
                            self._mixed(position, direction, found, is_quick, weights)
                            for weights in self._mixes(found)
                        ]
                        # Evening out magnifies noise too, so only a clear fault counts.
                        findings += [plain, *[each for each in evened if each.verdict == "wrong"]]
                except LookupError as missing:
                    self.modes.remove(mode)
                    self.unavailable[mode] = str(missing)
            return findings or [Finding("inconclusive")]

        if (usual.change > 0).any() and gravest(compared(quick, True)).verdict == "correct":
            return Finding("correct")
        found = estimate(list(map(level, STEPS)), self.problem.value, self.problem.may_round)
        findings = compared(found, False)
        if (worst := found.smoothness.max()) != Smoothness.SMOOTH:
            at = int(found.smoothness.argmax())
            verdict = {Smoothness.JUMP: "discontinuous", Smoothness.KINK: "kink"}.get(
                worst, "inconclusive"
            )
            sides = None if worst == Smoothness.UNKNOWN else (found.left[at], found.right[at])
            findings.append(Finding(verdict, "", at, error=np.inf, sides=sides))
            if self.modes and sides and verdict == "kink":
                one = np.eye(1, len(found.smoothness), at)[0]
                is_reverse = self.modes[0] == "reverse"
                slope = self._reverse(position, direction, one) if is_reverse else tangent()[at]
                findings[-1] = findings[-1]._replace(mode=self.modes[0], computed=slope)
        wrong = gravest(findings)
        if wrong.verdict == "wrong" and wrong.output is None:
            return self._one_output(position, direction, found) or wrong
        return wrong

    def _judged(
        self, computed: np.ndarray, found: Estimate, scale: np.ndarray, is_quick: bool
    ) -> np.ndarray:
        """For each slope, its place in `VERDICTS`, plus a half if it is vague."""
        allowed = _MARGIN * found.error + self._rtol * abs(found.slope) + _CANCELLATION * scale
        agrees = abs(computed - found.slope) <= allowed
        wrong, inconclusive, correct = map(VERDICTS.index, ("wrong", "inconclusive", "correct"))
        if is_quick:  # any doubt calls for more steps
            is_sharp = found.error <= self._rtol * scale
            return np.where(agrees, np.where(is_sharp, correct, inconclusive), wrong)
        floor = _NOTHING * max(1, np.nan_to_num(abs(self.problem.value), posinf=0).max())
        is_slight = (found.error <= floor) | ((computed == 0) & (found.slope == 0))
        loose = np.where(is_slight, correct + 0.5, inconclusive)
        agreeing = np.where(found.error <= max(_LOOSEST, self._rtol) * scale, correct, loose)
        judged = np.where(agrees, agreeing, wrong)
        return np.where(found.smoothness == Smoothness.SMOOTH, judged, correct + 0.5)

    def _finding(
        self, mode: str, computed: np.ndarray, found: Estimate, ranks: np.ndarray
    ) -> Finding:
        miss = np.nan_to_num(abs(computed - found.slope), nan=np.inf)
        at = int(np.where(ranks == ranks.min(), miss, -1).argmax())
        numbers = float(computed[at]), float(found.slope[at]), float(found.error[at])
        return Finding(VERDICTS[int(ranks[at])], mode, at, *numbers, None, ranks[at] % 1 > 0)

    def _elementwise(self, tangent: np.ndarray, found: Estimate, is_quick: bool) -> Finding:
        sizes = np.where(found.smoothness == Smoothness.SMOOTH, np.nan_to_num(abs(found.slope)), 0)
        largest = [part.max(initial=0) for part in np.split(sizes, np.cumsum(self._sizes)[:-1])]
        ranks = self._judged(tangent, found, np.repeat(largest, self._sizes), is_quick)
        return self._finding("forward", tangent, found, ranks)

    def _mixes(self, found: Estimate) -> Iterator[np.ndarray]:
        """The outputs' weights; then evened ones, if steep outputs would drown the rest."""
        yield self.weights
        sizes = np.where(
            found.smoothness == Smoothness.SMOOTH, abs(found.slope) + found.error / _LOOSEST, 0
        )
        sizes = np.where(np.isfinite(sizes) & (found.slope != 0), sizes, 0)
        if (sizes[sizes > 0] < _LOOSEST * sizes.max()).any():
            shares = np.where(sizes > 0, np.maximum(sizes / sizes.max(), _CANCELLATION), 1)
            yield self.weights / _power_of_two(shares)

    def _mixed(
        self,
        position: int,
        direction: np.ndarray,
        found: Estimate,
        is_quick: bool,
        weights: np.ndarray,
    ) -> Finding:
        weights = np.where(found.smoothness == Smoothness.SMOOTH, weights, 0)
        used = weights != 0
        if not used.any():
            return Finding("correct", is_vague=True)
        terms = weights[used] * found.slope[used]
        error = np.hypot.reduce(weights[used] * found.error[used], initial=0)
        mix = Estimate(*np.array([[terms.sum()], [error], [0], [0], [Smoothness.SMOOTH]]))
        computed = np.array([self._reverse(position, direction, weights)])
        ranks = self._judged(computed, mix, np.hypot.reduce(terms, initial=0), is_quick)
        if used.sum() == 1:  # to be read as a slope, whatever the weight was
            computed, mix = computed / weights[used], Estimate(*[each[used] for each in found])
        return self._finding("reverse", computed, mix, ranks)._replace(output=None)

    def _one_output(self, position: int, direction: np.ndarray, found: Estimate) -> Finding | None:
        """One output whose reverse derivative is wrong by itself, if halving finds one."""
        if np.count_nonzero(direction) > 1:
            return None

        mix = list(self._mixes(found))[-1]

        def judged(start: int, stop: int) -> Finding:
            weights = np.zeros_like(mix)
            weights[start:stop] = mix[start:stop]
            return self._mixed(position, direction, found, False, weights)

        start, stop = 0, len(self.weights)
        while stop - start > 1:
            middle = (start + stop) // 2
            is_first = judged(start, middle).verdict == "wrong"
            start, stop = (start, middle) if is_first else (middle, stop)
        single = judged(start, stop)
        return single._replace(output=start) if single.verdict == "wrong" else None
