"""Decoding image files."""

import io
from functools import partial

import numpy as np

from opkiln import ops
from opkiln.errors import InputError, ModelError
from opkiln.frontends.onnx.registry import operator
from opkiln.graph import Value, dtypes

_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")
"""Those that the standard lists. Some of Pillow's other decoders start outside programs."""

_CHANNELS = {"RGB": 3, "BGR": 3, "Grayscale": 1}


@operator("ImageDecoder")
def image_decoder(encoded: Value, *, pixel_format: str = "RGB") -> Value:
    if pixel_format not in _CHANNELS:
        raise ModelError(f"unknown pixel_format {pixel_format!r}")
    if encoded.dtype != dtypes.uint8:
        raise ModelError(f"an encoded image is uint8, not {dtypes.name(encoded.dtype)}")
    channels = _CHANNELS[pixel_format]
    (image,) = ops.host("image_decoder", partial(_decode, channels), encoded)
    image = ops.reshape(image, (*image.shape[:2], channels))
    return ops.flip(image, -1) if pixel_format == "BGR" else image


def _decode(channels: int, encoded: np.ndarray) -> list[np.ndarray]:
    """What cannot be decoded is an empty image, as the standard asks."""
    from PIL import Image

    try:
        with Image.open(io.BytesIO(encoded.tobytes()), formats=_FORMATS) as image:
            if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
                grey = (np.array(image).clip(0, 0xFFFF) >> 8).astype(np.uint8)
                return [np.repeat(grey[..., None], channels, axis=-1)]
            return [np.atleast_3d(np.array(image.convert("RGB" if channels == 3 else "L")))]
    except Image.DecompressionBombError as error:
        raise InputError(str(error)) from error
    except (OSError, SyntaxError, ValueError):
        return [np.zeros((0, 0, channels), np.uint8)]
