"""Event files, and which of them each thread writes to."""

from __future__ import annotations

import os
import struct
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self, TypeAlias

from eagerflow import errors
from eagerflow.core.conversion import as_tensor
from eagerflow.core.interpreters import note_beyond_ops
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.interrupts import block, imported, with_lock

_Condition: TypeAlias = "TensorLike | Callable[[], TensorLike]"


class _Current(threading.local):
    writer: SummaryWriter | None = None
    step: TensorLike | None = None
    condition: _Condition = True


current = _Current()


class SummaryWriter:
    """Where summaries go. Make one with `create_file_writer` or `create_noop_writer`."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._closed = False
        self._lock = threading.RLock()

    def set_as_default(self, step: TensorLike | None = None) -> None:
        """Sends this thread's summaries here, and sets the default step if one is given."""
        self._require_open()
        if self._path is not None:
            current.writer = self
            if step is not None:
                current.step = step

    @block
    def as_default(self, step: TensorLike | None = None) -> Iterator[Self]:
        """Sends this thread's summaries here inside a `with` block, with `step` as the default."""
        outer_writer, outer_step = current.writer, current.step
        self.set_as_default(step)
        try:
            yield self
        finally:
            current.writer = outer_writer
            if step is not None:
                current.step = outer_step

    def flush(self) -> None:
        """Does nothing: each summary is in the file as soon as it is written."""

    def close(self) -> None:
        """Refuses further summaries."""
        self._closed = self._path is not None

    def _require_open(self) -> None:
        if self._closed:
            raise RuntimeError("The SummaryWriter is already closed.")

    def _write(self, **fields: object) -> None:
        """Appends an event. tensorboardX's own writer queues them, and its flush does not wait."""
        try:
            imported("tensorboardX")
            from tensorboardX.proto.event_pb2 import Event
            from tensorboardX.record_writer import masked_crc32c
        except ImportError as error:
            raise ImportError(
                'Summaries need tensorboardX: pip install ".[tensorboard]" in a clone.'
            ) from error
        assert self._path is not None
        self._require_open()
        event = Event(wall_time=time.time(), **fields).SerializeToString()
        parts = struct.pack("<Q", len(event)), event
        record = b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with_lock(self._lock, self._append, self._path, record)

    @staticmethod
    def _append(path: Path, record: bytes) -> None:
        with open(path, "ab", buffering=0) as file:
            start = file.tell()
            try:
                while record:
                    record = record[file.write(record) :]
            except BaseException:
                file.truncate(start)  # half a record would hide all later ones
                raise


def create_file_writer(
    logdir: str | os.PathLike[str],
    max_queue: int | None = None,
    flush_millis: int | None = None,
    filename_suffix: str | None = None,
    name: str | None = None,
) -> SummaryWriter:
    """A writer for a new event file in `logdir`, which is made if need be.

    No summary waits in a queue, so any `max_queue` and `flush_millis` are met.
    """
    if logdir is None:
        raise ValueError("logdir must name a folder, not be None.")
    if "://" in os.fspath(logdir):
        raise errors.UnimplementedError(f"logdir must be a local folder, not {logdir!r}.")
    # TensorBoard reads a folder's files in the order of their names.
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    unique = f"{seconds}.{nanoseconds:09}.{os.urandom(4).hex()}"
    suffix = ".v2" if filename_suffix is None else filename_suffix
    writer = SummaryWriter()
    writer._path = Path(logdir, f"events.out.tfevents.{unique}{suffix}").absolute()
    writer._write(file_version="brain.Event:2")
    return writer


def create_noop_writer() -> SummaryWriter:
    """A writer that does nothing, not even take the place of the default one."""
    return SummaryWriter()


def flush(writer: SummaryWriter | None = None, name: str | None = None) -> None:
    """Flushes `writer`, or the default one."""
    writer = current.writer if writer is None else writer
    if isinstance(writer, SummaryWriter):
        writer.flush()
    elif writer is not None:
        raise ValueError(f"Expected a SummaryWriter, got {writer!r:.80}.")


@block
def record_if(condition: _Condition) -> Iterator[None]:
    """Inside a `with` block, writes only while `condition`, a bool or a function, is true."""
    outer, current.condition = current.condition, condition
    try:
        yield
    finally:
        current.condition = outer


def should_record_summaries() -> Tensor:
    """Whether a summary would be written now."""
    note_beyond_ops(
        "it writes summaries", "Return the values, and write them outside the function."
    )
    if current.writer is None:
        return as_tensor(False)
    condition = current.condition
    return as_tensor(bool(condition() if callable(condition) else condition))
