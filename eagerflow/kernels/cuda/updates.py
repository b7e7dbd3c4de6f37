"""Runs update rules: those of all variables in one launch. See `update_source` for its table."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import cupy
import numpy as np
from cupy.cuda import nvrtc, runtime

from eagerflow.kernels import Array, Prepare, Write, ceil_divide, indexing
from eagerflow.kernels.cuda import launch
from eagerflow.kernels.cuda.row_order import sorted_with_order
from eagerflow.kernels.cuda.update_source import (
    Kind,
    body_for,
    kind_of_counter,
    kind_of_finite_test,
    kind_of_rule,
)
from eagerflow.kernels.rule import Loop, Rule, scatter_rule

_PER_THREAD = 16  # elements, which share the cost of a rule's scalars in float64
_SHORTEST_TABLE = 32


class Pending:
    """An update that is ready. Calling it launches it alone, and `joined` launches many at once."""

    __slots__ = ("fields", "kind", "size", "states")

    def __init__(self, kind: Kind, size: int, states: list[Array], *fields: Array | int) -> None:
        if not all(state.flags.c_contiguous for state in states):
            raise TypeError("An update writes in place, so its states must be contiguous.")
        self.kind, self.size, self.states, self.fields = kind, size, states, fields

    def __call__(self) -> None:
        _launch_of([self])()


def _require_dtypes(arrays: Sequence[Array], dtypes: Sequence[np.dtype]) -> None:
    """Checks what the kernel cannot: its table holds only the arrays' addresses."""
    if [type(x) is cupy.ndarray and x.dtype for x in arrays] != list(dtypes):
        raise TypeError(f"The update is for arrays of {list(map(str, dtypes))} on the GPU.")


@functools.lru_cache(maxsize=1024)
def updater(rule: Rule, loop: Loop, dtypes: tuple[np.dtype, ...]) -> Prepare:
    """See `Backend.updater`."""
    kind, expected = kind_of_rule(rule.program, dtypes, loop), (np.dtype(np.float64), *dtypes)

    def prepare(scalars: Array, states: list[Array], grad: Array, indices: Array) -> Write:
        arrays = launch.contiguous(scalars), *states, launch.contiguous(grad)
        _require_dtypes(arrays, expected)
        if loop is Loop.DENSE:
            return Pending(kind, grad.size, states, *arrays)
        rows, order = sorted_with_order(indices)
        sizes = len(states[0]), math.prod(grad.shape[1:]), len(rows)
        size = states[0].size if loop is Loop.ALL_ROWS else grad.size
        return Pending(kind, size, states, *arrays, *sizes, rows, order)

    return prepare


def prepare_count(scalars: Array, states: list[Array], increment: Array, _: None) -> Write:
    _require_dtypes([increment], [states[0].dtype])
    return Pending(kind_of_counter(increment.dtype), 1, states, states[0], increment)


@functools.cache
def _longest_table() -> int:
    """A kernel's arguments may take 4 KB; since CUDA 12.1 and the Volta GPUs, 32."""
    is_new = runtime.driverGetVersion() >= 12010 and nvrtc.getVersion() >= (12, 1)
    return 4095 if is_new and int(cupy.cuda.Device().compute_capability) >= 70 else 512


def _launch_of(updates: Sequence[Pending]) -> Write:
    kinds: dict[Kind, int] = {}
    records: list[int] = []
    header, blocks = [len(updates)], 0
    for each in updates:
        header += blocks, 3 + 2 * len(updates) + len(records)
        records += kinds.setdefault(each.kind, len(kinds)), each.size
        records += [x if isinstance(x, int) else x.data.ptr for x in each.fields]
        blocks += launch.blocks_for(ceil_divide(each.size, _PER_THREAD))
    words = [*header, blocks, 0, *records]
    # The length is rounded up to a power of two, since each length compiles another kernel.
    length = min(max(1 << (len(words) - 1).bit_length(), _SHORTEST_TABLE), _longest_table())
    table = np.zeros(length, np.int64)
    table[: len(words)] = words
    write = launch.prepared(body_for(tuple(kinds)), blocks, {"table": table})
    return functools.partial(_launch_holding, write, updates)


def _launch_holding(write: Write, updates: Sequence[Pending]) -> None:
    """Launches. Taking `updates` keeps their arrays alive until then."""
    write()


def _batches(updates: Sequence[Pending]) -> Iterator[list[Pending]]:
    """The updates of each launch. Those run in no order, so no two may write the same state."""
    batch: list[Pending] = []
    written: set[int] = set()
    length = 3
    for each in updates:
        own, needs = {id(state) for state in each.states}, 4 + len(each.fields)
        if length + needs > _longest_table() or not written.isdisjoint(own):
            yield batch
            batch, written, length = [], set(), 3
        batch.append(each)
        written |= own
        length += needs
    yield batch


def joined(writes: list[Write]) -> list[Write]:
    """Compiled launches for these updates, and after them the writes of other devices."""
    ours = [each for each in writes if isinstance(each, Pending)]
    others = itertools.filterfalse(lambda each: isinstance(each, Pending), writes)
    return [*map(_launch_of, _batches(ours)), *others]


def all_finite(*arrays: Array) -> Array:
    result = cupy.ones((), bool)
    tests: list[Write] = []
    for x in map(launch.contiguous, arrays):
        if x.dtype.kind not in "biu":
            size = 2 * x.size if x.dtype.kind == "c" else x.size
            tests.append(Pending(kind_of_finite_test(x.dtype), size, [], x, result))
    for write in joined(tests):
        write()
    return result


def change_rows(
    ufunc: np.ufunc | None, loop: Loop, table: Array, rows: Array, values: Array
) -> None:
    """See `indexing.ROW_WRITERS`. CuPy's scatter is undefined or unordered for repeated rows."""
    values = cupy.broadcast_to(values, (len(rows), *table.shape[1:]))
    if table.dtype.kind in "iubc":  # generated kernels are for real floats
        on_host = cupy.asnumpy(table)
        indexing.combine_rows(ufunc, on_host, cupy.asnumpy(rows), cupy.asnumpy(values))
        table[...] = cupy.asarray(on_host)
        return
    prepare = updater(scatter_rule(ufunc), loop, (table.dtype, values.dtype))
    prepare(cupy.empty(0, np.float64), [table], values, rows)()


@functools.lru_cache(maxsize=256)
def _packing(positions: tuple[int, ...]) -> str:
    lines = [f"if (i == {at}) packed[i] = scalar{k}[0];" for k, at in enumerate(positions)]
    return "\n".join(["packed[i] = numbers[i];", *lines])


def packed(numbers: np.ndarray, scalars: dict[int, Array]) -> Array:
    """The host's float64 numbers on the GPU, with scalars that are there at some positions."""
    result = cupy.empty(len(numbers), np.float64)
    named = {f"scalar{k}": scalar for k, scalar in enumerate(scalars.values())}
    launch.for_each(_packing(tuple(scalars)), len(numbers), packed=result, numbers=numbers, **named)
    return result
