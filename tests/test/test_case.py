import os
import subprocess
import sys
import unittest

import numpy as np
import pytest

import eagerflow as tf

c = tf.constant
# An assertion, arguments for which it holds, and others for which it fails.
CASES = [
    ("assertAllClose", (c([1.0, np.nan]), [1 + 1e-7, np.nan]), (c([1.0]), [1.0001])),
    ("assertAllClose", (c(1.0), 1.05, 0.1), (c([1.0]), 1.0)),
    ("assertAllClose", ({"a": [c(1), c([2, 3])]}, {"a": (1, [2, 3])}), ({"a": 1}, {"b": 1})),
    ("assertAllClose", ([c(1.0), None], [1, None]), ([c(1.0), None], [1, 0])),
    ("assertAllClose", (c(1j), 1j), (c(1j), -1j)),
    ("assertAllClose", (c([1.0], "bfloat16"), [1]), (c([np.inf]), [-np.inf])),
    ("assertAllCloseAccordingToType", (c(1.0, "float16"), 1.0005), (c(1.0), 1.0005)),
    ("assertNotAllClose", (c(1.0), 2.0), (c(1.0), 1.0)),
    ("assertAllEqual", (tf.Variable([1, 2]), [1, 2]), (c([2**60]), [2**60 + 1])),
    ("assertAllEqual", (c(np.nan), np.nan), (c([[1]]), [1])),
    ("assertAllEqual", ([tf.float32, {1}], [tf.float32, {1}]), ([tf.float32], [tf.int32])),
    ("assertAllEqual", (tf.TensorShape([None, 3]), [None, 3]), (tf.TensorShape([None]), [2])),
    ("assertNotAllEqual", (c([1, 2]), [1, 3]), (c([1, 2]), [1, 2])),
    ("assertNear", (c(1.0), 1.1, 0.2), (c(np.nan), 1.1, 0.2)),
    ("assertArrayNear", (c([1.0]), [1.1], 0.2), (c([1.0]), [1.3], 0.2)),
    ("assertAllGreater", (c([1, 2]), 0), (c([1, 2]), 1)),
    ("assertAllGreaterEqual", (c([1, 2]), 1), (c([np.nan]), 1)),
    ("assertAllLess", (c([1, 2]), 3), (c([1, 2]), 2)),
    ("assertAllLessEqual", (c(2), 2), (c(2), 1)),
    ("assertAllInRange", (c([0, 1]), 0, 1), (c([0, 1]), 0, 1, False, True)),
    ("assertAllInSet", (c([0, 1]), {0, 1, 2}), (c([0, 3]), {0, 1})),
    ("assertShapeEqual", (np.ones(2), c([0, 1])), (np.ones(3), c([0, 1]))),
    ("assertDTypeEqual", (c(1.0), np.float32), (c(1.0), tf.float64)),
    ("assertLen", ([1], 1), (c([1, 2]), 1)),
    ("assertEmpty", ([],), ([0],)),
    ("assertNotEmpty", ([0],), ([],)),
]


@pytest.mark.parametrize(("name", "holds", "fails"), CASES)
def test_an_assertion(name, holds, fails):
    assertion = getattr(tf.test.TestCase(), name)
    assertion(*holds)
    with pytest.raises(AssertionError):
        assertion(*fails)


def test_a_failure_says_where():
    with pytest.raises(AssertionError, match=r"1 of 2 .*\['w'\].*At \[\[1\]\] .*\[2.\] and \[3.\]"):
        tf.test.TestCase().assertAllClose({"w": c([1.0, 2.0])}, {"w": [1, 3]})


def test_each_test_has_the_same_seed_and_a_folder_of_its_own():
    seen = []

    class Case(tf.test.TestCase):
        def runTest(self):
            assert os.path.isdir(self.get_temp_dir())
            seen.append((self.evaluate(tf.random.uniform([])), self.get_temp_dir()))
            with self.assertRaisesOpError("index|indices"):
                tf.gather([1], 3)

    try:
        assert unittest.TestSuite([Case(), Case()]).run(unittest.TestResult()).wasSuccessful()
    finally:
        tf.random.set_seed(None)
    assert seen[0][0] == seen[1][0] and not any(os.path.exists(folder) for _, folder in seen)


def test_main_runs_the_cases_of_a_script(tmp_path):
    script = tmp_path / "check.py"
    script.write_text(
        "import tensorflow as tf\n"
        "class Sums(tf.test.TestCase):\n"
        "    def test_right(self): self.assertAllEqual(tf.add(1, 1), 2)\n"
        "    def test_wrong(self): self.assertAllEqual(tf.add(1, 1), 3)\n"
        "tf.test.main()\n"
    )
    run = subprocess.run(
        [sys.executable, "-m", "eagerflow", script], capture_output=True, text=True
    )
    assert run.returncode == 1 and "Ran 2 tests" in run.stderr and "failures=1" in run.stderr


@pytest.mark.parametrize(
    ("fits", "does_not_fit"),
    [("index|indices", "shape"), (lambda e: "ind" in e.message, lambda e: "shape" in e.message)],
)
def test_an_op_error_is_matched_by_a_pattern_or_a_predicate(fits, does_not_fit):
    case = tf.test.TestCase()
    with case.assertRaisesOpError(fits):
        tf.gather([1], 3)
    for expected, index in (does_not_fit, 3), (fits, 0):
        with pytest.raises(AssertionError), case.assertRaisesOpError(expected):
            tf.gather([1], index)
