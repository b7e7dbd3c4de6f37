"""Matches a file's values with variables: those that exist, and those that are made later."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Container, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from eagerflow.core.conversion import as_tensor
from eagerflow.core.interpreters import note_beyond_ops
from eagerflow.random import streams
from eagerflow.train import files, graph
from eagerflow.train.graph import Located
from eagerflow.variables import new_state
from eagerflow.variables.variable import Variable

RANDOM = "#random"  # the path of the global random streams


class _Flag:
    """A bool that a finalizer can share without keeping its owner alive."""

    is_set = False


class _Anchor(NamedTuple):
    """An object that may still get variables, and the restore that has values for them."""

    owner: weakref.ref[object]
    path: str
    restore: Restore


_anchors: dict[int, _Anchor] = {}  # by the id of the owner
_waiting: weakref.WeakSet[Restore] = weakref.WeakSet()


def _catch_up(in_place: set[int]) -> None:
    """A new variable takes its saved value once it is in place. Later, it may have been trained."""
    for restore in list(_waiting):
        restore.catch_up(in_place)
    if not _waiting:
        new_state.listener = None


def is_expecting_variables() -> bool:
    """Whether a restore has values for variables that are yet to be made."""
    return any(restore.unused and not restore.quiet.is_set for restore in _waiting)


def some_of(names: list[str]) -> str:
    """The first few names, for a message."""
    return f"{names[:20]}" + (f" and {len(names) - 20} more" if len(names) > 20 else "")


def _prefix(path: str) -> str:
    return f"{path}/" if path else ""


def _below(values: dict[str, np.ndarray], path: str) -> dict[str, np.ndarray]:
    prefix = _prefix(path)
    return {name[len(prefix) :]: x for name, x in values.items() if name.startswith(prefix)}


def pending_values(owner: object) -> dict[str, np.ndarray]:
    """The values that wait for an object to be built, so that a save does not lose them."""
    if id(owner) not in _anchors:
        return {}
    _, path, restore = _anchors[id(owner)]
    # A plain module has no `built`. It counts as built if the user expects unused values.
    return {} if getattr(owner, "built", restore.quiet.is_set) else _below(restore.unused, path)


def _is_unbuilt(owner: object) -> bool:
    return not getattr(owner, "built", True)


def _warn_of_unused(path: Path, unused: dict[str, np.ndarray], quiet: _Flag) -> None:
    if unused and not quiet.is_set:
        warnings.warn(
            f"These values of {path} were never restored to anything: {some_of(list(unused))}. If "
            "that is meant, call expect_partial() on the result of restore().",
            stacklevel=2,
        )


class Restore:
    """Restores one file into one object. It lives while any part of that object awaits values.

    Args:
        weights_only: Leave metrics and random state alone.
        skip_mismatch: A value of another shape or dtype counts as missing, and is no error.
    """

    def __init__(
        self,
        reader: files.Reader,
        root: object,
        weights_only: bool = False,
        skip_mismatch: bool = False,
    ) -> None:
        if not reader.is_checkpoint:
            raise ValueError(
                f"{reader.path} is plain safetensors: read it with train.load_tensors."
            )
        self.path, self._manifest = reader.path, reader.manifest
        self._entries = {k: v for k, v in reader.entries.items() if not k.startswith(f"{RANDOM}/")}
        self._weights_only, self._skip_mismatch = weights_only, skip_mismatch
        self._paths: dict[int, str] = {}  # by the id of its handle, of each restored variable
        # Each path is matched once. A file need not have a counter.
        self._visited: set[str] = {"save_counter"} - self._entries.keys()
        self._released: set[int] = set()  # the ids of the objects that a later restore has taken
        self.missing: list[str] = []
        self.quiet = _Flag()  # `expect_partial` sets it
        self.unused: dict[str, np.ndarray] = {}
        self.has_matched = False
        self._found = list(self._matches([("", root)], None))

    def unmatched_names(self) -> list[str]:
        """Before `commit`: the file's names that match nothing, and that no `build` can make."""
        found = {path for path, _ in self._found}
        open_ends = [p for p, x in self._found if graph.is_pipeline(x) or _is_unbuilt(x)]
        prefixes = tuple(map(_prefix, open_ends))
        return [
            name for name in self._entries if name not in found and not name.startswith(prefixes)
        ]

    def _matches(self, roots: list[Located], eligible: Container[int] | None) -> Iterator[Located]:
        """The new variables and pipelines that the file has, and the objects that hold them."""
        aliases = dict(self._manifest["aliases"])
        objects = list(graph.walk(roots, aliases, self._weights_only, self._released))
        for path, each in objects:
            if not isinstance(each, Variable) and hasattr(each, "_saved_children"):
                yield path, each
            elif path in self._visited or isinstance(each, list | tuple | Mapping):
                continue
            elif self._match(path, each, eligible):
                yield path, each
            else:
                self.missing.append(path)
        for owner_path, owner in objects:  # a slot that the file lacks has not been used yet
            for path, slot in graph.slots_of(owner_path, owner, self._paths):
                is_new = path in self._entries and path not in self._visited
                if is_new and self._match(path, slot, None):
                    yield path, slot

    def _match(self, path: str, target: object, eligible: Container[int] | None) -> bool:
        """Whether the file has a value for this variable or pipeline."""
        self._visited.add(path)
        if not isinstance(target, Variable):
            return any(name.startswith(f"{path}/") for name in self._entries)
        if path not in self._entries or (
            eligible is not None and target._handle._id not in eligible
        ):
            return False
        dtype, shape = self._entries[path]
        if dtype == target.dtype.name and target.shape.is_compatible_with(shape):
            self._paths[target._handle._id] = path
            return True
        self.unused.pop(path, None)
        if self._skip_mismatch:
            return False
        raise ValueError(
            f"{self.path} does not fit: {path!r} is {dtype}{list(shape)} there, but "
            f"{target.dtype.name}{target.shape} here."
        )

    def commit(self, values: dict[str, np.ndarray], is_resuming: bool = False) -> None:
        """Writes all that matched, or nothing."""
        note_beyond_ops("it restored a checkpoint", is_lasting=False)
        random = _below(values, RANDOM)
        self.unused.update({name: x for name, x in values.items() if name in self._entries})
        found, self._found = self._found, []
        self._write(found)
        seed = self._manifest.get("seed")
        # Only a run that resumes its training takes over the global random streams.
        if any(hasattr(each, "get_slot") for _, each in found):
            is_resuming |= seed is not None or any(graph.is_pipeline(each) for _, each in found)
        if random and is_resuming and seed == streams.global_seed():
            streams.restore(random)
        self.unused.pop("save_counter", None)
        weakref.finalize(self, _warn_of_unused, self.path, self.unused, self.quiet)

    def _write(self, found: list[Located]) -> None:
        writes: list[Callable[[], object]] = []
        used: list[str] = []
        owners: list[Located] = []
        for path, each in found:
            if isinstance(each, Variable):
                if path in self.unused:
                    writes.append(functools.partial(each.assign, as_tensor(self.unused[path])))
                used.append(path)
            elif graph.is_pipeline(each):
                state = _below(self.unused, path)
                writes.append(each._restorer(state))
                used += [f"{path}/{name}" for name in state]
            else:  # a checkpoint's root may outlive it
                owners += [(path, owner) for owner in (each, *graph.root_of(each))]
        for write in writes:
            note_beyond_ops("it restored a variable", is_lasting=False)
            write()
        self.has_matched |= bool(set(used) - {"save_counter"})
        for name in used:
            self.unused.pop(name, None)
        waits = bool(self.unused) or any(_is_unbuilt(owner) for _, owner in owners)
        for path, owner in reversed(owners):
            self._anchor(path, owner, waits)
        if waits:
            _waiting.add(self)
            new_state.listener = _catch_up
        else:
            _waiting.discard(self)

    def _anchor(self, path: str, owner: object, waits: bool) -> None:
        key = id(owner)
        earlier = _anchors.pop(key, None)
        if earlier is not None and earlier.restore is not self:
            earlier.restore._release(key, earlier.path)
        if waits:
            reference = weakref.ref(owner, lambda _: _anchors.pop(key, None))
            _anchors[key] = _Anchor(reference, path, self)

    def _own_anchors(self) -> list[_Anchor]:
        return [anchor for anchor in list(_anchors.values()) if anchor.restore is self]

    def _release(self, key: int, path: str) -> None:
        """Gives up an object, and the values for it, but not those for others that still wait."""
        self._released.add(key)
        kept = tuple(
            [f"{each.path}/" for each in self._own_anchors() if len(each.path) > len(path)]
        )
        for name in list(self.unused):
            if name.startswith(_prefix(path)) and not name.startswith(kept):
                del self.unused[name]

    def catch_up(self, eligible: Container[int]) -> None:
        """Restores what has been made since. `eligible` has the handles that may take a value."""
        owners = [(each.path, each.owner()) for each in reversed(self._own_anchors())]
        alive: list[Located] = [(path, owner) for path, owner in owners if owner is not None]
        known, found = len(self.missing), []
        try:
            for pair in self._matches(alive, eligible):
                found.append(pair)  # after a mismatch raises, these would not be visited again
        finally:
            self._write(found)
        if self.missing[known:] and not self.quiet.is_set:
            warnings.warn(
                f"{some_of(self.missing[known:])} got no values from {self.path}: it has none, or "
                "they were in use before they were attached.",
                stacklevel=2,
            )
