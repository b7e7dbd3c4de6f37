"""Downloads a file once, checks it, and unpacks it."""

from __future__ import annotations

import hashlib
import os
import shutil
import sys
import tempfile
import urllib.parse
from collections.abc import Sequence
from pathlib import Path

from eagerflow.train.atomic import PathLike, replacing

_TIMEOUT = 30  # seconds


def keras_home() -> Path:
    """Where Keras keeps what it downloads."""
    return Path(os.environ.get("KERAS_HOME") or "~/.keras").expanduser()


def _checksum(path: Path, algorithm: str) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def download(
    url: str,
    path: Path,
    checksum: str | None,
    algorithm: str = "sha256",
    most_bytes: int | None = None,
) -> None:
    """`path` appears whole and checked, or not at all. Any failure is an `OSError`."""
    import http.client
    import urllib.error
    import urllib.request

    with replacing(path) as draft:
        try:
            with urllib.request.urlopen(url, timeout=_TIMEOUT) as reply, draft.open("wb") as file:
                total = int(reply.headers.get("Content-Length", 0))
                while block := reply.read(2**18):
                    file.write(block)
                    if most_bytes is not None and file.tell() > most_bytes:
                        raise OSError("the file is far larger than it should be.")
                    _show_progress(path.name, file.tell(), max(total, file.tell()))
                print(file=sys.stderr)
                if file.tell() < total:
                    raise OSError(f"it ended after {file.tell()} of {total} bytes.")
        except urllib.error.HTTPError as error:
            error.close()  # it holds the connection
            raise
        except http.client.HTTPException as error:
            raise OSError(repr(error)) from error
        if checksum is not None and (found := _checksum(draft, algorithm)) != checksum.lower():
            raise ChecksumError(f"its {algorithm} checksum is {found}, not {checksum}.")


class ChecksumError(OSError, ValueError):
    """The file is not the expected one. Keras raises `ValueError` for that."""


def _show_progress(name: str, done: int, total: int) -> None:
    bar = f"[{'=' * (30 * done // total):30}] {done / 1e6:.1f}/{total / 1e6:.1f} MB"
    print(f"\r{name} {bar}", end="", file=sys.stderr, flush=True)


def _unpack(archive: Path, folder: Path, formats: Sequence[str]) -> None:
    """A damaged archive changes nothing, and no member lands outside the folder."""
    import tarfile
    import zipfile

    is_tar = "tar" in formats and tarfile.is_tarfile(archive)
    if not is_tar and not ("zip" in formats and zipfile.is_zipfile(archive)):
        raise ValueError(f"{archive} is not an archive of the formats {formats}.")
    with tempfile.TemporaryDirectory(dir=folder.parent) as parent:
        draft = Path(parent, "contents")
        draft.mkdir()
        if is_tar:
            shutil.unpack_archive(archive, draft, "tar", filter="data")
        else:
            shutil.unpack_archive(archive, draft, "zip")
        if folder.exists():  # the user may have put files of their own there
            shutil.copytree(draft, folder, dirs_exist_ok=True)
        else:
            draft.rename(folder)


def get_file(
    fname: PathLike | None = None,
    origin: str | None = None,
    untar: bool = False,
    md5_hash: str | None = None,
    file_hash: str | None = None,
    cache_subdir: PathLike = "datasets",
    hash_algorithm: str = "auto",
    extract: bool = False,
    archive_format: str | Sequence[str] | None = "auto",
    cache_dir: PathLike | None = None,
    force_download: bool = False,
) -> str:
    """The path of a copy of the URL `origin` in Keras's cache; with `extract`, of its contents.

    It is downloaded if it is not there, or lacks the given MD5 or SHA-256 checksum.
    """
    if origin is None:
        raise ValueError("get_file needs origin, the URL of the file.")
    name = os.fspath(fname or urllib.parse.urlsplit(origin).path.rpartition("/")[2])
    if name in ("", "..") or Path(name).name != name:
        raise ValueError(f"fname must name a file, not {name!r}. Its folder is cache_dir.")
    if hash_algorithm not in ("auto", "md5", "sha256"):
        raise ValueError(f"hash_algorithm must be auto, md5 or sha256, not {hash_algorithm!r}.")
    formats = [archive_format] if isinstance(archive_format, str) else archive_format or []
    if not {"auto", "tar", "zip"}.issuperset(formats):
        raise ValueError(f"archive_format takes auto, tar or zip, not {archive_format!r}.")
    formats = ["tar"] if untar else ["tar", "zip"] if "auto" in formats else formats
    checksum = file_hash or md5_hash
    if hash_algorithm == "auto" or not file_hash:
        hash_algorithm = "sha256" if len(checksum or "") == 64 else "md5"

    folder = (keras_home() if cache_dir is None else Path(cache_dir).expanduser()) / cache_subdir
    path = contents = folder / name
    if extract or untar:  # these are Keras's names, which programs rely on
        if fname and "." in name:
            contents = folder / f"{name.partition('.')[0]}_extracted"
        else:
            path = folder / f"{name}_archive"
    is_there = path.is_file() and not force_download
    if not is_there or (checksum and _checksum(path, hash_algorithm) != checksum.lower()):
        try:
            download(origin, path, checksum, hash_algorithm)
        except OSError as error:
            kind = ChecksumError if isinstance(error, ChecksumError) else OSError
            raise kind(
                f"Could not download {origin}: {error}\nTo work offline, put the file at {path}."
            ) from error
    if extract or untar:
        _unpack(path, contents, formats)
    return str(contents)
