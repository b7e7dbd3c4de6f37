"""Matches a file's values with variables: those that exist, and those that are made later."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from eagerflow.core.conversion import as_tensor
from eagerflow.random import streams
from eagerflow.train import files, graph
from eagerflow.variables import late_restores
from eagerflow.variables.variable import Variable

RANDOM = "#random/"
# By the id of an object that may still get variables: its path, and the restore that it awaits.
_anchors: dict[int, tuple[weakref.ref[Any], str, Restore]] = {}


def _listed(names: list[str]) -> str:
    return f"{names[:20]}" + (f" and {len(names) - 20} more" if len(names) > 20 else "")


def _below(values: dict[str, np.ndarray], path: str) -> dict[str, np.ndarray]:
    prefix = f"{path}/" if path else ""
    return {name[len(prefix) :]: x for name, x in values.items() if name.startswith(prefix)}


def awaited_by(owner: Any) -> dict[str, np.ndarray]:
    """The values that wait for an object to be built, so that a save does not lose them."""
    if id(owner) not in _anchors or getattr(owner, "built", True):
        return {}
    _, path, restore = _anchors[id(owner)]
    return _below(restore.unused, path)


def _warn_of_unused(path: Any, unused: dict[str, Any], is_quiet: list[bool]) -> None:
    if unused and not is_quiet:
        warnings.warn(
            f"These values of {path} were never restored to anything: {_listed(list(unused))}. If "
            "that is meant, call expect_partial() on the result of restore().",
            stacklevel=2,
        )


class Restore:
    """One file on its way into one object. It lives while any part of that object waits for it."""

    def __init__(self, reader: files.Reader, root: Any, skips_misfits: bool = False) -> None:
        if not reader.is_checkpoint:
            raise ValueError(
                f"{reader.path} is plain safetensors: read it with train.load_tensors."
            )
        self.path, self._manifest = reader.path, reader.manifest
        self._entries = {k: v for k, v in reader.entries.items() if not k.startswith(RANDOM)}
        self._paths: dict[int, str] = {}  # by the id of its handle, of each variable so far
        self._done: set[str] = set()
        self._is_busy, self._skips_misfits = False, skips_misfits
        self.missing: list[str] = []
        self.is_quiet: list[bool] = []  # a list, which the finalizer shares
        self.unused: dict[str, np.ndarray] = {}
        self._found = list(self._matches([("", root)]))

    def beyond_unbuilt_objects(self) -> list[str]:
        """Before `commit`: the file's names that match nothing, and that no `build` can make."""
        found = {path for path, _ in self._found}
        open_ends = [
            p for p, x in self._found if graph.is_pipeline(x) or not getattr(x, "built", True)
        ]
        prefixes = tuple([f"{path}/" if path else "" for path in open_ends])
        return [
            name for name in self._entries if name not in found and not name.startswith(prefixes)
        ]

    @property
    def has_matched(self) -> bool:
        return not self._done.isdisjoint(self._entries.keys() - {"save_counter"})

    def _matches(self, roots: list[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        """The new variables and pipelines that the file has, and the objects that hold them."""
        objects = list(graph.walk(roots, dict(self._manifest["aliases"])))
        for path, each in objects:
            if isinstance(each, Variable):
                self._paths.setdefault(each._handle._id, path)
        slots = [pair for path, each in objects for pair in graph.slots_of(path, each, self._paths)]
        for path, each in objects + slots:
            if isinstance(each, Variable):
                if path not in self._done and self._fits(path, each):
                    yield path, each
            elif graph.is_pipeline(each):
                if path not in self._done and any(k.startswith(f"{path}/") for k in self._entries):
                    yield path, each
                elif path not in self._done and path not in self.missing:
                    self.missing.append(path)
            elif hasattr(each, "_saved_children"):
                yield path, each

    def _fits(self, path: str, variable: Variable) -> bool:
        if path in self._entries:
            dtype, shape = self._entries[path]
            if dtype == variable.dtype.name and variable.shape.is_compatible_with(shape):
                return True
            if not self._skips_misfits:
                raise ValueError(
                    f"{self.path} does not fit: {path!r} is {dtype}{list(shape)} there, but "
                    f"{variable.dtype.name}{variable.shape} here."
                )
        if path not in self.missing and path != "save_counter":
            self.missing.append(path)
        return False

    def commit(self, values: dict[str, np.ndarray]) -> None:
        """Writes all that matched, or nothing."""
        random = {name: values.pop(name) for name in list(values) if name.startswith(RANDOM)}
        self.unused.update(values)
        found, self._found = self._found, []
        self._write(found)
        seed, is_training = (
            self._manifest.get("seed"),
            any(hasattr(x, "get_slot") for _, x in found),
        )
        if random and seed == streams.global_seed() and (is_training or seed is not None):
            streams.restore(_below(random, RANDOM[:-1]))
        self.unused.pop("save_counter", None)
        weakref.finalize(self, _warn_of_unused, self.path, self.unused, self.is_quiet)

    def _write(self, found: list[tuple[str, Any]]) -> None:
        writes: list[Callable[[], Any]] = []
        used: list[str] = []
        for path, each in found:
            if isinstance(each, Variable):
                writes.append(functools.partial(each.assign, as_tensor(self.unused[path])))
                used.append(path)
            elif graph.is_pipeline(each):
                state = _below(self.unused, path)
                writes.append(each._restorer(state))
                used += [path, *[f"{path}/{name}" for name in state]]
        for write in writes:
            write()
        self._done.update(used)
        for name in used:
            self.unused.pop(name, None)
        for path, each in found:
            if hasattr(each, "_saved_children"):
                self._anchor(path, each)
            if (root := getattr(each, "_root", None)) is not None and hasattr(each, "save_counter"):
                self._anchor(path, root)  # it may outlive its checkpoint
        (late_restores.waiting.add if self.unused else late_restores.waiting.discard)(self)

    def _anchor(self, path: str, owner: Any) -> None:
        key = id(owner)
        _anchors.pop(key, None)  # a later restore replaces an earlier one
        if self.unused:
            _anchors[key] = weakref.ref(owner, lambda _: _anchors.pop(key, None)), path, self

    def catch_up(self) -> None:
        """Restores what has been made since."""
        if not self._is_busy:
            self._is_busy = True
            try:
                mine = [(path, ref()) for ref, path, it in list(_anchors.values()) if it is self]
                self._write(list(self._matches([pair for pair in mine if pair[1] is not None])))
            finally:
                self._is_busy = False


class Status:
    """What `restore` returns. Unless it is asked, names that did not match are warned of."""

    def __init__(self, restore: Restore | None) -> None:
        self._restore, self._was_asked = restore, False

    def _current(self) -> Restore:
        self._was_asked = True
        if self._restore is None:
            raise AssertionError("Nothing was restored: the path was None.")
        self._restore.catch_up()
        return self._restore

    def assert_existing_objects_matched(self) -> Self:
        """Raises `AssertionError` if the file lacks a variable that exists."""
        if missing := (restore := self._current()).missing:
            raise AssertionError(f"{restore.path} has no values for {_listed(missing)}.")
        return self

    def assert_consumed(self) -> Self:
        """The same, and also if any of the file's values has found no variable yet."""
        self.assert_existing_objects_matched()
        if unused := list((restore := self._current()).unused):
            raise AssertionError(f"These values of {restore.path} are unused: {_listed(unused)}.")
        return self

    def assert_nontrivial_match(self) -> Self:
        """Raises `AssertionError` if no variable has been restored."""
        if not (restore := self._current()).has_matched:
            raise AssertionError(
                f"Nothing in {restore.path} matches: {_listed(list(restore.unused))}."
            )
        return self

    def expect_partial(self) -> Self:
        """Turns off the warnings about names that do not match."""
        if self._restore is not None:
            self._restore.is_quiet.append(True)
        return self

    def __del__(self) -> None:
        restore = self._restore
        if restore is not None and restore.missing and not (restore.is_quiet or self._was_asked):
            warnings.warn(
                f"{restore.path} has no values for {_listed(restore.missing)}, which keep theirs. "
                "If that is meant, call expect_partial() on the result of restore().",
                stacklevel=2,
            )
