"""The machine code that Python calls: it unpacks a kernel's arguments, and releases the GIL.

Numba would write this for a Python function, but then takes longer over it than over the kernel.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from eagerflow.kernels.cpu import work_queue
from eagerflow.kernels.cpu.llvm import typed
from eagerflow.kernels.cpu.vector_code import Code, Pointer
from eagerflow.kernels.expr import FLOAT64, INT64, Expr

# A compiled kernel. It checks that it gets arrays and numbers, and trusts their dtypes and ranks.
Compiled: TypeAlias = Callable[..., int]

# The kinds of argument, as `PyArg_ParseTuple` spells them.
ARRAY, INTEGER, FLOAT, TASK = "O!", "L", "d", "(LLL)"
# Words of NumPy's C structure for an array, after the header that each Python object has.
DATA, _SHAPE, _STRIDES = [object.__basicsize__ // 8 + field for field in (0, 2, 3)]


class Parameter(NamedTuple):
    """A kernel's parameter. The kernel gets all its arguments as one row of 64-bit words."""

    kind: str
    rank: int = 0

    @property
    def words(self) -> int:
        """How many words it takes. An array's are its address, shape, and strides in bytes."""
        return 3 if self.kind == TASK else 1 + 2 * self.rank


@dataclass(eq=False)
class Machinery:
    """What it takes to call a kernel from machine code. It keeps that code's `owner` alive."""

    parameters: Sequence[Parameter]
    may_fault: bool
    returns_value: bool
    body: int = 0  # the address of `body(words, chunk)`
    owner: object = None

    def __call__(self, *args: object) -> int:
        """The launcher calls this with any arguments that it could not read."""
        for arg in args:
            if hasattr(arg, "plan_launch"):  # see `kernels.native`
                return arg.plan_launch(self, args)
        given = ", ".join([type(arg).__name__ for arg in args])
        raise TypeError(f"This kernel's {len(self.parameters)} parameters do not take ({given}).")


def with_launcher(body: Code, parameters: Sequence[Parameter]) -> str:
    """The LLVM module of a kernel. Its function `kernel_entry` is for `as_python_function`."""
    code, form = Code(FLOAT64), "".join([each.kind for each in parameters])
    size = sum([each.words for each in parameters])
    words = position = Pointer(code, code.allocate("i64", size), INT64)
    ndarray = code.assign(code.call("PyTuple_GetItem", "ptr", "ptr %self", "i64 0"))
    targets, arrays = [], []
    for each in parameters:
        if each.kind == ARRAY:
            targets += [f"ptr {ndarray}", f"ptr {position.address}"]
            arrays.append((position, each.rank))
        else:
            targets += [f"ptr {(position + word).address}" for word in range(each.words)]
        position += each.words
    operands = ", ".join(["ptr %given", "ptr @form", *targets])
    parsing = f"call i32 (ptr, ptr, ...) @PyArg_ParseTuple({operands})"
    result = code.local(0)  # a null pointer tells Python to raise the error
    is_parsed = code.compute(parsing, np.dtype(np.int32)) != 0
    with code.when(~is_parsed):
        code.write(code.call("PyErr_Clear", "void"))
        machinery = code.assign(code.call("PyTuple_GetItem", "ptr", "ptr %self", "i64 1"))
        call = code.call("PyObject_CallObject", "ptr", f"ptr {machinery}", "ptr %given")
        result.value = code.integer(code.assign(call))
    with code.when(is_parsed):
        for array in arrays:
            _write_unpacked(code, *array)
        thread = code.assign(code.call("PyEval_SaveThread", "ptr"))
        total = _write_run(code, words, form.startswith(TASK))
        code.write(code.call("PyEval_RestoreThread", "void", f"ptr {thread}"))
        number = code.assign(code.call("PyLong_FromLongLong", "ptr", typed(total)))
        result.value = code.integer(number)
    code.write(f"ret ptr {code.address(result.value)}")
    return "\n".join(
        [
            f'@form = private constant [{len(form) + 1} x i8] c"{form}\\00"',
            "declare i32 @PyArg_ParseTuple(ptr, ptr, ...)",
            *sorted(body.declarations | code.declarations),
            body.definition("i64 @kernel_entry_body(ptr %arguments, i64 %chunk) noinline"),
            code.definition("ptr @kernel_entry(ptr %self, ptr %given)"),
        ]
    )


def _write_unpacked(code: Code, words: Pointer, rank: int) -> None:
    """Replaces an array object by its words."""
    array = Pointer(code, code.address(words[0]), INT64)
    shape, strides = [Pointer(code, code.address(array[at]), INT64) for at in (_SHAPE, _STRIDES)]
    words[0] = array[DATA]
    for axis in range(rank):
        words[1 + axis], words[1 + rank + axis] = shape[axis], strides[axis]


def _write_run(code: Code, words: Pointer, is_parallel: bool) -> Expr:
    """Runs the body once, or once for each chunk."""
    if not is_parallel:
        return code.compute(f"call i64 @kernel_entry_body(ptr {words.address}, i64 0)", INT64)
    queue, length, step = words[0], words[1], words[2]
    body, arguments = code.integer("@kernel_entry_body"), code.integer(words.address)
    return work_queue.write_task(code, queue, (length + step - 1) // step, body, arguments)


class _MethodDefinition(ctypes.Structure):
    """Python's `PyMethodDef`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def as_python_function(address: int, machinery: Machinery) -> Compiled:
    """The built-in function whose code is at `address`."""
    takes_a_tuple = 1  # METH_VARARGS
    definition = _MethodDefinition(b"kernel", address, takes_a_tuple, None)
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, *[ctypes.py_object] * 2)
    new_function = signature(("PyCFunction_NewEx", ctypes.pythonapi))
    # The code gets the second of these as its first argument. The function only holds the third.
    return new_function(ctypes.addressof(definition), (np.ndarray, machinery), definition)
