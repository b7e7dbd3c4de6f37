"""`Status`: how well a checkpoint matched what it was restored into."""

from __future__ import annotations

import warnings
import weakref
from typing import Self

from eagerflow.train.restoring import Restore, some_of
from eagerflow.variables import new_state


def _warn(text: str) -> None:
    warnings.warn(text, stacklevel=3)  # the line that dropped the status


class Status:
    """What `restore` returns. It warns of unmatched names, unless one of its methods is used."""

    def __init__(self, restore: Restore | None) -> None:
        self._restore = restore
        # A finalizer exists only while there is a warning to give, as Python drops a Ctrl-C in one.
        self._reminder: weakref.finalize[[str], Status] | None = None
        if restore is not None and restore.missing:
            self._reminder = weakref.finalize(
                self,
                _warn,
                f"{restore.path} has no values for {some_of(restore.missing)}, which keep theirs. "
                "If that is meant, call expect_partial() on the result of restore().",
            )

    def _drop_reminder(self) -> None:
        if self._reminder is not None:
            self._reminder.detach()

    def _current(self) -> Restore:
        self._drop_reminder()
        if self._restore is None:
            raise AssertionError("Nothing was restored: the path was None.")
        new_state.announce()
        return self._restore

    def assert_existing_objects_matched(self) -> Self:
        """Raises `AssertionError` if the file lacks a variable that exists."""
        restore = self._current()
        if restore.missing:
            raise AssertionError(f"{restore.path} has no values for {some_of(restore.missing)}.")
        return self

    def assert_consumed(self) -> Self:
        """Raises `AssertionError` unless each variable has a value, and each value a variable."""
        restore = self.assert_existing_objects_matched()._current()
        if unused := list(restore.unused):
            raise AssertionError(f"These values of {restore.path} are unused: {some_of(unused)}.")
        return self

    def assert_nontrivial_match(self) -> Self:
        """Raises `AssertionError` if no variable has been restored."""
        restore = self._current()
        if not restore.has_matched:
            unused = some_of(list(restore.unused))
            raise AssertionError(f"Nothing in {restore.path} matches: {unused}.")
        return self

    def expect_partial(self) -> Self:
        """Turns off the warnings about names that do not match."""
        self._drop_reminder()
        if self._restore is not None:
            self._restore.expect_partial()
        return self
