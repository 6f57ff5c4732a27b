import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image

from opkiln import InputError
from opkiln.cli.inputs.images import ImageOptions, Normalization, PictureLayout, Resize, read_image
from opkiln.cli.inputs.specs import InputSpec

ORANGE = (255, 102, 0)


@pytest.fixture
def read(tmp_path):
    def read(shape, dtype=np.float32, image=None, exif=b"", **options):
        path = tmp_path / "picture.png"
        (image or Image.new("RGB", (7, 5), ORANGE)).save(path, exif=exif)
        return read_image(path, InputSpec("x", "tensor", np.dtype(dtype), shape), ImageOptions(**options))

    return read


@pytest.mark.parametrize(
    ("declared", "shape"),
    [
        (["n", 3, 8, 6], (1, 3, 8, 6)),
        ([1, 8, 6, 3], (1, 8, 6, 3)),
        ([2, 1, 8, 6], (2, 1, 8, 6)),
        (["n", "c", "h", "w"], (1, 3, 5, 7)),
        ([None, None, None, 3], (1, 5, 7, 3)),
        ([8, 6, 4], (8, 6, 4)),
        ([3, 8, 6], (3, 8, 6)),
        (["n", 8, 6], (1, 8, 6)),
        ([2, 8, 6], (2, 8, 6)),
        ([8, 6], (8, 6)),
    ],
)
def test_a_picture_takes_the_shape_of_its_input(read, declared, shape):
    assert read(declared).shape == shape


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 0.4, 0]),
        ({"bgr": True}, [0, 0.4, 1]),
        ({"normalization": Normalization.RAW}, ORANGE),
        ({"normalization": Normalization.SYMMETRIC}, [1, -0.2, -1]),
        ({"normalization": Normalization.IMAGENET}, [0.515 / 0.229, -0.056 / 0.224, -0.406 / 0.225]),
        ({"scale": 1, "mean": "55,2,0", "std": "100", "bgr": True}, [0, 1, 2]),
    ],
)
def test_normalisation(read, options, expected):
    assert_allclose(read([1, 3, 2, 2], **options)[0, :, 0, 0], expected, rtol=1e-6)


@pytest.mark.parametrize(("dtype", "expected"), [(np.uint8, ORANGE), (np.int8, (127, -26, -128))])
def test_integer_inputs_get_whole_pixels(read, dtype, expected):
    assert_array_equal(read([1, 2, 2, 3], dtype)[0, 0, 0], np.array(expected, dtype), strict=True)


def test_layout_settles_an_ambiguous_shape(read):
    assert_array_equal(read([1, 3, 3, 3], np.uint8)[0, :, 0, 0], ORANGE)
    assert_array_equal(read([1, 3, 3, 3], np.uint8, layout=PictureLayout.NHWC)[0, 0, 0], ORANGE)


def test_exif_orientation_is_applied(read):
    pixels = np.arange(6, dtype=np.uint8).reshape(2, 3)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    assert_array_equal(read(["h", "w"], np.uint8, Image.fromarray(pixels), exif), np.rot90(pixels, -1))


def test_cropping_keeps_the_centre(read):
    pixels = np.arange(8, dtype=np.uint8).reshape(2, 4) * 10
    assert_array_equal(read([2, 2], np.uint8, Image.fromarray(pixels), resize=Resize.CROP), pixels[:, 1:3])


def test_sixteen_bit_grey_is_scaled(read):
    image = Image.fromarray(np.array([[0, 0x8000, 0xFFFF]], np.uint16))
    assert_array_equal(read([1, 3], np.uint8, image), [[0, 128, 255]])


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ([10], {}, "is a picture, but input 'x'"),
        ([1, 5, 8, 8], {}, "1, 3 or 4 channels"),
        ([1, 3, 0, 8], {}, "dimension of 0"),
        ([1, 3, 8, 8], {"mean": "1,2"}, "one for each channel"),
        ([1, 3, 8, 8], {"std": "0"}, "must not be 0"),
        ([1, 3, 8, 8], {"dtype": np.uint8, "mean": "1"}, "cannot be normalised"),
    ],
)
def test_impossible_requests_are_refused(read, shape, options, message):
    with pytest.raises(InputError, match=message):
        read(shape, **options)
