"""Real jobs of two and three ranks on this machine."""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import assert_close

pytestmark = pytest.mark.slow


def launch(ranks, *arguments):
    launcher = [Path(sys.executable).with_name("mpiexec"), "-n", str(ranks)] if ranks > 1 else []
    command = [*launcher, sys.executable, "-m", "tests.distributed.jobs", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=90, check=False)


@functools.cache
def reports(ranks, *arguments):
    done = launch(ranks, *arguments)
    assert done.returncode == 0, done.stderr
    found = sorted(map(json.loads, done.stdout.splitlines()), key=lambda each: each["rank"])
    assert len(found) == ranks
    return found


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("mode", ["eager", "function"])
def test_ranks_equal_one_process_on_the_joined_batch(ranks, mode):
    (alone,), together = reports(1, "train", mode), reports(ranks, "train", mode)
    assert len({each["bits"] for each in together}) == 1
    assert_close(together[0]["values"], alone["values"], 1e-5)
    for each in together:
        assert each["counts"] == [9, 2, 0]  # all skipped the step that overflowed on one
        assert mode == "eager" or re.search(r"replayed [5-9] times", each["explanation"])


def test_collectives():
    for rank, each in enumerate(reports(3, "collectives")):
        assert_close(each["mean"], [2, 4])
        assert_close(each["slope"], [rank + 1] * 2)
        assert_close(each["sparse"], [2 / 3] * 3)
        assert (each["half"], each["totals"], each["mixed"]) == (6e4, [3, 3, 3], [10, 12])
        assert (each["rows"], each["local"]) == ([[1, 1], [2, 2], [2, 2]], [rank, 3])
        assert each["threads"] <= max(os.cpu_count() // 3, 1)


def test_long_messages_are_split():
    for each in reports(3, "collectives"):
        assert_close(each["long total"], 6 * np.arange(7))
        assert_close(each["long shared"], 2 * np.arange(7))
        assert_close(each["long rows"], np.r_[1:7, 2:14].reshape(-1, 3))


@pytest.mark.parametrize(
    ("fault", "words"),
    [("raise", "ZeroDivisionError"), ("exit", "ending its script"), ("kill", "Killed")],
)
def test_a_fault_ends_the_job_and_a_restart_resumes(tmp_path, fault, words):
    done = launch(2, "train", "eager", tmp_path, fault)
    assert done.returncode != 0 and words in done.stdout + done.stderr
    resumed = reports(2, "train", "eager", tmp_path)
    assert resumed[0]["counts"][2] in (5, 6)  # the job may end while the sixth is being saved
    assert {each["bits"] for each in resumed} == {reports(2, "train", "eager")[0]["bits"]}


def test_ranks_that_disagree_on_shapes_get_an_error():
    done = launch(2, "misfit")
    assert done.returncode != 0
    assert "rank 0: gradients over 2, for float32[3, 2]" in done.stderr
    assert "rank 1: gradients over 2, for float32[2, 3]" in done.stderr


def test_slots_that_only_one_rank_would_restore_are_an_error(tmp_path):
    done = launch(2, "restored_alone", tmp_path)
    assert done.returncode != 0 and "rank 0: with a restore that waits" in done.stderr
