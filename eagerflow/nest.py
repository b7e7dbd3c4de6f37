"""Nested structures: lists, tuples, named tuples, mappings and attrs classes.

Anything else is a leaf. A mapping's leaves come in the order of its sorted keys. With
`expand_composites=True`, an `IndexedSlices` is a structure of its tensors.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MappingView, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

__all__ = ["assert_same_structure", "flatten", "is_nested", "map_structure", "pack_sequence_as"]

# A nested structure, or a leaf of one. No static type can follow the nesting.
Structure: TypeAlias = Any


@lru_cache(maxsize=256)
def _nests(cls: type, expand_composites: bool) -> bool:
    if issubclass(cls, str | bytes | bytearray):
        return False
    return (
        issubclass(cls, Sequence | Mapping | MappingView)
        or hasattr(cls, "__attrs_attrs__")
        or (expand_composites and hasattr(cls, "_components"))
    )


def _sorted_keys(mapping: Mapping[Structure, Structure]) -> list[Structure]:
    try:
        return sorted(mapping)
    except TypeError:
        raise TypeError("The keys of a nested mapping must be sortable.") from None


def _children(structure: Structure) -> Sequence[Structure]:
    if isinstance(structure, list | tuple):
        return structure
    if isinstance(structure, Mapping):
        return [structure[key] for key in _sorted_keys(structure)]
    if hasattr(structure, "__attrs_attrs__"):
        return [getattr(structure, field.name) for field in structure.__attrs_attrs__]
    return structure._components() if hasattr(structure, "_components") else list(structure)


def _rebuild(like: Structure, children: list[Structure]) -> Structure:
    cls = type(like)
    if cls is list or cls is tuple:
        return cls(children)
    if isinstance(like, Mapping):
        by_key = dict(zip(_sorted_keys(like), children, strict=True))
        items = {key: by_key[key] for key in like}
        return cls(like.default_factory, items) if isinstance(like, defaultdict) else cls(items)
    if hasattr(cls, "_fields") or hasattr(cls, "__attrs_attrs__") or hasattr(cls, "_components"):
        return cls(*children)
    return children if isinstance(like, MappingView | range) else cls(children)


def is_nested(seq: Structure) -> bool:
    """Whether `seq` is a structure, not a leaf."""
    cls: type = type(seq)
    return _nests(cls, False)


def flatten(structure: Structure, expand_composites: bool = False) -> list[Structure]:
    """The leaves of `structure`, in order."""
    if not _nests(structure.__class__, expand_composites):
        return [structure]
    return [leaf for child in _children(structure) for leaf in flatten(child, expand_composites)]


def pack_sequence_as(
    structure: Structure, flat_sequence: Sequence[Structure], expand_composites: bool = False
) -> Structure:
    """A structure like `structure` whose leaves are `flat_sequence`."""
    expected = len(flatten(structure, expand_composites))
    if expected != len(flat_sequence):
        raise ValueError(
            f"The structure has {expected} leaves, but the sequence has {len(flat_sequence)}."
        )
    return _pack(structure, iter(flat_sequence), expand_composites)


def _pack(like: Structure, leaves: Iterator[Structure], expand_composites: bool) -> Structure:
    if not _nests(like.__class__, expand_composites):
        return next(leaves)
    return _rebuild(like, [_pack(child, leaves, expand_composites) for child in _children(like)])


def assert_same_structure(
    nest1: Structure, nest2: Structure, check_types: bool = True, expand_composites: bool = False
) -> None:
    """Raises `ValueError` where the nesting differs, `TypeError` where a container's type does."""
    nested = [_nests(part.__class__, expand_composites) for part in (nest1, nest2)]
    if not any(nested):
        return
    problem: type[Exception] = ValueError
    mappings = isinstance(nest1, Mapping) and isinstance(nest2, Mapping)
    if not all(nested):
        reason = "only one of them is nested"
    elif check_types and not mappings and type(nest1).__name__ != type(nest2).__name__:
        problem, reason = TypeError, "their types differ"
    elif mappings and nest1.keys() != nest2.keys():
        reason = "their keys differ"
    elif len(_children(nest1)) != len(_children(nest2)):
        reason = "their lengths differ"
    else:
        for first, second in zip(_children(nest1), _children(nest2), strict=True):
            assert_same_structure(first, second, check_types, expand_composites)
        return
    raise problem(f"The structures {nest1!r:.200} and {nest2!r:.200} do not match: {reason}.")


def map_structure(
    func: Callable[..., Structure],
    *structure: Structure,
    check_types: bool = True,
    expand_composites: bool = False,
) -> Structure:
    """Calls `func` on the matching leaves of the structures, and nests the results alike."""
    if not structure:
        raise ValueError("map_structure needs at least one structure.")
    for other in structure[1:]:
        assert_same_structure(structure[0], other, check_types, expand_composites)
    leaves = [flatten(each, expand_composites) for each in structure]
    results = [func(*matching) for matching in zip(*leaves, strict=True)]
    return _pack(structure[0], iter(results), expand_composites)
