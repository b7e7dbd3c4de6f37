"""What programs may rely on. After adding to it, run `python -m tests.test_public_api`.

A line of public_api.txt may gain an optional argument. It may never go.
"""

import enum
import inspect
import itertools
import re
from pathlib import Path

import eagerflow
from eagerflow.autodiff.explanations import Explanation
from eagerflow.core.interpreters import Interpreter
from eagerflow.data.dataset import DatasetIterator
from eagerflow.keras.symbols import KerasTensor
from eagerflow.test.culprits import Culprit
from eagerflow.test.report import Report
from eagerflow.tracing.functions import Function
from eagerflow.train.by_name import CheckpointReader
from eagerflow.train.status import Status

LISTING = Path(__file__).with_name("public_api.txt")
# No namespace lists these, but public functions return them.
RETURNED = (
    CheckpointReader,
    Culprit,
    DatasetIterator,
    Explanation,
    Function,
    KerasTensor,
    Report,
    Status,
)


def is_private(base):
    is_exported = base.__name__ in {"Layer", "Model", "Module", "Optimizer", "Variable", "Metric"}
    return base.__module__.startswith("eagerflow") and not is_exported


def members(owner, path):
    """Each public function, class, method and property, under the first path that leads to it."""
    if inspect.ismodule(owner):
        names = sorted(owner.__all__)
    else:
        # What a class inherits from a public one is listed there.
        ours = [owner, *itertools.takewhile(is_private, owner.__mro__[1:])]
        names = sorted({name for each in ours for name in vars(each) if name[0] != "_"})
        names = [name for name in names if name not in vars(Interpreter)]
    for name in names:
        yield f"{path}.{name}", getattr(owner, name)


def public():
    seen, queue = {}, list(members(eagerflow, "tf"))
    for cls in RETURNED:
        queue += members(cls, f"<{cls.__name__}>")
    for path, value in queue:
        is_new = seen.setdefault(id(value), (path, value))[0] == path
        yield path, value, is_new
        if is_new and (inspect.ismodule(value) or inspect.isclass(value)):
            queue += members(value, path)


def signature_of(value):
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return ""
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return re.sub(r" at 0x\w+", "", str(bare))


def listing():
    lines = [
        path + ("" if isinstance(value, enum.EnumType) else signature_of(value))
        for path, value, _ in public()
    ]
    return "\n".join(sorted(lines)) + "\n"


def test_names_and_signatures_are_those_listed():
    assert listing().splitlines() == LISTING.read_text().splitlines()


def test_each_has_a_docstring():
    described = [
        (path, value)
        for path, value, is_new in public()
        if is_new and (callable(value) or inspect.ismodule(value) or isinstance(value, property))
    ]
    assert [path for path, value in described if not inspect.getdoc(value)] == []


if __name__ == "__main__":
    LISTING.write_text(listing())
