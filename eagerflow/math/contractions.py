"""`einsum` and `tensordot`, as transposes around matrix products, which BLAS runs."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from eagerflow.array.gathering import take
from eagerflow.array.shaping import broadcast_to, reshape, transpose
from eagerflow.core.conversion import as_axis, as_ints
from eagerflow.core.elementwise import operands
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.errors import InvalidArgumentError
from eagerflow.math.products import matmul
from eagerflow.math.reductions import reduce_sum
from eagerflow.nest import Structure

# A letter; or, for an axis under `...`, its position counted from the last such axis.
Label = str | int
_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"


class _Term(NamedTuple):
    tensor: Tensor
    labels: list[Label]

    def arranged(self, *groups: list[Label]) -> Tensor:
        """The tensor with one axis for each group of labels."""
        sizes = dict(zip(self.labels, self.tensor._array.shape, strict=True))
        shape = [math.prod(sizes[label] for label in group) for group in groups]
        order = [self.labels.index(label) for group in groups for label in group]
        ordered = self.tensor if order == sorted(order) else transpose(self.tensor, order)
        return reshape(ordered, shape)

    def without_repeats(self) -> _Term:
        """The diagonal along the axes that share a label."""
        for label in self.labels:
            if (count := self.labels.count(label)) > 1:
                same = [axis for axis, each in enumerate(self.labels) if each == label]
                rest = [axis for axis in range(len(self.labels)) if axis not in same]
                moved = transpose(self.tensor, same + rest)
                size, shape = len(moved), moved._array.shape[count:]
                diagonal = np.arange(size) * sum(size**power for power in range(count))
                tensor = take(reshape(moved, (size**count, *shape)), diagonal, 0)
                labels = [label, *[self.labels[axis] for axis in rest]]
                return _Term(tensor, labels).without_repeats()
        return self

    def summed_to(self, needed: set[Label]) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        kept = [label for label in self.labels if label in needed]
        return _Term(reduce_sum(self.tensor, axes), kept) if axes else self


def _product(a: _Term, b: _Term, needed: set[Label], sizes: dict[Label, int]) -> _Term:
    a, b = a.summed_to(needed.union(b.labels)), b.summed_to(needed.union(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    left, right = a.arranged(batch, rows, inner), b.arranged(batch, inner, columns)
    labels = batch + rows + columns
    product = matmul(left, right) if inner else left * right
    return _Term(reshape(product, [sizes[label] for label in labels]), labels)


def _labels(term: str, rank: int) -> list[Label]:
    before, dots, after = term.partition("...")
    hidden = rank - len(before) - len(after) if dots else 0
    return [*before, *range(-hidden, 0), *after]


def _parse(
    equation: str, tensors: tuple[Tensor, ...]
) -> tuple[list[_Term], list[Label], dict[Label, int]]:
    """The terms, broadcast along `...`; the labels of the output; and the size for each label."""
    equation = equation.replace(" ", "")
    if not re.fullmatch(rf"{_TERM}(,{_TERM})*(->{_TERM})?", equation):
        raise ValueError(f"{equation!r} is not an equation for einsum.")
    left, arrow, right = equation.partition("->")
    described = f"Einsum({', '.join(tensor._describe() for tensor in tensors)}): {equation!r}"
    if left.count(",") + 1 != len(tensors):
        raise InvalidArgumentError(f"{described} has another number of inputs.")
    terms = [_Term(x, _labels(t, x.ndim)) for x, t in zip(tensors, left.split(","), strict=True)]
    sizes: dict[Label, int] = {}
    for tensor, labels in terms:
        if len(labels) != tensor.ndim:
            raise InvalidArgumentError(f"{described} does not fit their ranks.")
        for label, size in zip(labels, tensor._array.shape, strict=True):
            known = sizes.setdefault(label, size)
            if known != size and (isinstance(label, str) or 1 not in (known, size)):
                raise InvalidArgumentError(f"{described} pairs the sizes {known} and {size}.")
            sizes[label] = size if known == 1 else known
    hidden = len([label for label in sizes if isinstance(label, int)])  # the axes under `...`
    if not arrow:
        counts = Counter(left.replace(".", "").replace(",", ""))
        right = "..." + "".join(sorted(label for label in counts if counts[label] == 1))
    output = _labels(right, len(right) - len("...") + hidden)
    if len(set(output)) < len(output) or set(output) - set(sizes) or (hidden and "." not in right):
        raise InvalidArgumentError(f"{described} has a repeated, unknown or missing output label.")
    shapes = [tuple([sizes[label] for label in labels]) for _, labels in terms]
    terms = [
        _Term(tensor if tensor._array.shape == shape else broadcast_to(tensor, shape), labels)
        for (tensor, labels), shape in zip(terms, shapes, strict=True)
    ]
    return terms, output, sizes


def einsum(
    equation: str, *inputs: TensorLike, optimize: str = "greedy", name: str | None = None
) -> Tensor:
    """Sums of products in Einstein's notation, such as `"bij,bjk->bik"`.

    Of several inputs, the pair with the smallest product goes first, whatever `optimize` says.
    """
    if not inputs:
        raise ValueError(f"einsum({equation!r}) needs at least one tensor.")
    terms, output, sizes = _parse(equation, operands("Einsum", inputs))
    terms = [term.without_repeats() for term in terms]

    def needed_after(pair: tuple[int, int]) -> set[Label]:
        return set(output).union(*[t.labels for i, t in enumerate(terms) if i not in pair])

    def cost(pair: tuple[int, int]) -> int:
        labels = {*terms[pair[0]].labels, *terms[pair[1]].labels} & needed_after(pair)
        return math.prod(sizes[label] for label in labels)

    while len(terms) > 1:
        first, second = pair = min(itertools.combinations(range(len(terms)), 2), key=cost)
        terms[first] = _product(terms[first], terms[second], needed_after(pair), sizes)
        del terms[second]
    return terms[0].summed_to(set(output)).arranged(*[[label] for label in output])


def tensordot(a: TensorLike, b: TensorLike, axes: Structure, name: str | None = None) -> Tensor:
    """The sum of products over two lists of axes, or over the last of `a` and first of `b`."""
    a, b = operands("Tensordot", (a, b))
    if isinstance(axes, int | np.integer) or getattr(axes, "ndim", 1) == 0:
        if not 0 <= int(axes) <= min(a.ndim, b.ndim):
            raise ValueError(f"Tensordot({a._describe()}, {b._describe()}): bad axes {axes}.")
        axes = range(-int(axes), 0), range(int(axes))
    if len(axes) != 2 or len(as_ints(axes[0])) != len(as_ints(axes[1])):
        raise ValueError(f"axes must be an integer, or two lists of one length, not {axes}.")
    left: list[Label] = [f"a{axis}" for axis in range(a.ndim)]
    right: list[Label] = [f"b{axis}" for axis in range(b.ndim)]
    sizes = dict(zip(left + right, a._array.shape + b._array.shape, strict=True))
    free = set(sizes)
    for i, j in zip(as_ints(axes[0]), as_ints(axes[1]), strict=True):
        pair = left[as_axis(i, a.ndim, "Tensordot")], right[as_axis(j, b.ndim, "Tensordot")]
        if sizes[pair[0]] != sizes[pair[1]] or not free.issuperset(pair):
            raise InvalidArgumentError(
                f"Tensordot({a._describe()}, {b._describe()}): bad axes {axes}."
            )
        free -= set(pair)
        right[j] = left[i]
    return _product(_Term(a, left), _Term(b, right), free, sizes).tensor
