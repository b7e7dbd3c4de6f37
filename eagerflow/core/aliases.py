"""Type aliases that belong to no one class."""

from typing import Any, TypeAlias, TypeVar

_Common = TypeVar("_Common")

# For a result that has one type but for a documented exception, as a size is None if it is unknown.
# Callers are checked against the common type, and need not rule out the exception first.
Usually: TypeAlias = _Common | Any
