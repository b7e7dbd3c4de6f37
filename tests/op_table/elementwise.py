import numpy as np
from scipy import special

from tests.helpers import FLOATS, gradient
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


def within_one(*shape):
    return between(-0.8, 0.8, *shape)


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
    ("tan", np.tan, within_one),
    ("sinh", np.sinh, real),
    ("cosh", np.cosh, real),
    ("asin", np.arcsin, within_one),
    ("acos", np.arccos, within_one),
    ("atan", np.arctan, real),
    ("asinh", np.arcsinh, real),
    ("acosh", np.arccosh, lambda *shape: 1 + positive(*shape)),
    ("atanh", np.arctanh, within_one),
    ("math.reciprocal_no_nan", np.reciprocal, real),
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

for name, reference, sample in [
    ("math.erf", special.erf, real),
    ("math.erfc", special.erfc, real),
    ("math.erfinv", special.erfinv, within_one),
    ("math.erfcinv", special.erfcinv, lambda *shape: between(0.2, 1.5, *shape)),
    ("math.ndtri", special.ndtri, lambda *shape: between(0.1, 0.9, *shape)),
    ("math.lgamma", special.gammaln, near(-1.5, 0.7, 3)),
    ("math.digamma", special.psi, near(-1.5, 0.7, 3)),
    ("math.bessel_i0e", special.i0e, real),
    ("math.bessel_i1e", special.i1e, real),
    ("math.softplus", lambda x: np.logaddexp(0, x), real),
    ("math.log_sigmoid", special.log_expit, real),
    ("nn.softsign", lambda x: x / (1 + abs(x)), real),
    ("nn.elu", lambda x: np.where(x > 0, x, np.expm1(x)), real),
    (
        "nn.selu",
        lambda x: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x)),
        real,
    ),
    ("nn.relu6", lambda x: np.clip(x, 0, 6), near(-1, 2, 7)),
    ("nn.silu", lambda x: x * special.expit(x), real),
]:
    unary(name, reference, sample)
unary("nn.gelu", lambda x: x * special.ndtr(x), dtypes=FLOATS[:3])
row(
    "nn.gelu double",
    None,
    lambda x: x * special.ndtr(x),
    real(5),
    unlike_tensorflow="its constant is float32",
)
row("leaky_relu", lambda tf, x: tf.nn.leaky_relu(x, 0.25), lambda x: np.maximum(x, x / 4), real(5))
row(
    "gelu approximate",
    lambda tf, x: tf.nn.gelu(x, True),
    lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    real(5),
    dtypes=["bfloat16", "float32"],
)
row(
    "gelu approximate double",
    lambda tf, x: tf.nn.gelu(x, True),
    lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    real(5),
    dtypes=["float64"],
    unlike_tensorflow="it rounds its constants to float32",
)
row("nn.crelu", None, lambda x: np.maximum(np.hstack([x, -x]), 0), real(2, 3))
unary("math.angle", np.angle, dtypes=["complex128"])
binary("atan2", np.arctan2)
binary("math.xlogy", special.xlogy, real, positive)
binary("math.xlog1py", special.xlog1py, real, positive)
binary("math.xdivy", np.divide)
binary("math.multiply_no_nan", np.multiply)
for name, reference in [("xlogy", special.xlogy), ("xdivy", np.divide)]:
    row(f"math.{name} at 0", None, reference, [0.0], [2.0], unlike_tensorflow="its gradient is 0")
for name, parameters, reference, x in [
    ("polygamma", [2], special.polygamma, 1 + positive(3)),
    ("zeta", [2.5], special.zeta, 1 + positive(3)),
    ("igamma", [2.5], special.gammainc, positive(3)),
    ("igammac", [2.5], special.gammaincc, positive(3)),
    ("betainc", [2.5, 1.5], special.betainc, between(0.2, 0.8, 3)),
]:
    row(
        name,
        lambda tf, x, name=name, p=parameters: getattr(tf.math, name)(
            *[tf.cast(a, x.dtype) for a in p], x
        ),
        lambda x, f=reference, p=parameters: f(*p, x),
        x,
        dtypes=WIDE,
    )
row("math.lbeta", None, lambda x: special.betaln(*x.T), positive(3, 2), dtypes=WIDE)
row("polyval", lambda tf, c, x: tf.math.polyval(list(c), x), np.polyval, real(3), real(2))

# Second derivatives as functions of their own, which reaches the ops that only they use.
row(
    "tanh''",
    lambda tf, x: gradient(lambda y: gradient(tf.tanh, y, module=tf), x, module=tf),
    lambda x: -2 * np.tanh(x) / np.cosh(x) ** 2,
    real(3),
)
row(
    "tanh'' in float32",
    lambda tf, x: gradient(lambda y: gradient(tf.tanh, y, module=tf), x, module=tf),
    lambda x: -2 * np.tanh(x) / np.cosh(x) ** 2,
    real(3),
    dtypes=["float32"],
)
row("sigmoid double", None, special.expit, real(3), dtypes=["float64"])
row("asinh double", None, np.arcsinh, real(3), dtypes=["float64"])
row(
    "silu with beta",
    lambda tf, x: tf.nn.silu(x, 1.5),
    lambda x: x * special.expit(1.5 * x),
    real(5),
)
for exponent in (2.0, 3, 6, 7):
    row(
        f"whole power {exponent}",
        lambda tf, x, n=exponent: x**n,
        lambda x, n=exponent: x**n,
        within_one(5),
    )


def slope_of_i1e(tf, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.math.bessel_i1e(x)
    return tape.gradient(y, x)


row(
    "the slope of bessel_i1e",  # its own derivatives need Bessel functions of higher orders
    slope_of_i1e,
    lambda x: special.ivp(1, x) * np.exp(-abs(x)) - np.sign(x) * special.i1e(x),
    [[-2.5, 0.4, 9.0]],
    dtypes=WIDE,
)
unary("keras.activations.mish", lambda x: x * np.tanh(np.logaddexp(0, x)))
unary("keras.activations.hard_sigmoid", lambda x: np.clip(x / 6 + 0.5, 0, 1), near(-4, 1, 4))
row(
    "bessel_i0e and bessel_i1e far out",
    lambda tf, x: [tf.math.bessel_i0e(x), tf.math.bessel_i1e(x)],
    lambda x: [special.i0e(x), special.i1e(x)],
    [-45.0, 31, 80],
    dtypes=WIDE,
)
