"""Reads ops.txt and layers.txt."""

import itertools
import re
from pathlib import Path

# The dtypes for a row's float inputs. Past the first, what TensorFlow refuses is left out.
VARIANTS = {
    "ops": ("float32", "float64", "bfloat16", "int32"),
    "layers": ("float32", "float64", "mixed_bfloat16"),
}


def rows_of(table):
    """Each expression, with the names of what may differ."""
    rows = {}
    for line in Path(__file__).with_name(f"{table}.txt").read_text().splitlines():
        pattern, _, reason = line.partition("#")
        parts = [part.split("|") for part in re.split("[{}]", pattern.strip())]
        rows |= {
            "".join(each): reason.partition(":")[0].split()
            for each in itertools.product(*parts)
            if any(each)
        }
    return rows
