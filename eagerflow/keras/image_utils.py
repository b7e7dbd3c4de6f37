"""Between arrays, Pillow's images and image files."""

from __future__ import annotations

import io
import os
import warnings
from pathlib import Path
from types import ModuleType
from typing import IO, TYPE_CHECKING, TypeAlias

import numpy as np

from eagerflow import dtypes
from eagerflow.core.tensor import TensorLike
from eagerflow.dtypes import DTypeLike
from eagerflow.interrupts import imported
from eagerflow.keras.backend import dtype_or_floatx
from eagerflow.train.atomic import replacing

if TYPE_CHECKING:
    from PIL.Image import Image

_File: TypeAlias = str | bytes | os.PathLike[str] | IO[bytes]
_INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "hamming", "box", "lanczos")
# For each `color_mode`, Pillow's modes that fit it. Any other is converted to the first.
_MODES = {"grayscale": ("L", "I;16", "I"), "rgb": ("RGB",), "rgba": ("RGBA",)}


def _pillow() -> ModuleType:
    try:
        return imported("PIL.Image")
    except ImportError as error:
        raise ImportError(
            "Images and image files need Pillow: pip install 'eagerflow[images]'"
        ) from error


def _is_channels_first(data_format: str | None) -> bool:
    name = "channels_last" if data_format is None else str(data_format).lower()
    if name not in ("channels_first", "channels_last"):
        raise ValueError(f"data_format must be 'channels_first' or 'channels_last', not {name!r}.")
    return name == "channels_first"


def _as_array(x: TensorLike | Image, dtype: DTypeLike | None) -> np.ndarray:
    return np.asarray(x).astype(dtypes.numpy_dtype(dtype_or_floatx(dtype)))


def array_to_img(
    x: TensorLike,
    data_format: str | None = None,
    scale: bool = True,
    dtype: DTypeLike | None = None,
) -> Image:
    """A Pillow image of an array with 1, 3 or 4 channels.

    With `scale`, its least value becomes 0 and its greatest 255. `dtype` is that to scale in.
    """
    pillow, pixels = _pillow(), _as_array(x, dtype)
    shape = pixels.shape
    if pixels.ndim == 3 and _is_channels_first(data_format):
        pixels = np.moveaxis(pixels, 0, -1)
    if pixels.ndim != 3 or pixels.shape[-1] not in (1, 3, 4) or not pixels.size:
        raise ValueError(
            f"array_to_img takes one image of 3 axes, with 1, 3 or 4 channels, not {shape}."
        )
    if scale:
        pixels = pixels - pixels.min()
        pixels = pixels / (pixels.max() or 1) * 255
    if pixels.shape[-1] > 1:
        return pillow.fromarray(pixels.astype(np.uint8))
    return pillow.fromarray(pixels[..., 0].astype(np.int32 if pixels.max() > 255 else np.uint8))


def img_to_array(
    img: Image | TensorLike, data_format: str | None = None, dtype: DTypeLike | None = None
) -> np.ndarray:
    """The pixels of a Pillow image as a NumPy array of 3 axes, by default of `floatx`."""
    pixels = _as_array(img, dtype)
    if pixels.ndim not in (2, 3):
        raise ValueError(f"img_to_array takes one image, not an array of shape {pixels.shape}.")
    pixels = np.atleast_3d(pixels)
    return np.moveaxis(pixels, -1, 0) if _is_channels_first(data_format) else pixels


def _central_box(size: tuple[int, int], target: tuple[int, int]) -> tuple[int, int, int, int]:
    """The largest box of the target's aspect ratio. Pillow puts widths before heights."""
    (width, height), (target_width, target_height) = size, target
    box_width = min(width, height * target_width // target_height)
    box_height = min(height, width * target_height // target_width)
    left, top = (width - box_width) // 2, (height - box_height) // 2
    return left, top, left + box_width, top + box_height


def load_img(
    path: _File,
    color_mode: str = "rgb",
    target_size: tuple[int, int] | None = None,
    interpolation: str = "nearest",
    keep_aspect_ratio: bool = False,
) -> Image:
    """The Pillow image in a file, as "grayscale", "rgb" or "rgba".

    It is resized to `target_size = (height, width)`; with `keep_aspect_ratio`, its middle is.
    """
    pillow = _pillow()
    if color_mode not in _MODES:
        raise ValueError(f"color_mode must be one of {tuple(_MODES)}, not {color_mode!r}.")
    if interpolation not in _INTERPOLATIONS:
        raise ValueError(f"interpolation must be one of {_INTERPOLATIONS}, not {interpolation!r}.")
    if isinstance(path, str | bytes | os.PathLike):
        source: IO[bytes] = io.BytesIO(Path(os.fsdecode(path)).read_bytes())  # no file stays open
    elif hasattr(path, "read"):
        source = path
    else:
        raise TypeError(f"load_img takes a path or a binary file, not {type(path).__name__}.")
    try:
        image = pillow.open(source)
    except pillow.UnidentifiedImageError:
        raise pillow.UnidentifiedImageError(f"{path!r} is no image that Pillow reads.") from None
    if image.mode not in _MODES[color_mode]:
        image = image.convert(_MODES[color_mode][0])
    if target_size is None:
        return image
    size = int(target_size[1]), int(target_size[0])
    if min(size) < 1:
        raise ValueError(f"target_size must be a positive height and width, not {target_size}.")
    box = _central_box(image.size, size) if keep_aspect_ratio else None
    return image.resize(size, pillow.Resampling[interpolation.upper()], box)


def _format_of(path: _File, file_format: str | None) -> str:
    """Pillow's name for the format that is asked for, or else that of the file's extension."""
    name = path if isinstance(path, str | bytes | os.PathLike) else getattr(path, "name", "")
    suffix = "" if isinstance(name, int) else Path(os.fsdecode(name)).suffix
    wanted, pillow = file_format or suffix.removeprefix("."), _pillow()
    found = pillow.registered_extensions().get(f".{wanted.lower()}", wanted.upper())
    if found not in pillow.SAVE:
        raise ValueError(f"Pillow cannot write {wanted!r} files. Give a file_format such as 'png'.")
    return found


def save_img(
    path: _File,
    x: TensorLike,
    data_format: str | None = None,
    file_format: str | None = None,
    scale: bool = True,
    **kwargs: object,
) -> None:
    """Writes `array_to_img(x)` to a file. `kwargs` go to Pillow's `save`, as `quality` does."""
    image, file_format = array_to_img(x, data_format, scale), _format_of(path, file_format)
    if image.mode == "RGBA" and file_format == "JPEG":
        warnings.warn("JPEG has no transparency, so the image is saved as RGB.", stacklevel=2)
        image = image.convert("RGB")
    if isinstance(path, str | bytes | os.PathLike):
        with replacing(Path(os.fsdecode(path)).resolve()) as draft:
            image.save(draft, file_format, **kwargs)
    else:
        image.save(path, file_format, **kwargs)
