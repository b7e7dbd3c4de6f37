"""Gathers the README, the manual, the tutorials with their outputs, and the API reference."""

import inspect
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from html import escape
from pathlib import Path

import jupytext
from nbclient import NotebookClient
from nbconvert import MarkdownExporter

import eagerflow
from docs.list_names import namespaces

ROOT = Path(__file__).resolve().parents[2]
PAGES = ROOT / "build" / "pages"
TUTORIALS = sorted(ROOT.glob("tutorials/[0-9]*.py"))


def write(name: str, text: str) -> None:
    """A link to a tutorial's script becomes one to its page."""
    (PAGES / name).parent.mkdir(parents=True, exist_ok=True)
    (PAGES / name).write_text(re.sub(r"(\]\([\w./]*\d\d_\w+)\.py\)", r"\1.md)", text), "utf-8")


def can_run(script: Path) -> bool:
    if "import gpt2" not in script.read_text():
        return True
    sys.path.insert(0, str(ROOT / "tutorials"))
    try:
        return bool(__import__("gpt2").download())
    except Exception as error:
        print(f"{script.name} gets no outputs, since its model cannot be downloaded: {error}")
        return False


def write_tutorial(script: Path) -> None:
    notebook = jupytext.read(script)
    if can_run(script):
        with tempfile.TemporaryDirectory() as folder:
            where = {"metadata": {"path": folder}}
            NotebookClient(notebook, kernel_name="python3", resources=where).execute()
    for cell in notebook.cells:  # progress bars and warnings
        cell.get("outputs", [])[:] = [
            x for x in cell.get("outputs", []) if x.get("name") != "stderr"
        ]
    text, found = MarkdownExporter().from_notebook_node(notebook, {"unique_key": script.stem})
    write(f"tutorials/{script.stem}.md", text)
    for name, picture in found["outputs"].items():
        (PAGES / "tutorials" / name).write_bytes(picture)


def signature(function: object) -> str:
    """Without its annotations, whose names are not public."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ""
    shown = [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(shown)))


def docstring(value: object) -> str:
    """Sections such as "Args:" become lists, and all else is Markdown already."""
    text = re.sub(r"^(\w+):\n(?=    )", r"**\1**\n\n", inspect.getdoc(value) or "", flags=re.M)
    text = re.sub(r"^    (\*{0,2}\w+(?:, \w+)*): ", r"- `\1`: ", text, flags=re.M)
    parts = re.split(r"(`[^`]*`|^    .*$)", text, flags=re.M)  # those at odd places are code
    return "".join(
        x if i % 2 else escape(x, False).replace("[", r"\[") for i, x in enumerate(parts)
    )


def described(name: str, value: object, public: set[int]) -> Iterator[str]:
    """`public` has the ids of all that the reference describes."""
    yield f"## `{name}`"
    if not callable(value):
        yield f"`{value!r}`"
        return
    yield f"```python\n{name}{signature(value)}\n```\n\n{docstring(value)}"
    bases = [x for x in getattr(value, "__mro__", ())[1:] if id(x) in public]
    if bases:
        yield f"It also has all that `{bases[0].__name__}` has."
    for attribute in dir(value) if inspect.isclass(value) else ():
        member = inspect.getattr_static(value, attribute, None)
        is_ours = getattr(getattr(member, "fget", member), "__module__", "") or ""
        is_inherited = bases and member is inspect.getattr_static(bases[0], attribute, None)
        if attribute[0] != "_" and not is_inherited and is_ours.startswith("eagerflow"):
            member = getattr(value, attribute)
            yield f"**`{name}.{attribute}{signature(member)}`**\n\n{docstring(member)}"


def manual_sections() -> Iterator[dict[str, list[dict[str, str]]]]:
    """The sections of the manual's index, each with the pages that its table lists."""
    index = (ROOT / "docs" / "README.md").read_text("utf-8").replace("`", "")
    for section in index.split("\n## ")[1:]:
        pages = re.findall(r"^\| \[(.*?)\]\(([\w-]+\.md)\)", section, re.M)
        yield {section.splitlines()[0]: [{title: f"docs/{page}"} for title, page in pages]}


def write_navigation(namespaces: list[str]) -> None:
    navigation = [
        {"Home": "README.md"},
        {"Tutorials": ["tutorials/README.md", *[f"tutorials/{x.stem}.md" for x in TUTORIALS]]},
        {"Manual": ["docs/README.md", *manual_sections()]},
        {"Reference": [{path: f"reference/{path}.md"} for path in namespaces]},
    ]
    settings = {"INHERIT": "../docs/site/mkdocs.yml", "nav": navigation}
    (ROOT / "build" / "mkdocs.yml").write_text(json.dumps(settings))


def main() -> None:
    os.environ["PYTHONPATH"] = str(ROOT / "tutorials")  # as beside a script
    shutil.rmtree(PAGES, ignore_errors=True)
    shutil.copytree(ROOT / "tutorials" / "pictures", PAGES / "tutorials" / "pictures")
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), ROOT / "tutorials" / "README.md"]:
        write(str(page.relative_to(ROOT)), page.read_text("utf-8"))
    for name in "LICENSE", "docs/ratios.svg", "tutorials/digits.py", "tutorials/gpt2.py":
        shutil.copy(ROOT / name, PAGES / name)
    with ThreadPoolExecutor(2) as pool:  # each runs in a process of its own
        list(pool.map(write_tutorial, TUTORIALS))
    reference = dict(namespaces(eagerflow, "tf"))
    public = {id(value) for members in reference.values() for value in members.values()}
    for path, members in reference.items():
        parts = [part for name, value in members.items() for part in described(name, value, public)]
        write(f"reference/{path}.md", "\n\n".join([f"# {path}", *parts]))

    write_navigation(list(reference))


if __name__ == "__main__":
    main()
