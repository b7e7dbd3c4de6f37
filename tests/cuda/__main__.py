"""Runs the tests with a GPU as the default device.

    python -m tests.cuda              on real CuPy; says so if there is no GPU
    python -m tests.cuda --stand-in   on the stand-in, with the checks that need no GPU

Any other arguments go to pytest.
"""

import importlib.util
import os
import sys

import pytest

from eagerflow.kernels.cuda import count_gpus

ON_THE_GPU = [
    "tests/op_table/test_ops.py",
    "tests/op_table/test_batching.py",
    "tests/variables",
    "tests/tracing/test_replay.py",
    "tests/autodiff/test_user_ops.py",
    "tests/cuda/test_backend.py",
]
WITHOUT_A_GPU = ["tests/cuda/test_sources.py"]

arguments = sys.argv[1:]
if "--stand-in" in arguments:
    arguments.remove("--stand-in")
    os.environ["TEST_DEVICE"], paths = "stand-in", ON_THE_GPU + WITHOUT_A_GPU
    arguments += ["-n", "2"] if importlib.util.find_spec("xdist") else []
elif count_gpus()[0]:
    os.environ["TEST_DEVICE"], paths = "gpu", ON_THE_GPU
else:
    sys.exit(f"The GPU tests did not run. {count_gpus()[1]}")
sys.exit(pytest.main(["-q", *paths, *arguments]))
