"""Times single ops, forward and backward, beside PyTorch's: `python -m benchmarks.sweep --help`."""

import argparse
import math
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

from benchmarks.op_pairs import RANDOM, SHAPES, Pair, pairs
from benchmarks.worker import median_seconds

_ROUNDS, _SECONDS, _CASES_AT_ONCE = 7, 0.015, 20
_DIFFERENTIATED = ("x", "y", "v", "w")
Case = tuple[Pair, str]  # and the name of a shape
Step = Callable[[], list[Any]]
_steps: list[Step] = []  # of this worker process


def _inputs(pair: Pair, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    floats = {"x": shape, "y": shape, "v": shape[-1:], "w": (shape[-1], min(shape[-1], 64))}
    arrays = {name: rng.standard_normal(size) for name, size in floats.items()}
    arrays |= {
        name: rng.choice(x.ravel(), shape) for name, x in zip("xy", pair.samples, strict=False)
    }
    return {name: x.astype(pair.dtype) for name, x in arrays.items()} | {
        "ids": rng.integers(0, shape[0], shape[0]),
        "labels": rng.integers(0, shape[-1], shape[:-1]),
        "mask": rng.random(shape) < 0.5,
    }


def _upstream(shape: Any) -> np.ndarray:
    return np.random.default_rng(1).standard_normal(tuple(shape))


def _ours(pair: Pair, arrays: dict[str, np.ndarray]) -> Step:
    import eagerflow as tf

    tensors = {name: tf.constant(x) for name, x in arrays.items()}
    forward = eval(f"lambda: {pair.ours}", {"tf": tf, **tensors})
    sources = [tensors[name] for name in _DIFFERENTIATED if re.search(rf"\b{name}\b", pair.ours)]
    if not (result := forward()).dtype.is_floating or not sources:
        return lambda: [forward()]
    upstream = tf.cast(_upstream(result.shape), result.dtype)

    def step() -> list[Any]:
        with tf.GradientTape() as tape:
            tape.watch(sources)
            result = forward()
        gradients = tape.gradient(result, sources, upstream)
        return [result, *[tf.convert_to_tensor(g) for g in gradients if g is not None]]

    return step


def _theirs(pair: Pair, arrays: dict[str, np.ndarray]) -> Step:
    import torch

    tensors = {
        name: torch.tensor(x, requires_grad=x.dtype.kind == "f") for name, x in arrays.items()
    }
    forward = eval(f"lambda: {pair.theirs}", {"torch": torch, "F": torch.nn.functional, **tensors})
    sources = [tensors[name] for name in _DIFFERENTIATED if re.search(rf"\b{name}\b", pair.theirs)]
    if not (result := forward()).requires_grad:
        return lambda: [forward()]
    upstream = torch.tensor(_upstream(result.shape), dtype=result.dtype)

    def step() -> list[Any]:
        result = forward()
        gradients = torch.autograd.grad(result, sources, upstream, allow_unused=True)
        return [result, *[g for g in gradients if g is not None]]

    return step


def _prepare(make: Callable[[Pair, dict[str, np.ndarray]], Step], cases: list[Case]) -> list[float]:
    """Keeps a step for each case, and returns a number that sums up its results."""
    _steps[:] = [make(pair, _inputs(pair, SHAPES[shape])) for pair, shape in cases]
    return list(map(_summary, _steps))


def _summary(step: Step) -> float:
    results = [x.detach().cpu() if hasattr(x, "detach") else x for x in step()]
    return sum(float(np.abs(x.numpy().astype(float)).sum()) for x in results)


def single_op(framework: str, name: str, shape: list[int], dtype: str) -> tuple[Step, float]:
    """One case for a `Worker`: its step, and a number that the other framework must match."""
    pair = pairs(torch_names={name})[name]._replace(dtype=dtype)
    step = (_theirs if framework == "PyTorch" else _ours)(pair, _inputs(pair, tuple(shape)))
    return step, 1.0 if name.startswith(RANDOM) else _summary(step)


def _time() -> list[float]:
    time.sleep(0.1)  # the other worker's threads spin for a while
    return [median_seconds(step, _SECONDS) for step in _steps]


def _torch_names() -> set[str]:
    import torch

    return set(dir(torch))


def sweep(pattern: str = "") -> list[tuple[float, str, float, float]]:
    """For each case whose name matches: our time over PyTorch's, the name, and the two times."""
    spawn, rows = multiprocessing.get_context("spawn"), []
    with ProcessPoolExecutor(1, spawn) as ours, ProcessPoolExecutor(1, spawn) as theirs:
        table = pairs(theirs.submit(_torch_names).result())
        cases = {
            f"{name}, {shape}": (pair, shape)
            for name, pair in table.items()
            for shape in pair.shapes
        }
        names = [name for name in cases if re.search(pattern, name)]
        for start in range(0, len(names), _CASES_AT_ONCE):
            some = names[start : start + _CASES_AT_ONCE]
            chosen = [cases[name] for name in some]
            jobs = ours.submit(_prepare, _ours, chosen), theirs.submit(_prepare, _theirs, chosen)
            for name, first, second in zip(some, *[job.result() for job in jobs], strict=True):
                if not name.startswith(RANDOM) and not math.isclose(first, second, rel_tol=2e-3):
                    print(f"RESULTS DIFFER for {name}: PyTorch got {second}, not {first}.")
            rounds = [
                [each.submit(_time).result() for each in (ours, theirs)] for _ in range(_ROUNDS)
            ]
            for name, times in zip(some, np.transpose(rounds), strict=True):
                rows.append((np.median(times[0] / times[1]), name, *np.median(times, 1)))
    return sorted(rows, reverse=True)


def report(pattern: str = "") -> None:
    rows = sweep(pattern)
    print("\n| op, shape | eagerflow | PyTorch | ratio |\n| --- | --- | --- | --- |")
    for ratio, name, ours, theirs in rows:
        print(f"| {name} | {ours * 1e6:.0f} µs | {theirs * 1e6:.0f} µs | {ratio:.2f} |")
    for label, is_small in (("small", True), ("large", False)):
        if ratios := [ratio for ratio, name, *_ in rows if name.endswith("small") == is_small]:
            mean, slow = statistics.geometric_mean(ratios), sum(each > 1.5 for each in ratios)
            print(f"\n{len(ratios)} {label} cases: geometric mean {mean:.2f}, {slow} above 1.5.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the cases")
    report(parser.parse_args().pattern)
