"""Pictures whose samples are not bytes."""

import struct
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from opkiln import InputError
from opkiln.cli.inputs.images import ImageOptions, read_image
from opkiln.cli.inputs.specs import InputSpec

pytestmark = pytest.mark.filterwarnings("error")

RAMP = np.array([[0, 0.2, 0.6, 1]])


def tiff(samples, bits=None, photometric=1):
    """Pillow cannot write most of these. `samples` is one row of four, or its bytes."""
    is_array = isinstance(samples, np.ndarray)
    data = samples.tobytes() if is_array else samples
    tags = {
        256: 4,  # width
        257: 1,  # height
        258: bits or 8 * samples.itemsize,
        262: photometric,
        273: 8,  # where the data starts
        279: len(data),
        339: {"u": 1, "i": 2, "f": 3}[samples.dtype.kind if is_array else "u"],
    }
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return (
        b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)
    )


def stored(full_scale, dtype):
    return (RAMP * full_scale).round().astype(dtype)


RAMPS = {
    "pgm": b"P5 4 1 65535\n" + stored(65535, ">u2").tobytes(),
    "pgm to 1000": b"P5 4 1 1000\n" + stored(1000, ">u2").tobytes(),
    "pgm as text": b"P2 4 1 1000\n0 200 600 1000\n",
    "16-bit colour": b"P6 4 1 65535\n" + stored(65535, ">u2").repeat(3).tobytes(),
    "pfm": b"Pf 4 1 -1.0\n" + RAMP.astype("<f4").tobytes(),
    "16-bit tiff": tiff(stored(65535, "<u2")),
    "12-bit tiff": tiff(bytes.fromhex("000333999fff"), bits=12),
    "tiff whose white is 0": tiff(65535 - stored(65535, "<u2"), photometric=0),
    "float tiff": tiff(RAMP.astype("<f4")),
}


@pytest.fixture
def read(tmp_path):
    def read(data, dtype=np.float32, shape=(1, 4), **options):
        (tmp_path / "picture").write_bytes(data)
        spec = InputSpec("x", "tensor", np.dtype(dtype), list(shape))
        return read_image(tmp_path / "picture", spec, ImageOptions(**options))

    return read


@pytest.mark.parametrize("kind", RAMPS)
def test_a_known_range_is_scaled(read, kind):
    assert_allclose(read(RAMPS[kind]), RAMP, atol=1e-6)
    assert_array_equal(read(RAMPS[kind], np.uint8), [[0, 51, 153, 255]])
    assert_array_equal(read(RAMPS[kind], np.int8), [[-128, -77, 25, 127]])


def test_every_bit_survives_resizing_and_more_channels(read, tmp_path):
    Image.fromarray(np.full((5, 7), 1000, np.uint16)).save(tmp_path / "dark.png")
    values = read((tmp_path / "dark.png").read_bytes(), shape=(2, 2, 4), bgr=True)
    assert_allclose(values, np.broadcast_to([1000 / 65535] * 3 + [1], (2, 2, 4)), rtol=1e-6)


@pytest.mark.parametrize(
    "samples",
    [
        stored(65535, "<i4"),
        stored(4e9, "<u4"),
        stored(-1000, "<i2"),
        stored(-100, "i1"),
        stored(1000, "<f4"),
        np.float32([[0, 0.5, np.nan, 1]]),
    ],
)
def test_an_unknown_range_needs_a_scale(read, samples):
    for dtype in (np.float32, np.uint8):
        with pytest.raises(InputError, match=r"does not say which is white.*--scale"):
            read(tiff(samples), dtype)
    assert_allclose(read(tiff(samples), scale=0.5), samples / 2, rtol=1e-6)


def test_a_guess_at_the_range_warns(read):
    with pytest.warns(UserWarning, match="255 is taken"):
        assert_allclose(read(tiff(stored(255, "<i4"))), RAMP, atol=1e-6)
    with pytest.warns(UserWarning, match="from 0 to 1, not to 255"):
        assert_allclose(read(RAMPS["float tiff"], scale=2), 2 * RAMP, atol=1e-6)


def test_a_16_bit_input_gets_the_samples(read):
    assert_array_equal(read(RAMPS["pgm"], np.uint16), stored(65535, np.uint16), strict=True)
    assert_array_equal(read(tiff(stored(-1000, "<i2")), np.int16), stored(-1000, np.int16), strict=True)
    with pytest.raises(InputError, match="int16 cannot hold"):
        read(RAMPS["pgm"], np.int16)


def test_the_command_prints_a_warning_as_one_line(write_model, tmp_path):
    (tmp_path / "a.tif").write_bytes(tiff(stored(255, "<i4")))
    model = write_model("(float[1, 4] x) => (float[1, 4] y) { y = Identity (x) }")
    command = [sys.executable, "-m", "opkiln", "run", model, tmp_path / "a.tif", "--backend", "reference"]
    (line,) = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    assert line.startswith("warning: a picture of int32")
