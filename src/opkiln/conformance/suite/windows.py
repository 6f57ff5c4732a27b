"""The geometry of sliding windows, and the convolution that follows from it, one tap at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

Place = tuple[int, ...]


@dataclass(frozen=True)
class SlidingWindow:
    """A window over an image of `size`. The other fields are ONNX's attributes."""

    size: list[int]
    kernel: list[int]
    strides: list[int] | None = None
    dilations: list[int] | None = None
    pads: list[int] | None = None
    auto_pad: str | None = None
    ceil_mode: int | None = None

    @property
    def attributes(self) -> dict[str, Any]:
        return {
            "kernel_shape": self.kernel,
            "strides": self.strides,
            "dilations": self.dilations,
            "pads": self.pads,
            "auto_pad": self.auto_pad,
            "ceil_mode": self.ceil_mode,
        }

    @property
    def steps(self) -> np.ndarray:
        return np.array(self.strides or [1] * len(self.size))

    @property
    def reach(self) -> np.ndarray:
        """The pixels that the dilated kernel spans along each axis."""
        return (np.array(self.kernel) - 1) * (self.dilations or 1) + 1

    @property
    def margins(self) -> np.ndarray:
        """The padding before and after the image."""
        if self.auto_pad not in ("SAME_UPPER", "SAME_LOWER"):
            return np.reshape(self.pads or [0, 0] * len(self.size), (2, -1))
        last_start = (np.array(self.size) - 1) // self.steps * self.steps
        total = np.maximum(last_start + self.reach - self.size, 0)
        halves = np.array([total // 2, total - total // 2])
        return halves if self.auto_pad == "SAME_UPPER" else halves[::-1]

    @property
    def positions(self) -> list[int]:
        """The size of the output."""
        room = self.size + self.margins.sum(0) - self.reach
        if self.ceil_mode:
            last = -(-room // self.steps)
            starts_beyond_image = last * self.steps >= self.size + self.margins[0]
            last = np.where(starts_beyond_image, last - 1, last)
        else:
            last = room // self.steps
        return [int(index) + 1 for index in last]

    def taps(self, position: Place, padded: bool = False) -> Iterator[tuple[Place, Place]]:
        """Each place in the kernel with the pixel under it. Padding counts only if `padded`."""
        before, after = self.margins if padded else np.zeros_like(self.margins)
        corner = position * self.steps - self.margins[0]
        for tap in np.ndindex(*self.kernel):
            pixel = corner + np.array(tap) * (self.dilations or 1)
            if (pixel >= -before).all() and (pixel < self.size + after).all():
                yield tap, tuple(pixel.tolist())

    def links(self) -> Iterator[tuple[Any, Any, Any]]:
        """Indices into the output, the kernel and the image, for every product of a convolution."""
        for position in np.ndindex(*self.positions):
            for tap, pixel in self.taps(position):
                yield (..., *position), (..., *tap), (..., *pixel)


WINDOWS = {
    "1d": SlidingWindow([9], [3]),
    "1d_strided_dilated": SlidingWindow([11], [3], [2], [2], [2, 1]),
    "pointwise": SlidingWindow([3, 4], [1, 1]),
    "pointwise_strided": SlidingWindow([5, 4], [1, 1], [2, 3]),
    "padded": SlidingWindow([6, 7], [3, 3], pads=[1, 1, 1, 1]),
    "uneven_pads": SlidingWindow([5, 6], [3, 2], [2, 1], pads=[0, 1, 2, 0]),
    "dilated": SlidingWindow([7, 6], [2, 3], dilations=[3, 2], pads=[1, 0, 0, 1]),
    "whole_image": SlidingWindow([3, 4], [3, 4]),
    "wider_than_image": SlidingWindow([2, 2], [3, 3], pads=[1, 1, 1, 1]),
    "same_upper": SlidingWindow([5, 6], [2, 3], [2, 2], auto_pad="SAME_UPPER"),
    "same_lower": SlidingWindow([5, 6], [2, 3], [2, 2], auto_pad="SAME_LOWER"),
    "valid": SlidingWindow([6, 5], [3, 2], [2, 2], auto_pad="VALID"),
    "3d": SlidingWindow([3, 4, 5], [2, 2, 3], [1, 2, 2], pads=[1, 0, 1, 0, 1, 1]),
}


def convolve(x: np.ndarray, w: np.ndarray, window: SlidingWindow, groups: int = 1) -> np.ndarray:
    dense = ungrouped(w, groups)
    y = np.zeros([len(x), len(w), *window.positions], dense.dtype)
    for position, tap, pixel in window.links():
        y[position] += x[pixel] @ dense[tap].T
    return y.astype(x.dtype)


def ungrouped(w: np.ndarray, groups: int) -> np.ndarray:
    """A grouped filter as an ungrouped one in a 64-bit type: each group is a block on its diagonal."""
    rows, columns = len(w) // groups, w.shape[1]
    dense = np.zeros([len(w), columns * groups, *w.shape[2:]], np.int64 if w.dtype.kind == "i" else float)
    for row in range(len(w)):
        first = row // rows * columns
        dense[row, first : first + columns] = w[row]
    return dense


def per_channel(values: np.ndarray, rank: int) -> np.ndarray:
    """Lines a vector up with axis 1 of a tensor of that rank."""
    return values.reshape([-1] + [1] * (rank - 2))
