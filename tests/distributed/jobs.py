"""The scripts of the tests: `mpiexec -n N python -m tests.distributed.jobs NAME [arguments]`."""

import hashlib
import json
import os
import signal
import sys

import numpy as np
import threadpoolctl

import eagerflow as tf
from eagerflow import distributed
from eagerflow.distributed import arrays
from eagerflow.distributed.world import world
from eagerflow.kernels.cpu import pool

ROWS = 12


def report(**facts):
    os.write(1, json.dumps({"rank": distributed.rank(), **facts}).encode() + b"\n")


def train(mode="eager", folder=None, fault=None):
    """Dense and sparse weights, one that only the first row uses, and a step that overflows."""
    rank, size = distributed.rank(), distributed.size()
    tf.random.set_seed(rank)
    shapes = [(9, 3), (3, 2), (2,), (4,)]
    weights = table, kernel, rare, _ = [tf.Variable(tf.random.normal(s)) for s in shapes]
    weights = weights if mode == "eager" else [table, kernel]
    optimizer = tf.optimizers.LossScaleOptimizer(tf.optimizers.Adam(0.05), 4.0)
    done = tf.Variable(0)
    manager = folder and tf.train.CheckpointManager(
        tf.train.Checkpoint(w=weights, o=optimizer, done=done), folder, 2
    )
    if manager:
        manager.restore_or_initialize()
    distributed.broadcast_variables([table, kernel, rare])

    def step(ids, boost):
        with tf.GradientTape() as tape:
            scores = tf.tanh(tf.gather(table, ids) @ kernel)
            total = tf.reduce_sum((scores - 0.5) ** 2) * boost
            total += tf.reduce_sum(scores[0] * rare) if mode == "eager" and rank == 0 else 0.0
            loss = optimizer.scale_loss(total * size / ROWS)
        gradients = distributed.DistributedGradientTape(
            tape, sparse_as_dense=mode != "eager"
        ).gradient(loss, weights)
        assert isinstance(gradients[0], tf.IndexedSlices) == (mode == "eager")
        assert mode != "eager" or gradients.pop() is None
        # After the exchange, a rank that replays must round as one that records does.
        gradients[1] = gradients[1] * tf.exp(-(tf.tanh(gradients[1]) ** 2))
        optimizer.apply(gradients, weights[: len(gradients)])

    step, start = tf.function(step) if mode == "function" else step, int(done)
    for count in range(start, 10):
        if count == 6 and rank == size - 1:
            {
                "raise": lambda: 1 / 0,
                "exit": sys.exit,
                "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
            }.get(fault, int)()
        ids = np.random.default_rng(count).integers(0, 9, ROWS)
        # In one step, the last rank has a row more, while the first one replays as usual.
        cuts = np.arange(1, size) * (ROWS // size) - (np.arange(1, size) == size - 1) * (count == 8)
        step(
            np.split(ids, cuts)[rank], np.float32(np.inf if count == 3 and rank == size - 1 else 1)
        )
        done.assign_add(1)
        if manager and rank == 0:
            manager.save()
    values = np.concatenate([np.ravel(each) for each in (table, kernel, rare)])
    report(
        values=values.tolist(),
        bits=hashlib.sha256(values.tobytes()).hexdigest(),
        counts=[int(optimizer.iterations), float(optimizer.loss_scale), start],
        explanation=step.explain() if mode == "function" else "",
    )


def collectives():
    rank, x = distributed.rank(), tf.Variable([1.0, 2.0])
    with tf.GradientTape() as tape:
        mean = distributed.allreduce(x * (rank + 1))
    with distributed.DistributedGradientTape(tf.GradientTape(), op=distributed.Sum) as mixed:
        y = tf.gather(x, [1]) if rank else x * 10
    total = tf.function(lambda: distributed.allreduce(1, op=distributed.Sum))
    sparse = distributed.allreduce(tf.IndexedSlices([2.0], [rank], [3]))
    with distributed.DistributedGradientTape(tf.GradientTape()) as on_one:
        z = tf.gather(x, [1]) if rank else tf.constant(0.0)
    assert isinstance(on_one.gradient(z, x, unconnected_gradients="zero"), tf.IndexedSlices)
    results = {
        "mean": mean,
        "slope": tape.gradient(mean, x),
        "half": tf.cast(distributed.allreduce(tf.constant(6e4, tf.float16)), tf.float32),
        "rows": distributed.allgather(tf.fill([rank, 2], rank)),
        "totals": [total() for _ in range(3)],
        "sparse": tf.convert_to_tensor(sparse),
        "mixed": tf.convert_to_tensor(mixed.gradient(y, x)),
        "local": [distributed.local_rank(), distributed.local_size()],
        "threads": max(
            [pool.threads(), *[each["num_threads"] for each in threadpoolctl.threadpool_info()]]
        ),
    }
    results |= long_messages()
    report(**{name: np.asarray(value).tolist() for name, value in results.items()})


def long_messages():
    """With a limit of 20 bytes in place of 2 GiB, and an MPI that refuses more."""

    class Limited:
        def __getattr__(self, name):
            def checked(*args):
                buffers = [x[0] if isinstance(x, tuple) else x for x in args]
                is_data = name in ("Allreduce", "Allgatherv", "Bcast")
                assert not is_data or all(x.nbytes <= 20 for x in buffers if type(x) is np.ndarray)
                return getattr(peers, name)(*args)

            return checked

    peers, limit, rank = world().peers, arrays._MOST_BYTES, distributed.rank()
    world().peers, arrays._MOST_BYTES = Limited(), 20
    v = tf.Variable(np.arange(7.0) * (rank + 1))
    total = distributed.allreduce(v, op=distributed.Sum)
    rows = distributed.allgather(tf.reshape(tf.range(6 * rank) + rank, [-1, 3]))
    distributed.broadcast_variables([v], 1)
    world().peers, arrays._MOST_BYTES = peers, limit
    return {"long total": total, "long rows": rows, "long shared": v}


def restored_alone(folder):
    w, optimizer = tf.Variable([1.0]), tf.optimizers.Adam()
    optimizer.build([w])
    path = tf.train.Checkpoint(w=w, o=optimizer).write(f"{folder}/{distributed.rank()}")
    optimizer = tf.optimizers.Adam()
    if distributed.rank() == 0:
        tf.train.Checkpoint(w=w, o=optimizer).restore(path)
    distributed.broadcast_variables([w, *optimizer.variables])


def misfit():
    w = tf.Variable(tf.ones([2, 3] if distributed.rank() else [3, 2]))
    with tf.GradientTape() as tape:
        y = w * w
    distributed.DistributedGradientTape(tape).gradient(y, w)


if __name__ == "__main__":
    distributed.init()
    globals()[sys.argv[1]](*sys.argv[2:])
    assert ("mpi4py" in sys.modules) == (distributed.size() > 1)
