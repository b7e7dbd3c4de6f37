"""The CPU's emitter: it writes one function of LLVM IR, as text. `vector_code` builds on it."""

from __future__ import annotations

import itertools
import platform
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from eagerflow.interrupts import imported, uninterrupted
from eagerflow.kernels.cpu.numba_versions import using_numba
from eagerflow.kernels.emitter import Emitter
from eagerflow.kernels.expr import BOOL, FLOAT32, FLOAT64, INT64, Expr, Index, Number
from eagerflow.kernels.functions import FUNCTIONS

if TYPE_CHECKING:
    from numba.core.codegen import Codegen

_FLOAT_TYPES = {2: "half", 4: "float", 8: "double"}
_LEADING_TYPE = re.compile(r"^(<.*?>|\w+)")


class Processor(NamedTuple):
    """What Numba compiles for."""

    description: str
    vector_bytes: int
    vector_registers: int
    converts_float16: bool  # if not, LLVM would call a function that is not linked in, and crash


@cache
def code_generator() -> Codegen:
    """The part of Numba that compiles LLVM IR. Making it imports many modules."""
    with using_numba():
        target = imported("numba.core.registry").cpu_target
        return uninterrupted(lambda: target.target_context.codegen())


@cache
def processor() -> Processor:
    """This machine's, or the one that `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` describe."""
    generator = code_generator()
    with using_numba():
        facts = generator.magic_tuple()
        features = facts[2].split(",")
    if platform.machine().lower() in ("arm64", "aarch64"):
        return Processor(repr(facts), 16, 32, True)
    if "+avx512f" in features:
        return Processor(repr(facts), 64, 32, "+f16c" in features)
    return Processor(repr(facts), 32 if "+avx" in features else 16, 16, "+f16c" in features)


def type_name(dtype: np.dtype, lanes: int = 1) -> str:
    """LLVM's type for a scalar or a vector."""
    if dtype.kind == "f":
        element = _FLOAT_TYPES[dtype.itemsize]
    else:
        element = "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def typed(x: Expr) -> str:
    """`x` with its type, as LLVM takes an operand."""
    return f"{type_name(x.dtype, x.lanes)} {x.name}"


def overload_suffix(dtype: np.dtype, lanes: int) -> str:
    """The part of an intrinsic's name that tells its type, such as `v16f32`."""
    element = f"{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"
    return element if lanes == 1 else f"v{lanes}{element}"


class LlvmEmitter(Emitter):
    """Its vectors have `lanes` lanes: a register full of `real`, unless a kernel sets fewer."""

    def __init__(self, real: np.dtype) -> None:
        super().__init__(real)
        self.lanes = processor().vector_bytes // real.itemsize
        self.declarations: set[str] = set()
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def definition(self, header: str) -> str:
        """The whole function."""
        return "\n".join([f"define {header} {{", *self._allocations, *self._lines, "}"])

    def write(self, line: str) -> None:
        """An instruction without a result, or a label."""
        self._lines.append(line)

    def assign(self, instruction: str) -> str:
        """Writes an instruction, and returns the name of its result."""
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def compute(self, instruction: str, dtype: np.dtype, lanes: int = 1) -> Expr:
        """`assign` for a result that is a number."""
        return Expr(self, self.assign(instruction), dtype, lanes)

    def call(self, function: str, result: str, *args: str, attributes: str = "") -> str:
        """Declares an outside function, and returns the instruction that calls it."""
        types = ", ".join([_LEADING_TYPE.findall(arg)[0] for arg in args])
        self.declarations.add(f"declare {result} @{function}({types}) {attributes}")
        return f"call {result} @{function}({', '.join(args)})"

    def address(self, integer: Expr) -> str:
        """The address that an int64 holds."""
        return self.assign(f"inttoptr {typed(integer)} to ptr")

    def integer(self, address: str) -> Expr:
        """An address as an int64."""
        return self.compute(f"ptrtoint ptr {address} to i64", INT64)

    def offset(self, address: str, dtype: np.dtype, index: Index) -> str:
        """The address that is `index` elements further on."""
        steps = typed(self.broadcast(self.cast(index, INT64), 1))
        return self.assign(f"getelementptr {type_name(dtype)}, ptr {address}, {steps}")

    def allocate(self, element_type: str, count: int = 1) -> str:
        """The address of new memory on the stack. In a loop, each turn gets the same."""
        name = f"%v{next(self._numbers)}"
        self._allocations.append(f"{name} = alloca {element_type}, i64 {count}")
        return name

    def constant(self, number: float, dtype: np.dtype) -> Expr:
        if dtype.kind == "f":
            with np.errstate(over="ignore"):
                name = "0x" + struct.pack(">d", dtype.type(number)).hex()
        elif dtype.kind == "b":
            name = "true" if number else "false"
        else:
            name = str(int(number) % (1 << 8 * dtype.itemsize))
        return Expr(self, name, dtype)

    def convert(self, x: Expr, dtype: np.dtype) -> Expr:
        is_wider = dtype.itemsize > x.dtype.itemsize or x.dtype == BOOL
        if x.dtype.kind == "f" and dtype.kind == "f":
            instruction = "fpext" if is_wider else "fptrunc"
        elif x.dtype.kind == "f":
            instruction = "fptosi" if dtype.kind == "i" else "fptoui"
        elif dtype.kind == "f":
            instruction = "sitofp" if x.dtype.kind == "i" else "uitofp"
        elif is_wider:
            instruction = "sext" if x.dtype.kind == "i" else "zext"
        else:
            instruction = "trunc" if dtype.itemsize < x.dtype.itemsize else "bitcast"
        target = type_name(dtype, x.lanes)
        return self.compute(f"{instruction} {typed(x)} to {target}", dtype, x.lanes)

    def reinterpret(self, x: Expr, dtype: np.dtype) -> Expr:
        return self.compute(f"bitcast {typed(x)} to {type_name(dtype, x.lanes)}", dtype, x.lanes)

    def primitive(self, function: str, operands: list[Expr], result: np.dtype) -> Expr:
        entry, dtype = FUNCTIONS[function], operands[-1].dtype
        lanes = max([each.lanes for each in operands])
        if function == "uniform_power":
            return self._uniform_power(*operands)
        if function == "cbrt" and dtype == FLOAT32:  # the C library's cbrtf rounds poorly
            return self.apply("cbrt", operands[0].astype(FLOAT64)).astype(FLOAT32)
        operands = [self.broadcast(each, lanes) for each in operands]
        if lanes > 1 and entry.vector_form and dtype.kind == "f":
            computed = entry.vector_form(*operands)
            if entry.form_holds is None:
                return computed
            return self._patched(computed, ~entry.form_holds(*operands), entry.libm, operands)
        if dtype.kind not in entry.llvm:
            return self._lane_by_lane(entry.libm, operands)
        instruction = entry.llvm[dtype.kind]
        if instruction.startswith("llvm."):
            name = f"{instruction}.{overload_suffix(dtype, lanes)}"
            text = self.call(name, type_name(dtype, lanes), *map(typed, operands))
        elif instruction == "select":
            text = f"select {', '.join(map(typed, operands))}"
        else:
            names = ", ".join([each.name for each in operands])
            text = f"{instruction} {type_name(dtype, lanes)} {names}"
        return self.compute(text, result, lanes)

    def _lane_by_lane(self, libm: str, operands: list[Expr]) -> Expr:
        dtype, lanes = operands[0].dtype, operands[0].lanes
        name, element = {FLOAT32: f"{libm}f", FLOAT64: libm}[dtype], type_name(dtype)
        # Through the stack, because a call would save and restore each vector that is in use.
        arrays = [self.local(each) for each in operands]
        for lane in self.range(0, lanes):
            places = [self.offset(array.address, dtype, lane) for array in arrays]
            args = [typed(self.compute(f"load {element}, ptr {at}", dtype)) for at in places]
            is_pure = "memory(none) nounwind willreturn"  # nobody reads errno
            result = self.compute(self.call(name, element, *args, attributes=is_pure), dtype)
            self.write(f"store {typed(result)}, ptr {places[0]}")
        return arrays[0].value

    def _patched(self, computed: Expr, is_hard: Expr, libm: str, operands: list[Expr]) -> Expr:
        """Lanes that are too hard for a vector form are rare, so the C library gets them."""
        result = self.local(computed)
        with self.when(self.any(is_hard)):
            by_library = self._lane_by_lane(libm, operands)
            result.value = self.apply("where", is_hard, by_library, computed)
        return result.value

    def any(self, condition: Expr) -> Expr:
        """Whether it holds in some lane."""
        bits = self.assign(f"bitcast {typed(condition)} to i{condition.lanes}")
        return self.compute(f"icmp ne i{condition.lanes} {bits}, 0", BOOL)

    def _uniform_power(self, x: Expr, exponent: Expr) -> Expr:
        result = self.local(x)
        with self.when(exponent == 0.5):
            result.value = self.apply("sqrt", x)
        with self.when(exponent != 0.5):
            result.value = x**exponent
        return result.value

    def broadcast(self, x: Expr, lanes: int) -> Expr:
        """A scalar in each of that many lanes."""
        if x.lanes == lanes:
            return x
        if x.lanes > 1:
            raise TypeError("A scalar is needed here, not a vector. See code.lane and code.across.")
        if not x.name.startswith("%"):
            return Expr(self, f"splat ({typed(x)})", x.dtype, lanes)
        vector = type_name(x.dtype, lanes)
        first = self.compute(f"insertelement {vector} poison, {typed(x)}, i64 0", x.dtype, lanes)
        return self.shuffle(first, first, [0] * lanes)

    def shuffle(self, x: Expr, y: Expr, order: Sequence[int]) -> Expr:
        """The lanes at the positions `order`, which count through `x` and then through `y`."""
        positions = f"<{len(order)} x i32> <{', '.join([f'i32 {each}' for each in order])}>"
        text = f"shufflevector {typed(x)}, {typed(y)}, {positions}"
        return self.compute(text, x.dtype, len(order))

    def lane(self, vector: Expr, position: Index) -> Expr:
        """One lane, as a scalar."""
        if vector.lanes == 1:
            return vector
        index = self.cast(position, INT64)
        return self.compute(f"extractelement {typed(vector)}, {typed(index)}", vector.dtype)

    def as_expr(self, x: Number) -> Expr:
        """A Python int becomes an int64, and a float has the kernel's precision."""
        if isinstance(x, Expr):
            return x
        return self.constant(x, self.real if isinstance(x, float) else INT64)

    def local(self, first: Number) -> Local:
        """A variable of the compiled code, with the dtype and lanes of its first value."""
        return Local(self, self.as_expr(first))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        """What is written inside runs only if the scalar `condition` holds."""
        number, holds = next(self._numbers), self.broadcast(self.cast(condition, BOOL), 1)
        self.write(f"br {typed(holds)}, label %then{number}, label %after{number}")
        self.write(f"then{number}:")
        yield
        self.write(f"br label %after{number}")
        self.write(f"after{number}:")

    @contextmanager
    def repeat_while(self, condition: Callable[[], Expr]) -> Iterator[None]:
        """What is written inside runs again and again, while the scalar `condition()` holds."""
        number = next(self._numbers)
        self.write(f"br label %loop{number}")
        self.write(f"loop{number}:")
        with self.when(condition()):
            yield
            self.write(f"br label %loop{number}")
            self.write(f"unreached{number}:")

    def range(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Expr]:
        """An upward loop of the compiled code. Python goes through its body once."""
        if isinstance(step, int) and step < 1:
            raise ValueError("code.range only counts upward: subtract its index from the end.")
        counter = self.local(self.cast(start, INT64))
        with self.repeat_while(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index + step


class Local:
    """A variable of the compiled code. Only these carry a value out of a loop or a branch."""

    def __init__(self, code: LlvmEmitter, first: Expr) -> None:
        self._code, self._dtype, self._lanes = code, first.dtype, first.lanes
        self._type = type_name(first.dtype, first.lanes)
        self.address = code.allocate(self._type)
        self.value = first

    @property
    def value(self) -> Expr:
        text = f"load {self._type}, ptr {self.address}"
        return self._code.compute(text, self._dtype, self._lanes)

    @value.setter
    def value(self, new: Number) -> None:
        if self._dtype.kind != "f" and self._code.as_expr(new).dtype.kind == "f":
            raise TypeError("This local holds integers. For floats, start it as code.local(0.0).")
        stored = self._code.broadcast(self._code.cast(new, self._dtype), self._lanes)
        self._code.write(f"store {typed(stored)}, ptr {self.address}")
