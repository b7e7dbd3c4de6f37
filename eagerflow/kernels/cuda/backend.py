"""`CudaBackend`. Most ops run their portable kernel, which NumPy dispatches to CuPy."""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence

import cupy
import numpy as np

from eagerflow.kernels import Array, Kernel, Prepare, Shape, indexing
from eagerflow.kernels.cuda import fused
from eagerflow.kernels.functions import EXACT, IN_FORMULAS
from eagerflow.kernels.rule import Loop, Rule
from eagerflow.kernels.scalar import ScalarFormula, ScalarProgram


@functools.cache
def _row_rule(ufunc: np.ufunc | None) -> Rule:
    return Rule(ufunc or (lambda old, new: new), 1, 0)


def _change_rows(
    ufunc: np.ufunc | None, loop: Loop, table: Array, rows: Array, values: Array
) -> None:
    """Never by CuPy's scatter, whose result for repeated rows is undefined or unordered."""
    values = cupy.broadcast_to(values, (len(rows), *table.shape[1:]))
    if table.dtype.kind in "iubc":  # generated kernels are for real floats
        on_host = cupy.asnumpy(table)
        indexing.combine_rows(ufunc, on_host, cupy.asnumpy(rows), cupy.asnumpy(values))
        table[...] = cupy.asarray(on_host)
        return
    prepare = fused.updater(_row_rule(ufunc), loop, (table.dtype, values.dtype))
    prepare(cupy.empty(0, np.float64), [table], values, rows)()


indexing.ROW_WRITERS[cupy.ndarray] = _change_rows


class CudaBackend:
    """See `eagerflow.kernels.Backend`. `ordinal` is CUDA's number for the GPU."""

    dlpack_type = 2

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal

    def on_device(self, kernel: Kernel) -> Kernel:
        if self.ordinal == 0:  # every thread starts there
            return kernel

        def on_this_gpu(*args: object) -> object:
            with cupy.cuda.Device(self.ordinal):
                return kernel(*args)

        return on_this_gpu

    def from_host(self, array: np.ndarray) -> Array:
        return self.on_device(cupy.asarray)(array)

    def to_host(self, array: Array) -> np.ndarray:
        return cupy.asnumpy(array)

    def copy_of(self, foreign: Array) -> Array:
        view = cupy.asarray if hasattr(foreign, "__cuda_array_interface__") else cupy.from_dlpack
        return self.on_device(lambda: view(foreign).copy())()

    def zeros(self, shape: Shape, dtype: np.dtype) -> Array:
        return self.on_device(cupy.zeros)(shape, dtype)

    def elementwise(self, formula: ScalarFormula, operands: tuple[np.dtype, ...]) -> Kernel:
        return self.on_device(fused.elementwise(formula, operands))

    def fusable(self, real: np.dtype, exactly: bool = False) -> Container[str]:
        return EXACT if exactly else IN_FORMULAS

    def fused(
        self,
        program: ScalarProgram,
        shapes: Sequence[Shape],
        dtypes: Sequence[np.dtype],
        reused: Sequence[int | None],
    ) -> Kernel:
        return self.on_device(fused.program_kernel(program, dtypes, reused))

    def updater(self, rule: Rule, loop: Loop, dtypes: tuple[np.dtype, ...]) -> Prepare:
        prepare = self.on_device(fused.updater(rule, loop, dtypes))
        return lambda *operands: self.on_device(prepare(*operands))
