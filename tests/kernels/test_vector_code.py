"""Kernels as a user writes them: integer types, typed parameters, and the work queue."""

import operator

import numpy as np
import pytest

from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.compiler import Chunk, Float, Indices, Int, vector_kernel
from eagerflow.kernels.cpu.vector_code import Code, Pointer
from tests.helpers import run_python

BINARY = [getattr(operator, name) for name in "add sub mul and_ or_ xor lt le gt ge eq ne".split()]


def integer_results(x, y):
    """It runs on NumPy's arrays as well as in a kernel."""
    positive, places = (x & 63) + 1, y & 7
    others = [-x, ~x, abs(x), x << places, x >> places, (y & 127) // positive, (y & 127) % positive]
    return [function(x, y) for function in BINARY] + others


@vector_kernel
def integer_operators(code: Code, x: Pointer, y: Pointer, out: Pointer):
    for index in code.range(0, x.shape[0], code.lanes):
        for row, result in enumerate(integer_results(x.load(index), y.load(index))):
            out.row(row).store(index, result)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integer_operators_agree_with_numpy(dtype):
    limits = np.iinfo(dtype)
    x, y = np.random.default_rng(0).integers(limits.min, limits.max, (2, 256), dtype)
    x[:4], y[:4] = [limits.min, limits.max, 0, 5], [limits.max, limits.max, 0, 5]
    expected = np.array(integer_results(x, y), dtype)
    integer_operators(x, y, actual := np.empty_like(expected))
    np.testing.assert_array_equal(actual, expected)


@vector_kernel
def splitmix64(code: Code, chunk: Chunk, seed: Int, bits: Pointer, uniforms: Pointer):
    for index, count in code.vectors(chunk.start, chunk.stop):
        z = (index + code.lane_numbers() + 1).astype(np.uint64) * 0x9E3779B97F4A7C15 + seed
        z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
        z = (z ^ (z >> 27)) * 0x94D049BB133111EB
        z ^= z >> 31
        bits.store(index, z, count)
        uniforms.store(index, (z >> 11) * 2.0**-53, count)


def test_a_counter_based_generator():
    def nth(n):
        z = (1234567 + n * 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ (z >> 27)) * 0x94D049BB133111EB % 2**64
        return z ^ (z >> 31)

    bits, uniforms = np.empty(1001, np.uint64), np.empty(1001)
    splitmix64(pool.task(len(bits), 37), 1234567, bits, uniforms)
    assert bits.tolist() == [nth(n) for n in range(1, 1002)]
    np.testing.assert_array_equal(uniforms, (bits >> 11) / 2**53)


@vector_kernel
def scaled_take(code: Code, x: Pointer, rows: Indices, scale: Float, out: Pointer):
    for k in code.range(0, rows.shape[0]):
        out[k] = x.row(rows[k])[0] * scale


def test_a_kernel_is_compiled_for_each_dtype_and_follows_strides():
    for dtype in ("float16", "float32", "float64"):
        x, out = np.arange(20, dtype=dtype)[::-2], np.empty(3, dtype)
        scaled_take(x, np.array([0, 9, 2]), 0.5, out)
        assert out.tolist() == [9.5, 0.5, 7.5]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((np.ones(1), np.zeros(1, "int32"), 1.0, np.ones(1)), "rows cannot be an array of int32"),
        ((np.ones(1, complex), np.zeros(1, int), 1.0, np.ones(1)), "x cannot be .* complex128"),
        ((np.ones(1), np.zeros(1, int), 1.0, [1.0]), "out must be an array"),
        ((np.ones(1), np.zeros(1, int), np.ones(1), np.ones(1)), "takes 3 arrays, not 4"),
    ],
)
def test_wrong_arguments_are_named(args, message):
    with pytest.raises(TypeError, match=message):
        scaled_take(*args)


def test_mistakes_in_a_kernel_are_explained():
    def unannotated(code, x):
        x[0] = 1

    def branching(code: Code, x: Pointer):
        x[0] = 1 if x[0] > 0 else 0

    def vector_as_scalar(code: Code, x: Pointer):
        x[0] = x.load(0)

    def shifting_floats(code: Code, x: Pointer):
        x[0] = x[0] << 1

    for writer, message in [
        (unannotated, "annotate x as Pointer"),
        (branching, "code.when"),
        (vector_as_scalar, "scalar is needed"),
        (shifting_floats, "left_shift takes integers"),
    ]:
        with pytest.raises(TypeError, match=message):
            vector_kernel(writer)(np.ones(16))


def test_kernels_release_the_gil():
    @vector_kernel
    def holds_the_gil(code: Code):
        return code.compute(code.call("PyGILState_Check", "i32"), np.dtype(np.int32))

    assert holds_the_gil() == 0


@pytest.mark.parametrize("threads", [1, 2, 8])
def test_each_chunk_runs_once_when_callers_compete(threads):
    script = """
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np
    from eagerflow.kernels.cpu import pool
    from eagerflow.kernels.cpu.compiler import Chunk, vector_kernel
    from eagerflow.kernels.cpu.vector_code import Code, Pointer

    @vector_kernel
    def visit(code: Code, chunk: Chunk, visits: Pointer):
        for i in code.range(chunk.start, chunk.stop):
            visits[i] += 1
        return chunk.stop - chunk.start

    def call(length):
        visits = np.zeros(length, np.int32)
        totals = {visit(pool.task(length, 97), visits) for _ in range(200)}
        return totals == {length} and set(visits.tolist()) <= {200}

    print(set(ThreadPoolExecutor(3).map(call, [0, 1, 97, 98, *range(5000, 50000, 5000)])))
    """
    assert run_python(script, NUMBA_NUM_THREADS=threads) == "{True}"


def adds_floats_to_an_integer(code: Code, x: Pointer):
    code.local(0).value += x[0]


def counts_down(code: Code, x: Pointer):
    next(code.range(3, -1, -1))


def returns_a_float(code: Code, x: Pointer):
    return x[0]


@pytest.mark.parametrize(
    ("writer", "message"),
    [
        (adds_floats_to_an_integer, "holds integers"),
        (counts_down, "only counts upward"),
        (returns_a_float, "only an integer"),
    ],
)
def test_mistakes_that_would_give_wrong_numbers_are_errors(writer, message):
    with pytest.raises((TypeError, ValueError), match=message):
        vector_kernel(writer)(np.ones(4))
