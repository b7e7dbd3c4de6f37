"""Runs the tests with a GPU as the default device.

    python -m tests.cuda                     on a real GPU; says so if there is none
    python -m tests.cuda --emulator          on the emulator
    python -m tests.cuda --emulator --quick  the part of that which CI runs

Any other arguments go to pytest.
"""

import argparse
import importlib.util
import os
import sys

import pytest

from eagerflow.kernels.cuda import count_gpus

QUICK = ["tests/cuda", "tests/op_table/test_ops.py", "tests/variables/test_variable.py"]
THE_REST = [
    "tests/op_table/test_batching.py",
    "tests/variables/test_apply_ops.py",
    "tests/tracing/test_replay.py",
    "tests/autodiff/test_user_ops.py",
    "tests/keras/test_layers.py",
    "tests/numerics/test_scales.py",
    "tests/optimizers/test_loss_scale.py",
    "tests/test_bad_input.py",
    "tests/test_random.py",
]

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--emulator", action="store_true")
parser.add_argument("--quick", action="store_true")
options, arguments = parser.parse_known_args()
if not options.emulator and not count_gpus()[0]:
    sys.exit(f"The GPU tests did not run. {count_gpus()[1]}")
os.environ["TEST_DEVICE"] = "emulator" if options.emulator else "gpu"
if importlib.util.find_spec("xdist"):  # most of the time goes into compiling
    arguments = ["-n", "auto", "--maxprocesses", "8", "--dist", "worksteal", *arguments]
if options.quick:  # of the op table, only the values in two dtypes
    arguments = ["-k", "not test_ops.py or (test_value and (float32 or bfloat16))", *arguments]
sys.exit(pytest.main(["-q", *QUICK, *([] if options.quick else THE_REST), *arguments]))
