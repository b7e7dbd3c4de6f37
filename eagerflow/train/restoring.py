"""Matches a file's values with variables: those that exist, and those that are made later."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import numpy as np

from eagerflow.core.conversion import as_tensor
from eagerflow.core.interpreters import note_beyond_ops
from eagerflow.random import streams
from eagerflow.train import files, graph
from eagerflow.variables import new_state
from eagerflow.variables.variable import Variable

RANDOM = "#random/"
# By the id of an object that may still get variables: its path, and the restore that it awaits.
_anchors: dict[int, tuple[weakref.ref[Any], str, Restore]] = {}
_waiting: weakref.WeakSet[Restore] = weakref.WeakSet()


def _catch_up(in_place: set[int]) -> None:
    """A new variable takes its saved value once it is in place. Later, it may have been trained."""
    for restore in list(_waiting):
        restore.catch_up(in_place)
    if not _waiting:
        new_state.listener = None


def is_expecting_variables() -> bool:
    """Whether a restore has values for variables that are yet to be made."""
    return any(restore.unused and not restore.is_quiet for restore in _waiting)


def some_of(names: list[str]) -> str:
    """For a message."""
    return f"{names[:20]}" + (f" and {len(names) - 20} more" if len(names) > 20 else "")


def _below(values: dict[str, np.ndarray], path: str) -> dict[str, np.ndarray]:
    prefix = f"{path}/" if path else ""
    return {name[len(prefix) :]: x for name, x in values.items() if name.startswith(prefix)}


def awaited_by(owner: Any) -> dict[str, np.ndarray]:
    """The values that wait for an object to be built, so that a save does not lose them."""
    if id(owner) not in _anchors:
        return {}
    _, path, restore = _anchors[id(owner)]
    # A module does not say whether it is built. Then it is, if leftovers were expected.
    return {} if getattr(owner, "built", restore.is_quiet) else _below(restore.unused, path)


def _is_unbuilt(owner: Any) -> bool:
    return not getattr(owner, "built", True)


def _warn_of_unused(path: Any, unused: dict[str, Any], is_quiet: list[bool]) -> None:
    if unused and not is_quiet:
        warnings.warn(
            f"These values of {path} were never restored to anything: {some_of(list(unused))}. If "
            "that is meant, call expect_partial() on the result of restore().",
            stacklevel=2,
        )


class Restore:
    """One file on its way into one object. It lives while any part of that object waits for it.

    Args:
        weights_only: Leave metrics and random state alone.
        skips_misfits: A value of another shape or dtype counts as missing, and is no error.
    """

    def __init__(
        self,
        reader: files.Reader,
        root: Any,
        weights_only: bool = False,
        skips_misfits: bool = False,
    ) -> None:
        if not reader.is_checkpoint:
            raise ValueError(
                f"{reader.path} is plain safetensors: read it with train.load_tensors."
            )
        self.path, self._manifest = reader.path, reader.manifest
        self._entries = {k: v for k, v in reader.entries.items() if not k.startswith(RANDOM)}
        self._weights_only, self._skips_misfits = weights_only, skips_misfits
        self._paths: dict[int, str] = {}  # by the id of its handle, of each restored variable
        self._judged: set[str] = {"save_counter"} - self._entries.keys()
        self._ceded: set[int] = set()  # the ids of the objects that a later restore has taken
        self.missing: list[str] = []
        self.is_quiet: list[bool] = []  # a list, which the finalizer shares
        self.unused: dict[str, np.ndarray] = {}
        self.has_matched = False
        self._found = list(self._matches([("", root)], None))

    def beyond_unbuilt_objects(self) -> list[str]:
        """Before `commit`: the file's names that match nothing, and that no `build` can make."""
        found = {path for path, _ in self._found}
        open_ends = [p for p, x in self._found if graph.is_pipeline(x) or _is_unbuilt(x)]
        prefixes = tuple([f"{path}/" if path else "" for path in open_ends])
        return [
            name for name in self._entries if name not in found and not name.startswith(prefixes)
        ]

    def _matches(
        self, roots: list[tuple[str, Any]], open_to: Container[int] | None
    ) -> Iterator[tuple[str, Any]]:
        """The new variables and pipelines that the file has, and the objects that hold them."""
        aliases = dict(self._manifest["aliases"])
        objects = list(graph.walk(roots, aliases, self._weights_only, self._ceded))
        for path, each in objects:
            if not isinstance(each, Variable) and hasattr(each, "_saved_children"):
                yield path, each
            elif path in self._judged or isinstance(each, list | tuple | Mapping):
                continue
            elif self._takes(path, each, open_to):
                yield path, each
            else:
                self.missing.append(path)
        for owner_path, owner in objects:  # a slot that the file lacks has not been used yet
            for path, slot in graph.slots_of(owner_path, owner, self._paths):
                if (
                    path in self._entries
                    and path not in self._judged
                    and self._takes(path, slot, None)
                ):
                    yield path, slot

    def _takes(self, path: str, taker: Any, open_to: Container[int] | None) -> bool:
        self._judged.add(path)
        if graph.is_pipeline(taker):
            return any(name.startswith(f"{path}/") for name in self._entries)
        if path not in self._entries or (open_to is not None and taker._handle._id not in open_to):
            return False
        dtype, shape = self._entries[path]
        if dtype == taker.dtype.name and taker.shape.is_compatible_with(shape):
            self._paths[taker._handle._id] = path
            return True
        self.unused.pop(path, None)
        if self._skips_misfits:
            return False
        raise ValueError(
            f"{self.path} does not fit: {path!r} is {dtype}{list(shape)} there, but "
            f"{taker.dtype.name}{taker.shape} here."
        )

    def commit(self, values: dict[str, np.ndarray], is_resuming: bool = False) -> None:
        """Writes all that matched, or nothing."""
        note_beyond_ops("it restored a checkpoint", is_lasting=False)
        random = {name: values.pop(name) for name in list(values) if name.startswith(RANDOM)}
        self.unused.update(values)
        found, self._found = self._found, []
        self._write(found)
        seed = self._manifest.get("seed")
        if any(hasattr(each, "get_slot") for _, each in found):
            is_resuming |= seed is not None or any(graph.is_pipeline(each) for _, each in found)
        if random and is_resuming and seed == streams.global_seed():
            streams.restore(_below(random, RANDOM[:-1]))
        self.unused.pop("save_counter", None)
        weakref.finalize(self, _warn_of_unused, self.path, self.unused, self.is_quiet)

    def _write(self, found: list[tuple[str, Any]]) -> None:
        writes: list[Callable[[], Any]] = []
        used: list[str] = []
        owners: list[tuple[str, Any]] = []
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

    def _anchor(self, path: str, owner: Any, waits: bool) -> None:
        key = id(owner)
        _, old_path, earlier = _anchors.pop(key, (None, "", self))
        if earlier is not self:
            earlier._cede(key, old_path)
        if waits:
            _anchors[key] = weakref.ref(owner, lambda _: _anchors.pop(key, None)), path, self

    def _cede(self, key: int, path: str) -> None:
        """Gives up an object, and the values for it, but not those for others that still wait."""
        self._ceded.add(key)
        others = [at for _, at, it in list(_anchors.values()) if it is self and len(at) > len(path)]
        kept = tuple([f"{at}/" for at in others])
        for name in list(self.unused):
            if (not path or name.startswith(f"{path}/")) and not name.startswith(kept):
                del self.unused[name]

    def catch_up(self, open_to: Container[int]) -> None:
        """Restores what has been made since. `open_to` has the handles that may take a value."""
        mine = [(path, ref()) for ref, path, it in list(_anchors.values()) if it is self]
        known, found = len(self.missing), []
        alive = [(path, owner) for path, owner in mine[::-1] if owner is not None]
        try:
            for pair in self._matches(alive, open_to):
                found.append(pair)  # those before a misfit will not come up again
        finally:
            self._write(found)
        if self.missing[known:] and not self.is_quiet:
            warnings.warn(
                f"{some_of(self.missing[known:])} got no values from {self.path}: it has none, or "
                "they were in use before they were attached.",
                stacklevel=2,
            )
