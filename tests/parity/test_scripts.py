"""Whole TensorFlow scripts give the same loss curves under `python -m eagerflow`."""

import contextlib
import io
import json
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from tensorflow import keras

ROOT = Path(__file__).parents[2]
FOLDER = Path(__file__).with_name("scripts")
SCRIPTS = sorted(FOLDER.glob("[!_]*.py"))


def curve_in(output):
    return np.array(json.loads(output.splitlines()[-1]))


def under_tensorflow(script):
    """Runs in this process, which has already paid for importing TensorFlow."""
    floatx, policy = keras.backend.floatx(), keras.mixed_precision.global_policy()
    try:
        with contextlib.redirect_stdout(io.StringIO()) as output, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            runpy.run_path(str(script), run_name="__main__")
    finally:
        keras.backend.clear_session()
        keras.backend.set_floatx(floatx)
        keras.mixed_precision.set_global_policy(policy)
    return curve_in(output.getvalue())


def under_eagerflow(script):
    command = [sys.executable, "-m", "eagerflow", str(script)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return curve_in(done.stdout)


def test_the_scripts_are_found():
    assert len(SCRIPTS) >= 10


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_same_loss_curve(script, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)  # as `python script.py` does
    expected = under_tensorflow(script)
    assert len(expected) >= 15
    assert np.isfinite(expected).all()
    assert expected[0] - expected[-1] > 0.2 * abs(expected[0]), "the loss should clearly fall"

    rtol = 2e-2 if "float16" in script.stem else 1e-3
    np.testing.assert_allclose(under_eagerflow(script), expected, rtol=rtol, strict=True)
