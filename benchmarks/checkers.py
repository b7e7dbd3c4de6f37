"""`check_gradients` beside `torch.autograd.gradcheck`: `python -m benchmarks.checkers`.

Both get the very same functions and the same broken derivatives: for PyTorch, each is wrapped as
an `autograd.Function`. gradcheck cannot move variables that a function closes over, so it gets
them as inputs, as they are in float32, or converted to float64 by hand.
"""

import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import eagerflow as tf
from tests.helpers import wide
from tests.op_table import ROWS
from tests.op_table.rows import arrays_of, of_floats
from tests.test import mutations


def gradcheck_passes(function: Callable[..., Any], arrays: list[np.ndarray]) -> bool:
    class Wrapped(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *inputs: torch.Tensor) -> torch.Tensor:
            context.inputs = [tf.Variable(x.detach().numpy()) for x in inputs]
            with tf.GradientTape(persistent=True) as context.tape:
                context.total = function(*context.inputs)
            return torch.tensor(context.total.numpy())

        @staticmethod
        def backward(context: Any, g: torch.Tensor) -> tuple[torch.Tensor, ...]:
            found = context.tape.gradient(context.total, context.inputs, g.numpy(), "zero")
            return tuple(torch.tensor(tf.convert_to_tensor(each).numpy()) for each in found)

    # Through `ravel`, since gradcheck refuses the zero strides of an empty array.
    inputs = [torch.tensor(x.ravel()).reshape(x.shape).requires_grad_() for x in arrays]
    return torch.autograd.gradcheck(Wrapped.apply, inputs, raise_exception=False)


def main() -> None:
    warnings.simplefilter("ignore")  # gradcheck warns of float32
    hits: Counter[str] = Counter()
    totals: Counter[str] = Counter()

    def count(what: str, happened: bool) -> None:
        hits[what] += happened
        totals[what] += 1

    for case in filter(mutations.changes_the_gradient, mutations.cases()):
        with mutations.broken(case):
            report = mutations.check(case)
            count("breaks that close over float32 variables", case.closes_over)
            count("check_gradients: found", report.verdict == "wrong")
            count("check_gradients: op named", mutations.names_the_op(report, case))
            passes = gradcheck_passes(case.function, list(map(wide, case.arrays)))
            count("gradcheck in float64: found", not passes)
    for row in ROWS.values():
        for dtype in {"float32", "float64"}.intersection(row.dtypes) if row.has_gradient else ():
            function, arrays = of_floats(row, arrays_of(row, dtype))
            if 0 < sum(x.size for x in arrays) <= 200:
                whole = mutations.longer(function)
                verdict = tf.test.check_gradients(whole, arrays).verdict
                count(f"check_gradients: alarms on intact {dtype} rows", verdict != "correct")
                passes = gradcheck_passes(whole, arrays)
                count(f"gradcheck: alarms on intact {dtype} rows", not passes)
    for what in sorted(totals):
        print(f"{what}: {hits[what]} of {totals[what]}")


if __name__ == "__main__":
    main()
