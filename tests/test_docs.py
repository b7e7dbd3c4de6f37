"""The demo and every Python block of the docs run, and what they assert holds."""

import re
import runpy
from pathlib import Path

import pytest

from tests.helpers import listening

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def test_the_demo_learns_through_the_adam_kernel():
    with listening() as heard:
        demo = runpy.run_path(str(ROOT / "tutorials" / "digits.py"))
    assert demo["accuracy"] >= 0.96
    assert heard.names.count("ResourceApplyAdam") == int(demo["optimizer"].iterations) > 1000


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks_of(page)], ids=lambda page: page.name
)
def test_examples(page):
    source = "\n".join(blocks_of(page))
    assert "assert " in source or "print(" in source
    exec(compile(source, page.name, "exec"), {"__name__": "__main__"})


def test_the_list_of_names_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "list_names.py"))
    assert script["PAGE"].read_text() == script["current_page"]()
