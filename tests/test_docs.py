"""The demo and every Python block of the docs run, and what they assert holds."""

import re
import runpy
from pathlib import Path

import pytest

from eagerflow.core.op import OPS
from tests.helpers import listening

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "tutorials" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
KERAS = ROOT / "docs" / "keras.md"  # tests/wheel.py runs its example
DATASETS = Path("/usr/share/datasets")


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def test_the_demo_learns_through_the_adam_kernel():
    with listening() as heard:
        demo = runpy.run_path(str(ROOT / "tutorials" / "digits.py"))
    assert demo["accuracy"] >= 0.96
    assert heard.names.count("ResourceApplyAdam") == int(demo["optimizer"].iterations) > 1000


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks_of(page) and page != KERAS],
    ids=lambda page: page.name,
)
def test_examples(page, monkeypatch, tmp_path):
    source = "\n".join(blocks_of(page))
    if "fashion_mnist" in source and not (DATASETS / "fashion-mnist").is_dir():
        pytest.skip("it needs Debian's dataset-fashion-mnist")
    monkeypatch.setenv("EAGERFLOW_DATA_DIR", str(DATASETS))
    monkeypatch.setattr("eagerflow.core.op.OPS", dict(OPS))  # an example declares an op
    monkeypatch.chdir(tmp_path)
    assert "assert " in source or "print(" in source
    exec(compile(source, page.name, "exec"), {"__name__": "__main__"})


def test_the_list_of_names_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "list_names.py"))
    assert script["PAGE"].read_text() == script["current_page"]()


def test_every_block_is_of_a_kind_that_runs():
    """tests/wheel.py runs those of the shell."""
    for page in PAGES:
        fences = re.findall(r"^ *```(.*)", page.read_text(), re.MULTILINE)
        assert set(fences[::2]) <= {"python", "sh"}, page
