"""What a namespace does about a name that it does not hold: load it late, or say it is missing."""

from __future__ import annotations

import importlib
import operator
import sys
from collections.abc import Mapping
from types import ModuleType

SEE_ALSO = "docs/compatibility.md in eagerflow's repository lists what it has and leaves out."


def explain_missing_names(module_name: str, late: Mapping[str, str] | None = None) -> None:
    """For a public module and those below it. `late` maps names to "module:attribute" paths."""
    module, places = sys.modules[module_name], late or {}

    def find(name: str) -> object:
        if name not in places:
            public_name = module.__name__.replace("eagerflow", "tf", 1)
            raise AttributeError(f"eagerflow has no {public_name}.{name}. {SEE_ALSO}", name=name)
        source, _, path = places[name].partition(":")
        found = importlib.import_module(f"eagerflow.{source}")
        value = operator.attrgetter(path)(found) if path else found
        setattr(module, name, value)
        return value

    vars(module)["__getattr__"] = find
    vars(module)["__dir__"] = lambda: sorted({*vars(module), *places})
    for name in module.__all__:
        member = vars(module).get(name)
        if isinstance(member, ModuleType):
            sys.modules.setdefault(f"{module.__name__}.{name}", member)  # an alias can be imported
            if "__getattr__" not in vars(member):
                explain_missing_names(member.__name__)
