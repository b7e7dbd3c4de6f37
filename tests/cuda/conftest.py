import math
import os

import pytest


@pytest.fixture
def machine():
    """The emulator, which counts launches and limits memory."""
    if os.environ["TEST_DEVICE"] != "emulator":
        pytest.skip("it needs the emulator's counts")
    from tests.cuda.emulator.driver import machine

    yield machine
    machine.most_bytes = math.inf


@pytest.fixture(autouse=True)
def also_as_machine_code(monkeypatch):
    """The emulator stops at PTX. Each kernel of ours must also assemble, for old and new GPUs."""
    if os.environ["TEST_DEVICE"] != "emulator":
        return
    from cupy.cuda import compiler, nvrtc

    def compile_thrice(source, options, to_ptx=compiler.compile_using_nvrtc):
        for architecture in "sm_75", "sm_90":
            program = nvrtc.createProgram(source, "kernel.cu", [], [])
            nvrtc.compileProgram(program, [f"-arch={architecture}", *options])
            assert nvrtc.getCUBIN(program)
            nvrtc.destroyProgram(program)
        return to_ptx(source, options)

    monkeypatch.setattr(compiler, "compile_using_nvrtc", compile_thrice)
