"""Lets a kernel read views and broadcast operands where they are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from eagerflow.kernels import Array, Shape
from eagerflow.kernels.cuda.source import CudaCode

Layout: TypeAlias = tuple[np.dtype, Shape, Shape]  # an array's dtype, shape and strides in bytes


def layout_of(x: Array) -> Layout:
    return x.dtype, x.shape, x.strides


def steps_in(layout: Layout, rank: int) -> Shape:
    """The strides in elements, of the array broadcast to that rank."""
    dtype, shape, strides = layout
    own = [0 if n == 1 else step // dtype.itemsize for n, step in zip(shape, strides, strict=True)]
    return (0,) * (rank - len(own)) + tuple(own)


class Axis(NamedTuple):
    size: int
    steps: Shape  # one for each operand


def merged_axes(shape: Shape, steps: Sequence[Shape], chosen: Sequence[int]) -> list[Axis]:
    """At least one axis, and as few as walk through the chosen ones of all operands."""
    axes: list[Axis] = []
    for number in chosen:
        size, own = shape[number], tuple([each[number] for each in steps])
        if axes and axes[-1].steps == tuple([size * step for step in own]):
            axes[-1] = Axis(axes[-1].size * size, own)
        elif size != 1:
            axes.append(Axis(size, own))
    return axes or [Axis(1, (0,) * len(steps))]


def as_numbers(axes: Sequence[Axis]) -> list[int]:
    """What `write_offsets` reads."""
    return [number for size, steps in axes for number in (size, *steps)]


def reach(axes: Sequence[Axis]) -> int:
    """An upper bound on the offset of any operand's element."""
    return sum([size * max(map(abs, steps)) for size, steps in axes])


def write_offsets(code: CudaCode, numbers: str, position: str, rank: int, count: int) -> list[str]:
    """The offset in each of `count` operands, of the element at a flat position."""
    terms: list[list[str]] = [[] for _ in range(count)]
    code.write(f"index {numbers}_rest = {position};")
    for axis in reversed(range(rank)):
        first, coordinate = axis * (1 + count), f"{numbers}_{axis}"
        if axis:
            code.write(f"const index {coordinate} = {numbers}_rest % {numbers}[{first}];")
            code.write(f"{numbers}_rest /= {numbers}[{first}];")
        else:
            coordinate = f"{numbers}_rest"
        for operand, own in enumerate(terms):
            own.append(f"{coordinate} * {numbers}[{first + 1 + operand}]")
    return [" + ".join(own) for own in terms]
