"""Writes eagerflow/kernels/coefficients.py: `python -m tests.kernels.fit_polynomials`."""

from functools import cache, partial
from pathlib import Path

import mpmath as mp

FILE = Path(__file__).parents[2] / "eagerflow" / "kernels" / "coefficients.py"
HEAD = '''"""The vector forms' polynomials, by the size of a float, from the highest power down.

Each is a Chebyshev fit. `python -m tests.kernels.fit_polynomials` writes this file.
"""

# fmt: off
'''


def of_square(function):
    return lambda z: function(mp.sqrt(z))


def scaled_erfc(q):
    x = 2 * (1 + q) / (1 - q)
    return (x + 2) * mp.exp(x * x) * mp.erfc(x)


def stirling_rest(x):
    return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


def digamma_over_zero(t):
    return mp.digamma(1.5 + t) / (1.5 + t - digamma_zero())


@cache
def digamma_zero():
    return mp.findroot(mp.digamma, 1.46)


def of_inverse_square(function):
    return lambda z: function(1 / mp.sqrt(z))


def erfinv_ratio(w):
    """`erfinv(x) / x` for `w = -log(1 - x**2)`, where `x` may be too close to 1 to write down."""
    x = mp.sqrt(-mp.expm1(-w))
    log_tail = -w - mp.log1p(x)  # log(1 - x)
    return mp.findroot(lambda y: mp.log(mp.erfc(y)) - log_tail, mp.sqrt(w)) / x


def erfinv_tail(centre):
    return lambda t: erfinv_ratio((t + centre) ** -2) * (t + centre)


def bessel_near_zero(order, x):
    return mp.besseli(order, x) / x**order


def bessel_tail(order, t):
    x = 1 / (t + 0.0625)
    return mp.sqrt(x) * mp.exp(-x) * mp.besseli(order, x)


def special_fits():
    """As `fits`, for float64 alone."""
    halves, from_8 = [-0.5, 0.5], [0, 1 / 64]
    rows = [
        ("SIN_PI", "sin(pi * r) / (pi * r), in r**2", of_square(mp.sincpi), [0, 0.25], 9),
        ("LGAMMA", "lgamma(2 + t) / t", lambda t: mp.loggamma(2 + t) / t, halves, 18),
        ("LGAMMA_TAIL",
         "x * (lgamma(x) - (x - 1 / 2) * log(x) + x - log(2 * pi) / 2), in 1 / x**2",
         of_inverse_square(stirling_rest), from_8, 6),
        ("DIGAMMA", "digamma(x) / (x - its positive zero), in x - 3 / 2", digamma_over_zero,
         halves, 22),
        ("DIGAMMA_TAIL", "x**2 * (log(x) - 1 / (2 * x) - digamma(x)), in 1 / x**2",
         of_inverse_square(lambda x: x * x * (mp.log(x) - 0.5 / x - mp.digamma(x))), from_8, 6),
        ("TRIGAMMA_TAIL", "x * trigamma(x + 1 / 2), in 1 / x**2",
         of_inverse_square(lambda x: x * mp.psi(1, x + 0.5)), [0, 0.082], 12),
        ("ERFINV", "erfinv(x) / x, in w - 3, for w = -log(1 - x**2)",
         lambda t: erfinv_ratio(t + 3), [-3, 3], 24),
        ("ERFINV_TAIL", "erfinv(x) / (x * sqrt(w)), in 1 / sqrt(w) - 5 / 16", erfinv_tail(0.3125),
         [-0.113, 0.096], 25),
        ("ERFINV_FAR_TAIL", "the same, in 1 / sqrt(w) - 1 / 8", erfinv_tail(0.125),
         [-0.0884, 0.0751], 28),
    ]  # fmt: skip
    for n in range(3):
        near_zero, tail = of_square(partial(bessel_near_zero, n)), partial(bessel_tail, n)
        rows += [
            (f"I{n}", f"I{n}(x) / x**{n}, in x**2", near_zero, [0, 64], 16),
            (f"I{n}_TAIL", f"sqrt(x) * exp(-x) * I{n}(x), in 1 / x - 1 / 16", tail,
             [-0.0625, 0.0625], 24),
        ]  # fmt: skip
    return [(*row, None, (interval, terms)) for *row, interval, terms in rows]


def fits():
    """Each one's name, meaning and function, and its interval and terms in float32 and float64."""
    near_zero, small_angles, small_s = [-0.347, 0.3471], [0, 0.62], [0, 0.0295]
    return [
        ("EXP", "(exp(r) - 1 - r) / r**2", lambda r: (mp.expm1(r) - r) / r**2,
         (near_zero, 5), (near_zero, 11)),
        ("LOG", "(2 * atanh(s) - 2 * s) / s**3, in s**2",
         of_square(lambda s: 2 * (mp.atanh(s) - s) / s**3), (small_s, 3), (small_s, 7)),
        ("LOG_TAIL", "(2 * atanh(s) - 2 * s - 2 / 3 * s**3) / s**5, in s**2",
         of_square(lambda s: 2 * (mp.atanh(s) - s - s**3 / 3) / s**5), (small_s, 3), (small_s, 8)),
        ("SIN", "(sin(r) - r) / r**3, in r**2", of_square(lambda r: (mp.sin(r) - r) / r**3),
         (small_angles, 3), (small_angles, 6)),
        ("COS", "(cos(r) - 1) / r**2, in r**2", of_square(lambda r: (mp.cos(r) - 1) / r**2),
         (small_angles, 4), (small_angles, 7)),
        ("ATAN", "(atan(t) - t) / t**3, in t**2", of_square(lambda t: (mp.atan(t) - t) / t**3),
         ([0, 1], 9), ([0, 1], 21)),
        ("ERF", "erf(x) / x - 1, in x**2", of_square(lambda x: mp.erf(x) / x - 1),
         ([0, 1], 7), ([0, 1], 12)),
        ("ERFC", "(x + 2) * exp(x**2) * erfc(x), in (x - 2) / (x + 2)", scaled_erfc,
         ([-1, 0.68], 11), ([-1, 0.87], 26)),
    ]  # fmt: skip


def source():
    lines = []
    with mp.workdps(60):
        for name, meaning, function, *cases in fits() + special_fits():
            lines += [f"# {meaning}", f"{name} = {{"]
            for size, case in zip((4, 8), cases, strict=True):
                if case is None:
                    continue
                interval, terms = case
                fitted = mp.chebyfit(cache(function), interval, terms)  # it repeats its points
                texts = [f"{float(each):.{9 if size == 4 else 17}g}" for each in fitted]
                step = 5 if size == 4 else 3
                rows = [", ".join(texts[i : i + step]) for i in range(0, terms, step)]
                lines.append(f"    {size}: (" + ",\n        ".join(rows) + "),")
            lines.append("}")
    return HEAD + "\n".join(lines) + "\n"


if __name__ == "__main__":
    FILE.write_text(source())
