"""Resizing, and sampling at given points."""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy as np

from opkiln.conformance.suite.forms import Form, label, sample, stored

SOURCES: dict[str, Callable[[int, int, int], float]] = {
    "half_pixel": lambda i, old, new: (i + 0.5) * old / new - 0.5,
    "pytorch_half_pixel": lambda i, old, new: (i + 0.5) * old / new - 0.5 if new > 1 else 0,
    "asymmetric": lambda i, old, new: i * old / new,
    "align_corners": lambda i, old, new: i * (old - 1) / max(new - 1, 1),
}
ROUNDINGS: dict[str, Callable[[float], int]] = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda at: math.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: math.floor(at + 0.5),
}


def _tent(distance: float) -> float:
    return max(1 - distance, 0)


def _cubic(distance: float, a: float = -0.75) -> float:
    if distance <= 1:
        return (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    return a * (distance - 1) * (distance - 2) ** 2 if distance < 2 else 0


FILTERS: dict[str, Callable[[float], float]] = {"linear": _tent, "cubic": _cubic}


def forms() -> Iterator[Form]:
    yield from _resize()
    yield from _resize_options()
    yield from _grid_sample()
    for shape, corners in product([[2, 1, 3, 4], [1, 2, 2, 3, 2]], [0, 1]):
        rank = len(shape) - 2
        theta = sample([shape[0], rank, rank + 1])
        ticks = [np.linspace(-1, 1, n) * (1 if corners else 1 - 1 / n) for n in shape[2:]]
        points = np.stack([*np.meshgrid(*ticks, indexing="ij")[::-1], np.ones(shape[2:])], -1)
        y = np.einsum("nij,...j->n...i", theta, points).astype(np.float32)
        inputs = [theta, stored(shape)]
        yield Form("AffineGrid", label(shape, "corners", corners), inputs, y, {"align_corners": corners})


def bilinear(image: np.ndarray, row: float, column: float) -> np.ndarray:
    """The channels at a point between pixels. Beyond the image are zeros."""
    down = [_tent(abs(row - pixel)) for pixel in range(image.shape[-2])]
    across = [_tent(abs(column - pixel)) for pixel in range(image.shape[-1])]
    return image @ across @ down


def _resize() -> Iterator[Form]:
    x = sample([2, 2, 4, 6])
    for source, mode, size in product(SOURCES, [*ROUNDINGS, *FILTERS], [[8, 3], [3, 11]]):
        if mode in ROUNDINGS and size == [3, 11]:
            continue  # a tie at these ratios is up to the rounding of floats
        attributes: dict[str, Any] = {"coordinate_transformation_mode": source}
        attributes |= {"mode": mode} if mode in FILTERS else {"nearest_mode": mode}
        inputs = [x, None, None, stored([2, 2, *size])]
        yield Form("Resize", label(source, mode, size), inputs, _resized(x, size, source, mode), attributes)
    for mode in FILTERS:
        y = _resized(x, [3, 2], "half_pixel", mode, antialias=True)
        attributes = {"mode": mode, "antialias": 1, "axes": [2, 3]}
        yield Form("Resize", label("antialias", mode), [x, None, None, stored([3, 2])], y, attributes)
    for shape in [2, 3, 4], [1, 2, 2, 3, 2], [0, 2, 3, 3], [1, 2, 1, 1]:
        x, size = sample(shape), [2 * n for n in shape[2:]]
        scales = stored([1, 1] + [2] * len(size), np.float32)
        y = _resized(x, size, "half_pixel", "linear")
        yield Form("Resize", label("doubled", shape), [x, None, scales], y, {"mode": "linear"})
        yield Form("Upsample", label(shape), [x, scales], _resized(x, size, "asymmetric", "floor"), opset=9)


def _resize_options() -> Iterator[Form]:
    x = sample([1, 2, 4, 8])
    for policy, size in {"stretch": [2, 16], "not_larger": [2, 4], "not_smaller": [8, 16]}.items():
        attributes = {"mode": "linear", "axes": [3, 2], "keep_aspect_ratio_policy": policy}
        y = _resized(x, size, "half_pixel", "linear")
        yield Form("Resize", policy, [x, None, None, stored([16, 2])], y, attributes)
    x, region = sample([1, 1, 5, 5]), stored([0, 0, 0.25, 0.5, 1, 1, 0.75, 1.25], np.float32)
    y = np.pad(x[..., 1:4, 2:], [(0, 0)] * 3 + [(0, 1)], constant_values=9)
    crop = {
        "mode": "linear",
        "coordinate_transformation_mode": "tf_crop_and_resize",
        "extrapolation_value": 9.0,
    }
    yield Form("Resize", "crop_over_the_edge", [x, region, None, stored(y.shape)], y, crop)
    for dtype in np.uint8, np.int8, np.int32:
        x = sample([1, 2, 2, 3], dtype, -128, 127)
        inputs = [x, None, np.array([1, 1, 2, 3], np.float32)]
        yield Form("Resize", label("fed_scales", dtype), inputs, x.repeat(2, 2).repeat(3, 3))


def _resized(x: np.ndarray, size: list[int], source: str, mode: str, antialias: bool = False) -> np.ndarray:
    y = x
    for axis, new in enumerate(size, 2):
        old = x.shape[axis]
        weights = np.zeros([new, old])
        stretch = max(old / new, 1) if antialias else 1
        for i in range(new):
            at = SOURCES[source](i, old, new)
            for pixel in range(-old - 2, 2 * old + 2):
                if mode in FILTERS:
                    share = FILTERS[mode](abs(at - pixel) / stretch)
                else:
                    share = float(pixel == ROUNDINGS[mode](at))
                weights[i, min(max(pixel, 0), old - 1)] += share
        y = np.moveaxis(np.tensordot(weights / weights.sum(1, keepdims=True), y, (1, axis)), 0, axis)
    return y.astype(x.dtype)


def _grid_sample() -> Iterator[Form]:
    x, grid = sample([2, 3, 4, 5]), sample([2, 3, 4, 2], low=-1.8, high=1.8)
    for mode, padding, corners in product(["linear", "nearest"], ["zeros", "border", "reflection"], [0, 1]):
        y = np.zeros([2, 3, 3, 4], np.float32)
        for n, i, j in np.ndindex(2, 3, 4):
            point = [
                _pixel(at, size, padding, corners)
                for at, size in zip(grid[n, i, j, ::-1], x.shape[2:], strict=True)
            ]
            y[n, :, i, j] = bilinear(x[n], *(np.rint(point) if mode == "nearest" else point))
        attributes = {"mode": mode, "padding_mode": padding, "align_corners": corners}
        yield Form("GridSample", label(mode, padding, "corners", corners), [x, grid], y, attributes)


def _pixel(at: float, size: int, padding: str, corners: int) -> float:
    """Where a coordinate from -1 to 1 lies, in pixels."""
    if padding == "reflection":
        at = 1 - abs((at + 1) % 4 - 2)
    pixel = (at + 1) * (size - 1) / 2 if corners else ((at + 1) * size - 1) / 2
    return pixel if padding == "zeros" else min(max(pixel, 0), size - 1)
