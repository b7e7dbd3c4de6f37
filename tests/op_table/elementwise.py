import numpy as np
from scipy import special

from tests.helpers import FLOATS
from tests.op_table.rows import WIDE, WITH_COMPLEX, between, ints, positive, real, row

LARGE = (130, 131)  # enough for the compiled loops


def unary(name, reference, sample=real, **options):
    row(name, None, reference, sample(2, 3), **options)
    for label, shape in (("scalar", ()), ("empty", (0, 2)), ("large", LARGE)):
        row(f"{name} {label}", None, reference, sample(*shape), **options)


def binary(name, reference, left=real, right=real, **options):
    row(name, None, reference, left(2, 3), right(2, 3), **options)
    row(f"{name} broadcast", None, reference, left(2, 1, 3), right(4, 1), **options)
    row(f"{name} scalar", None, reference, left(), right(3), **options)
    row(f"{name} large", None, reference, left(*LARGE), right(*LARGE), **options)


def near(*centres):
    """Samples that keep away from the whole and half numbers."""
    return lambda *shape: np.random.default_rng(0).choice(centres, shape) + between(0, 0.05, *shape)


for name, reference, sample in [
    ("negative", np.negative, real),
    ("square", np.square, real),
    ("math.reciprocal", np.reciprocal, real),
    ("abs", np.abs, real),
    ("exp", np.exp, real),
    ("math.expm1", np.expm1, real),
    ("math.log", np.log, positive),
    ("math.log1p", np.log1p, positive),
    ("sqrt", np.sqrt, positive),
    ("math.rsqrt", lambda x: x**-0.5, positive),
    ("tanh", np.tanh, real),
    ("sigmoid", lambda x: 0.5 + np.tanh(x / 2) / 2, real),
    ("sin", np.sin, real),
    ("cos", np.cos, real),
    ("identity", np.positive, real),
    ("math.conj", np.conj, real),
    ("math.real", np.real, real),
]:
    unary(name, reference, sample, dtypes=WITH_COMPLEX)
unary("sign", np.sign)
unary("nn.relu", lambda x: x * (x > 0))
unary("math.imag", np.imag, dtypes=["complex128"])
row(
    "sign complex",
    None,
    np.sign,
    real(3),
    dtypes=["complex128"],
    unlike_tensorflow="its gradient is 0",
)
for name, reference in [("floor", np.floor), ("math.ceil", np.ceil), ("round", np.round)]:
    unary(name, reference, near(-1.3, 0.2, 2.7), has_gradient=False)
row("round ties", None, np.round, [0.5, 1.5, -2.5], has_gradient=False)
row("stop_gradient", None, np.positive, real(3), has_gradient=False)
for name, reference in [("is_nan", np.isnan), ("is_inf", np.isinf), ("is_finite", np.isfinite)]:
    row(f"math.{name}", None, reference, [0, np.nan, np.inf, -np.inf], has_gradient=False)

for name, reference in [
    ("add", np.add),
    ("subtract", np.subtract),
    ("multiply", np.multiply),
    ("divide", np.divide),
    ("math.divide_no_nan", np.divide),
]:
    binary(name, reference, dtypes=WITH_COMPLEX)
row("math.divide_no_nan zero", None, lambda x, y: 0 * x, real(2), [0.0, 0], has_gradient=None)
binary("math.squared_difference", lambda x, y: (x - y) ** 2)
binary("pow", np.power, positive, dtypes=WITH_COMPLEX)
row("pow whole", lambda tf, x: x**3 + x**2 + x**0 + 2**x, lambda x: x**3 + x**2 + 1 + 2**x, real(4))
binary("maximum", np.maximum, near(-1.3, 0.2, 2.7), near(-0.6, 1.2))
binary("minimum", np.minimum, near(-1.3, 0.2, 2.7), near(-0.6, 1.2))
binary("math.floormod", np.mod, near(-1.4, 0.3, 2.4), near(-1, 1))
binary("math.floordiv", np.floor_divide, near(-1.4, 0.3, 2.4), near(-1, 1), has_gradient=False)
binary("complex", lambda x, y: x + 1j * y, dtypes=WIDE)
for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"):
    row(name, None, getattr(np, name), [[1.0], [2.0]], [1.0, 2, np.nan], has_gradient=False)
for name in ("logical_and", "logical_or", "logical_xor"):
    row(f"math.{name}", None, getattr(np, name), [[True], [False]], [True, False], dtypes=["bool"])
row("logical_not", None, np.logical_not, [True, False], dtypes=["bool"])


def integer_operators(x, y):
    return [x + y, x - y, x * y, x / y, x // y, x % y, x ** abs(y), x & y, x | y, x ^ y, ~x, -x]


row(
    "integer operators",
    lambda tf, x, y: integer_operators(x, y),
    integer_operators,
    ints(7, -7, 7, -7),
    ints(2, 2, -2, -2),
    dtypes=["int32"],
)
row("add_n", lambda tf, *xs: tf.add_n(xs), lambda *xs: sum(xs), real(3), real(3), real(3))
for size in (3, 2000):
    row(f"add_n many of {size}", lambda tf, x: tf.add_n([x] * 11), lambda x: 11 * x, real(size))
row("scalar_mul", None, np.multiply, real(), real(3))
row(
    "clip_by_value",
    None,
    np.clip,
    near(-1.3, 0.2, 2.7)(4, 3),
    near(-0.6)(3),
    near(1.2)(),
)
row("cast up", lambda tf, x: tf.cast(x, tf.float64), np.real, real(3), dtypes=FLOATS)
row("cast to complex", lambda tf, x: tf.cast(x, tf.complex128), np.positive, real(3), dtypes=WIDE)
row("cast to int", lambda tf, x: tf.cast(x, tf.int32), np.trunc, real(5), has_gradient=False)
row(
    "nn.sigmoid_cross_entropy_with_logits",
    None,
    lambda z, x: -z * special.log_expit(x) - (1 - z) * special.log_expit(-x),
    between(0, 1, 2, 3),
    real(2, 3),
)
