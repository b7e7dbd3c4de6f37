"""The kernels under forks, racing processes and a hostile disk."""

import os
import signal

import pytest

from tests.helpers import output_of, run_python, start_python

pytestmark = pytest.mark.slow

STEP = """
    import eagerflow as tf

    def step(size=10, optimizer=None):
        w = tf.Variable(tf.ones([size]))
        (optimizer or tf.optimizers.SGD(0.25)).apply([tf.ones([size])], [w])
        return set(w.numpy().tolist())
"""
COUNTING = """
    from eagerflow.kernels.cpu import cache
    compilations, compile = [], cache._compile
    cache._compile = lambda *args: compilations.append(args) or compile(*args)
"""
REPORT = f"""{STEP}{COUNTING}
    print(step(), "compiled" if compilations else "loaded")
"""


def test_the_second_process_loads_from_the_cache(tmp_path):
    outputs = [run_python(REPORT, EAGERFLOW_CACHE_DIR=tmp_path) for _ in range(2)]
    assert outputs == ["{0.75} compiled", "{0.75} loaded"]


def test_numbas_own_cache_and_its_switch_change_nothing(tmp_path):
    ours, numbas = tmp_path / "ours", tmp_path / "numba"
    folders = {"EAGERFLOW_CACHE_DIR": ours, "NUMBA_CACHE_DIR": numbas}
    counting = f"{STEP}{COUNTING}    print(step(), len(compilations))"
    assert run_python(counting, NUMBA_DISABLE_JIT=1, **folders) == "{0.75} 1"
    assert run_python(counting, **folders) == "{0.75} 0"
    assert len(list(ours.iterdir())) == 1 and not numbas.exists()


@pytest.mark.parametrize(
    "lost",
    ["registry.cpu_target", "codegen.CPUCodegen.magic_tuple", "codegen.Codegen.create_library"],
)
def test_an_untested_numba_that_fails_is_named(tmp_path, lost):
    # The package's record says 0.99, and one of the internals is gone.
    record = tmp_path / "numba-0.99.0rc1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: numba\nVersion: 0.99.0rc1\n")
    script = f"""{STEP}
    import sys
    from numba.core import codegen, registry
    sys.path.insert(0, {str(tmp_path)!r})
    del {lost}
    try:
        step()
    except RuntimeError as error:
        print(error, type(error.__cause__).__name__)
    """
    said = run_python(script, EAGERFLOW_CACHE_DIR=tmp_path / "cache")
    assert "with Numba 0.99.0rc1" in said and said.endswith("'numba==0.68.*' AttributeError")


def test_processes_race_to_fill_a_cold_cache(tmp_path):
    racers = [start_python(REPORT, EAGERFLOW_CACHE_DIR=tmp_path) for _ in range(4)]
    assert [output_of(racer).split()[0] for racer in racers] == ["{0.75}"] * 4
    assert len(list(tmp_path.iterdir())) == 1
    assert run_python(REPORT, EAGERFLOW_CACHE_DIR=tmp_path) == "{0.75} loaded"


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:2000] + bytes(500) + data[2500:],
        lambda data: data[:-20],
        lambda data: b"",
    ],
)
def test_a_damaged_cache_is_rebuilt(tmp_path, damage):
    run_python(REPORT, EAGERFLOW_CACHE_DIR=tmp_path)
    [file] = tmp_path.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    outputs = [run_python(REPORT, EAGERFLOW_CACHE_DIR=tmp_path) for _ in range(2)]
    assert outputs == ["{0.75} compiled", "{0.75} loaded"]


def test_a_cache_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    assert run_python(REPORT, EAGERFLOW_CACHE_DIR=tmp_path / "file" / "cache") == "{0.75} compiled"


@pytest.mark.parametrize("is_filled", [False, True])
def test_a_read_only_cache(tmp_path, is_filled):
    if is_filled:
        run_python(REPORT, EAGERFLOW_CACHE_DIR=tmp_path)
    # Permissions do not bind root, so an audit hook refuses each write.
    refusing = """
    import os, sys
    def refuse(event, args):
        writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in ("os.mkdir", "os.remove", "os.rmdir", "os.rename"):
            raise PermissionError(13, "Read-only file system")
    sys.addaudithook(refuse)
    """
    before = sorted(tmp_path.rglob("*"))
    assert run_python(refusing + REPORT, EAGERFLOW_CACHE_DIR=tmp_path).startswith("{0.75}")
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_children_train_while_the_parent_does():
    script = f"""{STEP}
    import os, signal, threading
    size = 1 << 21  # enough for the thread pool
    shared, ones = tf.Variable(tf.zeros([size])), tf.ones([size])
    optimizer, done = tf.optimizers.SGD(0.25, use_locking=True), threading.Event()
    step(size)

    def keep_training():
        while not done.is_set():
            optimizer.apply([ones], [shared])

    thread = threading.Thread(target=keep_training)
    thread.start()
    codes = []
    for _ in range(5):
        if (child := os.fork()) == 0:
            signal.alarm(60)
            shared.assign(ones)
            optimizer.apply([ones], [shared])
            results = [set(shared.numpy().tolist()), step(size, tf.optimizers.SGD(0.25, 0.5))]
            os._exit(results != [{{0.75}}] * 2)
        codes.append(os.waitpid(child, 0)[1])
    done.set()
    print(codes)
    """
    assert run_python(script) == "[0, 0, 0, 0, 0]"


def test_threads_compile_and_run_at_once(tmp_path):
    script = f"""{STEP}
    from concurrent.futures import ThreadPoolExecutor
    import atexit
    atexit.register(lambda: print(step(1 << 21)))  # when no thread can be started any more
    print(set.union(*ThreadPoolExecutor(4).map(step, [1 << 21] * 12)))
    """
    assert run_python(script, EAGERFLOW_CACHE_DIR=tmp_path).split() == ["{0.75}"] * 2


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs timer signals")
def test_ctrl_c_leaves_no_update_half_written():
    script = """
    import random, signal
    import eagerflow as tf

    size, optimizer = 1 << 21, tf.optimizers.SGD(1.0)
    w, ones = tf.Variable(tf.zeros([size])), tf.ones([size])
    optimizer.apply([ones], [w])
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for _ in range(50):
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0001, 0.005))
            while True:
                optimizer.apply([ones], [w])
        except KeyboardInterrupt:
            assert w.numpy().min() == w.numpy().max()
    before = w.numpy()[0]
    optimizer.apply([ones], [w])
    print(set((w.numpy() - before).tolist()))
    """
    assert run_python(script, NUMBA_NUM_THREADS=4) == "{-1.0}"


USERS_KERNEL = """
from eagerflow.kernels.cpu.compiler import vector_kernel
from eagerflow.kernels.cpu.vector_code import Code, Pointer
from users_helper import changed

@vector_kernel
def change(code: Code, x: Pointer):
    x[0] = changed(x[0])
"""


def test_a_users_kernel_is_compiled_again_when_its_helper_changes(tmp_path):
    (tmp_path / "users_kernel.py").write_text(USERS_KERNEL)
    script = f"""
    import sys
    sys.path.append({str(tmp_path)!r})
    sys.dont_write_bytecode = True  # Python's own cache misses two edits within a second
    import numpy as np
    from users_kernel import change
    {COUNTING}
    change(x := np.full(1, 5.0))
    print(x[0], "compiled" if compilations else "loaded")
    """
    outputs = []
    for result in ("x + 2", "x * 2", "x + 2"):
        (tmp_path / "users_helper.py").write_text(f"def changed(x): return {result}")
        outputs.append(run_python(script, EAGERFLOW_CACHE_DIR=tmp_path / "cache"))
    assert outputs == ["7.0 compiled", "10.0 compiled", "7.0 loaded"]


def test_products_on_threads_with_small_stacks():
    script = """
        import threading, eagerflow as tf
        threading.stack_size(256 * 1024)
        a = tf.ones([600, 600], tf.float64)
        print({float(tf.matmul(a, a, transpose_a=True)[-1, -1]) for _ in range(5)})
    """
    assert run_python(script) == "{600.0}"
