import io

import numpy as np
import pytest
from PIL import Image

from harness import onnx_session


@pytest.mark.parametrize("format", ["PNG", "PPM", "TIFF"])
def test_16_bit_grey_is_scaled_to_bytes(format):
    Image.fromarray(np.uint16([[0, 300, 32768, 65535]])).save(file := io.BytesIO(), format)
    session = onnx_session("g (uint8[n] x) => (uint8[h, w, 3] y) { y = ImageDecoder(x) }")
    (pixels,) = session.run(None, {"x": np.frombuffer(file.getvalue(), np.uint8)})
    assert pixels[0].tolist() == [[0] * 3, [1] * 3, [128] * 3, [255] * 3]
