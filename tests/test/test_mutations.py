import pytest

import eagerflow as tf
from eagerflow.core.op import OPS
from tests.op_table import CASES, ROWS
from tests.op_table.rows import arrays_of, of_floats
from tests.test import mutations


@pytest.mark.slow
def test_broken_derivatives_are_found_and_named():
    # Each derivative gets one of the four kinds of break. `benchmarks.checkers` tries them all.
    cases = [case for i, case in enumerate(mutations.cases()) if i % 4 == i // 4 % 4]
    assert {case.op_name for case in cases} >= {
        name for name, op in OPS.items() if op.derivatives and name not in mutations.NEVER_BROKEN
    }
    assert 0.45 < sum(case.closes_over for case in cases) / len(cases) < 0.55
    cases = list(filter(mutations.changes_the_gradient, cases))
    missed, unnamed = [], []
    for case in cases:
        with mutations.broken(case):
            report = mutations.check(case)
        missed += [(*case[:3], report)] * (report.verdict != "wrong")
        unnamed += [(*case[:3], report)] * (not mutations.names_the_op(report, case))
    assert len(cases) > 250
    assert len(missed) <= 0.01 * len(cases), missed
    assert len(unnamed) <= 0.05 * len(cases), unnamed


@pytest.mark.parametrize(
    ("name", "dtype"), [c for c in CASES if c[1] in ("float32", "float64", "complex128")]
)
def test_no_false_alarm_on_the_op_table(name, dtype):
    row = ROWS[name]
    function, arrays = of_floats(row, arrays_of(row, dtype))
    if arrays and function(*map(tf.constant, arrays)):
        report = tf.test.check_gradients(function, arrays)
        if row.has_gradient:
            assert report.verdict == "correct", report
        elif report.verdict == "wrong":  # the value does depend on the input, and has no gradient
            assert report.culprit.name == "PyFunc" or not OPS[report.culprit.name].derivatives, (
                report
            )
