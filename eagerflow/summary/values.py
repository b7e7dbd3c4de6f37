"""The kinds of summary, each as the tensor that its TensorBoard plugin expects."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable, Sequence

import numpy as np

from eagerflow import dtypes, errors
from eagerflow.core.conversion import as_int, as_tensor
from eagerflow.core.float_errors import quietly
from eagerflow.core.interpreters import threads
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.summary.writers import current, should_record_summaries


def _write(
    plugin: str,
    name: str,
    step: TensorLike | None,
    description: str | None,
    make: Callable[[], np.ndarray],
) -> Tensor:
    """`make` runs only if the summary is recorded, which may save a copy from the GPU."""
    if not should_record_summaries() or current.writer is None:
        return as_tensor(False)
    step = current.step if step is None else step
    if step is None:
        raise ValueError("No step is set. Pass step=, or call summary.experimental.set_step.")
    array = quietly(make)
    kind, field = {
        "float32": ("DT_FLOAT", "float_val"),
        "float64": ("DT_DOUBLE", "double_val"),
        "object": ("DT_STRING", "string_val"),
    }[array.dtype.name]
    shape = {"dim": [{"size": size} for size in array.shape]}
    value = {
        "tag": threads.state.name_scope + name,
        "metadata": {"plugin_data": {"plugin_name": plugin}, "summary_description": description},
        "tensor": {"dtype": kind, "tensor_shape": shape, field: array.ravel().tolist()},
    }
    current.writer._write(step=as_int(step), summary={"value": [value]})
    return as_tensor(True)


def _numbers(data: TensorLike) -> np.ndarray:
    tensor = as_tensor(data)
    if tensor.dtype.is_complex:
        raise TypeError("A summary cannot show complex numbers.")
    return np.asarray(tensor)


def scalar(
    name: str, data: TensorLike, step: TensorLike | None = None, description: str | None = None
) -> Tensor:
    """Logs a number, as float32. Returns whether it was written."""

    def make() -> np.ndarray:
        if (array := _numbers(data)).ndim:
            raise ValueError(f"The summary {name!r} needs a scalar, not the shape {array.shape}.")
        return array.astype(np.float32)

    return _write("scalars", name, step, description, make)


def histogram(
    name: str,
    data: TensorLike,
    step: TensorLike | None = None,
    buckets: TensorLike | None = None,
    description: str | None = None,
) -> Tensor:
    """Logs how many finite values fall into each of 30, or `buckets`, equally wide ranges."""

    def make() -> np.ndarray:
        count = 30 if buckets is None else max(0, as_int(buckets))
        values = _numbers(data).astype(np.float64)
        values = values[np.isfinite(values)]
        if not values.size or not count:
            return np.zeros((count, 3))
        low, high = values.min(), values.max()
        width = (high - low) / count
        places = (values - low) / width if width else np.full(values.size, count)
        counts = np.bincount(places.astype(np.int64).clip(0, count - 1), minlength=count)
        edges = np.linspace(low, high, count + 1)
        return np.stack([edges[:-1], edges[1:], counts], axis=1)

    return _write("histograms", name, step, description, make)


def image(
    name: str,
    data: TensorLike,
    step: TensorLike | None = None,
    max_outputs: TensorLike = 3,
    description: str | None = None,
) -> Tensor:
    """Logs the first images of `[count, height, width, 1 to 4 channels]`.

    They are uint8, or floats that are clipped to `[0, 1]`.
    """

    def make() -> np.ndarray:
        images, most = _numbers(data), as_int(max_outputs)
        if images.ndim != 4 or not 1 <= images.shape[3] <= 4 or 0 in images.shape[1:]:
            raise ValueError(f"Expected [count, height, width, 1 to 4], got {list(images.shape)}.")
        if most < 0:
            raise errors.InvalidArgumentError(f"max_outputs must not be negative, got {most}.")
        images = images[:most]
        if dtypes.as_dtype(images.dtype).is_floating:
            images = np.nan_to_num(images.astype(np.float32) * 255.5).clip(0, 255).astype(np.uint8)
        elif images.dtype != np.uint8:
            raise TypeError(f"Images must be floats or uint8, not {images.dtype}.")
        sizes = b"%d" % images.shape[2], b"%d" % images.shape[1]
        return np.array([*sizes, *map(_png, images)], object)

    return _write("images", name, step, description, make)


def _png(pixels: np.ndarray) -> bytes:
    """Encodes an image as PNG. tensorboardX's encoder would need Pillow."""

    def chunk(kind: bytes, body: bytes) -> bytes:
        return struct.pack(f">I4s{len(body)}sI", len(body), kind, body, zlib.crc32(kind + body))

    height, width, channels = pixels.shape
    color_type = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    header = struct.pack(">IIBB3x", width, height, 8, color_type)
    rows = np.pad(pixels.reshape(height, -1), [(0, 0), (1, 0)])  # each starts with "no filter"
    body = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows.tobytes()))
    return b"\x89PNG\r\n\x1a\n" + body + chunk(b"IEND", b"")


def text(
    name: str,
    data: str | bytes | Sequence[object] | np.ndarray,
    step: TensorLike | None = None,
    description: str | None = None,
) -> Tensor:
    """Logs a string of Markdown, or a list or table of them."""

    def make() -> np.ndarray:
        cells = np.array(data, object)
        if not all(isinstance(cell, str | bytes) for cell in cells.flat):
            raise TypeError(f"The summary {name!r} needs text, not {data!r:.80}.")
        encoded = [cell.encode() if isinstance(cell, str) else cell for cell in cells.flat]
        return np.array(encoded, object).reshape(cells.shape)

    return _write("text", name, step, description, make)
