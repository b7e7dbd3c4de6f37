"""Draws a tape with Graphviz."""

from __future__ import annotations

import os
from collections import Counter

import numpy as np

from eagerflow import errors
from eagerflow.autodiff.paths import Paths, ends_of
from eagerflow.autodiff.recorder import TapeRecorder
from eagerflow.autodiff.records import Node, output_shapes
from eagerflow.core.derivatives import Gradient
from eagerflow.core.op import Effect
from eagerflow.core.resource import is_handle, resource_of
from eagerflow.core.tensor import Tensor

_MOST_VALUES, _LONGEST_LINE, _MOST_FOLDED_KINDS, _MOST_LEAVES = 6, 60, 6, 8
_VARIABLE, _WATCHED, _READ = "#ffd98a", "#c9ecc1", "#fff1d0"
_OP, _PALE, _RED = "#dbe8f8", "#f2f2f2", "#c62828"
_CUT_LABELS = {"assign": "cut: a write", "watched too late": "cut: not watched yet"}


def _quoted(*lines: str, limit: int = _LONGEST_LINE) -> str:
    """A DOT string that shows these lines as they are, whatever is in them."""

    def escaped(line: str) -> str:
        line = line if len(line) <= limit else line[: limit - 3] + "..."
        line = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
        return line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")

    return '"' + "\\n".join(map(escaped, filter(None, lines))) + '"'


def _small(label: str, value: Gradient | None) -> str:
    """A short text for a value: its elements if there are few, or else their range."""
    if not isinstance(value, Tensor):
        return "" if value is None else f"{label}sparse"
    if is_handle(value) or not value._array.size:
        return ""
    array = value._peek()
    array = array.astype(np.float32) if value._kind.is_half else array
    if array.size > _MOST_VALUES:
        if array.dtype.kind != "f":
            return ""
        return f"{label}{array.min():.3g} to {array.max():.3g}"
    text = np.array2string(
        array,
        separator=", ",
        formatter={"float_kind": "{:.4g}".format, "complex_kind": "{:.3g}".format},
    )
    return label + text.replace("\n", "")


class _Picture:
    def __init__(self, tape: TapeRecorder, max_ops: int) -> None:
        self._tape, self._journal = tape, tape.journal
        self._paths = Paths.on_tape(tape, [])
        self._shapes = dict(tape.tracked)
        for record in tape.records:
            self._shapes.update(zip(Node.of(record).outputs, output_shapes(record), strict=True))
        self._nodes = self._paths.all_nodes
        self._statements: dict[str, None] = {}  # in order, each once
        self._boxes: dict[int, str] = {}  # for each tensor, the box that stands for it
        self._folded = self._to_fold(max_ops)
        self._has_gradient = set(tape.watched)

    def _to_fold(self, max_ops: int) -> set[int]:
        """The positions of the ops to hide: from the middle outwards, and those at cuts last."""
        count = len(self._nodes)

        def interest(position: int) -> tuple[bool, int]:
            node = self._nodes[position]
            tracked = [i for i, key in enumerate(node.inputs) if key in self._tape.tracked]
            is_cut = bool(tracked) and all(self._paths.cut(node, i) for i in tracked)
            return is_cut, -min(position, count - 1 - position)

        return set(sorted(range(count), key=interest)[: max(count - max_ops, 0)])

    def _add(self, statement: str) -> None:
        self._statements[statement] = None

    def _facts(self, key: int) -> list[str]:
        if self._journal is None or key not in self._journal.tensors:
            return [str(list(self._shapes[key]) or "scalar")] if key in self._shapes else []
        tensor = self._journal.tensors[key]
        gradient = _small("gradient ", self._journal.gradients.get(key))
        return [tensor._describe(), _small("", tensor), gradient]

    def _leaf(self, key: int) -> str:
        variable = self._tape.variables.get(key)
        handle = variable._handle if variable is not None else None
        tensor = self._journal.tensors.get(key) if self._journal else handle
        is_watched = key in self._tape.watched
        if tensor is not None and is_handle(tensor):
            resource = resource_of(tensor)
            kind = f"{resource.dtype.name}{list(resource.dims or ())}"
            lines = [resource.name, f"variable {kind}", "" if is_watched else "not watched"]
            shape, colour = "cylinder", _VARIABLE if is_watched else _PALE
            lines += self._facts(key)[2:]
        else:
            kind = "constant" if self._journal else "not tracked"
            lines = ["watched" if is_watched else kind, *self._facts(key)]
            shape, colour = "box", _WATCHED if is_watched else _PALE
        self._add(
            f't{key} [label={_quoted(*lines)} shape={shape} style=filled fillcolor="{colour}"]'
        )
        return f"t{key}"

    def _box(self, key: int) -> str:
        if key not in self._boxes:
            self._boxes[key] = self._leaf(key)
        return self._boxes[key]

    def _draw(self, position: int, node: Node) -> None:
        box = "folded" if position in self._folded else f"op{position}"
        is_live = is_cut = False
        arguments = node.num_arguments
        for index, key in enumerate(node.inputs):
            is_followed = key in self._has_gradient and index < arguments
            cut = self._paths.cut(node, index) if is_followed else None
            is_live |= is_followed and cut is None
            is_cut |= cut is not None
            hides_leaves = box == "folded" or index >= _MOST_LEAVES
            if (hides_leaves and key not in self._boxes) or key in ends_of(node):
                continue
            style = "" if is_followed else ' [color="#aaaaaa"]'
            if cut is not None:
                label = _quoted(_CUT_LABELS.get(cut.cause, "cut"))
                style = f' [color="{_RED}" fontcolor="{_RED}" style=dashed label={label}]'
            if self._box(key) != box:
                self._add(f"{self._box(key)} -> {box}{style}")
        if box != "folded":
            colour = _PALE if not is_live else _READ if node.op.effect is Effect.READ else _OP
            place = node.line and f"{os.path.basename(node.line.file)}:{node.line.number}"
            facts = [fact for key in node.outputs[:3] for fact in self._facts(key)]
            border = f' color="{_RED}"' if is_cut and not is_live else ""
            label = _quoted(node.name, *facts, place or "")
            self._add(f'{box} [label={label} fillcolor="{colour}"{border}]')
            for key in () if node.outputs else ends_of(node):
                self._add(f'{box} -> {self._box(key)} [color="#aaaaaa" style=dotted]')
        self._boxes.update(dict.fromkeys(node.outputs, box))
        self._has_gradient.update(node.outputs if is_live else ())

    def _draw_escapes(self) -> None:
        covered = {key for node in self._nodes if node.is_custom for key in node.inputs}
        for escape in self._journal.escapes if self._journal else ():
            box = self._boxes.get(escape.tensor._id)
            if box and escape.tensor._id in self._has_gradient - covered:
                self._add(f'python [label="to NumPy or Python" fillcolor=white color="{_RED}"]')
                self._add(f'{box} -> python [color="{_RED}" style=dashed]')

    def source(self) -> str:
        for position, node in enumerate(self._nodes):
            self._draw(position, node)
        self._draw_escapes()
        if self._folded:
            kinds = Counter(self._nodes[position].name for position in sorted(self._folded))
            lines = [f"{count} {name}" for name, count in kinds.most_common(_MOST_FOLDED_KINDS)]
            label = _quoted(f"{len(self._folded)} more ops", *lines)
            self._add(f'folded [label={label} shape=box3d style=filled fillcolor="{_PALE}"]')
        caption = "GradientTape(debug=True) adds values, gradients and unrecorded ops."
        caption = _quoted("" if self._journal else caption, limit=len(caption))
        head = [
            f"graph [fontname=Helvetica fontsize=9 ranksep=0.3 label={caption}]",
            'node [fontname=Helvetica fontsize=10 shape=box style="filled,rounded" color=gray45]',
            "edge [fontname=Helvetica fontsize=9 arrowsize=0.7]",
        ]
        return "digraph tape {\n" + "".join(f"  {s};\n" for s in (*head, *self._statements)) + "}\n"


def to_dot(tape: TapeRecorder, max_ops: int) -> str:
    """See `GradientTape.to_dot`."""
    if not isinstance(max_ops, int) or max_ops < 0:
        raise ValueError(f"max_ops must be an integer from 0, not {max_ops!r}.")
    return _Picture(tape, max_ops).source()


def to_svg(dot: str) -> str:
    """Draws DOT source as SVG, with Graphviz's program `dot`."""
    import subprocess

    try:
        done = subprocess.run(["dot", "-Tsvg"], input=dot.encode(), capture_output=True)
    except FileNotFoundError:
        raise errors.NotFoundError(
            "Drawing a tape needs Graphviz, and its program `dot` is not on the PATH. Install it "
            "with `apt install graphviz` or `brew install graphviz`. to_dot() works without it."
        ) from None
    if done.returncode:
        raise errors.InternalError(f"Graphviz failed: {done.stderr.decode(errors='replace')}")
    return done.stdout.decode()
