"""Every tutorial opens as a notebook, runs, asserts its claims, draws something and is indexed."""

import ast
import re
import runpy
import shutil
from pathlib import Path

import jupytext
import matplotlib.pyplot as plt
import pytest

import eagerflow as tf
from tests.helpers import downloaded_gpt2

FOLDER = Path(__file__).parents[1] / "tutorials"
INDEX = (FOLDER / "README.md").read_text(encoding="utf-8")

each_tutorial = pytest.mark.parametrize(
    "path", sorted(FOLDER.glob("[0-9]*.py")), ids=lambda path: path.stem
)


def cells_of(path, kind):
    return [cell.source for cell in jupytext.read(path).cells if cell.cell_type == kind]


def displayed_names(path):
    """The names that end a cell, and whose values a notebook therefore shows."""
    ends = [node for cell in cells_of(path, "code") for node in ast.parse(cell).body[-1:]]
    values = [node.value for node in ends if isinstance(node, ast.Expr)]
    return [value.id for value in values if isinstance(value, ast.Name)]


@pytest.fixture
def shown_figures(monkeypatch):
    """The figures that `plt.show` has been asked to show."""
    shown = []

    def show():
        for number in plt.get_fignums():
            shown.append(plt.figure(number))
            shown[-1].canvas.draw()
        plt.close("all")

    plt.switch_backend("Agg")
    monkeypatch.setattr(plt, "show", show)
    yield shown
    plt.close("all")


@each_tutorial
def test_it_is_a_notebook_with_asserts(path):
    prose, code = cells_of(path, "markdown"), cells_of(path, "code")
    assert len(prose) > 1 and len(code) > 1
    assert prose[0].startswith("# ")
    assert any(isinstance(node, ast.Assert) for cell in code for node in ast.walk(ast.parse(cell)))


@pytest.mark.slow
@each_tutorial
def test_it_runs_and_draws(path, shown_figures, monkeypatch, tmp_path):
    if (
        "fashion_mnist" in path.read_text()
        and not Path("/usr/share/datasets/fashion-mnist").is_dir()
    ):
        pytest.skip("it needs Debian's dataset-fashion-mnist")
    if "import gpt2" in path.read_text():
        downloaded_gpt2()
    monkeypatch.syspath_prepend(FOLDER)  # as for a script or a notebook
    monkeypatch.setenv("TUTORIAL_QUICK", "1")
    monkeypatch.chdir(tmp_path)
    try:
        names = runpy.run_path(str(path), run_name="__main__")
    finally:
        tf.random.set_seed(None)

    displayed = [names[name] for name in displayed_names(path)]
    tapes = [value for value in displayed if isinstance(value, tf.GradientTape)]
    assert shown_figures or tapes
    for figure in shown_figures:
        assert any(axes.has_data() for axes in figure.axes)
    for tape in tapes:
        assert "->" in tape.to_dot()
        if shutil.which("dot"):
            assert "<svg" in tape._repr_mimebundle_()["image/svg+xml"]


@each_tutorial
def test_the_index_lists_it(path):
    assert f"]({path.name})" in INDEX


def test_the_index_links_to_files_that_exist():
    links = re.findall(r"\]\(([^):#]+)\)", INDEX)
    assert links and [link for link in links if not (FOLDER / link).exists()] == []


def test_the_index_shows_the_pictures_that_are_rendered():
    rendered = runpy.run_path(str(FOLDER / "render.py"))["PICTURES"]
    assert set(re.findall(r"\]\(pictures/(.+?)\)", INDEX)) == set(rendered)
    assert all((FOLDER / tutorial).exists() for tutorial, _ in rendered.values())
