"""The file in a folder that lists its checkpoints, the latest last."""

from __future__ import annotations

import json
import os
from pathlib import Path

from eagerflow import errors
from eagerflow.train import files
from eagerflow.train.atomic import PathLike, replacing

NAME = "checkpoints.json"


def read(folder: Path, name: str = NAME) -> list[str]:
    """The prefixes of the listed checkpoints that exist."""
    try:
        listed = json.loads((folder / name).read_bytes())["checkpoints"]
        if not isinstance(listed, list) or any(Path(each).name != each for each in listed):
            raise ValueError("it must list plain names")
    except (FileNotFoundError, NotADirectoryError):
        if files.is_from_tensorflow(folder):
            raise errors.UnimplementedError(f"{folder}: {files.FROM_TENSORFLOW}") from None
        return []
    except (ValueError, KeyError, TypeError) as error:
        raise errors.DataLossError(
            f"{folder / name} is damaged ({error!r}). Delete it, and restore a file by its name."
        ) from None
    return [each for each in listed if (folder / f"{each}{files.SUFFIX}").is_file()]


def write(folder: Path, names: list[str]) -> None:
    """Replaces the list."""
    with replacing(folder / NAME) as draft:
        draft.write_text(json.dumps({"checkpoints": names}, indent=1) + "\n", encoding="utf-8")


def latest_checkpoint(checkpoint_dir: PathLike, latest_filename: str | None = None) -> str | None:
    """The path that the last save into this folder returned, or None if there was none."""
    names = read(Path(checkpoint_dir), latest_filename or NAME)
    return os.path.join(checkpoint_dir, names[-1]) if names else None
