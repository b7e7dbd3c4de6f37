"""`vector_kernel`: from a Python function that writes vector code, to a call of machine code."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Hashable, Iterator
from typing import Annotated, NamedTuple, TypeAlias

import numpy as np

from eagerflow.interrupts import uninterrupted
from eagerflow.kernels import Array
from eagerflow.kernels.cpu import cache, launcher
from eagerflow.kernels.cpu.launcher import Compiled
from eagerflow.kernels.cpu.llvm import typed
from eagerflow.kernels.cpu.vector_code import Code, Pointer
from eagerflow.kernels.emitter import precision_of
from eagerflow.kernels.expr import FLOAT64, INT64, Expr, minimum

# The types of a kernel's parameters. A plain `Pointer` takes an array of any dtype.
Int: TypeAlias = Annotated[Expr, INT64]
Float: TypeAlias = Annotated[Expr, FLOAT64]  # it arrives in the kernel's precision
Indices: TypeAlias = Annotated[Pointer, INT64]
Doubles: TypeAlias = Annotated[Pointer, FLOAT64]  # these do not raise the kernel's precision
# A result that is 0 unless something is amiss. A kernel with any other cannot be part of a plan.
Faults: TypeAlias = Annotated[Expr, "faults"]

ArrayType: TypeAlias = tuple[np.dtype, int]  # a dtype and a rank
# What a caller gives for a `Chunk`: the queue's address or 0, the length of the range to cover, and
# the length of a chunk. `pool.task` makes one.
Task: TypeAlias = tuple[int, int, int]
_NOT_ARRAYS = tuple, list, int, float, np.generic
Writer: TypeAlias = Callable[..., Expr | None]


class Chunk(NamedTuple):
    """The part of a task's range that one run of a parallel kernel covers."""

    number: Expr
    start: Expr
    stop: Expr


class _Argument(NamedTuple):
    """What a kernel is compiled to take for one parameter."""

    kind: type  # `Pointer`, `Expr` or `Chunk`
    dtype: np.dtype = INT64
    rank: int = 0
    sets_precision: bool = False

    def parameter(self) -> launcher.Parameter:
        if self.kind is Expr:
            return launcher.Parameter(launcher.INTEGER if self.dtype == INT64 else launcher.FLOAT)
        return launcher.Parameter(
            launcher.TASK if self.kind is Chunk else launcher.ARRAY, self.rank
        )


class vector_kernel:
    """Declares `writer(code, *parameters, **constants)` as a kernel. See docs/kernels.md.

    It is compiled for each set of array types and constants that it is called with.
    """

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        functools.update_wrapper(self, writer)

    def __call__(self, *args: np.ndarray | Task | float, **constants: Hashable) -> int:
        given: tuple[Array, ...] = args  # an array may be a planned one
        types = tuple([(arg.dtype, arg.ndim) for arg in given if not isinstance(arg, _NOT_ARRAYS)])
        return compile_kernel(self._writer, types, **constants)(*args)

    def compiled(self, *types: ArrayType, **constants: Hashable) -> Compiled:
        """The machine code for arrays of these types. It is quicker to call, and trusts them."""
        return compile_kernel(self._writer, types, **constants)


@functools.lru_cache(maxsize=1024)
def compile_kernel(writer: Writer, types: tuple[ArrayType, ...], **constants: Hashable) -> Compiled:
    """Runs `writer`, and compiles the LLVM IR that it writes, or finds that on disk."""
    arguments = _arguments(writer, types)
    code = Code(precision_of([each.dtype for each in arguments if each.sets_precision]))
    words = _words(code)
    result = writer(code, *[_unpacked(code, each, words) for each in arguments], **constants)
    if result is not None and code.as_expr(result).dtype.kind == "f":
        raise TypeError(f"{writer.__name__} may return only an integer. Store a float in an array.")
    code.write(f"ret {typed(code.cast(0 if result is None else result, INT64))}")
    parameters = [each.parameter() for each in arguments]
    may_fault = typing.get_type_hints(writer, include_extras=True).get("return") == Faults
    machinery = launcher.Machinery(parameters, may_fault, result is not None and not may_fault)
    # LLVM calls back into Python, where an interrupt is lost or crashes the process.
    return uninterrupted(cache.machine_code, launcher.with_launcher(code, parameters), machinery)


def _arguments(writer: Writer, types: tuple[ArrayType, ...]) -> list[_Argument]:
    """Matches the annotations of `writer` with the types of the arrays that it is given."""
    hints, name = typing.get_type_hints(writer, include_extras=True), writer.__name__
    arguments: list[_Argument] = []
    arrays = list(types)
    for parameter in list(inspect.signature(writer).parameters.values())[1:]:
        if parameter.kind is parameter.KEYWORD_ONLY:
            continue
        hint = hints.get(parameter.name)
        kind, dtype = typing.get_args(hint) or (hint, None)
        if hint in (Int, Float) or (hint is Chunk and not arguments):
            arguments.append(_Argument(kind, FLOAT64 if hint == Float else INT64))
            continue
        if kind is not Pointer:
            raise TypeError(
                f"{name}: annotate {parameter.name} as Pointer, Indices, Doubles, Int or Float, or "
                "make it keyword-only, as a constant. Only the first after code may be a Chunk."
            )
        for _ in range(len(arrays) if parameter.kind is parameter.VAR_POSITIONAL else 1):
            if not arrays:
                raise TypeError(f"{name}: {parameter.name} must be an array.")
            given, rank = arrays.pop(0)
            is_real = given.name == "bfloat16" or (given.kind in "biuf" and given.isnative)
            if not is_real or (dtype is not None and given != dtype):
                raise TypeError(f"{name}: {parameter.name} cannot be an array of {given}.")
            arguments.append(_Argument(Pointer, given, rank, sets_precision=dtype is None))
    if arrays:
        raise TypeError(f"{name} takes {len(types) - len(arrays)} arrays, not {len(types)}.")
    return arguments


def _words(code: Code) -> Iterator[Expr]:
    """Reads the arguments, which the launcher has laid out as 64-bit words."""
    position = Pointer(code, "%arguments", INT64)
    while True:
        yield position[0]
        position += 1


def _unpacked(code: Code, argument: _Argument, words: Iterator[Expr]) -> Pointer | Expr | Chunk:
    if argument.kind is Chunk:
        _, length, step = next(words), next(words), next(words)
        number = Expr(code, "%chunk", INT64)
        return Chunk(number, number * step, minimum((number + 1) * step, length))
    if argument.kind is Expr:
        word = next(words)
        return word if argument.dtype == INT64 else word.view(FLOAT64).astype(code.real)
    data = next(words)
    shape = [next(words) for _ in range(argument.rank)]
    strides = [next(words) // argument.dtype.itemsize for _ in range(argument.rank)]
    return Pointer(code, code.address(data), argument.dtype, shape, strides)
