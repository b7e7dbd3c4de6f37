"""Whole scripts give the same results on TensorFlow and under `python -m eagerflow --keras`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

SCRIPTS = sorted(Path(__file__).with_name("scripts").glob("[!_]*.py"))
FLAG = "-m", "eagerflow", "--keras"


def last_line_of(*arguments):
    settings = os.environ | {"KERAS_BACKEND": "tensorflow"}
    done = subprocess.run(
        [sys.executable, *arguments], env=settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "eagerly" not in done.stderr, "each step should replay"
    return json.loads(done.stdout.splitlines()[-1])


def test_the_scripts_are_found():
    assert len(SCRIPTS) >= 6


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_same_loss_curve(script):
    (theirs, expected), (ours, curve) = last_line_of(script), last_line_of(*FLAG, script)
    assert (theirs, ours) == ("tensorflow", "eagerflow")
    assert len(expected) >= 15 and min(expected[:10]) < 0.8 * expected[0], "it should clearly fall"
    np.testing.assert_allclose(curve, expected, 2e-2 if "float16" in script.stem else 2e-3)


def test_keras_files_pass_both_ways_with_the_optimizers_state(tmp_path):
    script = Path(__file__).with_name("files.py")
    last_line_of(*FLAG, script, tmp_path)
    expected, found = last_line_of(script, tmp_path), last_line_of(*FLAG, script, tmp_path)
    for writer in "eagerflow", "tensorflow":
        np.testing.assert_allclose(found[writer], expected[writer], 1e-3, 1e-4)
