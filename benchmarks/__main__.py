"""Prints eagerflow's times beside those of TensorFlow, PyTorch and JAX, as Markdown tables."""

import argparse
import compileall
import contextlib
import operator
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import threadpoolctl

from benchmarks import limits, sweep, workloads
from benchmarks.worker import Times, Worker, race, require_same
from benchmarks.workloads import NEARBY, RAW_OPS, ROW_WIDTH, SPARSE_RAW_OPS, WORKLOADS, Workload

# Each is timed eagerly beside PyTorch, and with `function` beside the fastest of all its peers.
OURS = ["eagerflow", "ef.function"]
MODEL_PEERS = ["PyTorch", "torch.compile", "jax.jit", "tf.function"]
STEP_PEERS = ["PyTorch", "TF eager", "jax.jit", "tf.function", "TF XLA"]
# JAX has no version of these programs, so XLA gets to compile TensorFlow's.
WITHOUT_JAX = ("cnn", "transformer", "physics", "jacobian")
PACKAGES = {
    "eagerflow": "eagerflow",
    "PyTorch": "torch",
    "TF eager": "tensorflow",
    "jax.jit": "jax",
}


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def shown(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e6:.3g} µs" if seconds < 0.9995e-3 else f"{seconds * 1e3:.4g} ms"


def typical(times: Times, framework: str) -> str:
    return shown(statistics.median(times[framework])) if framework in times else ""


def ratio_to(peer: str, times: Times, ours: str = "eagerflow") -> float:
    """Round by round, because a shared machine's speed drifts over seconds."""
    return statistics.median(map(operator.truediv, times[ours], times[peer]))


def ratio_to_fastest(times: Times, ours: str, peers: list[str]) -> str:
    return f"{max(ratio_to(peer, times, ours) for peer in peers if peer in times):.2f}"


def floor(workload: Workload, flops: float, bandwidth: float) -> float | None:
    """The time that the products alone, or the memory traffic alone, would take."""
    if workload.program == "mlp":
        return workloads.matmul_flops(*workload.args) / flops
    if workload.program == "adam":
        return 7 * 4 * workload.args[0] / bandwidth
    if workload.program == "sparse_adagrad":
        return 5 * 4 * workload.args[1] * workload.args[2] / bandwidth
    return None


def comparison_header(kind: str, peers: list[str], last: str) -> None:
    header(kind, "eager", "÷ PyTorch", "`function`", "÷ fastest peer", *peers, last)


def comparison(times: Times, peers: list[str]) -> list[str]:
    return [
        typical(times, "eagerflow"),
        f"{ratio_to('PyTorch', times):.2f}",
        typical(times, "ef.function"),
        ratio_to_fastest(times, "ef.function", peers),
        *[typical(times, peer) for peer in peers],
    ]


def steps(table: dict[str, Workload], peers: list[str], flops: float, bandwidth: float) -> None:
    comparison_header("workload", peers, "floor")
    for name, workload in table.items():
        # Keras's sparse result is not comparable: it mishandles repeated rows.
        entered = ["PyTorch"] if workload.program == "sparse_adagrad" else peers
        entered = [x for x in entered if x != "TF XLA" or workload.program in WITHOUT_JAX]
        with contextlib.ExitStack() as stack:
            times = race([stack.enter_context(Worker(x)) for x in OURS + entered], *workload)
        row(name, *comparison(times, peers), shown(floor(workload, flops, bandwidth)))


def models(table: dict[str, Workload], peers: list[str]) -> None:
    comparison_header("model", peers, "memory ÷ PyTorch")
    for name, workload in table.items():
        with contextlib.ExitStack() as stack:
            workers = {each: stack.enter_context(Worker(each)) for each in OURS + peers}
            times = race(list(workers.values()), *workload)
            memory = workers["eagerflow"].ask("peak_bytes") / workers["PyTorch"].ask("peak_bytes")
        row(name, *comparison(times, peers), f"{memory:.2f}")


def fits(table: dict[str, tuple[Any, ...]]) -> None:
    frameworks = [f"Keras on {each}" for each in ("eagerflow", "jax", "tensorflow", "torch")]
    header("a step of `fit`", *frameworks, "÷ fastest peer")
    for name, args in table.items():
        with contextlib.ExitStack() as stack:
            epochs = race([stack.enter_context(Worker(x)) for x in frameworks], "fit", args, 3)
        times = {each: [epoch / args[-1] for epoch in epochs[each]] for each in frameworks}
        cells = [typical(times, each) for each in frameworks]
        row(name, *cells, ratio_to_fastest(times, frameworks[0], frameworks[1:]))


def lora() -> None:
    """A step of fine-tuning the tutorials' model. The first run downloads it."""
    from tutorials import gpt2

    models({"DistilGPT2": Workload("lora", (str(gpt2.download()), 8, 4, 64))}, ["PyTorch"])


def first_calls() -> None:
    """The calls up to and including the first replay, in a new process, which loads Numba too."""
    header("first three calls with `function`", "cold cache", "warm cache")
    for name in ("small MLP", "medium MLP", "large MLP"):
        cold, warm = [], []
        for _ in range(3):
            with tempfile.TemporaryDirectory() as folder:
                for times in (cold, warm):
                    with Worker("plain ef.function", EAGERFLOW_CACHE_DIR=folder) as worker:
                        times.append(worker.ask("first_calls", "mlp", WORKLOADS[name].args))
        row(name, *[f"{statistics.median(times):.2f} s" for times in (cold, warm)])


def varying(table: dict[str, tuple[Any, ...]]) -> None:
    """Whole runs on batches of varying length, from a cold cache: compiling must repay itself."""
    frameworks = eager, replayed = "eagerflow", "plain ef.function"
    header("varying lengths", "pass", "eager", "with `function`", "÷ eager")
    for name, args in table.items():
        first: Times = {each: [] for each in frameworks}
        second: Times = {each: [] for each in frameworks}
        for _ in range(3):
            losses = {}
            for framework in frameworks:
                with (
                    tempfile.TemporaryDirectory() as folder,
                    Worker(framework, EAGERFLOW_CACHE_DIR=folder) as worker,
                ):
                    seconds, losses[framework] = zip(*worker.ask("two_passes", *args), strict=True)
                first[framework].append(seconds[0])
                second[framework].append(seconds[1])
            for result, expected in zip(losses[replayed], losses[eager], strict=True):
                require_same(name, replayed, result, expected)
        for label, times in (("first", first), ("second", second)):
            cells = [f"{statistics.median(times[each]):.2f} s" for each in frameworks]
            row(name, label, *cells, f"{ratio_to(eager, times, replayed):.2f}")


def layers() -> None:
    header("MLP", "of layers", "of ops", "ratio")
    for name in ("small MLP", "medium MLP"):
        with Worker("eagerflow") as first, Worker("eagerflow") as second:
            times: Times = {"eagerflow": [], "ops": []}
            first.ask("mlp_of_layers", *WORKLOADS[name].args)
            second.ask("mlp", *WORKLOADS[name].args)
            for _ in range(15):
                for label, worker in zip(times, (first, second), strict=True):
                    times[label].append(worker.time(0.15))
        row(name, *[typical(times, each) for each in times], f"{ratio_to('ops', times):.2f}")


def imports() -> None:
    """Each package is imported from bytecode. pip has compiled the peers' on installing them."""
    compileall.compile_dir(Path(__file__).parents[1] / "eagerflow", quiet=1)
    script = (
        "import time; start = time.perf_counter(); import {}; print(time.perf_counter() - start)"
    )
    times: Times = {framework: [] for framework in PACKAGES}
    for _ in range(7):
        for framework, package in PACKAGES.items():
            command = [sys.executable, "-c", script.format(package)]
            times[framework].append(
                float(subprocess.check_output(command, stderr=subprocess.DEVNULL))
            )
    header("", *PACKAGES, "÷ PyTorch")
    row("import", *[typical(times, each) for each in times], f"{ratio_to('PyTorch', times):.2f}")


def kernels() -> None:
    large, rows = 1 << 24, 4096
    header("raw op", "1,000 weights", "TF", "16M weights", "TF", "our GB/s")
    with Worker("eagerflow") as ours, Worker("TF eager") as theirs:
        for sparse in (False, True):
            for kind in SPARSE_RAW_OPS if sparse else RAW_OPS:
                cells = []
                for size, count in (
                    ((1024, 16), (large, rows)) if sparse else ((1000, 0), (large, 0))
                ):
                    times = race([ours, theirs], "raw_op", (kind, size, count), 5, 0.1)
                    slower = " SLOWER" if ratio_to("TF eager", times) > 1 else ""
                    cells += [typical(times, "eagerflow") + slower, typical(times, "TF eager")]
                arrays = 2 * (1 + len(RAW_OPS[kind][0].split())) + 1  # read, written, gradient
                arrays -= kind == "AdagradDA"  # it never reads the variable
                moved = 4 * arrays * (rows * ROW_WIDTH if sparse else large)
                rate = moved / statistics.median(times["eagerflow"])
                row("Sparse" * sparse + kind, *cells, f"{rate / 1e9:.0f}")


def lazy() -> None:
    header("lazy Adam on 4,096 rows of 64, in a table of", "eagerflow")
    for height in (100_000, 1_000_000, 4_000_000):
        with Worker("eagerflow") as ours:
            row(
                f"{height:,} rows",
                typical(race([ours], "lazy_adam", (height, 64, 4096)), "eagerflow"),
            )


def main() -> None:
    parts = [
        "models",
        "other-models",
        "lora",
        "fit",
        "sweep",
        "steps",
        "nearby",
        "layers",
        "first",
        "varying",
        "import",
        "kernels",
        "lazy",
    ]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="tables to print")
    parser.add_argument("--torch-only", action="store_true", help="only eager PyTorch as a peer")
    parser.add_argument("--rows", default="", help="a regular expression for the workloads' names")
    options = parser.parse_args()

    def chosen(table: dict[str, Any]) -> dict[str, Any]:
        return {name: each for name, each in table.items() if re.search(options.rows, name)}

    flops, bandwidth = limits.flops_per_second(), limits.bytes_per_second()
    blas = [each.get("architecture") for each in threadpoolctl.threadpool_info()]
    versions = [f"{name} {version(name)}" for name in ("numpy", "numba", "torch", "keras", "jax")]
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, {', '.join(versions)}")
    print(f"BLAS {blas}: {flops / 1e9:.0f} GFLOP/s. Memory: {bandwidth / 1e9:.0f} GB/s.")
    last_peer = 1 if options.torch_only else None
    if "models" in options.only:
        models(chosen(workloads.MODELS), MODEL_PEERS[:last_peer])
    if "other-models" in options.only:
        models(chosen(workloads.OTHER_MODELS), MODEL_PEERS[:last_peer])
    if "lora" in options.only:
        lora()
    if "fit" in options.only:
        fits(chosen(workloads.FITS))
    if "sweep" in options.only:
        sweep.report()
    if "steps" in options.only:
        steps(chosen(WORKLOADS), STEP_PEERS[:last_peer], flops, bandwidth)
    if "nearby" in options.only:
        peers = [each for each in STEP_PEERS if each != "TF eager"]
        steps(chosen(NEARBY), peers[:last_peer], flops, bandwidth)
    if "layers" in options.only:
        layers()
    if "first" in options.only:
        first_calls()
    if "varying" in options.only:
        varying(chosen(workloads.VARYING))
    if "import" in options.only:
        imports()
    if "kernels" in options.only:
        kernels()
    if "lazy" in options.only:
        lazy()


if __name__ == "__main__":
    main()
