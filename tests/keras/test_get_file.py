"""`get_file`, on file:// URLs. tests/data/test_keras_datasets.py has the faults of a server."""

import hashlib
import io
import shutil
import tarfile
from pathlib import Path

import pytest

from eagerflow.keras.utils import get_file


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_HOME", str(tmp_path / "home"))
    return tmp_path / "home" / "datasets"


@pytest.fixture
def origin(tmp_path):
    (tmp_path / "source").mkdir()
    path = tmp_path / "source" / "poem.txt"
    path.write_text("first")
    return path


def test_it_downloads_once_unless_forced_or_the_checksum_differs(origin, cache):
    path = Path(get_file(origin=origin.as_uri()))
    assert path == cache / "poem.txt"
    origin.write_text("second")
    assert Path(get_file("poem.txt", origin.as_uri())).read_text() == "first"
    get_file(origin=origin.as_uri(), force_download=True)
    assert path.read_text() == "second"
    for text, algorithm, keyword in [
        ("a", "sha256", "file_hash"),
        ("b", "md5", "file_hash"),
        ("c", "md5", "md5_hash"),
    ]:
        origin.write_text(text)
        get_file(
            origin=origin.as_uri(), **{keyword: hashlib.new(algorithm, text.encode()).hexdigest()}
        )
        assert path.read_text() == text


def test_a_failure_keeps_the_old_file(origin, cache):
    path = Path(get_file(origin=origin.as_uri()))
    with pytest.raises(ValueError, match="checksum"):
        get_file(origin=origin.as_uri(), file_hash="0" * 64)
    origin.unlink()
    with pytest.raises(OSError, match="To work offline"):
        get_file(origin=origin.as_uri(), force_download=True)
    assert list(cache.iterdir()) == [path] and path.read_text() == "first"


@pytest.mark.parametrize("kind", ["zip", "gztar"])
@pytest.mark.parametrize(("fname", "folder"), [("poems", "poems"), ("a.b", "a_extracted")])
def test_it_unpacks(kind, fname, folder, origin, cache, tmp_path):
    url = Path(shutil.make_archive(str(tmp_path / "all"), kind, origin.parent)).as_uri()
    assert get_file(fname, url, extract=True) == str(cache / folder)
    (cache / folder / "mine").touch()
    get_file(fname, url, extract=True, archive_format=["zip", "tar"])
    assert {each.name for each in (cache / folder).iterdir()} == {"poem.txt", "mine"}


def test_no_member_lands_outside(cache, tmp_path):
    with tarfile.open(tmp_path / "bad.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("../../outside"), io.BytesIO())
    with pytest.raises(tarfile.TarError):
        get_file("bad", (tmp_path / "bad.tar").as_uri(), untar=True)
    assert [each.name for each in cache.iterdir()] == ["bad_archive"]


@pytest.mark.parametrize(
    "options",
    [
        {"fname": "a/b"},
        {"fname": ".."},
        {"hash_algorithm": "crc"},
        {"extract": True},
        {"origin": None},
    ],
)
def test_bad_arguments(options, origin):
    with pytest.raises(ValueError):
        get_file(**{"origin": origin.as_uri(), **options})
