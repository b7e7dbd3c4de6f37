"""After Ctrl-C a step is whole or absent, the exception arrives, and everything still works."""

import contextlib
import inspect
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import eagerflow as tf
from eagerflow.interrupts import uninterrupted
from tests.interrupts.storms import SCENARIOS

COUNT = os.environ.get("INTERRUPTS", "500")  # for each scenario
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers"),
]


def run(*args, **environment):
    done = subprocess.run(
        [sys.executable, "-m", "tests.interrupts.storms", *args],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "Exception ignored" not in done.stderr, done.stderr


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_storm_of_interrupts(name):
    uses_the_disk = name.startswith(("saving", "restoring"))  # which is slower
    run(name, str(int(COUNT) // 10) if uses_the_disk else COUNT)


def test_interrupts_while_libraries_load_and_kernels_compile(tmp_path):
    run("first uses", EAGERFLOW_CACHE_DIR=str(tmp_path))


def test_a_users_own_handler_is_called_afterwards_and_stays():
    events = []

    def handler(*_):
        events.append("handled")

    earlier = signal.signal(signal.SIGINT, handler)
    try:
        uninterrupted(lambda: (signal.raise_signal(signal.SIGINT), events.append("finished")))
        assert events == ["finished", "handled"] and signal.getsignal(signal.SIGINT) is handler
    finally:
        signal.signal(signal.SIGINT, earlier)


def test_blocks_work_without_a_with_statement():
    x, tape = tf.Variable(3.0), tf.GradientTape()
    assert inspect.getmembers(tape)
    with contextlib.ExitStack() as stack:
        stack.enter_context(tape)
        assert hasattr(tape, "__exit__")
        y = tf.device("/CPU:0")(lambda: x * x)()
    tape.__enter__()
    y = y * x
    tape.__exit__(None, None, None)
    assert (
        tape.gradient(y * x, x, unconnected_gradients="zero") == 0 and len(tape.operations()) == 5
    )
