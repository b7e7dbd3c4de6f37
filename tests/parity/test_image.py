"""`tf.image` and Keras's image utilities, against TensorFlow: values, dtypes and errors."""

import inspect
import io
import itertools

import numpy as np
import pytest
import tensorflow

import eagerflow
from tests.helpers import assert_close, numpy_dtype, wide

rng = np.random.default_rng(0)
FLOATS = rng.random((2, 12, 14, 3), np.float32)
BYTES = rng.integers(0, 256, FLOATS.shape, np.uint8)
OTHER = np.clip(FLOATS + rng.normal(0, 0.1, FLOATS.shape), 0, 1).astype(np.float32)
KINDS = [FLOATS, FLOATS[0], BYTES, FLOATS.astype(np.float64)]
METHODS = [name for key, name in vars(tensorflow.image.ResizeMethod).items() if key.isupper()]
INTEGERS = "uint8 int8 uint16 int16 uint32 int32 int64".split()
UTILITIES = "array_to_img img_to_array load_img save_img".split()


def call(tf, name, args, kwargs):
    tensors = [tf.constant(x) if isinstance(x, np.ndarray) else x for x in args]
    return tf.nest.flatten(getattr(tf.image, name)(*tensors, **kwargs))


def same(name, *args, tolerance=1e-5, **kwargs):
    both = [call(tf, name, args, kwargs) for tf in (eagerflow, tensorflow)]
    for ours, theirs in zip(*both, strict=True):
        case = f"{name}{[getattr(x, 'shape', x) for x in args]} {kwargs}"
        assert (ours.dtype.name, list(ours.shape)) == (theirs.dtype.name, list(theirs.shape)), case
        if ours.dtype.is_integer and tolerance < 1:
            np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), case)
        else:
            scale = np.abs(wide(theirs)).max(initial=1) if ours.dtype.is_floating else 1
            np.testing.assert_allclose(wide(ours), wide(theirs), 0, tolerance * scale, err_msg=case)


def test_signatures():
    def parameters(function):
        return [(x.name, x.default) for x in inspect.signature(function).parameters.values()]

    for name in set(eagerflow.image.__all__) - {"ResizeMethod"}:
        ours, theirs = getattr(eagerflow.image, name), getattr(tensorflow.image, name)
        assert parameters(ours) == parameters(theirs), name
    for name in UTILITIES:
        ours, theirs = getattr(eagerflow.keras.utils, name), getattr(tensorflow.keras.utils, name)
        assert parameters(ours) == parameters(theirs), name
    for key, name in vars(tensorflow.image.ResizeMethod).items():
        assert not key.isupper() or getattr(eagerflow.image.ResizeMethod, key) == name


@pytest.mark.parametrize("method", METHODS)
def test_resize(method):
    sizes = [(12, 14), (24, 28), (6, 7), (5, 31), (29, 3), (1, 1), (8, 21), (4, 2), (36, 10)]
    for size, antialias in itertools.product(sizes, (False, True)):
        same("resize", FLOATS, size, method, antialias=antialias)
    for x in [*KINDS, FLOATS.astype(np.float16), BYTES.astype(np.int64), FLOATS[:0]]:
        same("resize", x, (7, 20), method)
    same("resize", FLOATS[:, :1, :1], (3, 2), method)
    photo = np.random.default_rng(1).integers(0, 256, (301, 997, 3), np.uint8)
    for antialias in (False, True):
        same("resize", photo, (37, 53), method, antialias=antialias, tolerance=1e-4)


def test_the_sizes_of_fitted_images():
    for height, width, size in itertools.product((7, 10, 33), (9, 25, 49), [(5, 5), (21, 30)]):
        x = np.random.default_rng(1).random((height, width, 1), np.float32)
        if min(size[0] / height, size[1] / width) * min(height, width) >= 1:
            same("resize", x, size, preserve_aspect_ratio=True)
            same("resize_with_pad", x, *size)
        same("resize_with_crop_or_pad", x, *size)
    same("resize_with_pad", BYTES, 5, 9, "nearest")
    same("resize_with_pad", BYTES, 9, 5, "bicubic", True)


def test_crops_pads_and_flips():
    for x in KINDS:
        for fraction in (0.01, 0.33, 0.5, 0.875, 1):
            same("central_crop", x, fraction)
        same("crop_to_bounding_box", x, 1, np.array(2, np.int32), 11, 5)
        same("pad_to_bounding_box", x, 1, 2, 13, 20)
        for name in ("flip_left_right", "flip_up_down", "transpose"):
            same(name, x)
        for k in range(-1, 5):
            same("rot90", x, k)


BOXES = np.array(
    [[0, 0, 1, 1], [0.1, 0.22, 0.71, 0.93], [0.9, 0.8, 0.2, 0.1], [-0.3, 0.4, 0.7, 1.5]], np.float32
)


def test_crop_and_resize():
    sizes, images = [(5, 4), (1, 3), (17, 1)], [FLOATS, BYTES, FLOATS[:, :1]]
    for x, size, method in itertools.product(images, sizes, ("bilinear", "nearest")):
        same("crop_and_resize", x, BOXES, [0, 1, 1, 0], size, method, 0.25)
    same("crop_and_resize", FLOATS, BOXES[:0], [], (2, 2))


def test_extract_patches():
    windows = [(1, 1), (2, 3), (4, 4), (13, 2)]
    for size, stride, rate, padding in itertools.product(
        windows, [(1, 1), (2, 3), (4, 4)], [(1, 1), (1, 2)], ("VALID", "SAME")
    ):
        same("extract_patches", BYTES, *[[1, *each, 1] for each in (size, stride, rate)], padding)


def test_colors():
    corners = np.array(list(itertools.product([0, 0.5, 1], repeat=3)), np.float32)[None]
    for x in [*KINDS, corners, FLOATS * 2 - 1]:
        rounding = 1 if x.dtype == np.uint8 else 1e-5  # a last bit may cross a whole number
        for amount in (-0.3, 0.0, 0.45, 1.0):
            same("adjust_brightness", x, amount)
            same("adjust_contrast", x, 2 * amount, tolerance=rounding)
            same("adjust_hue", x, amount, tolerance=rounding)
            same("adjust_saturation", x, 2 * amount, tolerance=rounding)
        same("adjust_gamma", abs(x), 2.2, 1.5, tolerance=rounding)
        same("rgb_to_grayscale", x, tolerance=rounding)
        same("grayscale_to_rgb", x[..., :1])
        same("per_image_standardization", x)
        if x.dtype != np.uint8:
            for name in "rgb_to_hsv hsv_to_rgb rgb_to_yuv yuv_to_rgb rgb_to_yiq yiq_to_rgb".split():
                same(name, x)
    same("per_image_standardization", np.ones((2, 2, 1), np.float32))
    same("adjust_brightness", FLOATS, [0.1, 0.2, 0.3])


def test_convert_image_dtype():
    for source in INTEGERS:
        limits = np.iinfo(source)
        drawn = np.random.default_rng(1).integers(limits.min, limits.max, 300, source)
        x = np.concatenate([drawn, np.array([limits.min, 0, 1, limits.max], source)])
        for target, saturate in itertools.product(INTEGERS, (False, True)):
            if not (saturate and source == "uint32"):  # TensorFlow cannot clip those
                same("convert_image_dtype", x, target, saturate)
        for target in ("float32", "float64"):
            same("convert_image_dtype", x, target, tolerance=0)
    levels = np.concatenate([np.arange(255) / 255, FLOATS.ravel() * 0.99])
    for source, target in itertools.product(("float32", "float64"), INTEGERS):
        same("convert_image_dtype", levels.astype(source), target)
        if target != "int64":  # TensorFlow's limit overflows
            same("convert_image_dtype", (levels * 5 - 2).astype(source), target, True)
    for half in ("float16", "bfloat16"):
        same("convert_image_dtype", (levels * 3 - 1).astype(numpy_dtype(half)), "uint8", True)
        same("convert_image_dtype", BYTES, half, tolerance=0)


def test_measures():
    for x in (FLOATS, FLOATS.astype(np.float64), BYTES.astype(np.int32)):
        same("total_variation", x)
        same("total_variation", x[0])
        same("image_gradients", x)
    same("sobel_edges", FLOATS)
    same("sobel_edges", FLOATS[:, :2, :3].astype(np.float64))
    noisy_bytes = BYTES // 2 + (OTHER * 50).astype(np.uint8)
    pairs = [(FLOATS, OTHER, 1), (FLOATS[0], OTHER, 1.0), (BYTES, noisy_bytes, 255)]
    for pair in [*pairs, (np.float64(FLOATS[None]), np.float64(OTHER[None]), 2)]:
        same("psnr", *pair)
        same("ssim", *pair)
        same("ssim", *pair, 4, 0.8, 0.02, 0.05, True, tolerance=1e-4)
    for pair in [pairs[0], pairs[2], (FLOATS, 1 - FLOATS, 1)]:
        same("ssim_multiscale", *pair, (0.2, 0.3, 0.5), 3)
    large = np.random.default_rng(1).random((2, 161, 170, 1), np.float32)
    same("ssim_multiscale", large[0], large.mean(0), 1)


DIFFERENTIATED = {
    "bilinear": lambda image, x, boxes: image.resize(x, (7, 30)),
    "bicubic": lambda image, x, boxes: image.resize(x, (7, 30), "bicubic"),
    "nearest": lambda image, x, boxes: image.resize(x, (7, 30), "nearest"),
    "antialiased": lambda image, x, boxes: image.resize(x, (5, 4), "lanczos3", antialias=True),
    "boxes": lambda image, x, boxes: image.crop_and_resize(x, boxes, [1, 1, 0], (4, 6)),
    "patches": lambda image, x, boxes: image.extract_patches(x, *[[1, 3, 2, 1]] * 3, "SAME"),
    "ssim": lambda image, x, boxes: image.ssim_multiscale(x, OTHER, 1, (0.4, 0.6), 3),
}


@pytest.mark.parametrize("name", DIFFERENTIATED)
def test_gradients(name):
    def gradients(tf):
        inputs = [tf.constant(FLOATS), tf.constant(BOXES[1:])]
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            y = tf.sin(DIFFERENTIATED[name](tf.image, *inputs))
        return tape.gradient(y, inputs, unconnected_gradients="zero")

    for ours, theirs in zip(gradients(eagerflow), gradients(tensorflow), strict=True):
        scale = np.abs(wide(theirs)).max() or 1
        assert_close(wide(ours) / scale, wide(theirs) / scale, 1e-4)


def test_errors():
    x, gray, ones, box = FLOATS, FLOATS[..., :1], [1, 1, 1, 1], BOXES[:1]
    for name, *args in [
        *[("resize", x, size) for size in [(0, 3), (3.0, 3.0), 3, (3, 3, 3)]],
        ("resize", x[0, 0], (3, 3)),
        ("resize", x > 0, (3, 3)),
        ("resize", x, (3, 3), "cubic"),
        ("resize_with_pad", x, 0, 9),
        ("resize_with_crop_or_pad", x, 0, 9),
        ("central_crop", x, 1.1),
        *[("crop_to_bounding_box", x, top, 0, 2, 2) for top in (-1, 11, np.array(11, np.int32))],
        ("pad_to_bounding_box", x, 0, 0, 2, 20),
        ("crop_and_resize", x, box, [2], (2, 2)),
        ("crop_and_resize", x, box, [0, 0], (2, 2)),
        ("crop_and_resize", x, box * np.nan, [0], (2, 2)),
        ("crop_and_resize", x, box, [0], (0, 2)),
        ("crop_and_resize", x, box, [0], (2, 2), "area"),
        *[("extract_patches", x, s, ones, ones, "VALID") for s in ([2, 3], [2] * 4, [1, 14, 1, 1])],
        ("extract_patches", x, ones, ones, ones, "valid"),
        ("flip_left_right", x[None]),
        ("rot90", x, [1]),
        ("random_crop", x, [2, 2, 3]),
        ("random_crop", x, [1, 13, 2, 3]),
        ("random_brightness", x, -1),
        ("random_contrast", x, 1, 1),
        ("random_hue", x, 0.6),
        ("random_saturation", x, -1, 1),
        ("stateless_random_saturation", x, 0, 1),
        ("stateless_random_hue", x, 0.1, [1, 2, 3]),
        ("adjust_contrast", x, [1.0, 2.0, 3.0]),
        ("adjust_gamma", abs(x), -1),
        ("adjust_hue", x, 2.0),
        ("adjust_hue", gray, 0.1),
        ("adjust_saturation", x[0, 0], 0.1),
        ("rgb_to_grayscale", gray),
        ("rgb_to_yuv", BYTES),
        ("grayscale_to_rgb", x),
        ("convert_image_dtype", x, "bool"),
        ("image_gradients", x[0]),
        ("psnr", x, gray, 1),
        ("ssim", x[:, :10], x[:, :10], 1),
        ("ssim_multiscale", x, x, 1),
    ]:
        raised = []
        for tf in (eagerflow, tensorflow):
            with pytest.raises((tf.errors.OpError, ValueError, TypeError, AttributeError)) as info:
                call(tf, name, args, {})
            raised.append(info.type.__name__)
        assert raised[0] == raised[1], (name, args[1:])


def test_arrays_and_pillow_images():
    ours, theirs = eagerflow.keras.utils, tensorflow.keras.utils
    four = np.concatenate([FLOATS[0], OTHER[0, ..., :1]], -1)
    arrays = [FLOATS[0] * 9 + 2, BYTES[0], four * 255, four[..., :1] * 999, np.ones((2, 3, 1))]
    for x, scale in itertools.product(arrays, (True, False)):
        for data_format, given in [(None, x), ("channels_first", np.moveaxis(x, -1, 0))]:
            mine, expected = [
                each.array_to_img(given, data_format, scale) for each in (ours, theirs)
            ]
            assert mine == expected
            array, wanted = [each.img_to_array(mine, data_format) for each in (ours, theirs)]
            np.testing.assert_array_equal(array, wanted, strict=True)


def test_image_files(tmp_path):
    ours, theirs = eagerflow.keras.utils, tensorflow.keras.utils
    for suffix in ("jpg", "png"):
        paths = tmp_path / f"ours.{suffix}", tmp_path / f"theirs.{suffix}"
        ours.save_img(paths[0], FLOATS[0])
        theirs.save_img(paths[1], FLOATS[0])
        assert paths[0].read_bytes() == paths[1].read_bytes()
    for options in itertools.product(
        ("grayscale", "rgb", "rgba"),
        (None, (12, 14), (5, 9), (20, 7)),
        ("nearest", "bilinear", "bicubic", "hamming", "box", "lanczos"),
        (False, True),
    ):
        mine = ours.load_img(paths[0], *options)
        expected = theirs.load_img(io.BytesIO(paths[0].read_bytes()), *options)
        np.testing.assert_array_equal(mine, expected, strict=True)
