"""Writes eagerflow/kernels/coefficients.py: `python -m tests.kernels.fit_polynomials`."""

from pathlib import Path

import mpmath as mp

FILE = Path(__file__).parents[2] / "eagerflow" / "kernels" / "coefficients.py"
HEAD = '''"""The polynomials of `vector_math`, by the size of a float, from the highest power down.

Each is a Chebyshev fit. `python -m tests.kernels.fit_polynomials` writes this file.
"""

# fmt: off
'''


def of_square(function):
    return lambda z: function(mp.sqrt(z))


def scaled_erfc(q):
    x = 2 * (1 + q) / (1 - q)
    return (x + 2) * mp.exp(x * x) * mp.erfc(x)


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
        for name, meaning, function, *cases in fits():
            lines += [f"# {meaning}", f"{name} = {{"]
            for size, (interval, terms) in zip((4, 8), cases, strict=True):
                fitted = mp.chebyfit(function, interval, terms)
                texts = [f"{float(each):.{9 if size == 4 else 17}g}" for each in fitted]
                step = 5 if size == 4 else 3
                rows = [", ".join(texts[i : i + step]) for i in range(0, terms, step)]
                lines.append(f"    {size}: (" + ",\n        ".join(rows) + "),")
            lines.append("}")
    return HEAD + "\n".join(lines) + "\n"


if __name__ == "__main__":
    FILE.write_text(source())
