"""Ops that change a tensor's dtype or identity, and leave its layout alone."""

from __future__ import annotations

import functools

import numpy as np

from eagerflow import dtypes, errors, nest
from eagerflow.core.aliases import Usually
from eagerflow.core.conversion import as_tensor, convert_to_tensor
from eagerflow.core.derivatives import Derivative, passthrough
from eagerflow.core.elementwise import operands
from eagerflow.core.op import Kernels, Op
from eagerflow.core.shapes import ShapeLike
from eagerflow.core.sparse_form import SparseForm
from eagerflow.core.tensor import Convertible, Tensor, TensorLike, wrap
from eagerflow.dtypes import ANY, COMPLEX, DType, DTypeLike
from eagerflow.kernels import Array, Kernel, cuda
from eagerflow.kernels.cpu import copies
from eagerflow.kernels.scalar import Scalar


def _cast(x: Array, dtype: DType, convert: Kernel | None = None) -> Array:
    if x.dtype.kind == "c" and not (dtype.is_complex or dtype.is_bool):
        x = x.real
    stored = dtypes.numpy_dtype(dtype)
    return x.astype(stored) if convert is None else convert(x, stored)


def _cast_on_cpu(x: np.ndarray, dtype: DType) -> np.ndarray:
    return (
        _cast(x, dtype) if x.dtype.kind == "c" else copies.converted(x, dtypes.numpy_dtype(dtype))
    )


def _cast_scalar(x: Scalar, dtype: DType) -> object:
    return x != 0 if dtype.is_bool else x * 1.0  # the product turns a bool into a float


def _complex(real: Array, imag: Array) -> Array:
    # `real + 1j * imag` would turn an infinite part into NaN.
    shape = np.broadcast_shapes(real.shape, imag.shape)
    result = np.empty(shape, np.result_type(real.dtype, np.complex64), like=real)
    result.real, result.imag = real, imag
    return result


def _bitcast(x: Array, dtype: DType) -> Array:
    if dtype.size > x.itemsize and x.shape[-1:] != (dtype.size // x.itemsize,):
        raise ValueError(f"the last axis must hold the {dtype.size} bytes of one {dtype.name}")
    bits = x.flatten().view(dtypes.numpy_dtype(dtype))
    if dtype.size < x.itemsize:
        return bits.reshape(*x.shape, x.itemsize // dtype.size)
    return bits.reshape(x.shape[:-1] if dtype.size > x.itemsize else x.shape)


BITCAST: Op[Tensor, DType] = Op("Bitcast", _bitcast, [ANY], attrs=("dtype",), reads_bits=True)
CAST: Op[Tensor, DType] = Op(
    "Cast",
    _cast,
    [ANY],
    [lambda g, source, dtype: cast(g, source)],
    lambda inputs, output: (inputs[0].dtype,),
    linear=True,
    attrs=("dtype",),
    formula=_cast_scalar,
    fast=Kernels(
        cpu=_cast_on_cpu,
        cpu_small=_cast,
        cuda=functools.partial(_cast, convert=cuda.kernel("loops.converted")),
    ),
)
IDENTITY: Op[Tensor] = Op(
    "Identity", lambda x: x, [ANY], [passthrough], linear=True, is_view=True, formula=lambda x: x
)
STOP_GRADIENT: Op[Tensor] = Op(
    "StopGradient", lambda x: x, [ANY], is_view=True, formula=lambda x: x
)


def _of_complex(name: str, kernel: Kernel, derivative: Derivative) -> Op[Tensor]:
    return Op(name, kernel, [COMPLEX], [derivative], linear=True, pointwise=True)


CONJ = _of_complex("Conj", np.conjugate, lambda g: conj(g))
REAL = _of_complex("Real", lambda x: x.real, lambda g: complex(g, 0.0))
IMAG = _of_complex("Imag", lambda x: x.imag, lambda g: complex(0.0, g))
MAKE_COMPLEX: Op[Tensor] = Op(
    "Complex",
    _complex,
    [dtypes.FLOAT - dtypes.HALF],
    [lambda g: real(g), lambda g: imag(g)],
    linear=True,
    pointwise=True,
    broadcasts=True,
)


def cast(x: TensorLike, dtype: DTypeLike, name: str | None = None) -> Usually[Tensor]:
    """`x` with another dtype. Floats are truncated to integers; a real dtype drops `imag(x)`."""
    dtype = dtypes.as_dtype(dtype)
    if type(x) is not Tensor:
        if isinstance(x, SparseForm):
            return x._with_values(cast(x.values, dtype))
        if dtype.real_dtype is dtypes.float64 and not isinstance(x, Convertible):
            try:
                x = as_tensor(x, dtype)  # so that 0.1 does not pass through float32
            except TypeError:
                x = as_tensor(x)
        x = as_tensor(x)
    return x if x._kind.dtype is dtype else CAST.run((x,), (dtype,))


def _each_tensor(op: Op[Tensor], value: TensorLike) -> Usually[Tensor]:
    if isinstance(value, SparseForm):
        return value._with_values(op.run((value.values,)))
    if nest.is_nested(value) and any(isinstance(x, SparseForm) for x in nest.flatten(value)):
        return nest.map_structure(lambda leaf: _each_tensor(op, leaf), value)
    return op.run((convert_to_tensor(value),))


def identity(input: TensorLike, name: str | None = None) -> Usually[Tensor]:
    """A new tensor with the same value: for a variable, a snapshot."""
    return _each_tensor(IDENTITY, input)


def stop_gradient(input: TensorLike, name: str | None = None) -> Usually[Tensor]:
    """The same value, which gradients treat as a constant."""
    return _each_tensor(STOP_GRADIENT, input)


def complex(real: TensorLike, imag: TensorLike, name: str | None = None) -> Tensor:
    """Complex numbers from their float32 or float64 parts."""
    parts = operands("Complex", (real, imag))
    if parts[0].dtype is not parts[1].dtype or not parts[0].dtype.is_floating:
        raise TypeError(
            f"Complex({parts[0]._describe()}, {parts[1]._describe()}): the parts must both be "
            "float32 or both float64."
        )
    return MAKE_COMPLEX.run(parts)


def real(input: TensorLike, name: str | None = None) -> Tensor:
    """The real part."""
    x = as_tensor(input)
    return REAL.run((x,)) if x.dtype.is_complex else x


def imag(input: TensorLike, name: str | None = None) -> Tensor:
    """The imaginary part, which is zero for real numbers."""
    x = as_tensor(input)
    if x.dtype.is_complex:
        return IMAG.run((x,))
    return wrap(x._kind.device.backend.zeros(x._array.shape, x._array.dtype), x._kind)


def conj(x: TensorLike, name: str | None = None) -> Tensor:
    """The complex conjugate."""
    x = as_tensor(x)
    return CONJ.run((x,)) if x.dtype.is_complex else x


def bitcast(input: TensorLike, type: DTypeLike, name: str | None = None) -> Tensor:
    """The same bits as another dtype. Between sizes, a last axis appears or is used up."""
    return BITCAST.run((as_tensor(input),), (dtypes.as_dtype(type),))


def ensure_shape(x: TensorLike, shape: ShapeLike, name: str | None = None) -> Tensor:
    """Returns `x`, or raises `InvalidArgumentError` unless it fits the partly known `shape`."""
    x = as_tensor(x)
    if not x.shape.is_compatible_with(shape):
        raise errors.InvalidArgumentError(f"EnsureShape({x._describe()}): expected {shape}.")
    return x


def widened(x: Tensor) -> Tensor:
    """A 16-bit tensor as float32, where its squares neither overflow nor vanish."""
    return cast(x, dtypes.float32) if x._kind.is_half else x
