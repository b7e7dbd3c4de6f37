"""The processes of a job: who they are, how they share a machine, and how they end together."""

from __future__ import annotations

import atexit
import functools
import hashlib
import os
import sys
import time
from types import TracebackType
from typing import Any

import numpy as np

from eagerflow import errors
from eagerflow.interrupts import imported
from eagerflow.kernels.cpu import pool
from eagerflow.tracing import fusion

_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_ENDING = "ending its script"


@functools.lru_cache(maxsize=256)
def _fingerprint(intent: str) -> int:
    return int.from_bytes(hashlib.blake2b(intent.encode(), digest_size=7).digest())


class World:
    """This process's place in the job. Alone, `mpi` and `peers` are None."""

    def __init__(self, mpi: Any = None) -> None:
        self.mpi, self.peers = mpi, mpi and mpi.COMM_WORLD.Dup()
        self.rank, self.size, self.local_rank, self.local_size = 0, 1, 0, 1
        if mpi is not None:
            self.rank, self.size = self.peers.rank, self.peers.size
            neighbours = self.peers.Split_type(mpi.COMM_TYPE_SHARED)
            self.local_rank, self.local_size = neighbours.rank, neighbours.size
            _share_cores(neighbours)

    def agree(self, intent: str) -> None:
        """Raises on every rank unless all are about to do the same. MPI itself would hang."""
        # One maximum gives the largest fingerprint and, negated, the smallest.
        extremes = np.array([_fingerprint(intent), -_fingerprint(intent)])
        request = self.peers.Iallreduce(self.mpi.IN_PLACE, extremes, self.mpi.MAX)
        while not request.Test():  # a rank that waits must leave its core to the others
            time.sleep(0.01 if intent == _ENDING else 0)
        if extremes[0] != -extremes[1]:
            intents = self.peers.allgather(intent)
            distinct = dict.fromkeys(intents)
            lines = [f"  rank {intents.index(each)}: {each:.600}" for each in distinct]
            raise errors.InvalidArgumentError("\n".join(["The ranks disagree:", *lines]))

    def abort(self, reason: str) -> None:
        """Ends every rank."""
        print(f"eagerflow: rank {self.rank} ends the job: {reason}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        time.sleep(0.2)  # for the launcher to pass that on
        self.peers.Abort(1)

    def guard(self) -> None:
        """From now on, a rank that raises or exits early does not leave the others waiting."""
        owner, report = os.getpid(), sys.excepthook

        def on_error(
            kind: type[BaseException], error: BaseException, trace: TracebackType | None
        ) -> None:
            report(kind, error, trace)
            if os.getpid() == owner:
                self.abort(f"it raised {kind.__name__}.")

        def on_exit() -> None:
            try:
                if os.getpid() == owner and not self.mpi.Is_finalized():
                    self.agree(_ENDING)
            except errors.InvalidArgumentError as disagreement:
                self.abort(f"it exited early. {disagreement}")

        sys.excepthook = on_error
        atexit.register(on_exit)


def _share_cores(neighbours: Any) -> None:
    """Limits this rank's threads to its share. A core is split among the ranks that may use it."""
    threadpoolctl = imported("threadpoolctl")
    has_affinity = hasattr(os, "sched_getaffinity")
    mine = os.sched_getaffinity(0) if has_affinity else set(range(os.cpu_count() or 1))
    everyones = neighbours.allgather(mine)
    users = [sum(core in cores for cores in everyones) for core in mine]
    share = max(int(sum(1 / count for count in users) + 1e-9), 1)
    pool.limit_threads(share)
    for library in threadpoolctl.ThreadpoolController().lib_controllers:
        library.set_num_threads(min(share, library.num_threads))


_joined: list[World] = []


def init() -> None:
    """Joins the job that `mpiexec` started. Without one, this is a job of one, and needs no MPI."""
    if _joined:
        return
    launched = max(int(os.environ.get(name, 1)) for name in _SIZE_VARIABLES)
    if launched == 1 and "PMIX_RANK" not in os.environ:
        _joined.append(World())
        return
    try:
        MPI = imported("mpi4py.MPI")
    except ImportError as error:
        raise ImportError('Several ranks need mpi4py: pip install ".[mpi]" in a clone.') from error
    if MPI.COMM_WORLD.size < launched:
        raise errors.FailedPreconditionError(
            f"{launched} processes were started, but MPI sees {MPI.COMM_WORLD.size}. Use the "
            "mpiexec of the MPI that mpi4py loads."
        )
    _joined.append(World(MPI if MPI.COMM_WORLD.size > 1 else None))
    if _joined[0].size > 1:
        _joined[0].guard()
        fusion.round_as_eagerly()  # one rank may replay a call that another runs eagerly


def world() -> World:
    """The job that `init` has joined."""
    if not _joined:
        raise errors.FailedPreconditionError("Call distributed.init() first.")
    return _joined[0]


def has_other_ranks() -> bool:
    """Whether this process has joined a job of several. Before `init`, it is False."""
    return bool(_joined) and _joined[0].size > 1


def rank() -> int:
    """This process's number, from 0."""
    return world().rank


def size() -> int:
    """The number of processes."""
    return world().size


def local_rank() -> int:
    """This process's number among those on its machine, as for picking a GPU."""
    return world().local_rank


def local_size() -> int:
    """The number of processes on this machine."""
    return world().local_size
