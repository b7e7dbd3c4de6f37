"""`sparse_dense_matmul` beside `torch.sparse.mm` in COO and CSR: `python -m benchmarks.sparse`.

Each framework has a process of its own, and they take turns. Both get the same random graph in
float32, in row-major order, with each edge once. PyTorch's matrices are built, coalesced and
converted before the clock starts, and ours has been through one product, which sorts its indices.
"shuffled" is ours with the edges in random order; "fresh" is that with new indices in each call.
"""

import argparse
import functools
import itertools
import multiprocessing
import statistics
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from benchmarks.worker import median_seconds

_PASSES = ("forward", "+ dense gradient", "+ both gradients")
_OURS, _THEIRS = ("ours", "shuffled", "fresh"), ("torch COO", "torch CSR")
Step = Callable[[], list[np.ndarray]]


class Case(NamedTuple):
    nodes: int
    edges: int
    features: int
    num_gradients: int  # none; that of the dense operand; that of the values too


@functools.lru_cache(maxsize=2)
def _inputs(case: Case, is_shuffled: bool) -> tuple[np.ndarray, ...]:
    """Indices, values, the dense operand, and the gradient of the result."""
    rng = np.random.default_rng(0)
    flat = rng.choice(case.nodes**2, case.edges, replace=False)
    values = rng.standard_normal(case.edges, np.float32)
    order = slice(None) if is_shuffled else np.argsort(flat)
    dense, upstream = rng.standard_normal((2, case.nodes, case.features), np.float32)
    return np.stack(np.divmod(flat[order], case.nodes), 1), values[order], dense, upstream


def _ours(case: Case, variant: str) -> Step:
    import eagerflow as tf

    arrays = _inputs(case, variant != "ours")
    indices, values, dense, upstream = map(tf.constant, arrays)
    sources = [dense, values][: case.num_gradients]

    def step() -> list[np.ndarray]:
        matrix = tf.SparseTensor(
            arrays[0] if variant == "fresh" else indices, values, [case.nodes] * 2
        )
        with tf.GradientTape() as tape:
            tape.watch(sources)
            result = tf.sparse.sparse_dense_matmul(matrix, dense)
        gradients = tape.gradient(result, sources, upstream) if sources else []
        return [np.asarray(x) for x in (result, *gradients)]

    return step


def _theirs(case: Case, variant: str) -> Step:
    import torch

    warnings.simplefilter("ignore")  # CSR is in beta
    indices, values, dense, upstream = map(torch.tensor, _inputs(case, False))
    matrix = torch.sparse_coo_tensor(indices.T, values, [case.nodes] * 2).coalesce()
    matrix = matrix.to_sparse_csr() if variant == "torch CSR" else matrix
    sources = [x.requires_grad_() for x in [dense, matrix][: case.num_gradients]]

    def step() -> list[np.ndarray]:
        result = torch.sparse.mm(matrix, dense)
        gradients = torch.autograd.grad(result, sources, upstream) if sources else []
        parts = [x if x.layout == torch.strided else x.values() for x in (result, *gradients)]
        return [x.detach().numpy() for x in parts]

    return step


def _measure(case: Case, variant: str, seconds: float) -> tuple[float, float]:
    """The time of a step, and a number that sums up its results."""
    step = (_ours if variant in _OURS else _theirs)(case, variant)
    total = sum(float(np.abs(x).sum(dtype=np.float64)) for x in step())
    return median_seconds(step, seconds), total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[20_000, 100_000])
    parser.add_argument("--edges", type=int, default=400_000)
    parser.add_argument("--features", type=int, nargs="+", default=[1, 7, 64])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.2, help="for each timing")
    options = parser.parse_args()
    variants = _OURS + _THEIRS
    print(f"| nodes | features | pass | {' | '.join(variants)} | ours / best of torch |")
    print("|---" * (4 + len(variants)) + "|")
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        ours, theirs = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(2)]
        for nodes, features, count in itertools.product(options.nodes, options.features, range(3)):
            case = Case(nodes, options.edges, features, count)
            # For the values of a COO matrix, PyTorch first makes a dense matrix of nodes x nodes.
            timed = [x for x in variants if x != "torch COO" or count < 2]
            times: dict[str, list[float]] = {variant: [] for variant in timed}
            totals = []
            for variant in timed * options.rounds:
                worker = ours if variant in _OURS else theirs
                seconds, total = worker.submit(_measure, case, variant, options.seconds).result()
                times[variant].append(seconds)
                totals.append(total)
            if not np.allclose(totals, totals[0], rtol=1e-5):
                raise SystemExit(f"The results differ for {case}: {totals}")
            median = {variant: statistics.median(each) for variant, each in times.items()}
            ratio = median["ours"] / min(median[x] for x in _THEIRS if x in median)
            cells = [f"{1e3 * median[x]:.2f} ms" if x in median else "" for x in variants]
            row = [f"{nodes:,}", str(features), _PASSES[count], *cells, f"{ratio:.2f}"]
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
