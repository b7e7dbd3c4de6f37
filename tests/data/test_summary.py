"""Summaries, read back by TensorBoard."""

import io
import subprocess
import sys
import threading
import warnings

import numpy as np
import PIL.Image
import pytest

import eagerflow as tf
from eagerflow import summary


def read(folder):
    """The plugin and the (step, value) pairs of each tag."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
        from tensorboard.util.tensor_util import make_ndarray

        events = EventAccumulator(str(folder)).Reload()
        return {
            tag: (
                events.SummaryMetadata(tag).plugin_data.plugin_name,
                [(e.step, make_ndarray(e.tensor_proto).tolist()) for e in events.Tensors(tag)],
            )
            for tag in events.Tags()["tensors"]
        }


@pytest.fixture
def writer(tmp_path, monkeypatch):
    if "tensorflow" not in sys.modules:  # this makes TensorBoard use its own reader
        monkeypatch.setitem(sys.modules, "tensorflow", None)
    with summary.create_file_writer(tmp_path).as_default() as writer:
        yield writer
    summary.experimental.set_step(None)


def test_scalars_steps_and_scopes(writer, tmp_path):
    step = tf.Variable(3, dtype=tf.int64)
    summary.experimental.set_step(step)
    assert summary.scalar("loss", tf.constant(0.5), description="The loss")
    step.assign_add(1)
    summary.scalar("loss", 2)
    with writer.as_default(step=9), tf.name_scope("test"):
        summary.scalar("loss", tf.Variable(0.25))
    assert summary.experimental.get_step() is step
    assert read(tmp_path) == {
        "loss": ("scalars", [(3, 0.5), (4, 2.0)]),
        "test/loss": ("scalars", [(9, 0.25)]),
    }


def test_histogram_and_text(writer, tmp_path):
    summary.histogram("w", [0.0, 0.5, 1.0, 4.0, np.nan], 1, buckets=2)
    summary.histogram("w", [7, 7], 2, buckets=2)
    summary.text("note", [["a", "é"]], 1)
    assert read(tmp_path) == {
        "w": ("histograms", [(1, [[0, 2, 3], [2, 4, 1]]), (2, [[7, 7, 0], [7, 7, 2]])]),
        "note": ("text", [(1, [[b"a", "é".encode()]])]),
    }


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_images(writer, tmp_path, channels):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 2, 5, channels), np.uint8)
    summary.image("x", pixels / 255, 0)
    plugin, [(_, (width, height, *pngs))] = read(tmp_path)["x"]
    assert (plugin, width, height) == ("images", b"5", b"2")
    decoded = [np.atleast_3d(PIL.Image.open(io.BytesIO(png))) for png in pngs]
    np.testing.assert_array_equal(decoded, pixels[:3])


def test_what_is_recorded(writer, tmp_path):
    step = 0
    with summary.record_if(lambda: tf.constant(step % 2 == 0)):
        for step in range(3):
            assert bool(summary.scalar("x", 1.0, step)) == (step != 1)
    with summary.record_if(False):
        assert not summary.should_record_summaries()
    elsewhere = threading.Thread(target=summary.scalar, args=("x", 1.0, 7))
    elsewhere.start()
    elsewhere.join()
    summary.flush()
    assert read(tmp_path) == {"x": ("scalars", [(0, 1.0), (2, 1.0)])}


def test_without_a_writer_nothing_happens():
    with summary.create_noop_writer().as_default():
        assert not summary.scalar("x", 1.0)


def test_bad_input_writes_nothing(writer, tmp_path):
    for error, call in [
        (ValueError, lambda: summary.scalar("x", 1.0)),
        (ValueError, lambda: summary.scalar("x", [1.0, 2.0], 0)),
        (TypeError, lambda: summary.scalar("x", 1.0, 0.5)),
        (ValueError, lambda: summary.image("x", np.zeros((2, 2)), 0)),
        (TypeError, lambda: summary.text("x", 1, 0)),
        (RuntimeError, lambda: writer.close() or summary.scalar("x", 1.0, 0)),
    ]:
        with pytest.raises(error):
            call()
    assert read(tmp_path) == {}


def test_a_missing_tensorboardx_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX.proto.event_pb2", None)
    with pytest.raises(ImportError, match=r"\[tensorboard\]"):
        summary.create_file_writer(tmp_path / "logs")
    assert not list(tmp_path.iterdir())


def test_importing_loads_nothing_heavy():
    script = (
        "import sys, eagerflow.data, eagerflow.summary, eagerflow.keras.datasets\n"
        "assert not {'tensorboardX', 'urllib.request', 'gzip', 'numba'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
