"""Stops at the first op that makes a NaN or an infinity, and says where it came from."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from eagerflow import dtypes
from eagerflow.autodiff.masks import UnderMask
from eagerflow.autodiff.records import BackwardPass, Node, differentiated_now
from eagerflow.core.callers import Line, is_infinity_expected, user_line, user_lines
from eagerflow.core.conversion import as_tensor
from eagerflow.core.examples import of_all_examples
from eagerflow.core.float_errors import quietly
from eagerflow.core.interpreters import Recorder, active, find, threads
from eagerflow.core.op import AnyOp, Attrs, Effect, Inputs, Op, Output, outputs_of
from eagerflow.core.resource import Resource, is_handle, resource_of
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.debugging import branches
from eagerflow.errors import InvalidArgumentError
from eagerflow.kernels import Array

_MOST_LINES = 100_000  # the lines of at least this many of the latest ops are remembered
_MOST_INPUTS, _MOST_CONDITIONS = 8, 64


def _is_finite(array: Array) -> bool:
    return array.dtype.kind in "biu" or bool(quietly(np.isfinite, array).all())


def _on_host(value: Tensor | Resource) -> np.ndarray:
    if isinstance(value, Resource):
        array = value.device.backend.to_host(value.read())
    else:
        array = value._peek()
    return array.astype(np.float32) if array.dtype.kind == "V" else array  # V is bfloat16


def _counting_faults(value: Tensor | Resource) -> np.ndarray:
    """Where the value is not finite, leaving out places that a `where`'s mask will zero."""
    is_bad = ~np.isfinite(_on_host(value))
    for each in active():
        if isinstance(each, UnderMask):
            condition = each.mask.condition
            is_kept = of_all_examples(condition)._peek() == each.mask.keeps
            if batch_axes := is_kept.ndim - condition.ndim:  # they lead in both
                between = range(batch_axes, is_bad.ndim - condition.ndim)
                is_kept = np.expand_dims(is_kept, tuple(between))
            is_bad = is_bad & is_kept
    return is_bad


def _faults(array: np.ndarray) -> str:
    counts = {"NaN": np.isnan(array).sum(), "Inf": np.isinf(array).sum()}
    return " and ".join(f"{count} {name}" for name, count in counts.items() if count)


def _summary(value: Tensor) -> str:
    if is_handle(value) and resource_of(value).buffer is None:
        return value._describe()
    array = _on_host(resource_of(value) if is_handle(value) else value)
    finite = array[np.isfinite(array)]
    parts = [value._describe()]
    if finite.size:
        label = "from"
        if array.dtype.kind == "c":
            label, finite = "magnitudes from", abs(finite)
        parts.append(f"{label} {finite.min():.6g} to {finite.max():.6g}")
    return ", ".join(filter(None, [*parts, _faults(array)]))


class _NumericsChecker(Recorder):
    def __init__(self, stack_height_limit: int, path_length_limit: int) -> None:
        self._height, self._path_length = stack_height_limit, path_length_limit
        self._origins: dict[int, tuple[str, Line | None]] = {}
        self._older_origins: dict[int, tuple[str, Line | None]] = {}
        self._conditions: dict[int, Tensor] = {}  # of the latest `where`s, by their results' ids

    def record(self, op: AnyOp, inputs: Inputs, output: Output, attrs: Attrs) -> None:
        outputs, forward = outputs_of(output), differentiated_now()
        if op.selects and forward is None:
            self._conditions[outputs[0]._id] = inputs[0]
            if len(self._conditions) > _MOST_CONDITIONS:
                del self._conditions[next(iter(self._conditions))]
        if outputs:
            if len(self._origins) >= _MOST_LINES:
                self._older_origins, self._origins = self._origins, {}
            line = self._origin(forward)[1] if forward else user_line()
            self._origins[outputs[0]._id] = Node(op, (), (), attrs).name, line
        written = [resource_of(x) for x in inputs if op.writes and is_handle(x)]
        if op.effect is Effect.UPDATE:  # the report is of its gradients, not of all its slots
            inputs = tuple([x for x in inputs if not is_handle(x)])
        results: Sequence[Tensor | Resource] = outputs or [
            x for x in written if x.buffer is not None
        ]
        for result in results:
            array = result.read() if isinstance(result, Resource) else result._array
            if (
                not _is_finite(array)
                and _counting_faults(result).any()
                and not is_infinity_expected()
            ):
                raise InvalidArgumentError(self._report(op, inputs, result, forward))

    def _origin(self, node: Node) -> tuple[str, Line | None]:
        key = node.outputs[0]
        return self._origins.get(key) or self._older_origins.get(key) or (node.name, None)

    def _report(
        self, op: AnyOp, inputs: Inputs, result: Tensor | Resource, forward: Node | None
    ) -> str:
        array = _on_host(result)
        name, line = self._origin(forward) if forward else (op.name, user_line())
        where = result.describe() if isinstance(result, Resource) else result._describe()
        during = f", in the backward pass of {name}," if forward else ""
        given = [resource_of(x) if is_handle(x) else x for x in inputs]
        were_finite = isinstance(result, Resource) or not any(
            _counting_faults(x).any() for x in given
        )
        verb = "made" if were_finite else "passed on"
        lines = [f"{op.name}{during} {verb} {_faults(array)} in {where}."]
        if line is not None:
            lines.append(f"  {'Forward line' if forward else 'Line'}: {line.quoted()}")
        lines += [f"  Input {i}: {_summary(x)}" for i, x in enumerate(inputs[:_MOST_INPUTS])]
        if not were_finite and forward is not None and forward.is_custom:
            lines.append(f"No checked op made that: see the gradient function of {name}.")
        elif not were_finite:
            lines.append("No checked op made that: it came in with data, a constant or a variable.")
        elif forward is not None and (current := find(BackwardPass)) is not None:
            is_bad = ~np.isfinite(array)
            lines += branches.in_backward(forward, current.records, self._conditions, is_bad)
        elif line is not None:
            lines += branches.in_source(line)
        calls = list(itertools.islice(user_lines(), self._height))
        if calls:
            lines.append("Calls, the innermost first:")
        return "\n".join(lines + [f"  {self._shortened(call)}" for call in calls])

    def _shortened(self, call: Line) -> str:
        cut = max(len(call.file) - self._path_length, 0)
        path = f"...{call.file[cut:]}" if cut else call.file
        return f"{path}:{call.number} in {call.code.co_name}"


def enable_check_numerics(stack_height_limit: int = 30, path_length_limit: int = 50) -> None:
    """From now on, an op of this thread whose result holds NaN or infinity raises.

    The `InvalidArgumentError` names the op, the range of each input, and your forward line. It
    lists at most `stack_height_limit` calls, with paths cut to `path_length_limit` characters.
    """
    disable_check_numerics()
    threads.state.push(_NumericsChecker(stack_height_limit, path_length_limit))


def disable_check_numerics() -> None:
    """Undoes `enable_check_numerics` in this thread."""
    if (checker := find(_NumericsChecker)) is not None:
        threads.state.remove(checker)


def _checked(x: Array, message: str) -> Array:
    if not _is_finite(x):
        wide = x.astype(np.float64)
        kinds = [name for name, test in (("Inf", np.isinf), ("NaN", np.isnan)) if test(wide).any()]
        finite = wide[np.isfinite(wide)]
        text = f"{message} : Tensor had {' and '.join(kinds)} values."
        if finite.size:
            text += f" The rest are from {finite.min():.6g} to {finite.max():.6g}."
        raise InvalidArgumentError(text)
    return x


def _checked_gradient(g: Tensor, message: str) -> Tensor:
    return CHECK_NUMERICS.run((g,), (f"The gradient is not finite: {message}",))


CHECK_NUMERICS: Op[Tensor, str] = Op(
    "CheckNumerics",
    _checked,
    [dtypes.FLOAT],
    [_checked_gradient],
    linear=True,
    may_fail=True,
    attrs=("message",),
)


def check_numerics(tensor: TensorLike, message: str, name: str | None = None) -> Tensor:
    """Returns `tensor`. Raises `InvalidArgumentError` for NaN or infinity in it or its gradient."""
    return CHECK_NUMERICS.run((as_tensor(tensor),), (f"{message} ({user_line()})",))
