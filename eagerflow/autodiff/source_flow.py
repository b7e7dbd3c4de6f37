"""Reads the user's source, to tell a value that comes back from NumPy or Python from a logged one.

No interpreter can follow a number through Python. But the source shows which names get it, and
whether the expression that later made a constant uses one of them.
"""

from __future__ import annotations

import ast
import functools
import linecache
from collections.abc import Container, Iterable, Iterator, Sequence
from types import FrameType
from typing import NamedTuple, TypeAlias

from eagerflow.core.callers import Line, line_of, user_frames
from eagerflow.core.tensor import Operand, Tensor

_Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
# A name, with the function that it belongs to. Globals and attributes belong to none.
_Key: TypeAlias = tuple[_Function | None, str]

# Attributes and functions whose results do not move when the value moves a little.
_WITHOUT_SLOPE = frozenset(
    "shape size ndim dtype len int bool str repr format round floor ceil sign argmax argmin "
    "argsort isnan isfinite any all zeros_like ones_like stop_gradient".split()
)
_STORING = tuple("append extend insert update set put fill".split())  # how such methods start


class Call(NamedTuple):
    """A call that was under way, and the names that stood for other tensors there."""

    line: Line
    tensors: frozenset[str]


def calls_that_made(constant: Tensor) -> tuple[Call, ...]:
    """The user's calls that are running as this constant appears, the innermost first."""

    def holds_other_tensors(value: object) -> bool:
        latest = value[-8:] if isinstance(value, list | tuple) and value else [value]
        return all(isinstance(x, Operand) and x is not constant for x in latest)

    def call_in(frame: FrameType) -> Call:
        code, known = frame.f_code, frame.f_locals
        names = *code.co_names, *code.co_varnames, *code.co_cellvars, *code.co_freevars
        values = {name: known.get(name, frame.f_globals.get(name)) for name in names}
        tensors = [name for name, x in values.items() if holds_other_tensors(x)]
        return Call(line_of(frame), frozenset(tensors))

    return tuple(map(call_in, user_frames()))


class _Source:
    """A parsed file."""

    def __init__(self, text: str) -> None:
        self.tree = ast.parse(text)
        self.owners: dict[ast.AST, _Function | None] = {self.tree: None}  # the innermost
        self._locals: set[_Key] = set()
        shared: set[_Key] = set()
        for node in ast.walk(self.tree):
            owner = node if isinstance(node, _Function) else self.owners[node]
            self.owners.update(dict.fromkeys(ast.iter_child_nodes(node), owner))
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                self._locals.add((owner, node.id))
            elif isinstance(node, ast.arg):
                self._locals.add((owner, node.arg))
            elif isinstance(node, ast.Global | ast.Nonlocal):
                shared.update((owner, name) for name in node.names)
        self._locals -= shared

    def key_of(self, name: ast.Name) -> _Key:
        owner = self.owners[name]
        while owner is not None and (owner, name.id) not in self._locals:
            owner = self.owners[owner]
        return owner, name.id

    def expression_at(self, line: Line) -> ast.expr | ast.stmt | None:
        around = [node for node in line.nodes_around(self.tree) if not isinstance(node, ast.Expr)]
        return around[-1] if around else None


@functools.lru_cache(maxsize=16)
def _parsed(text: str) -> _Source | None:
    try:
        return _Source(text)
    except (SyntaxError, ValueError):
        return None


@functools.lru_cache(maxsize=4096)
def _located(line: Line) -> tuple[_Source, ast.AST] | None:
    source = _parsed("".join(linecache.getlines(line.file)))
    node = source and source.expression_at(line)
    return (source, node) if source and node else None


def _assignments(node: ast.AST) -> Iterator[tuple[ast.expr, ast.AST]]:
    """The `(target, value)` pairs that a syntax node stores, as by `=`, `append` or `out=`."""
    match node:
        case ast.Assign(targets, value):
            for target in targets:
                match target, value:
                    case ast.Tuple(left), ast.Tuple(right) if len(left) == len(right):
                        yield from zip(left, right, strict=True)
                    case _:
                        yield target, value
        case ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr() if node.value is not None:
            yield node.target, node.value
        case ast.For() | ast.comprehension():
            yield node.target, node.iter
        case ast.Call(ast.Attribute(_, "copyto"), [target, *_]):
            yield target, node
        case ast.Call(ast.Attribute(container, method)) if method.startswith(_STORING):
            yield container, node
        case ast.Call():
            yield from [(each.value, node) for each in node.keywords if each.arg == "out"]
        case ast.Subscript(ctx=ast.Store()):  # NumPy converts the tensor in `array[i] = tensor`
            yield node, node


def _parts_that_count(node: ast.AST) -> Sequence[ast.AST]:
    """The parts of an expression that its value depends on smoothly. A comparison has none."""
    match node:
        case ast.Compare() | ast.JoinedStr():
            return []
        case ast.Call(ast.Name(name) | ast.Attribute(_, name)) | ast.Attribute(_, name) if (
            name in _WITHOUT_SLOPE
        ):
            return []
        case ast.Call(ast.Attribute(_, "astype"), [dtype]) if "int" in ast.unparse(dtype):
            return []
        case ast.IfExp():
            return [node.body, node.orelse]
        case ast.Subscript():
            return [node.value]
    return list(ast.iter_child_nodes(node))


def _is_literal(node: ast.AST, constant: Tensor) -> bool:
    """Whether this syntax node is a number with the constant's value."""
    if not isinstance(node, ast.Constant) or not isinstance(node.value, int | float):
        return False
    return not constant._array.ndim and bool(constant._peek() == node.value)


class Flow:
    """The expressions and names in the user's source that may hold one escaped value."""

    def __init__(self, ops: Container[ast.AST]) -> None:
        self._ops = ops  # expressions that ran ops: a value is not followed through them
        self._expressions: set[ast.AST] = set()
        self._names: set[_Key] = set()

    @classmethod
    def from_calls(cls, lines: Sequence[Line], op_lines: Iterable[Line]) -> Flow | None:
        """The flow of a value that escaped in these calls. None if their source is missing."""
        flow = cls({found[1] for found in map(_located, op_lines) if found})
        for line in lines:
            if (found := _located(line)) is None:
                return None
            source, node = found
            flow._expressions.add(node)
            flow._spread(source)
            is_in_comprehension = line.code.co_name.startswith("<")
            if not is_in_comprehension and not flow._is_returned(source, source.owners[node]):
                break
        return flow if lines else None

    def reaches(self, calls: Sequence[Call], constant: Tensor) -> bool:
        """Whether the value, passed down through these calls, went into the constant."""
        flow, is_passed, is_used = Flow(self._ops), False, False
        flow._expressions, flow._names = self._expressions, set(self._names)
        for line, tensors in reversed(calls):
            if (found := _located(line)) is None:
                is_used = is_passed
                continue
            source, node = found
            if is_passed and (function := source.owners[node]) is not None:
                arguments = [each for each in ast.walk(function.args) if isinstance(each, ast.arg)]
                flow._names |= {(function, each.arg) for each in arguments if each.arg != "self"}
                flow._names -= {(function, name) for name in tensors}
                flow._spread(source)
            parts = _parts_that_count(node)
            is_passed = any(flow._is_in(source, part, tensors) for part in parts)
            is_used = is_passed or node in flow._expressions
            is_used = is_used and not any(_is_literal(part, constant) for part in parts)
        return is_used

    def _is_in(self, source: _Source, node: ast.AST, ignored: Container[str] = ()) -> bool:
        if node in self._expressions:
            return True
        if node in self._ops:
            return False
        if isinstance(node, ast.Name):
            return node.id not in ignored and source.key_of(node) in self._names
        if isinstance(node, ast.Attribute) and self._has_attribute(node):
            return True
        return any(self._is_in(source, part, ignored) for part in _parts_that_count(node))

    def _has_attribute(self, node: ast.Attribute) -> bool:
        """Objects are told apart by their names, and `self` may be any of them."""
        ending = f".{node.attr}"
        owners = [name.removesuffix(ending) for _, name in self._names if name.endswith(ending)]
        return any(each == "self" or ast.unparse(node.value) in (each, "self") for each in owners)

    def _spread(self, source: _Source) -> None:
        """Follows assignments, in any order, until they reach no further name."""
        assignments = [pair for node in source.owners for pair in _assignments(node)]
        count = -1
        while count != len(self._names):
            count = len(self._names)
            for target, value in assignments:
                if self._is_in(source, value):
                    self._store(source, target)

    def _store(self, source: _Source, target: ast.AST) -> None:
        match target:
            case ast.Name():
                self._names.add(source.key_of(target))
            case ast.Attribute():
                self._names.add((None, ast.unparse(target)))
            case ast.Subscript() | ast.Starred():
                self._store(source, target.value)
            case ast.Tuple() | ast.List():
                for each in target.elts:
                    self._store(source, each)

    def _is_returned(self, source: _Source, function: _Function | None) -> bool:
        return any(
            owner is function
            and isinstance(node, ast.Return | ast.Yield)
            and self._is_in(source, node)
            for node, owner in source.owners.items()
        )
