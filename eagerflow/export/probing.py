"""Chooses the sizes at which a function is recorded, and finds the axes that must be equal."""

from __future__ import annotations

import dis
import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType
from typing import NamedTuple, TypeAlias

from eagerflow import dtypes
from eagerflow.core.callers import Line, user_line
from eagerflow.export.graphs import Graph
from eagerflow.export.limits import limits_in
from eagerflow.export.merging import first_difference, other_ops_refusal
from eagerflow.export.recording import example, record
from eagerflow.export.refusals import Refusal, line_of_error
from eagerflow.export.signatures import Axis, Signature, output_names
from eagerflow.export.translation import ArrayPool, Translator

_FIRST_SIZES = (2, 4, 8, 16, 32, 64, 128, 224, 256)
# A power of two stays even through any number of strides, and the size after it stays odd.
_SIZES = (1, 2, 3, 4, 5, 7, 12, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257, 512, 1025, 2049)
_ALWAYS_TRIED = 17  # larger sizes are tried while a call is cheap
_LEAST_WORK = 1 << 22  # elements that a cheap call may compute; or twice those of the weights
_MOST_WORK = 1 << 27  # for a call that passes a limit
_MOST_LITERALS, _LARGEST_LITERAL = 8, 10_000
_LEAST_SIZES = 3
_MIXED_CALLS = 6
_MOST_SETS_TRIED = 64  # sets of axes to try together with an axis that cannot change alone

_Sizes: TypeAlias = tuple[int, ...]  # one for each dynamic axis
_Group: TypeAlias = tuple[int, ...]  # positions in that tuple


class Sample(NamedTuple):
    """The translation of one call."""

    sizes: _Sizes
    graph: Graph
    output_names: list[str]
    work: int  # how many elements the call computed


def _integer_literals(code: CodeType) -> Iterator[int]:
    """The integers that are written in a function, alone or in a test like `n in (50, 60)`."""
    # `co_consts` would not do: from Python 3.14 on, it lacks the integers below 256.
    for load, following in itertools.pairwise(dis.get_instructions(code)):
        if load.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            value = load.argval
            is_tested = following.opname == "CONTAINS_OP" and isinstance(value, tuple | frozenset)
            yield from [x for x in (value if is_tested else [value]) if type(x) is int]


def _literals_near(lines: Iterable[Line | None]) -> list[int]:
    """Sizes at which `n == 100` or `n > 3000` would show, in the functions with these lines."""
    caller = user_line()
    codes = {line.code for line in lines if line and not (caller and line.code is caller.code)}
    numbers = {x for code in codes for x in _integer_literals(code)}
    chosen = sorted([x for x in numbers if 1 < x <= _LARGEST_LITERAL])[-_MOST_LITERALS:]
    return [size for number in chosen for size in (number, number + 1)]


class Probe:
    """Records the function at many sizes.

    Afterwards it has the `samples`, the `groups` of axes that must be equal, and for each group the
    sizes that the function `accepted`.
    """

    def __init__(self, signature: Signature) -> None:
        self._signature, self._pool = signature, ArrayPool()
        self._literals: list[int] = []
        self._tried: dict[_Sizes, Sample | None] = {}
        self._error: Exception | None = None  # of the latest call that failed
        self._reference: Sample | None = None
        self._base = self._first_sizes()
        # The first call may have filled a cache, so it does not count.
        self._reference = self._tried[self._base] = self._call(self._base)
        groups = list(self._groups())
        self.groups: list[list[Axis]] = [[signature.axes[i] for i in each] for each in groups]
        self.accepted = [self._vary(group) for group in groups]
        if len(groups) > 1:
            self._mix(groups)
        self.samples = [self._reference, self._call(self._base)]
        self.samples += [x for sizes, x in self._tried.items() if x and sizes != self._base]

    def _call(self, sizes: _Sizes) -> Sample:
        shapes, specs = self._signature.shapes(sizes), self._signature.specs
        kinds = [dtypes.numpy_dtype(spec.dtype) for spec in specs]
        try:
            inputs = list(map(example, shapes, kinds))
            recorded = record(self._signature.call, inputs)
        except Exception:
            if not any(spec.dtype.is_integer for spec in specs):
                raise
            inputs = list(map(example, shapes, kinds, itertools.repeat(0)))  # 1 may be a bad index
            recorded = record(self._signature.call, inputs)
        translator = Translator(recorded, self._pool)
        if self._reference is None:
            self._literals = _literals_near(recorded.lines.values())
        sample = Sample(sizes, translator.graph, output_names(recorded.result), translator.work)
        if 1 not in sizes:
            self.require_same_ops(sample)
        return sample

    def require_same_ops(self, sample: Sample) -> None:
        """Raises unless the sample differs from the first one only in its numbers."""
        if (first := self._reference) is None:
            return
        nodes = first_difference(first.graph, sample.graph)
        if nodes is not None or sample.output_names != first.output_names:
            shown = [self._signature.described(each.sizes) for each in (sample, first)]
            raise other_ops_refusal(nodes or [], f"for {shown[0]} than for {shown[1]}")

    def _try(self, sizes: _Sizes) -> Sample | None:
        """The sample for these sizes, or None if the function raises for them."""
        if sizes not in self._tried:
            try:
                self._tried[sizes] = self._call(sizes)
            except Exception as error:
                self._tried[sizes], self._error = None, error
        return self._tried[sizes]

    def _first_sizes(self) -> _Sizes:
        """The smallest sizes that work. A leading axis is usually the batch, and can stay small."""
        is_leading = [axis == 0 for _, axis in self._signature.axes]
        first_error = None
        for size in _FIRST_SIZES:
            choices = [tuple([2 if leads else size for leads in is_leading])]
            if size <= _ALWAYS_TRIED or all(is_leading):
                choices.append((size,) * len(is_leading))
            for sizes in choices:
                if self._try(sizes):
                    return sizes
                first_error = first_error or self._error
        assert first_error is not None
        shown = self._signature.described(next(iter(self._tried)))
        others = f", and for each None up to {_FIRST_SIZES[-1]}" if is_leading else ""
        first_error.add_note(f"to_onnx called it on made-up inputs. It failed for {shown}{others}.")
        raise first_error

    def _with(self, group: _Group, size: int, others: Sequence[int] = ()) -> _Sizes:
        return tuple([size if i in group else old for i, old in enumerate(others or self._base)])

    def _groups(self) -> Iterator[_Group]:
        """The smallest sets of axes that can change while the others do not."""
        left, axes = list(range(len(self._base))), self._signature.axes
        while left:
            first, size = left[0], self._base[left[0]]
            equal = [i for i in left[1:] if self._base[i] == size]
            subsets = (x for n in range(len(equal) + 1) for x in itertools.combinations(equal, n))
            in_same_place = [i for i in equal if axes[i][1] == axes[first][1]]
            for others in [*itertools.islice(subsets, _MOST_SETS_TRIED), in_same_place, equal]:
                group = (first, *others)
                if self._try(self._with(group, size + 1)) or self._try(self._with(group, 2 * size)):
                    break
            else:
                raise self._too_few_sizes((first,), [size])
            left = [i for i in left if i not in group]
            yield group

    def _vary(self, group: _Group) -> list[int]:
        """Records with one group at many sizes, and returns those that the function accepts."""
        assert self._reference is not None
        nodes = self._reference.graph.all_nodes()
        weights = {
            id(x.array): x.array.size for n in nodes for x in n.inputs if x.array is not None
        }
        budget, base = max(_LEAST_WORK, 2 * sum(weights.values())), self._base[group[0]]
        accepted, work_for_one = [], 0.0
        multiples = base, 2 * base, 3 * base  # the function may accept only multiples of the base
        for size in sorted({*_SIZES, *multiples, *self._literals}):
            if size > max(_ALWAYS_TRIED, 3 * base) and work_for_one * size > budget:
                break
            if sample := self._try(self._with(group, size)):
                accepted.append(size)
                work_for_one = sample.work / size
        if len(accepted) < _LEAST_SIZES:
            raise self._too_few_sizes(group, accepted)
        return self._pass_limits(group, accepted)

    def _pass_limits(self, group: _Group, sizes: list[int]) -> list[int]:
        """Adds sizes beyond the limits that the recordings hold, such as that of `x[:4096]`."""
        samples = {n: x for n in sizes if n > 1 and (x := self._try(self._with(group, n)))}
        largest = max(samples)
        limits = limits_in([sample.graph for sample in samples.values()], largest)
        wanted = {size for n in limits for size in (n, n + 1, n + 2, 2 * n + 3, 3 * n + 5, 5 * n)}
        # A part of the work grows as a power of the size, which two recordings show.
        smaller = max([n for n in samples if 2 * n <= largest], default=min(samples))
        work, smaller_work = samples[largest].work + 1, samples[smaller].work + 1
        power = max(1, math.log(work / smaller_work) / math.log(largest / smaller))
        rate = abs(work - smaller_work) / (largest**power - smaller**power)
        affordable = [n for n in sorted(wanted) if rate * n**power <= _MOST_WORK]
        return sorted({*sizes, *[n for n in affordable if self._try(self._with(group, n))]})

    def _mix(self, groups: list[_Group]) -> None:
        """Changes all groups at once, which tells a sum of sizes from a product or a maximum."""
        chooser = random.Random(0)
        choices = [[size for size in each if size > 1][:6] for each in self.accepted]
        mixes = [[chooser.choice(each) for each in choices] for _ in range(_MIXED_CALLS)]
        for mix in [[each[0] for each in self.accepted], *mixes]:
            sizes = self._base
            for group, size in zip(groups, mix, strict=True):
                sizes = self._with(group, size, sizes)
            self._try(sizes)

    def _too_few_sizes(self, group: _Group, accepted: list[int]) -> Refusal:
        which = self._signature.axis_name(self._signature.axes[group[0]])
        reason = f"{which} is None, but of the sizes tried it works only for {accepted}"
        return Refusal(
            f"{reason}. Another gave {self._error!r}",
            "Give that axis a size in the signature.",
            line_of_error(self._error),
        )
