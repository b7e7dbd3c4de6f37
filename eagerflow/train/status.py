"""`Status`: how well a checkpoint matched what it was restored into."""

from __future__ import annotations

import warnings
from typing import Self

from eagerflow.train.restoring import Restore, some_of
from eagerflow.variables import new_state


class Status:
    """What `restore` returns. It warns of unmatched names, unless one of its methods is used."""

    def __init__(self, restore: Restore | None) -> None:
        self._restore, self._was_asked = restore, False

    def _current(self) -> Restore:
        self._was_asked = True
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
        """The same, and also if any of the file's values has found no variable yet."""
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
        if self._restore is not None:
            self._restore.quiet.is_set = True
        return self

    def __del__(self) -> None:
        restore = self._restore
        if restore and restore.missing and not (restore.quiet.is_set or self._was_asked):
            warnings.warn(
                f"{restore.path} has no values for {some_of(restore.missing)}, which keep theirs. "
                "If that is meant, call expect_partial() on the result of restore().",
                stacklevel=2,
            )
