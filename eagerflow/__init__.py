"""Eager autodiff with TensorFlow's programming model: `import eagerflow as tf`.

A name is public if it is in the `__all__` of this module, or of a module that this one lists.
"""

from typing import TYPE_CHECKING

from eagerflow import (
    autodiff,
    config,
    debugging,
    dtypes,
    einops_backend,  # noqa: F401 - makes itself known to einops
    errors,
    experimental,
    linalg,
    math,
    nest,
    nn,
    operators,  # noqa: F401 - binds the operators
    optimizers,
    random,
    raw_ops,
)
from eagerflow.array.casting import bitcast, cast, complex, ensure_shape, identity, stop_gradient
from eagerflow.array.creation import (
    broadcast_dynamic_shape,
    constant,
    eye,
    fill,
    ones,
    ones_like,
    range,
    rank,
    shape,
    shape_n,
    size,
    zeros,
    zeros_like,
)
from eagerflow.array.gathering import boolean_mask, gather, gather_nd, scatter_nd
from eagerflow.array.grids import linspace, meshgrid, sequence_mask, unravel_index
from eagerflow.array.joining import concat, split, stack, unstack
from eagerflow.array.scattering import (
    tensor_scatter_nd_add,
    tensor_scatter_nd_max,
    tensor_scatter_nd_min,
    tensor_scatter_nd_sub,
    tensor_scatter_nd_update,
)
from eagerflow.array.selecting import one_hot, where
from eagerflow.array.shaping import broadcast_to, expand_dims, reshape, squeeze, transpose
from eagerflow.array.sorting import argsort, searchsorted, sort, unique, unique_with_counts
from eagerflow.array.subscripts import slice_by_size as slice
from eagerflow.array.subscripts import strided_slice
from eagerflow.array.tiling import pad, repeat, reverse, reverse_sequence, roll, tile
from eagerflow.autodiff.custom import custom_gradient, grad_pass_through
from eagerflow.autodiff.mapping import vectorized_map
from eagerflow.autodiff.recompute import recompute_grad
from eagerflow.autodiff.tape import GradientTape, UnconnectedGradients
from eagerflow.autodiff.user_ops import define_op
from eagerflow.config import get_logger
from eagerflow.control.branches import cond, switch_case
from eagerflow.control.loops import foldl, map_fn, scan, while_loop
from eagerflow.core.conversion import convert_to_tensor
from eagerflow.core.indexed_slices import IndexedSlices
from eagerflow.core.interpreters import executing_eagerly
from eagerflow.core.placement import device
from eagerflow.core.scopes import name_scope
from eagerflow.core.shapes import TensorShape, TensorSpec, broadcast_static_shape
from eagerflow.core.tensor import Tensor, is_tensor
from eagerflow.debugging import (
    Assert,
    assert_equal,
    assert_greater,
    assert_less,
    assert_rank,
)
from eagerflow.debugging.clock import timestamp
from eagerflow.debugging.printing import print
from eagerflow.dtypes import (
    DType,
    as_dtype,
    bfloat16,
    bool,
    complex64,
    complex128,
    double,
    float16,
    float32,
    float64,
    half,
    int8,
    int16,
    int32,
    int64,
    resource,
    uint8,
    uint16,
    uint32,
    uint64,
)
from eagerflow.graph_idioms import control_dependencies, get_static_value, group, init_scope, no_op
from eagerflow.linalg import eig, eigvals, einsum, matmul, norm, tensordot
from eagerflow.linalg import sqrtm as matrix_square_root
from eagerflow.math import (
    abs,
    acos,
    acosh,
    add,
    add_n,
    argmax,
    argmin,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    cos,
    cosh,
    cumsum,
    divide,
    equal,
    exp,
    floor,
    greater,
    greater_equal,
    less,
    less_equal,
    logical_and,
    logical_not,
    logical_or,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    pow,
    reduce_all,
    reduce_any,
    reduce_logsumexp,
    reduce_max,
    reduce_mean,
    reduce_min,
    reduce_prod,
    reduce_sum,
    round,
    scalar_mul,
    sigmoid,
    sign,
    sin,
    sinh,
    sqrt,
    square,
    subtract,
    tan,
    tanh,
    truediv,
)
from eagerflow.math.clipping import clip_by_global_norm, clip_by_norm, clip_by_value
from eagerflow.math.counts import histogram_fixed_width, histogram_fixed_width_bins
from eagerflow.namespaces import explain_missing_names
from eagerflow.tensor_array import TensorArray
from eagerflow.tracing.functions import function
from eagerflow.variables.mixed_precision import MixedPrecisionVariable
from eagerflow.variables.module import Module
from eagerflow.variables.variable import (
    Variable,
    VariableAggregation,
    VariableSynchronization,
    is_resource_variable,
    zero_initializer,
)
from eagerflow.variables.variable import Variable as ResourceVariable

if TYPE_CHECKING:
    from eagerflow import (
        data,
        distributed,
        export,
        image,
        keras,
        signal,
        sparse,
        summary,
        test,
        train,
    )
    from eagerflow.control.python_functions import numpy_function, py_function
    from eagerflow.keras import initializers, losses, metrics
    from eagerflow.keras.initializers import Constant as constant_initializer
    from eagerflow.keras.initializers import Ones as ones_initializer
    from eagerflow.keras.initializers import RandomNormal as random_normal_initializer
    from eagerflow.keras.initializers import RandomUniform as random_uniform_initializer
    from eagerflow.keras.initializers import Zeros as zeros_initializer
    from eagerflow.sparse import SparseTensor

__all__ = [
    "Assert",
    "DType",
    "GradientTape",
    "IndexedSlices",
    "MixedPrecisionVariable",
    "Module",
    "ResourceVariable",
    "SparseTensor",
    "Tensor",
    "TensorArray",
    "TensorShape",
    "TensorSpec",
    "UnconnectedGradients",
    "Variable",
    "VariableAggregation",
    "VariableSynchronization",
    "__version__",
    "abs",
    "acos",
    "acosh",
    "add",
    "add_n",
    "argmax",
    "argmin",
    "argsort",
    "as_dtype",
    "asin",
    "asinh",
    "assert_equal",
    "assert_greater",
    "assert_less",
    "assert_rank",
    "atan",
    "atan2",
    "atanh",
    "autodiff",
    "bfloat16",
    "bitcast",
    "bool",
    "boolean_mask",
    "broadcast_dynamic_shape",
    "broadcast_static_shape",
    "broadcast_to",
    "cast",
    "clip_by_global_norm",
    "clip_by_norm",
    "clip_by_value",
    "complex",
    "complex64",
    "complex128",
    "concat",
    "cond",
    "config",
    "constant",
    "constant_initializer",
    "control_dependencies",
    "convert_to_tensor",
    "cos",
    "cosh",
    "cumsum",
    "custom_gradient",
    "data",
    "debugging",
    "define_op",
    "device",
    "distributed",
    "divide",
    "double",
    "dtypes",
    "eig",
    "eigvals",
    "einsum",
    "ensure_shape",
    "equal",
    "errors",
    "executing_eagerly",
    "exp",
    "expand_dims",
    "experimental",
    "export",
    "eye",
    "fill",
    "float16",
    "float32",
    "float64",
    "floor",
    "foldl",
    "function",
    "gather",
    "gather_nd",
    "get_logger",
    "get_static_value",
    "grad_pass_through",
    "greater",
    "greater_equal",
    "group",
    "half",
    "histogram_fixed_width",
    "histogram_fixed_width_bins",
    "identity",
    "image",
    "init_scope",
    "initializers",
    "int8",
    "int16",
    "int32",
    "int64",
    "is_resource_variable",
    "is_tensor",
    "keras",
    "less",
    "less_equal",
    "linalg",
    "linspace",
    "logical_and",
    "logical_not",
    "logical_or",
    "losses",
    "map_fn",
    "math",
    "matmul",
    "matrix_square_root",
    "maximum",
    "meshgrid",
    "metrics",
    "minimum",
    "multiply",
    "name_scope",
    "negative",
    "nest",
    "newaxis",
    "nn",
    "no_op",
    "norm",
    "not_equal",
    "numpy_function",
    "one_hot",
    "ones",
    "ones_initializer",
    "ones_like",
    "optimizers",
    "pad",
    "pow",
    "print",
    "py_function",
    "random",
    "random_normal_initializer",
    "random_uniform_initializer",
    "range",
    "rank",
    "raw_ops",
    "recompute_grad",
    "reduce_all",
    "reduce_any",
    "reduce_logsumexp",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_prod",
    "reduce_sum",
    "repeat",
    "reshape",
    "resource",
    "reverse",
    "reverse_sequence",
    "roll",
    "round",
    "scalar_mul",
    "scan",
    "scatter_nd",
    "searchsorted",
    "sequence_mask",
    "shape",
    "shape_n",
    "sigmoid",
    "sign",
    "signal",
    "sin",
    "sinh",
    "size",
    "slice",
    "sort",
    "sparse",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "stop_gradient",
    "strided_slice",
    "subtract",
    "summary",
    "switch_case",
    "tan",
    "tanh",
    "tensor_scatter_nd_add",
    "tensor_scatter_nd_max",
    "tensor_scatter_nd_min",
    "tensor_scatter_nd_sub",
    "tensor_scatter_nd_update",
    "tensordot",
    "test",
    "tile",
    "timestamp",
    "train",
    "transpose",
    "truediv",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "unique",
    "unique_with_counts",
    "unravel_index",
    "unstack",
    "vectorized_map",
    "where",
    "while_loop",
    "zero_initializer",
    "zeros",
    "zeros_initializer",
    "zeros_like",
]

__version__ = "0.1.0"
newaxis = None

# The layer of `dtypes` lies below that of the ops that TensorFlow lists there.
explain_missing_names("eagerflow.dtypes", {x: f"array.casting:{x}" for x in ("cast", "complex")})
# These load at their first use, which keeps `import eagerflow` quick.
explain_missing_names(
    __name__,
    {name: name for name in "data distributed export image keras signal sparse".split()}
    | {name: name for name in ("summary", "test", "train")}
    | {"SparseTensor": "sparse:SparseTensor"}
    | {name: f"control.python_functions:{name}" for name in ("numpy_function", "py_function")}
    | {name: f"keras:{name}" for name in ("initializers", "losses", "metrics")}
    | {
        f"{name}_initializer": f"keras:initializers.{name}"
        for name in ("constant", "ones", "random_normal", "random_uniform", "zeros")
    },
)
