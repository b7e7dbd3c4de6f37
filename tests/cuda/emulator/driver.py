"""CUDA's runtime and driver, for two GPUs whose memory is the host's.

CuPy's Cython modules call each other through tables of C pointers, which they read when they are
imported. `install` points those at the methods of `Machine`, which have CuPy's names for them.
"""

import atexit
import bisect
import contextlib
import ctypes
import functools
import itertools
import math
import threading
from collections import Counter

import numpy as np
from cupy_backends.cuda.api import driver, runtime

from tests.cuda.emulator import building, translation

_HEADER = (building.HERE / "threads.h").read_text()
_ALIGNMENT, _MOST_THREADS, _MOST_SHARED_BYTES, _MOST_PARAMETER_BYTES = 512, 1024, 48 << 10, 32764
_ATTRIBUTES = {  # an H100's
    75: 9,  # the major compute capability
    runtime.cudaDevAttrMultiProcessorCount: 132,
    runtime.cudaDevAttrWarpSize: 32,
    runtime.cudaDevAttrMaxThreadsPerBlock: _MOST_THREADS,
    runtime.cudaDevAttrMaxSharedMemoryPerBlock: _MOST_SHARED_BYTES,
}
_CONSTANTS = {
    "getDeviceCount": 2,
    "runtimeGetVersion": 13000,
    "driverGetVersion": 13000,
    "_getCUDAMajorVersion": 13,
    "deviceCanAccessPeer": 0,
    "streamIsCapturing": 0,
    "eventQuery": 0,
    "streamQuery": 0,
    "ctxGetCurrent": 1,
    "funcGetAttribute": _MOST_THREADS,
}
_NEW_HANDLES = "eventCreate eventCreateWithFlags streamCreate streamCreateWithFlags".split()
# Work is done at once, so there is nothing to order.
_WITHOUT_EFFECT = "_ensure_context eventRecord eventDestroy streamDestroy streamWaitEvent".split()
_WITHOUT_EFFECT += ["moduleUnload"]


class _Thread(threading.local):
    device = 0


class Machine:
    """`counts` has "launches", "library calls", "waits", "uploaded bytes" and "other copies"."""

    def __init__(self):
        self.counts = Counter()
        self.most_bytes = math.inf  # of one allocation
        self.thread = _Thread()
        self.is_busy = False  # it has had work since the last wait
        self._blocks, self._starts = {}, []  # by address: the memory, and its device or None
        self._modules, self._functions, self._used_devices = [None], [None], set()

    @contextlib.contextmanager
    def counting(self):
        """Gives a `Counter`, which is filled when the block ends."""
        before, during = self.counts.copy(), Counter()
        yield during
        during.update(self.counts - before)

    def owner_of(self, address):
        """The GPU that has this address, or None."""
        start = self._starts[bisect.bisect(self._starts, address) - 1] if self._starts else 0
        memory, device = self._blocks.get(start, ((), None))
        return device if start <= address < start + len(memory) else None

    def start_work(self, kind, words):
        """Counts a launch or the like, and checks whatever may be a pointer among its arguments."""
        self.counts[kind] += 1
        self.is_busy, current = True, self.thread.device
        if self._used_devices != {current} and {*map(self.owner_of, words)} - {None, current}:
            raise RuntimeError(f"GPU {current} was given the memory of another GPU.")

    def _allocate(self, size, device):
        memory = np.empty(size + _ALIGNMENT, np.uint8)
        memory = memory[-memory.ctypes.data % _ALIGNMENT :][:size]
        self._blocks[memory.ctypes.data] = memory, device
        bisect.insort(self._starts, memory.ctypes.data)
        return memory.ctypes.data

    def getDevice(self):
        return self.thread.device

    def setDevice(self, device):
        self.thread.device = device

    def deviceGetAttribute(self, attribute, device):
        return _ATTRIBUTES.get(attribute, 0)

    def getDeviceProperties(self, device):
        return {"name": b"an emulated GPU", "warpSize": 32}

    def pointerGetAttributes(self, address):
        return runtime.PointerAttributes(
            self.owner_of(address), address, 0, runtime.memoryTypeDevice
        )

    def pointerGetMemoryType(self, address):
        return runtime.memoryTypeDevice

    def malloc(self, size):
        if size > min(self.most_bytes, 8 << 30):
            raise runtime.CUDARuntimeError(2)  # out of memory
        self._used_devices.add(self.thread.device)
        return self._allocate(size, self.thread.device)

    def hostAlloc(self, size, flags):
        return self._allocate(size, None)

    def free(self, address):
        self._starts.remove(address)
        del self._blocks[address]

    def memcpy(self, target, source, size, kind, stream=0):
        ctypes.memmove(target, source, size)
        self.is_busy = True
        if self.owner_of(target) is None:
            self.deviceSynchronize()
        elif self.owner_of(source) is None:
            self.counts["uploaded bytes"] += size
        else:
            self.counts["other copies"] += 1

    def memcpyPeer(self, target, target_device, source, source_device, size, stream=0):
        self.memcpy(target, source, size, None)

    def memset(self, target, byte, size, stream=0):
        self.start_work("other copies", [target])
        ctypes.memset(target, byte, size)

    def deviceSynchronize(self, handle=0):
        self.counts["waits"] += self.is_busy
        self.is_busy = False

    freeHost, memcpyAsync, memcpyPeerAsync, memsetAsync = free, memcpy, memcpyPeer, memset
    streamSynchronize = eventSynchronize = deviceSynchronize

    def moduleLoadData(self, image):
        source, kernels = translation.translate(image.decode().rstrip("\0"))
        _threads()
        library = ctypes.CDLL(building.library(_HEADER + source, "-fwrapv", "-nostdlib", "-lgcc"))
        self._modules.append((library, kernels, self.thread.device))
        return len(self._modules) - 1

    def moduleGetFunction(self, module, name):
        library, kernels, device = self._modules[module]
        self._functions.append((library[kernels[name].symbol], kernels[name], device))
        return len(self._functions) - 1

    def launchKernel(self, handle, *settings):
        function, kernel, device = self._functions[handle]
        *sizes, dynamic_bytes, _, arguments, _ = settings
        shared_bytes = kernel.shared_bytes + dynamic_bytes
        assert device == self.thread.device, "the kernel was loaded for another GPU"
        assert min(sizes) > 0 and sizes[0] < 1 << 31 and max(sizes[1:3]) < 1 << 16
        assert math.prod(sizes[3:]) <= _MOST_THREADS and shared_bytes <= _MOST_SHARED_BYTES
        assert sum(kernel.parameter_bytes) <= _MOST_PARAMETER_BYTES
        self.start_work("launches", _words(arguments, kernel.parameter_bytes))
        grid = (ctypes.c_uint * 6)(*sizes)
        pointer = ctypes.c_void_p(arguments)
        if not _threads().launch(function, pointer, grid, kernel.num_registers, shared_bytes):
            raise RuntimeError(f"{kernel.symbol} trapped, or used a misaligned address.")


def _words(arguments, sizes):
    addresses = (ctypes.c_size_t * len(sizes)).from_address(arguments)
    for address, size in zip(addresses, sizes, strict=True):
        yield from (ctypes.c_size_t * (size // 8)).from_address(address)


@functools.cache
def _threads():
    """As a `PyDLL` it keeps the GIL, so one kernel runs at a time."""
    source = _HEADER + (building.HERE / "threads.c").read_text()
    return ctypes.PyDLL(building.library(source, "-O2", "-lm"), ctypes.RTLD_GLOBAL)


machine = Machine()

# Unlike a callback of ctypes, this lets an exception through.
_TRAMPOLINE = """
void *{name}_handler;
long {name}_in_python({parameters}) {{
    void *result = PyObject_CallFunction({name}_handler, "({formats})"{arguments});
    return {returned};
}}
"""
_TRAMPOLINE_PRELUDE = """
void *PyObject_CallFunction(void *, const char *, ...), Py_DecRef(void *);
long PyLong_AsLong(void *);
static long as_number(void *result, long failure) {
    if (!result) return failure;
    long number = PyLong_AsLong(result);
    Py_DecRef(result);
    return number;
}
"""
_RETURNS_ZERO = functools.partial(ctypes.CDLL(None).abs, 0)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_RETURNS_ZERO))
_FORMATS = {"int": ("int", "i"), "unsigned int": ("unsigned", "I"), "PyObject *": ("void *", "O")}


def _trampoline(name, capsule):
    """A capsule's name is its C signature, such as "intptr_t (size_t, int __pyx_skip_dispatch)"."""
    result, _, declared = repr(capsule).split('"')[1].rstrip(")").partition("(")
    own = itertools.takewhile(lambda x: "__pyx" not in x and x != "void", declared.split(", "))
    types = [_FORMATS.get(each, ("long", "l")) for each in own]
    failure = -1 if result.strip() == "int" else 0
    return _TRAMPOLINE.format(
        name=name,
        parameters=", ".join(f"{c_type} a{i}" for i, (c_type, _) in enumerate(types)),
        formats="".join(code for _, code in types),
        arguments="".join(f", a{i}" for i in range(len(types))),
        returned="(long)result" if "*" in result else f"as_number(result, {failure})",
    )


def install():
    handles = itertools.count(100)
    handlers = {name: lambda *_, answer=answer: answer for name, answer in _CONSTANTS.items()}
    handlers |= dict.fromkeys(_NEW_HANDLES, lambda *_: next(handles))
    handlers |= dict.fromkeys(_WITHOUT_EFFECT, lambda *_: None)
    capsules = runtime.__pyx_capi__ | driver.__pyx_capi__
    handlers |= {name: getattr(machine, name) for name in capsules if hasattr(machine, name)}
    source = "".join(_trampoline(name, capsules[name]) for name in handlers)
    library = ctypes.CDLL(building.library(_TRAMPOLINE_PRELUDE + source))
    for name, handler in handlers.items():
        slot = ctypes.py_object.in_dll(library, f"{name}_handler")
        slot.value = handler
        # CuPy frees memory while Python takes its modules apart. A built-in function outlasts that.
        atexit.register(setattr, slot, "value", _RETURNS_ZERO)
        capsule = ctypes.py_object(capsules[name])
        ctypes.pythonapi.PyCapsule_SetPointer(capsule, library[f"{name}_in_python"])
        setattr(runtime if name in runtime.__pyx_capi__ else driver, name, handler)
    _poison_new_memory()


def _poison_new_memory():
    """Fills it with NaN, also where CuPy's pool hands it out again."""
    import cupy

    def allocate(size):
        pointer = cupy.get_default_memory_pool().malloc(size)
        ctypes.memset(pointer.ptr, 0xFF, pointer.mem.size)
        return pointer

    cupy.cuda.set_allocator(allocate)
