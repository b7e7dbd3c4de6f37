"""`CudaBackend`. An op without a CUDA kernel runs its portable one, which NumPy hands to CuPy."""

from __future__ import annotations

from collections.abc import Container, Sequence

import cupy
import numpy as np
from cupy.cuda import runtime

from eagerflow.kernels import Array, Kernel, Prepare, Shape, Write, indexing
from eagerflow.kernels.cuda import checks, constants, loops, memory, updates
from eagerflow.kernels.functions import EXACT, IN_FORMULAS
from eagerflow.kernels.rule import Loop, Rule
from eagerflow.kernels.scalar import ScalarFormula, ScalarProgram

indexing.ROW_WRITERS[cupy.ndarray] = updates.change_rows
indexing.INDEX_CHECKERS[cupy.ndarray] = checks.check


class CudaBackend:
    """See `eagerflow.kernels.Gpu`. `ordinal` is CUDA's number for the GPU."""

    dlpack_type, fuses_halves = 2, True

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.from_host = self.on_device(cupy.asarray)
        self.constant = self.on_device(constants.constant)
        self.to_host = self.on_device(constants.on_host)
        self.zeros = self.on_device(memory.zeros)
        self.prepare_count = self.on_device(updates.prepare_count)
        self.packed = self.on_device(updates.packed)
        self.deferring, self.finish_checks = checks.deferring, self.on_device(checks.finish)

    def on_device(self, kernel: Kernel) -> Kernel:
        """See `Backend`. This GPU stays current: going back to GPU 0 would take memory there."""
        ordinal = self.ordinal

        def on_this_gpu(*args: object) -> object:
            if runtime.getDevice() != ordinal:
                cupy.cuda.Device(ordinal).use()
            return kernel(*args)

        return on_this_gpu

    def copy_of(self, foreign: Array) -> Array:
        # Only DLPack can say that 16 bits are a bfloat16.
        view = cupy.from_dlpack if hasattr(foreign, "__dlpack__") else cupy.asarray
        return self.on_device(cupy.ndarray.copy)(self.on_device(view)(foreign))

    def elementwise(self, formula: ScalarFormula, operands: tuple[np.dtype, ...]) -> Kernel:
        return self.on_device(loops.elementwise(formula, operands))

    def fusable(self, exactly: bool = False) -> Container[str]:
        return EXACT if exactly else IN_FORMULAS

    def fused(
        self,
        program: ScalarProgram,
        shapes: Sequence[Shape],
        dtypes: Sequence[np.dtype],
        reused: Sequence[int | None],
    ) -> Kernel:
        return self.on_device(
            loops.program_loop(program, tuple(dtypes[len(shapes) :]), tuple(reused))
        )

    def updater(self, rule: Rule, loop: Loop, dtypes: tuple[np.dtype, ...]) -> Prepare:
        return self.on_device(updates.updater(rule, loop, dtypes))

    def joined(self, writes: list[Write]) -> list[Write]:
        self.finish_checks()
        return updates.joined(writes)
