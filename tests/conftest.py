import contextlib
import os
import signal
from pathlib import Path

import pytest

import eagerflow as tf

# Tests keep their kernels out of the user's own cache.
os.environ.setdefault("EAGERFLOW_CACHE_DIR", str(Path(__file__).parents[1] / ".kernel_cache"))

# A shell's background job starts with Ctrl-C ignored, and the tests that send it would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)

DEVICE = os.environ.get("TEST_DEVICE", "cpu")  # see tests/cuda/__main__.py
if DEVICE == "emulator":
    from tests.cuda import emulator

    emulator.install()
    # The second, because every thread starts on the first: what forgets to change that fails.
    tf.config.set_visible_devices(tf.config.list_physical_devices("GPU")[1])
elif DEVICE == "cpu":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
if DEVICE != "cpu":
    tf.config.experimental.enable_tensor_float_32_execution(False)  # the tolerances are float32's

with contextlib.suppress(ImportError):  # the GPU tests run without it
    import hypothesis

    hypothesis.settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None)
    hypothesis.settings.load_profile("quick")


def pytest_runtest_setup(item):
    assert ("GPU" in tf.ones([]).device) == (DEVICE != "cpu")
    if DEVICE != "cpu" and item.get_closest_marker("host_memory"):
        pytest.skip("it looks at host memory")
    if DEVICE == "emulator":
        emulator.driver.machine.setDevice(0)


def pytest_collection_modifyitems(items):
    """The longest test starts first, so that no process is left waiting for it at the end."""
    items.sort(key=lambda item: item.name != "test_broken_derivatives_are_found_and_named")
