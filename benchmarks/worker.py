"""One framework in its own process. It times what the driver asks for, and otherwise sleeps."""

import importlib
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

from benchmarks import workloads

ROUNDS = 7
ROUND_SECONDS = 0.3


Times = dict[str, list[float]]


def median_seconds(step: Callable[[], Any], seconds: float = ROUND_SECONDS) -> float:
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _programs(framework: str) -> Any:
    """Each `loops_in_*.Programs` has the programs of `in_*.Programs` too."""
    if framework in ("PyTorch", "jax.jit"):
        name = "loops_in_torch" if framework == "PyTorch" else "loops_in_jax"
        return importlib.import_module(f"benchmarks.{name}").Programs()
    if framework.startswith("Keras on "):
        os.environ.update(KERAS_BACKEND=framework.split()[-1], KERAS_ALLOW_UNOFFICIAL_BACKEND="1")
        return importlib.import_module("benchmarks.in_keras").Programs()
    if framework == "torch.compile":  # only the models, since most others would run eagerly
        programs = importlib.import_module("benchmarks.in_torch").Programs(compiled=True)
        return SimpleNamespace(model=programs.model)
    from benchmarks.loops_in_tensorflow import Programs

    is_ours = framework in ("eagerflow", "ef.function", "plain ef.function")
    tf = importlib.import_module("eagerflow" if is_ours else "tensorflow")
    if framework in ("ef.function", "TF XLA"):  # ours compiles at once, so rounds are steady
        return Programs(tf, tf.function(jit_compile=True))
    if framework in ("plain ef.function", "tf.function"):
        return Programs(tf, tf.function)
    return Programs(tf)


def _two_passes(programs: Any, name: str, sizes: list[Any], batches: Any) -> list[Any]:
    """The seconds and the mean loss of each. The first includes making the model."""
    passes, start = [], time.perf_counter()
    step, _ = programs.model(name, sizes, batches)
    for _ in range(2):
        loss = statistics.fmean(float(step()) for _ in batches)
        passes.append((time.perf_counter() - start, loss))
        start = time.perf_counter()
    return passes


def _gpu_waiter(framework: str) -> Callable[[], None]:
    """It also sets the framework up, with `BENCH_MIXED` for mixed precision."""
    is_mixed = bool(os.environ.get("BENCH_MIXED"))
    if framework != "PyTorch":
        policy = "mixed_bfloat16" if is_mixed else "float32"
        importlib.import_module("eagerflow").keras.mixed_precision.set_global_policy(policy)
        return importlib.import_module("cupy").cuda.runtime.deviceSynchronize
    torch = importlib.import_module("torch")
    torch.set_default_device("cuda")
    torch.set_float32_matmul_precision("high")
    torch.autocast("cuda", torch.bfloat16, is_mixed, cache_enabled=False).__enter__()
    return torch.cuda.synchronize


def _waited(step: Callable[[], Any], wait: Callable[[], None]) -> None:
    step()
    wait()


def _peak_bytes() -> int:
    """From Linux. `getrusage` would count what the parent process held."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def serve(framework: str) -> None:
    """Answers each line of JSON on standard input with one on standard output."""
    programs, step = _programs(framework), None
    wait = _gpu_waiter(framework) if os.environ.get("BENCH_GPU") else None
    for line in sys.stdin:
        command, *args = json.loads(line)
        if command == "time":
            answer = median_seconds(step if wait is None else partial(_waited, step, wait), *args)
        elif command == "peak_bytes":
            answer = _peak_bytes()
        elif command == "first_calls":
            step, _ = getattr(programs, args[0])(*getattr(workloads, args[0])(*args[1]))
            start = time.perf_counter()
            step(), step(), step()
            answer = time.perf_counter() - start
        elif command == "two_passes":
            answer = _two_passes(programs, *workloads.varying(*args))
        elif command == "single_op":
            step, answer = importlib.import_module("benchmarks.sweep").single_op(framework, *args)
        elif hasattr(programs, command):
            step, check = getattr(programs, command)(*getattr(workloads, command)(*args))
            answer = float(check([step() for _ in range(5)][-1]))
        else:
            answer = None
        print(json.dumps(answer), flush=True)


class Worker:
    """The driver's end."""

    def __init__(self, framework: str, on_gpu: bool = False, **environment: str) -> None:
        self.framework = framework
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.worker", framework],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if os.environ.get("BENCH_VERBOSE") else subprocess.DEVNULL,
            env=os.environ
            | environment
            | ({"BENCH_GPU": "1"} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}),
            text=True,
        )

    def ask(self, *command: Any) -> Any:
        print(json.dumps(command), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            raise SystemExit(f"{self.framework} failed. Set BENCH_VERBOSE=1 to see why.")
        return json.loads(answer)

    def time(self, seconds: float) -> float:
        """The median time of a step, over this long."""
        time.sleep(0.15)  # the previous worker's threads spin for a while
        return self.ask("time", seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.communicate()


def require_same(program: str, framework: str, result: float, ours: float) -> None:
    if not abs(result - ours) <= 2e-3 * abs(ours):
        raise SystemExit(f"{program}: {framework} got {result}, not {ours}.")


def race(
    workers: list[Worker],
    program: str,
    args: Any,
    rounds: int = ROUNDS,
    seconds: float = ROUND_SECONDS,
) -> Times:
    """The time of a step in each round, for each worker that has the program. Checks results."""
    results = {worker: worker.ask(program, *args) for worker in workers}
    entered = [worker for worker in workers if results[worker] is not None]
    for worker in entered:
        require_same(program, worker.framework, results[worker], results[workers[0]])
    times: Times = {worker.framework: [] for worker in entered}
    for _ in range(rounds):
        for worker in entered:
            times[worker.framework].append(worker.time(seconds))
    return times


if __name__ == "__main__":
    serve(sys.argv[1])
