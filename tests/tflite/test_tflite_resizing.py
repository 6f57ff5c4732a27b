"""Resizing reads the pixels that LiteRT's float32 arithmetic leads to."""

import numpy as np
import pytest

import opkiln
from tflite_files import Spec, check, check_operator, fed, ints, serialize, single

CORNERS, CENTERS = {"alignCorners": True}, {"halfPixelCenters": True}
# With most of these, a position that is whole or a tie in exact arithmetic is not so in float32.
LENGTHS = [
    (224, 46),
    (26, 22),
    (14, 46),
    (2, 82),
    (2, 41),
    (14, 23),
    (3, 83),
    (27, 45),
    (5, 5),
    (7, 1),
    (1, 4),
]


def ramp(length, dtype=np.float32):
    return np.arange(2 * length).astype(dtype).reshape(1, 2, length, 1)


def any_size(name, **options):
    image = fed(ramp(1), shapeSignature=[1, -1, -1, 1])
    return serialize(single(name, [image, fed(ints(1, 1))], **options))


@pytest.mark.parametrize("flags", [{}, CORNERS, CENTERS, CORNERS | CENTERS], ids=str)
def test_nearest_with_sizes_that_change(flags):
    lengths = [*LENGTHS, *np.random.default_rng(0).integers(1, 250, (100, 2))]
    calls = [{"t0": ramp(length), "t1": ints(3, new_length)} for length, new_length in lengths]
    check(any_size("RESIZE_NEAREST_NEIGHBOR", ResizeNearestNeighbor=flags), *calls)


@pytest.mark.parametrize("flags", [{}, CORNERS, CENTERS, CORNERS | CENTERS], ids=str)
@pytest.mark.parametrize("size", [(22, 46), (26, 224)])
def test_nearest_with_fixed_sizes(flags, size):
    image = np.arange(26 * 224, dtype=np.float32).reshape(1, 26, 224, 1)
    check_operator("RESIZE_NEAREST_NEIGHBOR", [fed(image), ints(*size)], ResizeNearestNeighbor=flags)


def test_nearest_on_bytes_follows_the_reference_kernels():
    inputs = [fed(ramp(26, np.int8), 1.0), ints(2, 22)]
    graph = single("RESIZE_NEAREST_NEIGHBOR", inputs, [Spec(np.int8, 1.0)], ResizeNearestNeighbor={})
    check(serialize(graph), graph.feeds, kernels="BUILTIN_REF")


@pytest.mark.parametrize("flags", [{}, CORNERS, CENTERS], ids=str)
def test_bilinear_far_from_the_origin(flags):
    """There float32 positions are coarse, and stripes show each one's error in full."""
    stripes = ramp(20_001) % 2
    check(any_size("RESIZE_BILINEAR", ResizeBilinear=flags), {"t0": stripes, "t1": ints(2, 777)})


def test_bilinear_cannot_align_both_corners_and_centers():
    session = opkiln.InferenceSession(any_size("RESIZE_BILINEAR", ResizeBilinear=CORNERS | CENTERS))
    with pytest.raises(opkiln.ModelError, match="half_pixel_centers"):
        session.run(None, {"t0": ramp(3), "t1": ints(2, 5)})
