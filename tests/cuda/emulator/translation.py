"""Writes a module of PTX as C. Each register and local variable is a slot in an array `r`."""

import re
from collections import ChainMap
from typing import NamedTuple

from tests.cuda.emulator import instructions, ptx

_SPECIAL = {"%laneid": "thread->laneid", "WARP_SZ": "32"}
for _axis, _letter in enumerate("xyz"):
    _SPECIAL[f"%tid.{_letter}"] = f"thread->tid[{_axis}]"
    _SPECIAL |= {f"%{name}.{_letter}": f"{name}[{_axis}]" for name in ("ntid", "ctaid", "nctaid")}


class Kernel(NamedTuple):
    """What a launch needs to know."""

    symbol: str
    parameter_bytes: list[int]
    num_registers: int
    shared_bytes: int


def _in_c(name):
    return "ptx_" + re.sub(r"\W", "_", name)


def _round_up(number, multiple):
    return -(-number // multiple) * multiple


class _Translator:
    def __init__(self):
        self.lines, self.kernels = [], {}
        self._symbols = ChainMap(dict(_SPECIAL))  # the C for each name's value or address
        self._num_slots = self._num_labels = self._shared_bytes = 0

    def bits(self, operand):
        """A C expression for the bits of a register, a constant or an address."""
        operand = operand.strip("[] ")
        if operand in self._symbols:
            return self._symbols[operand]
        if operand.startswith("!"):
            return f"!{self.bits(operand[1:])}"
        if "+" in operand:
            return f"({' + '.join(map(self.bits, operand.split('+')))})"
        if re.fullmatch(r"0[fFdD][0-9A-Fa-f]{8,16}", operand):  # a float's bits
            return f"0x{operand[2:]}UL"
        return f"({int(operand.rstrip('U'), 0)}UL)"

    def new_label(self):
        self._num_labels += 1
        return f"label{self._num_labels}"

    def _new_slots(self, count, alignment=1):
        first = _round_up(self._num_slots, alignment)
        self._num_slots = first + count
        return first

    def _declare(self, variable):
        if variable.space == "shared":  # its address is an offset into `shared`
            address = str(self._shared_bytes)
            self._shared_bytes += _round_up(variable.num_bytes, 16)
        elif variable.space in ("local", "param"):
            address = f"(u64)&r[{self._new_slots(_round_up(variable.num_bytes, 8) // 8, 2)}]"
        else:
            name, values = _in_c(variable.name), ", ".join(map(self.bits, variable.values))
            self.lines.append(
                f"static u{variable.width} {name}[{variable.count}] "
                f"__attribute__((aligned(16))) = {{{values}}};"
            )
            address = f"(u64){name}"
        self._symbols[variable.name] = address

    def _function(self, function):
        name = self._symbols[function.name] = _in_c(function.name)
        header = f"int {name}(Thread *thread, void **arguments)"
        if function.body is None:  # such as the one behind `assert`
            self.lines.append(f"static {header};")
            return
        self._num_slots, start = 0, len(self.lines)
        parameters = {x.name: f"(u64)arguments[{i}]" for i, x in enumerate(function.parameters)}
        self.scope(function.body, parameters)
        count = self._new_slots(2, 2) + 2
        if function.is_kernel:
            start_up = "Register *r = thread->registers; if (thread->resume) goto *thread->resume;"
            sizes = [each.num_bytes for each in function.parameters]
            self.kernels[function.name] = Kernel(name, sizes, count, self._shared_bytes)
        else:
            header, start_up = f"static {header}", f"Register r[{count}];"
        self.lines.insert(start, f"{header} {{ {start_up}")
        self.lines.append("return FINISHED; }")

    def scope(self, items, symbols):
        labels = {item.name: self.new_label() for item in items if isinstance(item, ptx.Label)}
        self._symbols = self._symbols.new_child(symbols | labels)
        for item in items:
            match item:
                case ptx.Function():
                    self._function(item)
                case ptx.Variable():
                    self._declare(item)
                case ptx.Registers():
                    self._symbols |= {x: f"r[{self._new_slots(1)}].bits" for x in item.names}
                case ptx.Label():
                    self.lines.append(f"{labels[item.name]}:;")
                case ptx.Instruction():
                    guard = f"if ({self.bits(item.guard)}) " if item.guard else ""
                    self.lines.append(f"{guard}{{ {instructions.in_c(item, self)} }}")
                case _:
                    self.scope(item, {})
        self._symbols = self._symbols.parents


def translate(text):
    """The C, which needs `threads.h` before it, and its kernels by name."""
    translator = _Translator()
    translator.scope(ptx.parse(text), {})
    return "\n".join(translator.lines), translator.kernels
