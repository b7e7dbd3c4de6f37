"""`print`, as an op."""

from __future__ import annotations

import builtins
import sys
from typing import Any, TextIO

import numpy as np

from eagerflow import nest
from eagerflow.core.conversion import as_tensor
from eagerflow.core.op import Effect, Location, Op
from eagerflow.core.tensor import Convertible


class Verbatim(str):
    """A string that a container, a notebook or a prompt shows as it is."""

    __repr__ = str.__str__


def _as_text(array: np.ndarray, summarize: int) -> str:
    formats: Any = {"float_kind": "{:.9g}".format, "all": lambda x: f"{x + 0}"}  # a bool as 0 or 1
    if summarize < 0:
        return np.array2string(array, sys.maxsize, formatter=formats, threshold=sys.maxsize)
    return np.array2string(
        array, sys.maxsize, formatter=formats, threshold=2 * summarize, edgeitems=summarize
    )


def _print(*args: Any) -> None:
    *arrays, template, stream, summarize, sep, end = args
    texts = (_as_text(array, summarize) for array in arrays)
    # In the template, this op itself marks the place of each tensor.
    filled = nest.map_structure(
        lambda leaf: Verbatim(next(texts)) if leaf is PRINT else leaf, template
    )
    if isinstance(stream, str):
        with open(stream.removeprefix("file://"), "a", encoding="utf-8") as file:
            builtins.print(*filled, sep=sep, end=end, file=file)
    else:
        builtins.print(*filled, sep=sep, end=end, file=stream or sys.stderr)


PRINT: Op[None, object, TextIO | str | None, int, str, str] = Op(
    "PrintV2",
    _print,
    (),
    attrs=("template", "stream", "summarize", "sep", "end"),
    location=Location.HOST,
    effect=Effect.EXTERNAL,
)


def print(
    *inputs: object,
    output_stream: TextIO | str | None = None,
    summarize: int | None = 3,
    sep: str = " ",
    end: str = "\n",
    name: str | None = None,
) -> None:
    """Prints values and nested tensors, to standard error, a stream, or a "file://" path.

    Of each long axis, `summarize` elements are shown at both ends; -1 shows all.
    """
    if isinstance(output_stream, str) and not output_stream.startswith("file://"):
        raise ValueError(
            f"output_stream must be a stream or start with file://: {output_stream!r}."
        )
    tensors = [as_tensor(leaf) for leaf in nest.flatten(inputs) if isinstance(leaf, Convertible)]
    template = nest.map_structure(lambda x: PRINT if isinstance(x, Convertible) else x, inputs)
    attrs = template, output_stream, 3 if summarize is None else summarize, sep, end
    PRINT.run(tuple(tensors), attrs)
