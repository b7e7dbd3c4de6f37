"""Comparisons and logic, element by element."""

from __future__ import annotations

import numpy as np

from eagerflow.core.elementwise import binary, unary
from eagerflow.dtypes import ANY, BOOL, FLOAT, INTEGER, REAL

equal = binary("Equal", np.equal, ANY, doc="`x == y`.")
not_equal = binary("NotEqual", np.not_equal, ANY, doc="`x != y`.")
less = binary("Less", np.less, REAL, doc="`x < y`.")
less_equal = binary("LessEqual", np.less_equal, REAL, doc="`x <= y`.")
greater = binary("Greater", np.greater, REAL, doc="`x > y`.")
greater_equal = binary("GreaterEqual", np.greater_equal, REAL, doc="`x >= y`.")

is_nan = unary("IsNan", np.isnan, FLOAT, doc="Whether each element is NaN.")
is_inf = unary("IsInf", np.isinf, FLOAT, doc="Whether each element is infinite.")
is_finite = unary("IsFinite", np.isfinite, FLOAT, doc="Whether each is neither NaN nor infinite.")

logical_and = binary("LogicalAnd", np.logical_and, BOOL, doc="Whether both are true.")
logical_or = binary("LogicalOr", np.logical_or, BOOL, doc="Whether either is true.")
logical_xor = binary("LogicalXor", np.logical_xor, BOOL, doc="Whether just one is true.")
logical_not = unary("LogicalNot", np.logical_not, BOOL, doc="Whether `x` is false.")

bitwise_and = binary("BitwiseAnd", np.bitwise_and, INTEGER, doc="`x & y` on integers.")
bitwise_or = binary("BitwiseOr", np.bitwise_or, INTEGER, doc="`x | y` on integers.")
bitwise_xor = binary("BitwiseXor", np.bitwise_xor, INTEGER, doc="`x ^ y` on integers.")
invert = unary("Invert", np.invert, INTEGER, doc="`~x` on integers.")
