"""Decoding image files."""

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.onnx.registry import operator
from opkiln.graph import Value, dtypes
from opkiln.host import images

_CHANNELS = {"RGB": 3, "BGR": 3, "Grayscale": 1}


@operator("ImageDecoder")
def image_decoder(encoded: Value, *, pixel_format: str = "RGB") -> Value:
    if pixel_format not in _CHANNELS:
        raise ModelError(f"unknown pixel_format {pixel_format!r}")
    if encoded.dtype != dtypes.uint8:
        raise ModelError(f"an encoded image is uint8, not {dtypes.name(encoded.dtype)}")
    channels = _CHANNELS[pixel_format]
    (image,) = ops.host(images.decode, encoded, label="image_decoder", channels=channels)
    image = ops.reshape(image, (*image.shape[:2], channels))
    return ops.flip(image, -1) if pixel_format == "BGR" else image
