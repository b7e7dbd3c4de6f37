"""Prints eagerflow's times beside those of TensorFlow, PyTorch and JAX, as Markdown tables."""

import argparse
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
from typing import Any

import threadpoolctl

from benchmarks import limits, sweep, workloads
from benchmarks.worker import Times, Worker, race, require_same
from benchmarks.workloads import NEARBY, RAW_OPS, ROW_WIDTH, SPARSE_RAW_OPS, WORKLOADS, Workload

FRAMEWORKS = ["eagerflow", "PyTorch", "ef.function", "TF eager", "tf.function", "jax.jit"]
COMPILERS = ["torch.compile", "jax.jit", "tf.function"]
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


def verdict(
    times: Times, target: float, peer: str = "PyTorch", ours: str = "eagerflow"
) -> list[str]:
    ratio = ratio_to(peer, times, ours)
    return [f"{ratio:.2f}", f"{target}{'' if ratio <= target else ' MISSED'}"]


def floor(workload: Workload, flops: float, bandwidth: float) -> float | None:
    """The time that the products alone, or the memory traffic alone, would take."""
    if workload.program == "mlp":
        return workloads.matmul_flops(*workload.args) / flops
    if workload.program == "adam":
        return 7 * 4 * workload.args[0] / bandwidth
    if workload.program == "sparse_adagrad":
        return 5 * 4 * workload.args[1] * workload.args[2] / bandwidth
    return None


def steps(
    table: dict[str, Workload],
    frameworks: list[str],
    flops: float,
    bandwidth: float,
    with_peers: bool,
) -> None:
    header("workload", *frameworks, "floor", "÷ PyTorch", "target")
    replayed = []
    for name, workload in table.items():
        # Keras's sparse result is not comparable: it mishandles repeated rows.
        sparse = workload.program == "sparse_adagrad"
        with contextlib.ExitStack() as stack:
            entered = frameworks[: 3 if sparse else None]
            entered += (
                [workload.peer[0]]
                if workload.peer and workload.peer[0] not in entered and with_peers
                else []
            )
            workers = [stack.enter_context(Worker(each)) for each in entered]
            times = race(workers, workload.program, workload.args)
        cells = [typical(times, framework) for framework in frameworks]
        peer, target = workload.peer or ("", 0)
        against = (
            [peer, typical(times, peer), *verdict(times, target, peer, "ef.function")]
            if peer in times
            else [""] * 4
        )
        gain = f"{ratio_to('eagerflow', times, 'ef.function'):.2f}"
        replayed.append([name, typical(times, "ef.function"), gain, *against])
        row(
            name, *cells, shown(floor(workload, flops, bandwidth)), *verdict(times, workload.target)
        )
    header("with `function`", "time", "÷ eager", "peer", "its time", "÷ peer", "target")
    for cells in replayed:
        row(*cells)


def models(table: dict[str, Workload]) -> None:
    header("model", "eagerflow", "PyTorch", "÷ PyTorch", "target", "peak memory", "PyTorch's")
    for name, workload in table.items():
        with Worker("eagerflow") as ours, Worker("PyTorch") as theirs:
            times = race([ours, theirs], workload.program, workload.args, 7)
            peaks = [f"{each.ask('peak_bytes') / 1e6:.0f} MB" for each in (ours, theirs)]
        row(
            name,
            *[typical(times, each) for each in times],
            *verdict(times, workload.target),
            *peaks,
        )


def compiled_models(table: dict[str, Workload], peers: list[str]) -> None:
    frameworks = ["ef.function", *peers]
    header("model", *frameworks, *[f"÷ {peer}" for peer in peers], "target")
    for name, workload in table.items():
        with contextlib.ExitStack() as stack:
            workers = [stack.enter_context(Worker(each)) for each in frameworks]
            times = race(workers, workload.program, workload.args, 7)
        ratios = {peer: ratio_to(peer, times, "ef.function") for peer in peers}
        peer, target = workload.peer or ("", 0)
        row(
            name,
            *[typical(times, each) for each in frameworks],
            *[f"{ratio:.2f}" for ratio in ratios.values()],
            f"{target} of {peer}{' MISSED' * (ratios[peer] > target)}" if peer in ratios else "",
        )


def fits(table: dict[str, tuple[Any, ...]]) -> None:
    frameworks = [f"Keras on {each}" for each in ("eagerflow", "jax", "tensorflow", "torch")]
    header("a step of `fit`", *frameworks, "÷ JAX", "target")
    for name, args in table.items():
        with contextlib.ExitStack() as stack:
            epochs = race([stack.enter_context(Worker(x)) for x in frameworks], "fit", args, 3)
        times = {each: [epoch / args[-1] for epoch in epochs[each]] for each in frameworks}
        cells = [typical(times, each) for each in frameworks]
        row(name, *cells, *verdict(times, 1.0, frameworks[1], frameworks[0]))


def lora() -> None:
    """A step of fine-tuning the tutorials' model. The first run downloads it."""
    from tutorials import gpt2

    workload = Workload("lora", (str(gpt2.download()), 8, 4, 64), 1.0)
    models({"DistilGPT2 with LoRA, 4 x 64 tokens": workload})


def first_calls() -> None:
    """The calls up to and including the first replay, in a new process, which loads Numba too."""
    header("first three calls with `function`", "cold cache", "target", "warm cache", "target")
    for name in ("small MLP", "medium MLP", "large MLP"):
        cold, warm = [], []
        for _ in range(3):
            with tempfile.TemporaryDirectory() as folder:
                for times in (cold, warm):
                    with Worker("plain ef.function", EAGERFLOW_CACHE_DIR=folder) as worker:
                        times.append(worker.ask("first_calls", "mlp", WORKLOADS[name].args))
        medians = statistics.median(cold), statistics.median(warm)
        cells = [
            (f"{t:.2f} s", f"{most} s{' MISSED' * (t > most)}")
            for t, most in zip(medians, (3, 1), strict=True)
        ]
        row(name, *cells[0], *cells[1])


def varying(table: dict[str, tuple[Any, ...]]) -> None:
    """Whole runs on batches of varying length, from a cold cache: compiling must repay itself."""
    frameworks = eager, replayed = "eagerflow", "plain ef.function"
    header("varying lengths", "pass", "eager", "with `function`", "÷ eager", "target")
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
        for label, times, target in (("first", first, 1.2), ("second", second, 1.0)):
            cells = [f"{statistics.median(times[each]):.2f} s" for each in frameworks]
            row(name, label, *cells, *verdict(times, target, eager, replayed))


def layers() -> None:
    header("MLP", "of layers", "of ops", "ratio", "target")
    for name in ("small MLP", "medium MLP"):
        with Worker("eagerflow") as first, Worker("eagerflow") as second:
            times: Times = {"eagerflow": [], "ops": []}
            first.ask("mlp_of_layers", *WORKLOADS[name].args)
            second.ask("mlp", *WORKLOADS[name].args)
            for _ in range(15):
                for label, worker in zip(times, (first, second), strict=True):
                    times[label].append(worker.time(0.15))
        row(name, *[typical(times, each) for each in times], *verdict(times, 1.15, "ops"))


def imports() -> None:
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
    header("", *PACKAGES, "÷ PyTorch", "target")
    row("import", *[typical(times, each) for each in times], *verdict(times, 0.25))


def kernels(bandwidth: float) -> None:
    large, rows = 1 << 24, 4096
    header("raw op", "1,000 weights", "TF", "16M weights", "TF", "share of bandwidth")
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
                share = moved / statistics.median(times["eagerflow"]) / bandwidth
                row(
                    "Sparse" * sparse + kind,
                    *cells,
                    f"{share:.0%}",
                )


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
        "compiled-models",
        "other-compiled-models",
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
    parser.add_argument("--torch-only", action="store_true", help="leave out TensorFlow and JAX")
    parser.add_argument("--rows", default="", help="a regular expression for the workloads' names")
    options = parser.parse_args()

    def chosen(table: dict[str, Any]) -> dict[str, Any]:
        return {name: each for name, each in table.items() if re.search(options.rows, name)}

    flops, bandwidth = limits.flops_per_second(), limits.bytes_per_second()
    blas = [each.get("architecture") for each in threadpoolctl.threadpool_info()]
    versions = [f"{name} {version(name)}" for name in ("numpy", "numba", "torch", "keras", "jax")]
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, {', '.join(versions)}")
    print(f"BLAS {blas}: {flops / 1e9:.0f} GFLOP/s. Memory: {bandwidth / 1e9:.0f} GB/s.")
    if "models" in options.only:
        models(chosen(workloads.MODELS))
    if "other-models" in options.only:
        models(chosen(workloads.OTHER_MODELS))
    compilers = COMPILERS[: 1 if options.torch_only else None]
    if "compiled-models" in options.only:
        compiled_models(chosen(workloads.MODELS), compilers)
    if "other-compiled-models" in options.only:
        compiled_models(chosen(workloads.OTHER_MODELS), compilers)
    if "lora" in options.only:
        lora()
    if "fit" in options.only:
        fits(chosen(workloads.FITS))
    if "sweep" in options.only:
        sweep.report()
    if "steps" in options.only:
        steps(
            chosen(WORKLOADS),
            FRAMEWORKS[: 3 if options.torch_only else None],
            flops,
            bandwidth,
            not options.torch_only,
        )
    if "nearby" in options.only:
        steps(chosen(NEARBY), FRAMEWORKS[:3], flops, bandwidth, not options.torch_only)
    if "layers" in options.only:
        layers()
    if "first" in options.only:
        first_calls()
    if "varying" in options.only:
        varying(chosen(workloads.VARYING))
    if "import" in options.only:
        imports()
    if "kernels" in options.only:
        kernels(bandwidth)
    if "lazy" in options.only:
        lazy()


if __name__ == "__main__":
    main()
