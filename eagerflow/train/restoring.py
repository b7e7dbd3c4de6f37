"""Matches a file's values with variables: those that exist, and those that are made later.

A layer makes its weights at its first call, and an optimizer its slots at its first step. So a
`Restore` keeps the values that nothing has taken yet, and an anchor on each object that it has
visited. When `new_state` announces new variables, it searches from those anchors again.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Container, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from eagerflow.core.interpreters import active, find, note_beyond_ops, only
from eagerflow.core.placement import Placement
from eagerflow.core.tensor import Tensor, from_host
from eagerflow.interrupts import entry_ref
from eagerflow.random import streams
from eagerflow.train import files, graph
from eagerflow.train.graph import Located
from eagerflow.variables import new_state
from eagerflow.variables.module import Module
from eagerflow.variables.resource_ops import all_or_none
from eagerflow.variables.sandbox import Sandbox
from eagerflow.variables.variable import Variable

RANDOM = "#random"  # the path of the global random streams


class _Anchor(NamedTuple):
    """An object that may still get variables, and the restore that has values for them."""

    owner: weakref.ref[object]
    path: str
    restore: Restore


_anchors: dict[int, _Anchor] = {}  # by the id of the owner
_waiting: dict[int, weakref.ref[Restore]] = {}  # by its id


def _waiting_restores() -> list[Restore]:
    return [restore for each in list(_waiting.values()) if (restore := each()) is not None]


def _catch_up(news: new_state.News) -> None:
    """Gives new variables their saved values, before they can be used or trained."""
    for restore in _waiting_restores():
        restore.catch_up(news)
    if not _waiting:
        new_state.listener = None


def is_expecting_variables() -> bool:
    """Whether a restore has values for variables that are yet to be made."""
    return any(restore.unused and not restore.is_quiet for restore in _waiting_restores())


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
    return {} if getattr(owner, "built", restore.is_quiet) else _below(restore.unused, path)


def _is_unbuilt(owner: object) -> bool:
    return not getattr(owner, "built", True)


def _assign_late(variable: Variable, value: Tensor) -> None:
    """Assigns to a new variable, also past a sandbox, since each value is restored only once."""
    variable.assign(value)
    if find(Sandbox) is not None:
        with only([each for each in active() if isinstance(each, Placement)]):
            variable.assign(value)


def _warn_of_unused(path: Path, unused: dict[str, np.ndarray]) -> None:
    if unused:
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
        self._visited: set[str] = set()  # each path is matched once
        self._released: set[int] = set()  # the ids of the objects that a later restore has taken
        self.missing: list[str] = []
        self.is_quiet = False
        # A finalizer exists only while there is a warning to give, as Python drops a Ctrl-C in one.
        self._reminder: weakref.finalize[[Path, dict[str, np.ndarray]], Restore] | None = None
        self.unused: dict[str, np.ndarray] = {}
        self.has_matched = False
        self._found = list(self._matches([("", root)], None, self._is_released))

    def unmatched_names(self) -> list[str]:
        """Before `commit`: the file's names that match nothing, and that no `build` can make."""
        found = {path for path, _ in self._found}
        open_ends = [p for p, x in self._found if graph.is_pipeline(x) or _is_unbuilt(x)]
        prefixes = tuple(map(_prefix, open_ends))
        return [
            name for name in self._entries if name not in found and not name.startswith(prefixes)
        ]

    def expect_partial(self) -> None:
        """Turns off the warnings."""
        self.is_quiet = True
        self._drop_reminder()

    def _drop_reminder(self) -> None:
        if self._reminder is not None:
            self._reminder.detach()

    def _is_released(self, value: object) -> bool:
        return id(value) in self._released

    def _matches(
        self,
        roots: list[Located],
        eligible: Container[int] | None,
        skips: Callable[[object], bool],
    ) -> Iterator[Located]:
        """The new variables and pipelines that the file has, and the objects that hold them."""
        aliases = dict(self._manifest["aliases"])
        objects = list(graph.walk(roots, aliases, self._weights_only, skips))
        # A checkpoint's counter is optional: a module may have been saved in its place.
        counters = {id(vars(x).get("_counter")) for _, x in objects if graph.is_checkpoint(x)}
        for path, each in objects:
            if not isinstance(each, Variable) and hasattr(each, "_saved_children"):
                yield path, each
            elif path in self._visited or isinstance(each, list | tuple | Mapping):
                continue
            elif self._match(path, each, eligible):
                yield path, each
            elif id(each) not in counters:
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
        note_beyond_ops("it restored a checkpoint", None)
        all_or_none(self._commit, values, is_resuming)

    def _commit(self, values: dict[str, np.ndarray], is_resuming: bool) -> None:
        random = _below(values, RANDOM)
        self.unused.update({name: x for name, x in values.items() if name in self._entries})
        found, self._found = self._found, []
        owners = self._write(found, Variable.assign)
        # A checkpoint that was only held by another never counted a save, so nothing is lost.
        for name in list(filter(graph.is_save_counter, self.unused)):
            if name == "save_counter" or not self.unused[name].any():
                del self.unused[name]
        self._wait_for(owners)
        if self.unused:
            self._reminder = weakref.finalize(self, _warn_of_unused, self.path, self.unused)
        seed = self._manifest.get("seed")
        # Only a run that resumes its training takes over the global random streams.
        if any(hasattr(each, "get_slot") for _, each in found):
            is_resuming |= seed is not None or any(graph.is_pipeline(each) for _, each in found)
        if random and is_resuming and seed == streams.global_seed():
            streams.restore(random)

    def _write(
        self, found: list[Located], assign: Callable[[Variable, Tensor], object]
    ) -> list[Located]:
        """Gives the variables and pipelines their values, and returns the other objects."""
        writes: list[Callable[[], object]] = []
        used: list[str] = []
        owners: list[Located] = []
        for path, each in found:
            if isinstance(each, Variable):
                if path in self.unused:
                    value = from_host(self.unused[path])  # no copy: the variable makes its own
                    writes.append(functools.partial(assign, each, value))
                used.append(path)
            elif graph.is_pipeline(each):
                state = _below(self.unused, path)
                writes.append(each._restorer(state))
                used += [f"{path}/{name}" for name in state]
            else:  # a checkpoint's root may outlive it
                owners += [(path, owner) for owner in (each, *graph.root_of(each))]
        for write in writes:
            note_beyond_ops("it restored a variable", None)
            write()
        self.has_matched |= not all(map(graph.is_save_counter, used))
        for name in used:
            self.unused.pop(name, None)
        return owners

    def _wait_for(self, owners: list[Located]) -> None:
        """Anchors these objects to this restore, in place of any earlier one.

        It then waits for new variables, if it has unused values or an object is not built yet.
        """
        taken: dict[Restore, dict[int, str]] = {}
        for path, owner in owners:
            earlier = _anchors.get(key := id(owner))
            if earlier is None or earlier.restore is not self:
                _anchors[key] = _Anchor(entry_ref(owner, _anchors, key), path, self)
                if earlier is not None:
                    taken.setdefault(earlier.restore, {})[key] = earlier.path
        for restore, paths in taken.items():
            restore._release(paths)
        if not self.unused:
            self._drop_reminder()
        latest_first = reversed(list(_anchors.values())) if not self.unused else ()
        if self.unused or any(x.restore is self and _is_unbuilt(x.owner()) for x in latest_first):
            if id(self) not in _waiting:
                _waiting[id(self)] = entry_ref(self, _waiting, id(self))
            new_state.listener = _catch_up
        else:
            _waiting.pop(id(self), None)
            for key in self._own_anchors():
                _anchors.pop(key, None)

    def _own_anchors(self) -> dict[int, _Anchor]:
        return {key: anchor for key, anchor in _anchors.copy().items() if anchor.restore is self}

    def _owns(self, value: object) -> bool:
        return id(value) in _anchors and _anchors[id(value)].restore is self

    def _release(self, paths: dict[int, str]) -> None:
        """Hands objects over to a later restore. `paths` has the path of each, by its id.

        Their unused values are dropped, but for those below an object that this restore keeps.
        """
        self._released.update(paths)
        is_kept = {anchor.path: True for anchor in self._own_anchors().values()}
        is_kept |= dict.fromkeys(paths.values(), False)
        for name in list(self.unused):
            owner = name.rpartition("/")[0]
            while owner and owner not in is_kept:
                owner = owner.rpartition("/")[0]
            if not is_kept.get(owner, True):
                del self.unused[name]
        if not self.unused:
            self._drop_reminder()

    def _modules_with(self, news: new_state.News) -> dict[int, Module] | None:
        """The modules that hold all that is new, by id, or None if it may be elsewhere."""
        tree: dict[int, tuple[Module, list[Variable]]] = {}
        for owner in news.owners:
            if isinstance(owner, Module) and self._owns(owner) and id(owner) not in tree:
                owner._tree(tree)
        held = {variable._handle._id for _, own in tree.values() for variable in own}
        has_all = news.ids <= held and all(id(owner) in tree for owner in news.owners)
        if news.may_be_anywhere or not news.owners or not has_all:
            return None
        return {key: module for key, (module, _) in tree.items()}

    def _new_matches(self, news: new_state.News) -> Iterator[Located]:
        """The matches for new variables.

        Each layer's `build` leads here, so it searches only the modules that changed, if it can.
        """
        modules = self._modules_with(news)
        if modules is None:
            owners = [(each.path, each.owner()) for each in self._own_anchors().values()]
            roots: list[Located] = [(path, owner) for path, owner in owners if owner is not None]
            return self._matches(roots, news.ids, self._is_released)

        def is_known(value: object) -> bool:  # perhaps by another path than the one from here
            if isinstance(value, Variable):
                return value._handle._id in self._paths
            return self._is_released(value) or (self._owns(value) and id(value) not in modules)

        roots = [(_anchors[key].path, each) for key, each in modules.items() if self._owns(each)]
        return self._matches(roots, news.ids, is_known)

    def catch_up(self, news: new_state.News) -> None:
        """Restores what has been made since. Only the handles in `news` may take a value."""
        known, found = len(self.missing), []
        try:
            for pair in self._new_matches(news):
                found.append(pair)  # after a mismatch raises, these would not be visited again
        finally:
            self._wait_for(self._write(found, _assign_late))
        if self.missing[known:] and not self.is_quiet:
            warnings.warn(
                f"{some_of(self.missing[known:])} got no values from {self.path}: it has none, or "
                "they were in use before they were attached.",
                stacklevel=2,
            )
