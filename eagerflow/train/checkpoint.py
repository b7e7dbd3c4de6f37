"""`Checkpoint`: saves and restores all the state that some objects hold."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from eagerflow import dtypes, errors
from eagerflow.core.interpreters import note_beyond_ops
from eagerflow.interrupts import uninterrupted
from eagerflow.random import streams
from eagerflow.train import files, graph, index
from eagerflow.train.atomic import PathLike
from eagerflow.train.restoring import RANDOM, Restore, pending_values
from eagerflow.train.status import Status
from eagerflow.variables import new_state
from eagerflow.variables.module import Module, variables_in
from eagerflow.variables.variable import Variable


def save_object(root: object, path: Path, weights_only: bool) -> None:
    """Writes the state below `root` to exactly this path."""
    note_beyond_ops("it saves a checkpoint", "Do that outside the function.")
    new_state.announce()
    aliases: dict[str, str] = {}
    objects = list(graph.walk([("", root)], aliases, weights_only))
    paths = {each._handle._id: name for name, each in objects if isinstance(each, Variable)}
    slots = [pair for name, each in objects for pair in graph.slots_of(name, each, paths)]
    arrays: dict[str, np.ndarray] = {}
    for name, each in objects + slots:
        if isinstance(each, Variable):
            arrays[name] = each._master_copy()._escape()  # a snapshot, not a copy
        else:
            parts = each._saved_state() if graph.is_pipeline(each) else {}
            for owner in graph.root_of(each) if isinstance(each, Checkpoint) else [each]:
                parts |= pending_values(owner)
            arrays.update({f"{name}/{key}" if name else key: x for key, x in parts.items()})
    manifest: dict[str, object] = {"aliases": aliases}
    if not weights_only:
        arrays.update({f"{RANDOM}/{name}": x for name, x in streams.saved_state().items()})
        manifest["seed"] = streams.global_seed()
    uninterrupted(files.write, path, arrays, manifest)


def load_weights(model: Module, path: PathLike, skip_mismatch: bool, optional: str) -> None:
    """For `Model.load_weights`. The file's names that contain `optional` need no counterpart."""
    with files.opened(path, is_exact=True) as reader:
        restore = Restore(reader, model, weights_only=True, skip_mismatch=skip_mismatch)
        extra = restore.unmatched_names()
        if restore.missing or any(
            not graph.is_save_counter(name) and optional not in name for name in extra
        ):
            text = (
                f"{reader.path} does not fit {model.name!r}: it has nothing that fits "
                f"{restore.missing[:20]}, and the model has no place for {extra[:20]}."
            )
            if not skip_mismatch:
                raise ValueError(text)
            warnings.warn(text, stacklevel=3)
        values = reader.read_all()
        restore.commit({name: values[name] for name in values.keys() - extra})


def _refuse_options(options: object) -> None:
    if options is not None:
        raise errors.UnimplementedError("Checkpoint options are not supported: leave them out.")


class Checkpoint:
    """Names variables, modules, optimizers, datasets, iterators, generators, or lists of them.

    `Checkpoint(model=model, optimizer=optimizer)` has those as attributes, and more can be set.
    What `root` holds is saved at the top level.
    """

    def __init__(self, root: graph.Trackable | None = None, **kwargs: object) -> None:
        if root is not None and not hasattr(root, "_saved_children"):
            raise ValueError(f"root must be a module, a layer or an optimizer, not {root!r:.80}.")
        self._root = root
        self._counter = Variable(0, False, name="save_counter", dtype=dtypes.int64)
        for name, value in kwargs.items():
            if not graph.holds_state(value) or hasattr(type(self), name) or name in vars(self):
                raise ValueError(
                    f"A checkpoint cannot hold {name}={value!r:.80}. It takes variables, modules, "
                    "optimizers, datasets, iterators and generators, under names of their own."
                )
            setattr(self, name, value)

    if TYPE_CHECKING:  # the attributes are those that the user named

        def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        new_state.announce(variables_in(value))

    def _saved_children(self) -> Mapping[str, object]:
        own = {name: x for name, x in vars(self).items() if name not in ("_root", "_counter")}
        own["save_counter"] = vars(self).get("_counter")
        inherited = {} if self._root is None else self._root._saved_children()
        if clashes := [name for name in own if inherited.get(name, own[name]) is not own[name]]:
            raise ValueError(f"The checkpoint and its root both have {clashes}.")
        return {**inherited, **own}

    @property
    def save_counter(self) -> Variable:
        """The number of calls of `save`. It is saved too."""
        return self._counter

    def write(self, file_prefix: PathLike, options: None = None) -> str:
        """Saves to `file_prefix` plus ".safetensors", and returns the prefix."""
        _refuse_options(options)
        save_object(self, Path(f"{os.fspath(file_prefix)}{files.SUFFIX}"), weights_only=False)
        return os.fspath(file_prefix)

    @contextmanager
    def _counted(self) -> Iterator[int]:
        self._counter.assign_add(1)
        try:
            yield int(self._counter)
        except BaseException:
            self._counter.assign_sub(1)
            raise

    def save(self, file_prefix: PathLike, options: None = None) -> str:
        """Saves under the prefix and the next number, as the latest checkpoint of its folder."""
        return uninterrupted(self._save, file_prefix, options)

    def _save(self, file_prefix: PathLike, options: None) -> str:
        with self._counted() as number:
            prefix = self.write(f"{os.fspath(file_prefix)}-{number}", options)
            path = Path(prefix)
            index.write(path.parent, [path.name])
        return prefix

    def restore(self, save_path: PathLike | None, options: None = None) -> Status:
        """Gives each variable its saved value: now, or when it is made. None restores nothing.

        If the file is damaged or does not fit, it raises, and nothing changes.
        """
        _refuse_options(options)
        return Status(None) if save_path is None else self._restore(save_path, is_resuming=False)

    def _restore(self, save_path: PathLike, is_resuming: bool) -> Status:
        with files.opened(save_path) as reader:
            restore = Restore(reader, self)
            theirs = {name.partition("/")[0] for name in reader.entries}
            theirs -= {"save_counter", RANDOM}
            if restore.missing and theirs and theirs.isdisjoint(self._saved_children()):
                raise ValueError(
                    f"{reader.path} does not fit: it holds {sorted(theirs)[:20]}, and this "
                    f"checkpoint has {restore.missing[:20]}."
                )
            restore.commit(reader.read_all(), is_resuming)
        return Status(restore)

    read = restore
