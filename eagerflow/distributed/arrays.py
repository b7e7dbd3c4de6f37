"""Collectives on host arrays, for ranks that have agreed on their dtypes and shapes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from eagerflow.distributed.world import world

_BUFFER = 1 << 23  # elements that are sent together, unless one array has more
_MOST_BYTES = 2**31 - 1  # in one message: before MPI 4, counts and offsets are C ints


def described(arrays: Sequence[np.ndarray]) -> str:
    """The dtypes and shapes, for `World.agree`."""
    return ", ".join(f"{x.dtype}{list(x.shape)}" for x in arrays)


def _sent_as(dtype: np.dtype) -> np.dtype:
    """16-bit floats add up in float32."""
    return np.dtype(np.float32) if dtype.itemsize == 2 and dtype.kind in "fV" else dtype


def _buffers(arrays: Sequence[np.ndarray]) -> Iterator[list[int]]:
    """The positions of the arrays that share each buffer."""
    for dtype in dict.fromkeys(_sent_as(x.dtype) for x in arrays):
        groups: dict[int, list[int]] = defaultdict(list)
        end = 0
        for position, array in enumerate(arrays):
            if _sent_as(array.dtype) == dtype:
                end += array.size
                groups[end // _BUFFER].append(position)
        yield from groups.values()


def _messages(vector: np.ndarray) -> list[np.ndarray]:
    """Views that cover it, each small enough to send."""
    step = _MOST_BYTES // vector.itemsize
    return [vector[start : start + step] for start in range(0, len(vector), step)]


def summed(arrays: Sequence[np.ndarray], divisor: int) -> list[np.ndarray]:
    """For each array, the sum over all ranks, divided by `divisor`."""
    job, results = world(), list(arrays)
    for positions in _buffers(arrays):
        ends = np.cumsum([arrays[i].size for i in positions])
        buffer = np.empty(ends[-1], _sent_as(arrays[positions[0]].dtype))
        for i, part in zip(positions, np.split(buffer, ends[:-1]), strict=True):
            results[i] = part.reshape(arrays[i].shape)
            if divisor == 1:
                results[i][...] = arrays[i]
            else:  # divides first, so that the sum cannot overflow
                np.multiply(arrays[i], 1 / divisor, out=results[i], dtype=buffer.dtype)
        for message in _messages(buffer):
            job.peers.Allreduce(job.mpi.IN_PLACE, message, job.mpi.SUM)
    return [y.astype(x.dtype, copy=False) for x, y in zip(arrays, results, strict=True)]


def _as_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _broadcast_in_place(array: np.ndarray, root: int) -> None:
    for message in _messages(_as_bytes(array)):
        world().peers.Bcast(message, root)


def gathered(array: np.ndarray) -> np.ndarray:
    """All ranks' rows, in the order of the ranks. Each may have any number."""
    job = world()
    counts = np.empty(job.size, np.int64)
    job.peers.Allgather(np.array([len(array)]), counts)
    result = np.empty((counts.sum(), *array.shape[1:]), array.dtype)
    if result.nbytes > _MOST_BYTES:  # each rank in turn sends its own part
        parts = np.split(result, np.cumsum(counts)[:-1])
        parts[job.rank][...] = array
        for root, part in enumerate(parts):
            _broadcast_in_place(part, root)
        return result
    sizes = counts * (result.nbytes // max(len(result), 1))
    job.peers.Allgatherv(_as_bytes(np.ascontiguousarray(array)), (_as_bytes(result), sizes))
    return result


def broadcast(array: np.ndarray, root: int) -> np.ndarray:
    """The root's array."""
    result = np.array(array, order="C")
    _broadcast_in_place(result, root)
    return result
