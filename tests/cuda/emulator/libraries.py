"""Stands in for NVIDIA's libraries at their C interface, so that CuPy's own bindings run.

Each is built as a shared library of the real one's name, whose functions all call back to Python.
"""

import atexit
import ctypes
import inspect
import itertools
import re
import traceback
from pathlib import Path

import ml_dtypes
import numpy as np

from tests.cuda.emulator import building
from tests.cuda.emulator.driver import machine

# cuSPARSE is there only because SciPy's namespace in CuPy imports it. CuPy loads the last two for
# the others, and calls nothing in them.
_LIBRARIES = {
    "libcufft.so.12": ["cupy/cuda/cufft"],
    "libcublas.so.13": ["nvmath/bindings/_internal/cublas"],
    "libcusolver.so.12": [f"nvmath/bindings/_internal/cusolver{x}" for x in ("", "Dn", "Sp")],
    "libcusparse.so.12": ["nvmath/bindings/_internal/cusparse"],
    "libcublasLt.so.13": [],
    "libnvJitLink.so.13": [],
}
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


def _functions_named_in(binding):
    """A binding holds each function's name as a C string, to link it or to look it up."""
    found = re.findall(rb"(?<=\0)cu(?:fft|blas|solver|sparse)[A-Z]\w+(?=\0)", binding.read_bytes())
    return {name.decode() for name in found}


def _stand_in_for(soname, functions):
    # Arguments that the caller did not pass are read from its stack, and ignored.
    names = [f"a{i}" for i in range(_MOST_ARGUMENTS)]
    parameters, words = ", ".join(f"long {x}" for x in names), ", ".join(names)
    lines = ["static int (*dispatch)(const char *, long *);"]
    lines.append("void set_dispatch(void *function) { dispatch = function; }")
    for name in sorted(functions):
        body = f'return dispatch ? dispatch("{name}", (long[]){{{words}}}) : 0;'
        lines.append(f"int {name}({parameters}) {{ {body} }}")
    path = building.library("\n".join(lines), f"-Wl,-soname,{soname},--default-symver")
    set_dispatch = ctypes.CDLL(path).set_dispatch
    set_dispatch(_dispatch)
    atexit.register(set_dispatch, None)  # CuPy destroys its handles after our modules are gone


def _sort(dtype, values, keys, shape, descending=False):
    assert not descending, "this is not emulated"
    machine.start_work("library calls", [values])
    vector(values, np.prod(shape), dtype).reshape(shape).sort()


def _argsort(dtype, order, values, keys, shape, descending=False):
    assert not descending, "this is not emulated"
    machine.start_work("library calls", [order, values])
    size = np.prod(shape)
    found = vector(values, size, dtype).reshape(shape).argsort(stable=True)
    vector(order, size, np.int64)[:] = found.ravel()


def install():
    import cupy

    packages = Path(cupy.__file__).parents[1]
    for soname, bindings in _LIBRARIES.items():
        files = [next(packages.glob(f"{binding}.*.so")) for binding in bindings]
        _stand_in_for(soname, set().union(*map(_functions_named_in, files)))
    # The bindings ask for the driver's version themselves, before they look up any function.
    version = "int cuDriverGetVersion(int *version) { *version = 13000; return 0; }"
    ctypes.CDLL(building.library(version, "-Wl,-soname,libcuda.so.1"))
    # Thrust is machine code inside the wheel.
    cupy.cuda.thrust.sort, cupy.cuda.thrust.argsort = _sort, _argsort


@emulates("cu(?:blas|solverDn)Create(?:Params|SyevjInfo|GesvdjInfo)?", is_work=False)
def _create(handle):
    vector(handle, 1, np.int64)[0] = next(new_handles)


@emulates(r"cu[a-zA-Z]+?(?:Destroy|Set)[A-Za-z]*", is_work=False)
def _ignore():
    pass
