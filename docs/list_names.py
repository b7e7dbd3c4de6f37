"""Rewrites the list of supported names in compatibility.md: `python docs/list_names.py`."""

import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import eagerflow

PAGE = Path(__file__).with_name("compatibility.md")
HEADING = "## Supported names\n"


def namespaces(module: ModuleType, path: str) -> Iterator[tuple[str, dict[str, object]]]:
    """Each public module, with its members that are not modules."""
    members = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    if own := {name: x for name, x in members.items() if not inspect.ismodule(x)}:
        yield path, own
    for name, value in members.items():
        if inspect.ismodule(value) and value.__name__ == f"{module.__name__}.{name}":
            yield from namespaces(value, f"{path}.{name}")


def sections() -> Iterator[str]:
    for path, members in namespaces(eagerflow, "tf"):
        names = [f"`{name}`" for name in members]
        yield textwrap.fill(f"**{path}**: {', '.join(names)}", 100)


def current_page() -> str:
    note = "Written by `python docs/list_names.py`. `tf.keras.optimizers` is `tf.optimizers`, and\n"
    note += "`tf.initializers`, `tf.losses` and `tf.metrics` are those of `tf.keras`."
    kept = PAGE.read_text().partition(HEADING)[0]
    return kept + "\n\n".join([HEADING.strip(), note, *sections()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(current_page())
