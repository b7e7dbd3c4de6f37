"""Data-parallel training over MPI, in Horovod's form: `mpiexec -n 4 python train.py`."""

from eagerflow.distributed.collectives import (
    Average,
    Sum,
    allgather,
    allreduce,
    broadcast_variables,
)
from eagerflow.distributed.gradients import DistributedGradientTape
from eagerflow.distributed.world import init, local_rank, local_size, rank, size
from eagerflow.namespaces import explain_missing_names

__all__ = [
    "Average",
    "DistributedGradientTape",
    "Sum",
    "allgather",
    "allreduce",
    "broadcast_variables",
    "init",
    "local_rank",
    "local_size",
    "rank",
    "size",
]

explain_missing_names(__name__)
