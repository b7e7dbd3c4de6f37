"""Stands in for NVIDIA's libraries at their C interface, so that CuPy's own bindings run.

Each is built as a shared library of the real one's name, whose functions all call back to Python.
"""

import atexit
import ctypes
import inspect
import itertools
import re
import subprocess
import traceback
from pathlib import Path

import ml_dtypes
import numpy as np

from tests.cuda.emulator import building
from tests.cuda.emulator.driver import machine

# CuPy's module for each. cuSPARSE is there only because SciPy's namespace in CuPy imports it.
_BINDINGS = ["cupy/cuda/cufft"]
_BINDINGS += [f"cupy_backends/cuda/libs/{name}" for name in ("cublas", "cusolver", "cusparse")]
_UNUSED = "libcublasLt.so.13", "libnvJitLink.so.13"  # CuPy loads them for the others
# CuPy looks these up as it runs, so its modules do not list them.
_LOOKED_UP = ["cusolverDnXgeev", "cusolverDnXgeev_bufferSize"]
_MOST_ARGUMENTS, _NOT_SUPPORTED = 24, 7
DATA_TYPES = {0: "f4", 1: "f8", 2: "f2", 4: "c8", 5: "c16", 14: ml_dtypes.bfloat16}
_LETTERS = {"S": "f4", "D": "f8", "C": "c8", "Z": "c16"}
_handlers = []
new_handles = itertools.count(1)


def emulates(pattern, is_work=True):
    """Decorates the function for the C functions whose names match.

    If the pattern has a group, the dtype of that letter is the first argument. Parameters annotated
    `int` are C's 32-bit ones. The others are pointers and 64-bit integers.
    """

    def register(function):
        _handlers.append((re.compile(f"{pattern}(?:_v2)?"), function, is_work))
        return function

    return register


def vector(address, count, dtype):
    num_bytes = count * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * num_bytes).from_address(address), dtype)


def matrix(address, rows, columns, leading, dtype):
    """A view of a column-major matrix."""
    assert leading >= max(rows, 1), "the leading dimension is too small"
    memory = vector(address, max(leading * (columns - 1) + rows, 0), dtype)
    return np.lib.stride_tricks.as_strided(
        memory, (rows, columns), (memory.itemsize, leading * memory.itemsize)
    )


def pointers(address, count):
    return vector(address, count, np.uint64).tolist()


def _typed(words, function, skipped):
    """The arguments that a function takes after its first ones. With `*words`, it takes all."""
    declared = inspect.getfullargspec(function)
    return [
        ctypes.c_int(word).value if declared.annotations.get(name) is int else word
        for name, word in zip(declared.args[skipped:], words, strict=False)
    ] or (words if declared.varargs else [])


def _call(name, words):
    for pattern, function, is_work in _handlers:
        if found := pattern.fullmatch(name):
            leading = [np.dtype(_LETTERS[letter]) for letter in found.groups()]
            arguments = _typed(words, function, len(leading))
            if is_work:
                machine.start_work("library calls", arguments)
            with np.errstate(all="ignore"):
                return function(*leading, *arguments)
    raise NotImplementedError(f"{name} is not emulated.")


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_long))
def _dispatch(name, words):
    try:
        _call(name.decode(), words[:_MOST_ARGUMENTS])
    except Exception:
        traceback.print_exc()
        return _NOT_SUPPORTED
    return 0


def _stand_in_for(binding):
    listing = subprocess.check_output(["nm", "-D", "--undefined-only", binding], text=True)
    needed = re.findall(r"(\w+)@(libcu\S+)", listing)
    soname = needed[0][1]
    # Arguments that the caller did not pass are read from its stack, and ignored.
    names = [f"a{i}" for i in range(_MOST_ARGUMENTS)]
    parameters, words = ", ".join(f"long {x}" for x in names), ", ".join(names)
    lines = ["static int (*dispatch)(const char *, long *);"]
    lines.append("void set_dispatch(void *function) { dispatch = function; }")
    for name in [name for name, _ in needed] + _LOOKED_UP:
        body = f'return dispatch ? dispatch("{name}", (long[]){{{words}}}) : 0;'
        lines.append(f"int {name}({parameters}) {{ {body} }}")
    path = building.library("\n".join(lines), f"-Wl,-soname,{soname},--default-symver")
    set_dispatch = ctypes.CDLL(path).set_dispatch
    set_dispatch(_dispatch)
    atexit.register(set_dispatch, None)  # CuPy destroys its handles after our modules are gone


def _sort(dtype, values, keys, shape):
    machine.start_work("library calls", [values])
    vector(values, np.prod(shape), dtype).reshape(shape).sort()


def _argsort(dtype, order, values, keys, shape):
    machine.start_work("library calls", [order, values])
    size = np.prod(shape)
    found = vector(values, size, dtype).reshape(shape).argsort(stable=True)
    vector(order, size, np.int64)[:] = found.ravel()


def install():
    import cupy

    packages = Path(cupy.__file__).parents[1]
    for binding in _BINDINGS:
        _stand_in_for(next(packages.glob(f"{binding}.*.so")))
    for soname in _UNUSED:
        ctypes.CDLL(building.library("", f"-Wl,-soname,{soname}"))
    # Thrust is machine code inside the wheel.
    cupy.cuda.thrust.sort, cupy.cuda.thrust.argsort = _sort, _argsort


@emulates("cu(?:blas|solverDn)Create(?:Params|SyevjInfo|GesvdjInfo)?", is_work=False)
def _create(handle):
    vector(handle, 1, np.int64)[0] = next(new_handles)


@emulates(r"cu[a-zA-Z]+?(?:Destroy|Set)[A-Za-z]*", is_work=False)
def _ignore():
    pass
