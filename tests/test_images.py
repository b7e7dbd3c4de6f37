"""`tf.image` under the transforms, its compiled kernel, and Keras's image files."""

import io
import itertools

import numpy as np
import pytest
from scipy import ndimage

import eagerflow as tf
from eagerflow.image.filters import METHODS, resizing_taps
from eagerflow.image.resampling import RESAMPLE
from eagerflow.keras import utils
from tests.helpers import assert_close, assert_equal, gradient, listening, run_python

image, vmap = tf.image, tf.autodiff.vmap


def pixels(*shape, dtype=np.float32):
    return np.random.default_rng(0).uniform(0.05, 0.95, shape).astype(dtype)


def matrix_of(taps):
    matrix = np.zeros((taps.new_length, taps.length))
    np.add.at(matrix, (taps.targets, taps.sources), taps.weights)
    return matrix


@pytest.mark.parametrize(
    ("shape", "size", "method", "dtype"),
    [
        ((3, 30, 41, 3), (50, 23), "lanczos3", "float32"),  # a few channels are scalars
        ((2, 9, 8, 91), (20, 13), "bilinear", "float64"),  # more are whole and partial vectors
        ((1, 200, 300, 3), (20, 30), "bilinear", "uint8"),  # most pixels are skipped
    ],
)
def test_the_compiled_kernel_and_the_composite_equal_two_products(shape, size, method, dtype):
    rows, columns = map(resizing_taps, [method] * 2, shape[1:3], size, [False] * 2)
    x = (pixels(*shape) * 255).astype(dtype)
    down, across = matrix_of(rows), matrix_of(columns)
    expected = np.einsum("ih,jw,nhwc->nijc", down, across, x, optimize=True)
    tolerance = 1e-12 if dtype == "float64" else 1e-5
    upside_down = tf.constant(x[:, ::-1])[:, ::-1]
    for y in (
        RESAMPLE.run((tf.constant(x),), (rows, columns)),
        RESAMPLE.run((upside_down,), (rows, columns)),
        RESAMPLE.composite(tf.constant(x), rows, columns),
    ):
        assert_close(y / 255, expected / 255, tolerance)
    back = RESAMPLE.run((y,), (rows.transposed, columns.transposed))
    expected = np.einsum("ih,jw,nijc->nhwc", down, across, expected, optimize=True)
    assert_close(back / 255, expected / 255, tolerance)


def test_resizes_against_closed_forms():
    x = pixels(6, 8, 2)
    zoomed = ndimage.zoom(x, (2.5, 1.5, 1), order=1, mode="nearest", grid_mode=True)
    assert_close(image.resize(x, (15, 12)), zoomed)
    assert_close(image.resize(x, (2, 4), "area"), x.reshape(2, 3, 4, 2, 2).mean((1, 3)))
    labels = np.array([[[2**62 + 1], [3]]])
    assert image.resize(labels, (1, 4), "nearest").numpy().tolist() == labels.repeat(2, 1).tolist()
    for method, antialias in itertools.product(METHODS, (False, True)):
        flat = image.resize(np.full((7, 5, 1), 3.0), (3, 11), method, antialias=antialias)
        assert_close(flat, np.full((3, 11, 1), 3))


@pytest.mark.parametrize("length", [16, 64])  # NumPy's kernel, and the compiled one
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_pixel_reaches_only_those_that_depend_on_it(length, bad):
    for method, place in itertools.product(("bilinear", "bicubic", "area"), (0, length // 2)):
        x, marker = pixels(length, length, 3), np.zeros((length, length, 3), np.float32)
        x[place, place, 0], marker[place, place, 0] = bad, 1
        y, reached = [image.resize(each, (length + 3, 9), method).numpy() for each in (x, marker)]
        assert_equal(~np.isfinite(y), reached != 0)


OTHER = pixels(2, 5, 6, 3)[::-1] * 0.5 + pixels(2, 5, 6, 3) * 0.5
BOXES = [[0.1, 0.15, 0.8, 0.93], [0.9, -0.3, 0.3, 0.7]]
SMOOTH = {
    "resize": lambda x: image.resize(x, (3, 8), "bicubic", antialias=True),
    "resize_with_pad": lambda x: image.resize_with_pad(x, 4, 8, "area"),
    "crop_or_pad": lambda x: image.rot90(image.resize_with_crop_or_pad(x, 3, 9)),
    "crop_and_resize": lambda x: image.crop_and_resize(
        x, BOXES + 0.01 * x[:, 0, :4, 0], [1, 0], (3, 4)
    ),
    "patches": lambda x: image.extract_patches(x, [1, 3, 2, 1], [1, 1, 2, 1], [1] * 4, "SAME"),
    "hue": lambda x: image.adjust_hue(x, 0.3 * x[0, 0, 0, 0]),
    "saturation": lambda x: image.adjust_saturation(x, 1 + x[0, 0, 0, 0]),
    "tones": lambda x: image.adjust_contrast(image.adjust_gamma(x, 1.7, 0.9), x[0, 0, 0, 0]),
    "hsv": lambda x: image.rgb_to_hsv(x) + image.hsv_to_rgb(x),
    "standardization": lambda x: image.per_image_standardization(image.rgb_to_yuv(x)),
    "edges": lambda x: image.sobel_edges(x) * image.total_variation(x)[0],
    "similarity": lambda x: (
        image.psnr(x, OTHER, 1) * image.ssim_multiscale(x, OTHER, 1, (0.4, 0.6), 2)
    ),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_derivatives_batches_and_replays(name):
    function, x = SMOOTH[name], pixels(2, 5, 6, 3)
    assert tf.test.check_gradients(function, (x,), order=2)
    batch = tf.stack([x, x * 0.9 + 0.01])
    expected = tf.stack([function(each) for each in batch])
    assert_close(vmap(function)(batch), expected, 1e-4)
    traced = tf.function(function)
    assert_close(tf.stack([traced(each) for each in batch]), expected, 1e-4)
    assert traced.experimental_get_tracing_count() == 1 and "Guard" not in traced.explain()


def test_gradients_are_finite_for_flat_and_for_opposite_images():
    def opposite(x):
        return image.ssim_multiscale(x, 1 - pixels(6, 6, 3), 1, (0.5, 0.5), 3)

    assert_equal(gradient(opposite, pixels(6, 6, 3)), np.zeros((6, 6, 3)))
    for level, function in itertools.product(
        (0.0, 0.5),
        [
            image.rgb_to_hsv,
            image.per_image_standardization,
            lambda x: image.adjust_hue(x, 0.1),
            lambda x: image.adjust_saturation(x, 1.5),
        ],
    ):
        assert np.isfinite(gradient(function, np.full((2, 2, 3), level, np.float32))).all()


def drawn_integer(limit):
    return tf.random.uniform([], 0, limit, tf.int32)


# Each with the number of different results that it has, if those are few.
AUGMENTATIONS = {
    "crop": (lambda x: image.random_crop(x, (3, 2, 3)), 6),
    "left_right": (image.random_flip_left_right, 2),
    "up_down": (image.random_flip_up_down, 2),
    "rot90": (lambda x: image.rot90(x, drawn_integer(8) - 2), 4),
    "box": (lambda x: image.crop_to_bounding_box(x, drawn_integer(3), 1, 2, 2), 3),
    "pad": (lambda x: image.pad_to_bounding_box(x, drawn_integer(2), drawn_integer(2), 5, 5), 4),
    "brightness": (lambda x: image.random_brightness(x, 0.2), None),
    "contrast": (lambda x: image.random_contrast(x, 0.5, 1.5), None),
    "hue": (lambda x: image.random_hue(x, 0.2), None),
    "saturation": (lambda x: image.random_saturation(x, 0.2, 0.9), None),
}


def distinct(results):
    return {np.asarray(each).tobytes() for each in results}


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_a_replay_and_each_example_draw_anew(name):
    (augment, outcomes), x = AUGMENTATIONS[name], tf.constant(pixels(4, 4, 3))

    def with_gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = augment(x)
            loss = y * y
        return y, tape.gradient(loss, x)

    traced, runs = tf.function(with_gradient), []
    for function in (with_gradient, traced):
        tf.random.set_seed(1)
        runs.append([function(x) for _ in range(18)])
    for eager, replayed in zip(*map(tf.nest.flatten, runs), strict=True):
        assert_close(replayed, eager)
    # The first call made the stream's variable, so the second one was recorded too.
    assert traced.experimental_get_tracing_count() == 2 and "Guard" not in traced.explain()
    examples = distinct(vmap(augment)(tf.stack([x] * 60)).numpy())
    assert len(examples) == (outcomes or 60)
    assert not outcomes or distinct([y for y, _ in runs[0]]) <= examples


def test_a_compiled_pipeline_on_bytes():
    def prepare(photo):
        crop = image.random_flip_left_right(image.random_crop(photo, (8, 9, 3)))
        return image.resize(image.random_brightness(crop, 0.1), (12, 12))

    photo, runs = tf.constant((pixels(10, 12, 3) * 255).astype(np.uint8)), []
    for function in (prepare, tf.function(prepare, jit_compile=True)):
        tf.random.set_seed(2)
        runs.append(tf.stack([function(photo) for _ in range(6)]))
    assert_close(*runs, 1e-5)


def test_what_is_drawn_covers_its_range():
    tf.random.set_seed(0)
    x = tf.constant(np.broadcast_to(np.float32([[[0.6, 0.4, 0.4], [0.4] * 3]]), (400, 1, 2, 3)))
    deltas = vmap(lambda x: image.random_brightness(x, 0.2))(x) - x
    factors = vmap(lambda x: image.random_contrast(x, 0.5, 2))(x)[:, 0, 0, 0] * 10 - 5
    hues = image.rgb_to_hsv(vmap(lambda x: image.random_hue(x, 0.3))(x))[:, 0, 0, 0]
    shares = image.rgb_to_hsv(vmap(lambda x: image.random_saturation(x, 1, 2))(x))[:, 0, 0, 1] * 3
    for drawn, bounds in [
        (deltas, (-0.2, 0.2)),
        (factors, (0.5, 2)),
        ((hues + 0.5) % 1 - 0.5, (-0.3, 0.3)),
        (shares, (1, 2)),
    ]:
        assert_close([np.min(drawn), np.max(drawn)], bounds, 0.02)
    is_flipped = image.random_flip_left_right(x).numpy()[:, 0, 0, 0] < 0.5
    assert 160 < is_flipped.sum() < 240  # each image of a batch has its own draw


@pytest.mark.filterwarnings("ignore:RandomUniform.* has no batching rule")  # for given seeds
def test_stateless_forms_depend_on_the_seed_alone():
    x, seeds = tf.constant(pixels(4, 4, 3)), tf.random.split([1, 2], 12)
    for name, *args in [
        ("crop", (2, 2, 3)),
        ("flip_left_right",),
        ("flip_up_down",),
        ("brightness", 0.2),
        ("contrast", 0.5, 1.5),
        ("hue", 0.2),
        ("saturation", 0.2, 0.9),
    ]:

        def augment(seed, name=name, args=args):
            return getattr(image, f"stateless_random_{name}")(x, *args, seed)

        expected, traced = tf.stack([augment(seed) for seed in seeds]), tf.function(augment)
        assert len(distinct(expected)) > 1
        assert_close(tf.stack([traced(seed) for seed in seeds]), expected)
        assert traced.experimental_get_tracing_count() == 1
        assert_close(vmap(augment)(seeds), expected)


def test_an_offset_is_checked_in_a_replay():
    x = tf.ones([4, 4, 1])
    for place in (
        lambda top: image.crop_to_bounding_box(x, top, 0, 2, 2),
        lambda top: image.pad_to_bounding_box(x, top, 0, 6, 4),
    ):
        traced = tf.function(place)
        assert_equal(traced(tf.constant(2)), place(2))
        for top in (-1, 3):
            with pytest.raises(tf.errors.InvalidArgumentError):
                traced(tf.constant(top))


def test_a_photo_of_bytes_is_resized_without_a_float_copy():
    with listening() as heard:
        image.resize(tf.ones([8, 8, 3], tf.uint8), (2, 2))
    assert "Cast" not in heard.names and "Resample" in heard.names


def test_white_stays_white():
    for source, target in [("float32", "int64"), ("float16", "uint16"), ("float32", "uint8")]:
        white = image.convert_image_dtype(tf.ones([], source), target, saturate=True)
        assert int(white) / white.dtype.max > 0.9999
        assert_close(image.convert_image_dtype(white, source), 1, 1e-3)


def test_a_file_holds_the_image(tmp_path):
    x = (pixels(5, 7, 3) * 255).astype(np.uint8)
    for target, file_format in [(tmp_path / "a.png", None), (io.BytesIO(), "png")]:
        utils.save_img(target, tf.constant(x), file_format=file_format, scale=False)
        assert_equal(utils.img_to_array(utils.load_img(target)), x)
    small = utils.load_img(str(tmp_path / "a.png"), "grayscale", (2, 3))
    assert utils.img_to_array(small, "channels_first", "uint8").shape == (1, 2, 3)
    with pytest.warns(UserWarning, match="transparency"):
        utils.save_img(tmp_path / "a.jpg", pixels(5, 7, 4), quality=90)
    assert utils.load_img(tmp_path / "a.jpg").format == "JPEG"


def test_a_failed_save_leaves_the_old_file(tmp_path):
    path = tmp_path / "a.jpg"
    path.write_bytes(b"old")
    with pytest.raises(OSError, match="mode I"):
        utils.save_img(path, np.full((2, 2, 1), 1000), scale=False)
    with pytest.raises(ValueError, match="cannot write 'txt'"):
        utils.save_img(tmp_path / "a.txt", pixels(2, 2, 3))
    with pytest.raises(ValueError, match="1, 3 or 4 channels"):
        utils.save_img(path, pixels(2, 2, 2))
    with pytest.raises(OSError, match=r"a\.jpg.* is no image"):
        utils.load_img(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_pillow_is_loaded_at_first_use():
    source = """
        import sys
        sys.modules["PIL"] = None  # as if it were not installed
        from eagerflow.keras import utils
        try:
            utils.array_to_img([[[1.0]]])
        except ImportError as error:
            print(error)
    """
    assert "pip install 'eagerflow[images]'" in run_python(source)


def test_a_round_trip_through_hues_has_the_identity_as_its_slope_at_equal_channels():
    colors = [rgb for rgb in itertools.product([0.2, 0.8], repeat=3) if len(set(rgb)) > 1]
    for round_trip in (
        lambda x: tf.image.adjust_hue(x, 0.0),
        lambda x: tf.image.adjust_saturation(x, 1.0),
        lambda x: tf.image.hsv_to_rgb(tf.image.rgb_to_hsv(x)),
    ):
        jacobian = tf.autodiff.jacobian(round_trip)(np.array([colors]))
        np.testing.assert_allclose(np.reshape(jacobian, (18, 18)), np.eye(18), atol=1e-12)
