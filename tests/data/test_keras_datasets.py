"""Loading, and downloading from a server on the loopback interface."""

import gzip
import hashlib
import http.server
import io
import struct
import threading
from pathlib import Path

import numpy as np
import pytest

from eagerflow.keras.datasets import fashion_mnist, files, mnist

X, Y = np.random.default_rng(0).integers(0, 256, (3, 28, 28), np.uint8), np.uint8([4, 0, 9])
DEBIAN = Path("/usr/share/datasets/fashion-mnist")


def idx(array):
    header = struct.pack(f">xxBB{array.ndim}I", 8, array.ndim, *array.shape)
    return gzip.compress(header + array.tobytes())


def npz(x=X):
    np.savez(buffer := io.BytesIO(), x_train=x, y_train=Y, x_test=X[:1], y_test=Y[:1])
    return buffer.getvalue()


CONTENTS = {
    "mnist.npz": npz(),
    "train-images-idx3-ubyte.gz": idx(X),
    "train-labels-idx1-ubyte.gz": idx(Y),
    "t10k-images-idx3-ubyte.gz": idx(X[:1]),
    "t10k-labels-idx1-ubyte.gz": idx(Y[:1]),
}
both = pytest.mark.parametrize("module", [mnist, fashion_mnist])


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        body = CONTENTS[self.path[1:]]
        if self.server.fault == "hangs up":
            return
        self.send_response(404 if self.server.fault == "missing" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write({"cut": body[:-9], "altered": body[::-1]}.get(self.server.fault, body))

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """Every test here has it, so none can reach the real origin or the user's folders."""
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.fault = [], None
        monkeypatch.setattr(files, "ORIGIN", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setenv("KERAS_HOME", str(tmp_path / "keras"))
        monkeypatch.setenv("EAGERFLOW_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.delenv("EAGERFLOW_DATA_DIR", raising=False)
        for module in (mnist, fashion_mnist):
            sums = {name: hashlib.sha256(CONTENTS[name]).hexdigest() for name in module._CHECKSUMS}
            monkeypatch.setattr(module, "_CHECKSUMS", sums)
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def fill(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in CONTENTS.items():
        (folder / name).write_bytes(content)


def check(loaded):
    for array, expected in zip([*loaded[0], *loaded[1]], [X, Y, X[:1], Y[:1]], strict=True):
        np.testing.assert_array_equal(array, expected, strict=True)
        assert array.flags.writeable


@both
def test_it_downloads_once(module, server, capsys):
    check(module.load_data())
    assert "=" * 30 in capsys.readouterr().err
    check(module.load_data())
    assert len(server.asked) == len(module._CHECKSUMS)


@both
@pytest.mark.parametrize("fault", ["cut", "altered", "missing", "hangs up"])
def test_a_failed_download_leaves_nothing(module, fault, server, tmp_path):
    server.fault = fault
    with pytest.raises(OSError, match="To work offline, put") as caught:
        module.load_data(folder=tmp_path)
    assert str(tmp_path) in str(caught.value) and not list(tmp_path.iterdir())


@both
@pytest.mark.parametrize("place", ["argument", "variable", "keras"])
def test_local_files_are_used(module, place, server, tmp_path, monkeypatch):
    subfolder = "fashion-mnist" if module is fashion_mnist else ""
    fill(tmp_path / "keras" / "datasets" / subfolder if place == "keras" else tmp_path)
    if place == "variable":
        monkeypatch.setenv("EAGERFLOW_DATA_DIR", str(tmp_path))
    check(module.load_data(folder=tmp_path if place == "argument" else None))
    assert not server.asked


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("mnist.npz", b""),
        ("mnist.npz", npz()[:-30]),
        ("mnist.npz", npz(X.astype(object))),
        ("mnist.npz", npz(X[:2])),
        ("train-images-idx3-ubyte.gz", b"text"),
        ("train-images-idx3-ubyte.gz", idx(X)[:-30]),
        ("train-images-idx3-ubyte.gz", idx(X[:2])),
        ("train-labels-idx1-ubyte.gz", gzip.compress(b"\0\0\x08\x01\xff\xff\xff\xff")),
    ],
    ids=range(8),
)
def test_a_damaged_file_is_named(name, content, tmp_path):
    fill(tmp_path)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        (mnist if name == "mnist.npz" else fashion_mnist).load_data(folder=tmp_path)


@pytest.mark.skipif(not DEBIAN.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_the_real_fashion_mnist():
    (x, y), (x_test, y_test) = fashion_mnist.load_data(folder=DEBIAN)
    assert x.shape == (60000, 28, 28) and x_test.shape == (10000, 28, 28)
    assert np.bincount(y).tolist() == [6000] * 10 and np.bincount(y_test).tolist() == [1000] * 10
