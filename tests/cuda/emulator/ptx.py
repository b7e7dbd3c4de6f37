"""Parses PTX, as much of it as NVRTC writes for CuPy's kernels and ours."""

import re
from typing import NamedTuple

_IGNORED = re.compile(
    r"""//.* | /\*.*?\*/ | ^\s*\.(version|target|address_size|loc|file)\b.*
    | \.(maxntid|minnctapersm|noreturn)[\d, ]* | \.pragma[^;]*;""",
    re.MULTILINE | re.VERBOSE,
)
_ITEM = re.compile(
    r"""\s* (?:
        (?:\.(?:visible|extern|weak)\s+)* \.(?P<kind>entry|func) \s* (?:\((?P<results>[^)]*)\))?
            \s* (?P<function>[\w$]+) \s* (?:\((?P<parameters>[^)]*)\))? \s* (?P<ending>[;{])
        | (?P<brace>[{}])
        | (?P<label>[\w$]+):(?!:)
        | (?P<statement>[^;]*);
    )""",
    re.VERBOSE,
)
_VARIABLE = re.compile(
    r"""(?:\.(?:visible|extern|weak)\s+)* \.(?P<space>\w+) .*?
    \.[usbf](?P<width>\d+) \s+ (?:\.\w+\s+|\d+\s+)* (?P<name>[\w$]+) (?:\[(?P<count>\d*)\])?
    \s* (?:=\s*(?P<values>.*))? $""",
    re.VERBOSE | re.DOTALL,
)
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")


class Variable(NamedTuple):
    """Memory in a state space: "param", "local", "shared", "global" or "const"."""

    name: str
    space: str
    width: int  # of an element, in bits
    count: int
    values: list[str]

    @property
    def num_bytes(self):
        return self.count * self.width // 8


class Registers(NamedTuple):
    names: list[str]


class Label(NamedTuple):
    name: str


class Instruction(NamedTuple):
    """`@guard opcode.modifier.modifier operand, operand;`"""

    guard: str | None
    opcode: str
    modifiers: list[str]
    operands: list[str]


class Function(NamedTuple):
    """Its body has the classes above, and a list for each scope. A declaration has no body."""

    name: str
    is_kernel: bool
    parameters: list[Variable]  # its results first
    body: list | None


def listed(text):
    """The items of "a, b", "{a, b}" or "(a, b)"."""
    return [item.strip() for item in text.strip().strip("{}()").split(",") if item.strip()]


def _variable(text):
    found = _VARIABLE.match(text)
    values = listed(found["values"] or "")
    count = int(found["count"] or 1)
    return Variable(found["name"], found["space"], int(found["width"]), count, values)


def _statement(text):
    if text.startswith(".reg"):
        names = []
        for item in listed(re.sub(r"\.reg\s*\.\w+", "", text)):
            stem, _, count = item.rstrip(">").partition("<")  # %r<3> is %r0, %r1 and %r2
            names += [f"{stem}{number}" for number in range(int(count))] if count else [stem]
        return Registers(names)
    if text.startswith("."):
        return _variable(text)
    guard, name, operands = _INSTRUCTION.match(text).groups()
    opcode, *modifiers = name.split(".")
    return Instruction(guard, opcode, modifiers, [x.strip() for x in _OPERAND.findall(operands)])


def parse(text):
    """The variables and functions of a module."""
    scopes = [[]]
    for item in _ITEM.finditer(_IGNORED.sub("", text)):
        if item["function"]:
            declared = listed(item["results"] or "") + listed(item["parameters"] or "")
            body = [] if item["ending"] == "{" else None
            parameters = [_variable(each) for each in declared]
            scopes[-1].append(Function(item["function"], item["kind"] == "entry", parameters, body))
            scopes += [] if body is None else [body]
        elif item["brace"] == "{":
            scopes[-1].append(inner := [])
            scopes.append(inner)
        elif item["brace"]:
            scopes.pop()
        elif item["label"]:
            scopes[-1].append(Label(item["label"]))
        elif item["statement"]:
            scopes[-1].append(_statement(item["statement"].strip()))
    return scopes[0]
