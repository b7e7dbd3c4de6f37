"""Runs a model beside its function, on made-up inputs of one size."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from eagerflow import dtypes, nest
from eagerflow.export.recording import example, record
from eagerflow.export.signatures import Signature
from eagerflow.interrupts import imported
from eagerflow.kernels import Shape

if TYPE_CHECKING:
    from onnx import ModelProto

_RANDOM_TRIALS = 3


def _trials(shape: Shape, dtype: np.dtype, seed: int) -> Iterator[np.ndarray]:
    """Values of both signs and of several scales, and masks of every kind."""
    yield example(shape, dtype)
    yield example(shape, dtype, 0)
    yield np.asarray(-4 * example(shape, dtype) if dtype.kind == "f" else np.zeros(shape), dtype)
    random = np.random.default_rng(seed)
    for trial in range(_RANDOM_TRIALS):
        if dtype.kind == "f":
            yield np.asarray(random.normal(0, 4**trial, shape), dtype)
        else:
            yield np.asarray(
                random.integers(2 if dtype.kind == "b" else 2 + trial, size=shape), dtype
            )


def _are_close(ours: np.ndarray, expected: np.ndarray) -> bool:
    is_float = expected.dtype.kind == "f"
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0) if is_float else 0
    return ours.shape == expected.shape and np.allclose(
        ours, expected, rtol=0, atol=1e-4 * scale, equal_nan=True
    )


def reproduces(model: ModelProto, signature: Signature, sizes: Sequence[int]) -> bool:
    """Whether the model gives the function's results, on each trial that the function accepts."""
    evaluator = imported("onnx.reference").ReferenceEvaluator(model)
    shapes = signature.shapes(sizes)
    kinds = [dtypes.numpy_dtype(spec.dtype) for spec in signature.specs]
    for inputs in zip(*map(_trials, shapes, kinds, range(len(shapes))), strict=True):
        try:
            result = record(signature.call, inputs).result
        except Exception:  # such as an index out of range
            continue
        expected = [y._peek() for y in nest.flatten(result) if y is not None]
        try:
            with warnings.catch_warnings(action="ignore"):
                outputs = evaluator.run(None, dict(zip(signature.names, inputs, strict=True)))
        except Exception:  # the evaluator has no error class of its own
            return False
        if len(outputs) != len(expected) or not all(map(_are_close, outputs, expected)):
            return False
    return True
