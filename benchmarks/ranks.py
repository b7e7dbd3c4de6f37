"""Two ranks beside one single-threaded process, on the large MLP: `python -m benchmarks.ranks`.

Each rank has the whole batch of the one process, so 100% would mean twice the examples a second.
"""

import itertools
import operator
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import eagerflow as tf
from benchmarks import workloads
from eagerflow import distributed


def work() -> None:
    """Prints the median time of a step, and of an allreduce of as many values as it has weights."""
    distributed.init()
    weights, batches = workloads.mlp(*workloads.WORKLOADS["large MLP"].args)
    weights, optimizer = list(map(tf.Variable, weights)), tf.optimizers.Adam()
    batches = itertools.cycle([tuple(map(tf.constant, each)) for each in batches])

    def step() -> None:
        x, labels = next(batches)
        with tf.GradientTape() as tape:
            for w, b in zip(weights[:-2:2], weights[1:-2:2], strict=True):
                x = tf.nn.relu(x @ w + b)
            logits = x @ weights[-2] + weights[-1]
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        optimizer.apply(distributed.DistributedGradientTape(tape).gradient(loss, weights), weights)

    values, medians = tf.concat([tf.reshape(w, [-1]) for w in weights], 0), []
    for action in (step, lambda: distributed.allreduce(values)):
        times = []
        for _ in range(40):
            start = time.perf_counter()
            action()
            times.append(time.perf_counter() - start)
        medians.append(statistics.median(times))
    if distributed.rank() == 0:
        print(*medians)


def main() -> None:
    command = [sys.executable, "-m", "benchmarks.ranks", "work"]
    single = os.environ | {"NUMBA_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    launcher = [str(Path(sys.executable).with_name("mpiexec")), "-n", "2"]
    rounds = []
    for _ in range(21):
        alone = subprocess.check_output(command, env=single).split()[0]
        rounds.append(
            list(map(float, [alone, *subprocess.check_output(launcher + command).split()]))
        )
    one, two, exchange = zip(*rounds, strict=True)
    for name, times in [("one rank", one), ("two ranks", two), ("allreduce alone", exchange)]:
        print(f"{name}: {1e3 * statistics.median(times):.1f} ms")
    print(f"efficiency: {statistics.median(map(operator.truediv, one, two)):.0%}")


if __name__ == "__main__":
    work() if sys.argv[1:] else main()
