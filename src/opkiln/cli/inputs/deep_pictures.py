"""*Deep* pictures: grey ones whose samples are not bytes. Pillow's conversions would clip them to 0 and 255.

Colour pictures of more than 8 bits need none of this, because Pillow scales them to bytes as it reads.
"""

import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from opkiln.errors import InputError

# Values of TIFF's tags SampleFormat and PhotometricInterpretation.
_UNSIGNED, _SIGNED = 1, 2
_WHITE_IS_ZERO = 0


@dataclass(frozen=True)
class DeepPicture:
    path: Path
    samples: np.ndarray
    full_scale: int | None = None
    """The sample that stands for 255, where the format has one."""
    white_is_zero: bool = False

    def pixels(self, has_own_scale: bool) -> np.ndarray:
        """The picture from 0 to 255, or its raw samples if the user gave a scale and the format has none."""
        if self.full_scale is None and has_own_scale:
            if self._is_fraction():
                warnings.warn(
                    "--scale multiplies a float picture's own numbers, which run from 0 to 1, not to 255",
                    stacklevel=1,
                )
            return self.samples
        pixels = self.samples.astype(np.float64) * 255 / (self.full_scale or self._usual_full_scale())
        return 255 - pixels if self.white_is_zero else pixels

    def samples_for(self, dtype: np.dtype) -> np.ndarray:
        limits = np.iinfo(dtype)
        if not self._lies_within(limits.min, limits.max):
            raise InputError(f"{self._describe()}, which the input's {dtype} cannot hold")
        return self.samples

    def _usual_full_scale(self) -> int:
        if self._is_fraction():
            return 1
        if not self._lies_within(0, 255):
            raise InputError(
                f"{self._describe()}, and its format does not say which is white. For a float input, give "
                "--scale, which then multiplies these numbers; or save it with 8 or 16 unsigned bits"
            )
        # The message leaves out the path, so that a whole folder of such pictures gives one warning.
        warnings.warn(
            f"a picture of {self.samples.dtype.name} does not say which number is white, so 255 is taken; "
            "--scale multiplies its own numbers instead",
            stacklevel=1,
        )
        return 255

    def _is_fraction(self) -> bool:
        return self.samples.dtype.kind == "f" and self._lies_within(0, 1)

    def _lies_within(self, low: int, high: int) -> bool:
        return bool(low <= self.samples.min() and self.samples.max() <= high)

    def _describe(self) -> str:
        low, high = self.samples.min(), self.samples.max()
        return f"{self.path} holds {self.samples.dtype.name} from {low:g} to {high:g}"


def deep_picture(path: Path, stored: Image.Image, upright: Image.Image) -> DeepPicture | None:
    """None for a picture of bytes. `stored` is the picture as opened: `upright` has lost its format."""
    tags = dict(stored.tag_v2) if isinstance(stored, TiffImagePlugin.TiffImageFile) else {}
    sample_format = tags.get(ExifTags.Base.SampleFormat, (_UNSIGNED,))[0]
    white_is_zero = tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
    if upright.mode.startswith("I;16"):
        bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
        return DeepPicture(path, np.asarray(upright), 2**bits - 1, white_is_zero)
    if upright.mode == "I" and stored.format in ("PPM", "PNG"):
        # Pillow stretches a PGM file to 16 bits, whatever its own maximum.
        return DeepPicture(path, np.asarray(upright), 2**16 - 1)
    # Pillow takes all of TIFF's 32-bit integers for signed, and all of its bytes for unsigned.
    if upright.mode == "I" and tags and sample_format == _UNSIGNED:
        return DeepPicture(path, np.asarray(upright).view(np.uint32))
    if upright.mode == "L" and sample_format == _SIGNED:
        return DeepPicture(path, np.asarray(upright).view(np.int8))
    if upright.mode in ("I", "F"):
        return DeepPicture(path, np.asarray(upright), white_is_zero=white_is_zero)
    return None
