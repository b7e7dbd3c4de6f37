"""`Report`: what `check_gradients` found, as attributes and in words."""

from __future__ import annotations

from eagerflow.test.culprits import Culprit, Suspect
from eagerflow.test.probes import Finding


def _sentence(finding: Finding) -> str:
    what, sides = finding.what, finding.sides
    if not what:
        return "Its gradient is not proportional to the upstream gradient: multiply by that."
    gives = f"{finding.mode} mode gives {finding.computed:.7g}"
    if finding.verdict == "discontinuous" and sides:
        return f"The value of {what} jumps from {sides[0]:.7g} to {sides[1]:.7g}."
    if sides:
        slopes = f"{sides[0]:.7g} from the left and {sides[1]:.7g} from the right"
        return f"The slope of {what} is {slopes}" + (f"; {gives}." if finding.mode else ".")
    if not finding.mode:
        return f"The slope of {what} is unknown: a value is not finite there, or just beside it."
    found = f"finite differences give {finding.expected:.7g} +- {finding.error:.1g}"
    return f"The slope of {what}: {gives}, {found}."


class Report:
    """Print it. It is true if the verdict is "correct".

    Attributes:
        verdict: "correct", "wrong", "kink", "discontinuous" or "inconclusive".
        culprit: The op or custom-gradient function behind the verdict, with its `name`, and the
            `file` and `line` of its use. None if there is none, or none was found.
        slopes: At a kink, the slopes from the left and from the right. Otherwise None.
    """

    __slots__ = ("_lines", "culprit", "slopes", "verdict")

    def __init__(
        self, finding: Finding, headline: str, suspect: Suspect | None, notes: list[str]
    ) -> None:
        self.verdict = finding.verdict
        self.culprit: Culprit | None = suspect.culprit if suspect else None
        is_kink = finding.verdict == "kink" and finding.sides is not None
        self.slopes = tuple(map(float, finding.sides or ())) if is_kink else None
        self._lines = [f"{self.verdict}: {headline}"]
        if finding.what and self.verdict != "correct":
            self._lines.append(_sentence(finding))
        if suspect is not None:
            self._lines.append(
                f"{'Culprit' if self.verdict == 'wrong' else 'It is in'}: {suspect.name}"
            )
            self._lines += [f"  {suspect.line.quoted()}"] if suspect.line else []
            evidence = suspect.evidence
            self._lines.append(
                f"  {evidence if isinstance(evidence, str) else _sentence(evidence)}"
            )
        self._lines += notes

    def __bool__(self) -> bool:
        return self.verdict == "correct"

    def __repr__(self) -> str:
        return "\n  ".join(self._lines)
