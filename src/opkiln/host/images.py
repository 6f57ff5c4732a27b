"""Decoding images, pooling over their regions, and finding their peaks."""

import io
from collections.abc import Sequence

import numpy as np

from opkiln.errors import InputError
from opkiln.host.registry import host_operator

_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")
"""The formats that ONNX lists. Some of Pillow's other decoders start outside programs."""

FARTHEST_SHIFT = 1.5
"""How many cells a fitted peak may lie from the largest cell."""


@host_operator
def decode(encoded: np.ndarray, *, channels: int) -> list[np.ndarray]:
    """What cannot be decoded is an empty image, as ONNX asks."""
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


@host_operator
def max_roi_pool(
    images: np.ndarray, regions: np.ndarray, batch_indices: np.ndarray, *, bins: Sequence[int], empty: int
) -> list[np.ndarray]:
    """Cuts each region of a channels-last image into bins, and takes each bin's largest cell or `empty`."""
    y = np.full((len(regions), *bins, images.shape[-1]), empty, images.dtype)
    corners = np.trunc(regions + np.copysign(0.5, regions))
    for pooled, which, (left, top, right, bottom) in zip(y, batch_indices, corners, strict=True):
        if not 0 <= which < len(images):
            raise InputError(f"batch index {which:g} is out of range")
        rows, columns = _bin_ranges(top, bottom, bins[0]), _bin_ranges(left, right, bins[1])
        for i, j in np.ndindex(*bins):
            cells = images[int(which), rows[i], columns[j]]
            if cells.size:
                pooled[i, j] = cells.max((0, 1))
    return [y]


def _bin_ranges(first: np.floating, last: np.floating, count: int) -> list[slice]:
    """Bins that cover the cells from `first` to `last`; neighbours share a cell that their border cuts."""
    borders = np.arange(count + 1, dtype=first.dtype) * (max(last - first + 1, 1) / count)
    ends = zip(np.floor(borders[:-1]) + first, np.ceil(borders[1:]) + first, strict=True)
    return [slice(max(int(start), 0), max(int(stop), 0)) for start, stop in ends]


@host_operator
def heatmap_peaks(heatmaps: np.ndarray, *, flatness: float) -> list[np.ndarray]:
    """Fits a quadratic to the largest cell and its eight neighbours, and moves to where that is level."""
    *shape, _, size = heatmaps.shape
    rows, columns = np.divmod(heatmaps.reshape(*shape, size * size).argmax(-1), size)
    mirrored = np.pad(heatmaps, [(0, 0), (0, 0), (1, 1), (1, 1)], "reflect")

    def cell(right: int, down: int) -> np.ndarray:
        return mirrored[(*np.indices(shape), rows + 1 + down, columns + 1 + right)]

    top = cell(0, 0)
    slope_x, slope_y = (cell(1, 0) - cell(-1, 0)) / 2, (cell(0, 1) - cell(0, -1)) / 2
    bend_x, bend_y = cell(-1, 0) - 2 * top + cell(1, 0), cell(0, -1) - 2 * top + cell(0, 1)
    twist = (cell(1, 1) - cell(-1, 1) - cell(1, -1) + cell(-1, -1)) / 4
    curvature = bend_x * bend_y - twist * twist
    shifts = np.stack([twist * slope_y - bend_y * slope_x, twist * slope_x - bend_x * slope_y]) / curvature
    shifts[:, np.abs(curvature) < flatness * (1 + bend_x * bend_y)] = 0
    x, y = shifts * np.minimum(FARTHEST_SHIFT / np.abs(shifts).max(0), 1)
    heights = top + slope_x * x + slope_y * y + (bend_x * x * x + bend_y * y * y) / 2 + twist * x * y
    return [heights, ((np.stack([columns + x, rows + y], -1) + 0.5) / size).astype(heatmaps.dtype)]
