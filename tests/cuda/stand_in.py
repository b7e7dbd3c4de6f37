"""A strict stand-in for CuPy, on host memory.

It offers only what the real module has, and binds each call to the real signature. Where CuPy
differs from NumPy, so does this: it refuses host arrays and implicit conversion, wraps bad indices,
gives arrays of rank 0 for scalars, and refuses writes to repeated indices, which would race. It
counts transfers, and runs raw kernels through g++.
"""

import collections
import contextlib
import inspect
import operator
import types

import cupy as real
import numpy as np
from cupy_backends.cuda.libs import nvrtc

from tests.cuda import host_build

counts = collections.Counter()
limits = {"bytes": np.inf}
# Of the ufunc methods, CuPy has only these.
_REDUCING = {"add", "multiply", "maximum", "minimum"}
_SPECIAL = "erf erfc gammainc gammaincc betainc".split()


def _inward(value):
    if isinstance(value, ndarray):
        return value._host
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, list | tuple):
        return type(value)(map(_inward, value))
    return value


def _outward(value, sources=()):
    if isinstance(value, list | tuple):
        return (list if type(value) is list else tuple)(_outward(each, sources) for each in value)
    if not isinstance(value, np.ndarray | np.generic):
        return value
    host = np.asarray(value)
    for source in sources:
        if isinstance(source, ndarray) and _owner(host) is _owner(source._host):
            return (
                source
                if host is source._host
                else ndarray(host, source if source.base is None else source.base)
            )
    if host.nbytes > limits["bytes"]:
        raise real.cuda.memory.OutOfMemoryError(host.nbytes, 0)
    return ndarray(host)


def _owner(host):
    while getattr(host, "base", None) is not None:
        host = host.base
    return host


def _bind(function, args, kwargs):
    """Raises as the real function would. Cython methods state their signature in the docstring."""
    try:
        signature = inspect.signature(function)
    except ValueError:
        line = function.__doc__.split("\n")[0]
        words = line[line.index("(") + 1 : line.rindex(")")].split(",")
        names = [word.split("=")[0].split(":")[0].split()[-1] for word in words if word.strip()]
        assert set(kwargs) <= set(names) and (len(args) <= len(names) or "*" in line), (
            line,
            kwargs,
        )
    else:
        signature.bind(*args, **kwargs)


def _call(function, args, kwargs):
    with np.errstate(all="ignore"):
        result = function(
            *_inward(args), **{name: _inward(value) for name, value in kwargs.items()}
        )
    return _outward(result, [*args, *kwargs.values()])


def _wrapped_key(key, shape):
    parts = list(key if isinstance(key, tuple) else (key,)) or [...]
    if isinstance(parts[0], ndarray):
        if parts[0].dtype == bool:
            counts["to host"] += 1  # the size of the result
        elif shape[0]:
            parts[0] = ndarray(parts[0]._host % shape[0])
    return tuple(map(_inward, parts))


def _check_hermitian(spectrum, length, axis, norm):
    """NumPy ignores the imaginary parts of these bins. cuFFT's result would be undefined."""
    real_bins = [k for k in range(spectrum.shape[axis]) if 2 * k in (0, length)]
    assert not spectrum.imag.take(real_bins, axis).any()


class ndarray:
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, host, base=None):
        self._host, self.base = host, base

    def __getattr__(self, name):
        method = getattr(real.ndarray, name)
        if not callable(method):
            return (
                _outward(getattr(self._host, name), [self]) if name != "shape" else self._host.shape
            )

        def call(*args, **kwargs):
            _bind(method, (self, *args), kwargs)
            counts["to host"] += name in ("item", "tolist")
            if name == "take" and self.size:
                kwargs["mode"] = "wrap"
            return _call(getattr(np.ndarray, name), (self, *args), kwargs)

        return call

    def __setattr__(self, name, value):
        if name in ("real", "imag"):
            setattr(self._host, name, _inward(value))
        else:
            super().__setattr__(name, value)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        assert hasattr(real, ufunc.__name__) or ufunc.__name__ in _SPECIAL, ufunc
        assert method == "__call__" or (method == "reduce" and ufunc.__name__ in _REDUCING), method
        assert ufunc is not np.remainder or args[0].dtype.kind in "iu", "CuPy's is not exact"
        assert set(kwargs) <= {"out", "axis", "dtype", "keepdims"}, kwargs
        result = _call(getattr(ufunc, method), args, kwargs)
        return kwargs["out"][0] if "out" in kwargs else result

    def __array_function__(self, function, classes, args, kwargs):
        home = {"numpy": real, "numpy.fft": real.fft}.get(function.__module__)
        assert home, "CuPy's linalg raises no errors: it is not used"
        _bind(getattr(home, function.__name__), args, kwargs)
        assert function not in (np.fft.irfft2, np.fft.irfftn), "cuFFT needs a Hermitian spectrum"
        if function is np.fft.irfft:
            _check_hermitian(*_inward(args))
        if function is np.where:
            assert "bfloat16" not in [str(getattr(each, "dtype", "")) for each in args]
        counts["to host"] += function.__name__ in ("argwhere", "unique", "nonzero")
        return _call(function, args, kwargs)

    def __getitem__(self, key):
        key = _wrapped_key(key, self.shape)
        return _outward(
            self._host[key if any(part is ... for part in key) else (*key, ...)], [self]
        )

    def __setitem__(self, key, value):
        parts = _wrapped_key(key, self.shape)
        if isinstance(parts[0], np.ndarray) and parts[0].dtype != bool:
            assert len(np.unique(parts[0])) == parts[0].size, "writes to repeated indices race"
        self._host[parts] = _inward(value)

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    @property
    def __cuda_array_interface__(self):
        return {**self._host.__array_interface__, "stand-in": self}

    def __dlpack__(self, **options):
        return self._host.__dlpack__()


def _to_python(convert):
    def method(self):
        counts["to host"] += 1
        return convert(self._host)

    return method


def _operator(name):
    def method(self, *others):
        result = _call(getattr(np.ndarray, name), (self, *others), {})
        return self if name.startswith("__i") and name != "__invert__" else result

    return method


for _convert in (bool, int, float):
    setattr(ndarray, f"__{_convert.__name__}__", _to_python(_convert))
_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor".split()
_OTHERS = "neg abs invert lt le gt ge eq ne".split()
for _name in _OTHERS + [prefix + name for name in _BINARY for prefix in ("", "r", "i")]:
    if hasattr(real.ndarray, f"__{_name}__"):
        setattr(ndarray, f"__{_name}__", _operator(f"__{_name}__"))


def asarray(value):
    if hasattr(value, "__cuda_array_interface__"):
        return value.__cuda_array_interface__["stand-in"]
    counts["to device"] += 1
    return _outward(np.array(value))


def asnumpy(array):
    counts["to host"] += 1
    return array._host.copy()


class RawKernel:
    def __init__(self, *args):
        real.RawKernel(*args)  # it compiles only when asked
        self._launch = host_build.build(args[0])

    def compile(self):
        assert hasattr(real.RawKernel, "compile")

    def __call__(self, grid, block, args):
        counts["launches"] += 1
        self._launch(grid, block, _inward(args))


def _function(name):
    def call(*args, **kwargs):
        _bind(getattr(real, name), args, kwargs)
        return _call(getattr(np, name), args, kwargs)

    return call


def module():
    """What to put in `sys.modules` as cupy."""
    nvrtc.getVersion()  # loads the library, which needs the real module in its place
    cupy = types.ModuleType("cupy")
    names = "zeros empty argsort ascontiguousarray broadcast_to".split()
    vars(cupy).update({name: _function(name) for name in names})
    vars(cupy).update(ndarray=ndarray, asarray=asarray, asnumpy=asnumpy, RawKernel=RawKernel)
    runtime = types.SimpleNamespace(getDeviceCount=lambda: 2)
    cupy.cuda = types.SimpleNamespace(runtime=runtime, Device=lambda _: contextlib.nullcontext())
    for path in [
        *vars(cupy).keys() - vars(types.ModuleType("")).keys(),
        "cuda.Device",
        "cuda.runtime.getDeviceCount",
    ]:
        operator.attrgetter(path)(real)
    return cupy
