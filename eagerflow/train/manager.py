"""`CheckpointManager`: keeps the last few checkpoints of a run in one folder."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from eagerflow import errors
from eagerflow.core.conversion import as_int
from eagerflow.core.tensor import TensorLike
from eagerflow.interrupts import uninterrupted
from eagerflow.train import files, index
from eagerflow.train.atomic import PathLike
from eagerflow.train.checkpoint import Checkpoint


class CheckpointManager:
    """Saves `checkpoint` into `directory`, and deletes all but the last `max_to_keep` (None: all).

    Args:
        step_counter, checkpoint_interval: `save` does nothing until that variable has grown by
            this much since the last save, or since `last_checkpoint_step`.
        init_fn: What `restore_or_initialize` calls if there is no checkpoint.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        directory: PathLike,
        max_to_keep: int | None,
        keep_checkpoint_every_n_hours: None = None,
        checkpoint_name: str = "ckpt",
        step_counter: TensorLike | None = None,
        checkpoint_interval: int | None = None,
        init_fn: Callable[[], object] | None = None,
        last_checkpoint_step: int | None = None,
    ) -> None:
        if keep_checkpoint_every_n_hours is not None:
            raise errors.UnimplementedError("keep_checkpoint_every_n_hours is not supported.")
        if max_to_keep is not None and max_to_keep < 1:
            raise ValueError(f"max_to_keep must be positive or None, not {max_to_keep}.")
        if checkpoint_interval is not None and step_counter is None:
            raise ValueError("checkpoint_interval needs a step_counter.")
        if Path(checkpoint_name).name != checkpoint_name:
            raise ValueError(f"checkpoint_name must be a plain name, not {checkpoint_name!r}.")
        self.checkpoint, self.directory = checkpoint, os.fspath(directory)
        self.checkpoint_interval = checkpoint_interval
        self._max_to_keep, self._name, self._init_fn = max_to_keep, checkpoint_name, init_fn
        self._step_counter, self._last_step = step_counter, last_checkpoint_step
        self._names = index.read(Path(directory))

    @property
    def checkpoints(self) -> list[str]:
        """The paths of those that are kept, the oldest first."""
        return [os.path.join(self.directory, name) for name in self._names]

    @property
    def latest_checkpoint(self) -> str | None:
        """The last of `checkpoints`, or None."""
        return self.checkpoints[-1] if self._names else None

    def _is_due(self, step: int, check_interval: bool) -> bool:
        if self._last_step is None or self.checkpoint_interval is None:
            return True
        if check_interval and step < self._last_step + self.checkpoint_interval:
            return False
        return step != self._last_step

    def save(
        self,
        checkpoint_number: TensorLike | None = None,
        check_interval: bool = True,
        options: None = None,
    ) -> str | None:
        """Saves, numbered by `save_counter` by default. Returns the path; None if it is not due."""
        step = 0 if self._step_counter is None else as_int(self._step_counter)
        if not self._is_due(step, check_interval):
            return None
        return uninterrupted(self._save, checkpoint_number, step, options)

    def _save(self, checkpoint_number: TensorLike | None, step: int, options: None) -> str:
        """Writes the checkpoint and the index, and deletes the checkpoints that are too old.

        The index lists a file before it is written and until it is deleted, so a kill leaves no
        file that the next run does not know of. A reader skips listed files that do not exist.
        """
        folder = Path(self.directory)
        with self.checkpoint._counted() as count:
            number = count if checkpoint_number is None else as_int(checkpoint_number)
            name = f"{self._name}-{number}"
            names = [each for each in self._names if each != name] + [name]
            # An older file of that name must not count as the latest before it is replaced.
            is_replacing = (folder / f"{name}{files.SUFFIX}").exists()
            if not is_replacing:
                index.write(folder, names)
            path = self.checkpoint.write(os.path.join(self.directory, name), options)
            if is_replacing:
                index.write(folder, names)
        self._names, self._last_step = names, step
        if self._max_to_keep is not None and len(names) > self._max_to_keep:
            for old in names[: -self._max_to_keep]:
                (folder / f"{old}{files.SUFFIX}").unlink(missing_ok=True)
            self._names = names[-self._max_to_keep :]
            index.write(folder, self._names)
        return path

    def restore_or_initialize(self) -> str | None:
        """Restores the latest checkpoint and returns its path, or else calls `init_fn`."""
        if (path := self.latest_checkpoint) is not None:
            self.checkpoint._restore(path, is_resuming=True)
            self._last_step = None if self._step_counter is None else as_int(self._step_counter)
        elif self._init_fn is not None:
            self._init_fn()
        return path
