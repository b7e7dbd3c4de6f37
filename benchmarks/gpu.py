"""Times the apply kernels and the MLPs on a GPU, beside PyTorch: `python -m benchmarks.gpu`."""

import importlib.util
import statistics
import sys

from benchmarks import workloads
from benchmarks.worker import Worker, race
from eagerflow.kernels.cuda import count_gpus

LARGE = 1 << 26


def main() -> None:
    count, missing = count_gpus()
    if not count:
        sys.exit(f"The GPU benchmark did not run. {missing}")
    with Worker("eagerflow", on_gpu=True) as ours:
        bandwidth = (
            3 * 4 * LARGE / statistics.median(race([ours], "addition", (LARGE,))["eagerflow"])
        )
        print(f"Memory: {bandwidth / 1e9:.0f} GB/s, for the sum of two tensors.")
        for kind, (slots, _) in workloads.RAW_OPS.items():
            seconds = statistics.median(
                race([ours], "raw_op", (kind, LARGE, 0), 3, 0.1)["eagerflow"]
            )
            arrays = 2 * len(slots.split()) + 3 - (kind == "AdagradDA")
            share = 4 * arrays * LARGE / seconds / bandwidth
            print(f"{kind}: {seconds * 1e6:.0f} µs, {share:.0%} of it")
        if not importlib.util.find_spec("torch"):
            sys.exit("The comparison did not run: PyTorch is not installed.")
        steps = {name: w[:2] for name, w in workloads.WORKLOADS.items() if w.program == "mlp"}
        with Worker("PyTorch", on_gpu=True) as theirs:
            for name, (program, args) in {**steps, "Adam 64M": ("adam", (LARGE,))}.items():
                first, second = map(statistics.median, race([ours, theirs], program, args).values())
                print(f"{name}: {first * 1e6:.0f} µs, {first / second:.2f} of PyTorch's time")


main()
