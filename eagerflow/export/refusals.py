"""Why a function cannot be exported, and where in the user's code."""

from __future__ import annotations

from typing import NamedTuple

from eagerflow.core.callers import _PACKAGE, Line, _is_in_library, user_line


class Origin(NamedTuple):
    """The op that a part of the graph stands for, and the line that ran it."""

    op_name: str = "a result"
    line: Line | None = None


class Refusal(BaseException):
    """Ends an export. Like Ctrl-C, it passes any `except Exception` in the user's function."""

    def __init__(self, reason: str, fix: str, *lines: Line | None) -> None:
        known = lines if any(lines) else (user_line(),)
        places = dict.fromkeys(f"  {line.quoted()}" for line in known if line is not None)
        super().__init__("\n".join([f"{reason}.", *places, fix]))


class Unsupported(Exception):
    """ONNX cannot do what an op does. That ends an export only if a result needs the op."""


def value_refusal(line: Line | None) -> Refusal:
    """For a line at which the value of a tensor went to Python."""
    return Refusal(
        "Python depends on the value of a tensor, which other inputs would change",
        "Use tf.where, or tf.cond and tf.while_loop with shapes that stay the same.",
        line,
    )


def line_of_error(error: BaseException | None) -> Line | None:
    """The innermost line of the user's code that an error passed through."""
    line, step = None, None if error is None else error.__traceback__
    while step is not None:
        code = step.tb_frame.f_code
        if not (code.co_filename.startswith(_PACKAGE) or _is_in_library(code.co_filename)):
            line = Line(code.co_filename, step.tb_lineno, code, step.tb_lasti)
        step = step.tb_next
    return line
