"""Times models, single ops and the apply kernels on a GPU: `python -m benchmarks.gpu`.

Both frameworks use TensorFloat-32. If PyTorch is installed, it must be a CUDA build.
"""

import argparse
import contextlib
import importlib.util
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

from benchmarks import workloads
from benchmarks.worker import Worker, race
from eagerflow.kernels.cuda import count_gpus

LARGE = 1 << 26
GPT = ("model", ("gpt", [4, 512, 8], [16, 256]))
MODELS = {
    **{name: w for name, w in workloads.WORKLOADS.items() if w.program == "mlp"},
    "GPT": GPT,
    "ResNet": ("model", ("resnet", [[32, 64, 128], 2], [128, 33, 33, 3])),
    "separable": ("model", ("separable", [[32, 64, 128, 256]], [64, 65, 65, 3])),
    "LSTM": ("model", ("recurrent", ["LSTM", 512], [64, 64])),
    "GRU": ("model", ("recurrent", ["GRU", 512], [64, 64])),
    "Adam 64M": ("adam", (LARGE,)),
    "sparse Adagrad": workloads.WORKLOADS["sparse Adagrad"],
}
ROWS, IMAGES = (8192, 1024), (128, 32, 32, 32)
# Rows of `op_pairs`, forward and backward: one for each kind of kernel.
OPS = {
    f"{name}, {dtype}": ("single_op", (name, shape, dtype))
    for name, shape, dtype in [
        ("add a row", ROWS, "float32"),
        ("gelu", ROWS, "float16"),
        ("reduce_sum first", ROWS, "float32"),
        ("softmax", ROWS, "float32"),
        ("sparse cross-entropy", ROWS, "float32"),
        ("dropout", ROWS, "float32"),
        ("gather", ROWS, "float32"),
        ("matmul", ROWS, "float16"),
        ("conv2d", IMAGES, "float32"),
        ("max_pool2d", IMAGES, "float32"),
    ]
}


def _seconds(workers: list[Worker], program: str, args: Any) -> list[float]:
    return [statistics.median(x) for x in race(workers, program, args, 3, 0.1).values()]


def _compared(rows: dict[str, Any], frameworks: list[str], **environment: str) -> Iterator[str]:
    frameworks = frameworks + ["PyTorch"] * bool(importlib.util.find_spec("torch"))
    yield f"\n| µs | {' | '.join(frameworks)} |\n|{' --- |' * (1 + len(frameworks))}"
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(Worker(x, True, **environment)) for x in frameworks]
        for name, (program, args) in rows.items():
            times = _seconds(workers, program, args)
            yield f"| {name} | {' | '.join(f'{each * 1e6:.0f}' for each in times)} |"


def _apply_kernels() -> Iterator[str]:
    with Worker("eagerflow", on_gpu=True) as ours:
        bandwidth = 3 * 4 * LARGE / _seconds([ours], "addition", (LARGE,))[0]
        yield f"\nMemory: {bandwidth / 1e9:.0f} GB/s, for the sum of two tensors."
        for kind, (slots, _) in workloads.RAW_OPS.items():
            (seconds,) = _seconds([ours], "raw_op", (kind, LARGE, 0))
            arrays = 2 * len(slots.split()) + 3 - (kind == "AdagradDA")
            share = 4 * arrays * LARGE / seconds / bandwidth
            yield f"{kind}: {seconds * 1e6:.0f} µs, {share:.0%} of it"


def _lines() -> Iterator[str]:
    both = ["eagerflow", "ef.function"]
    yield from _compared(MODELS, both)
    yield from _compared({"GPT in bfloat16": GPT}, both, BENCH_MIXED="1")
    yield from _compared(OPS, both[:1])
    yield from _apply_kernels()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=7, help="no row starts after so many")
    deadline = time.monotonic() + 60 * parser.parse_args().minutes
    count, missing = count_gpus()
    if not count:
        sys.exit(f"The GPU benchmark did not run. {missing}")
    for line in _lines():
        print(line, flush=True)
        if time.monotonic() > deadline:
            sys.exit("Out of time: the other rows did not run. Give it more --minutes.")


if __name__ == "__main__":
    main()
