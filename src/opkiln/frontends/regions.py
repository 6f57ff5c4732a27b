"""Pooling over regions of interest, for every format.

Images are channels-last. A region is a row (left, top, right, bottom) in the cells of its image, and is
cut into `bins` = (rows, columns). Results are `[region, *bins, channels]`.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from opkiln import ops
from opkiln.graph import Dim, TensorType, Value, dtypes
from opkiln.host.images import max_roi_pool
from opkiln.ops import resampling


def checked_batch_indices(indices: Value, batch: Dim) -> Value:
    indices = ops.cast(indices, dtypes.int64)
    return ops.require(indices, resampling.is_inside(indices, batch), "batch index {} is out of range")


def align(
    images: Value,
    regions: Value,
    batch_indices: Value,
    bins: Sequence[int],
    samples: Sequence[int],
    *,
    mode: str = "avg",
    allow_small: bool = False,
    reach: float = 1,
) -> Value:
    """Bilinear samples on a grid in each bin. Each iteration takes one from every bin of every region.

    `samples` is the grid's size, where 0 means one for each cell. Regions are made at least one cell wide
    and high unless `allow_small`. An image's edge repeats for `reach` cells, and beyond that lies zero.
    """
    # Per-region values are laid out as [region, 1, 1, (y, x)].
    start, end = (ops.flip(corner, -1) for corner in ops.split(ops.unsqueeze(regions, 1, 2), -1, 2))
    bin_size = (end - start if allow_small else ops.maximum(end - start, 1)) / np.array(bins)
    grid = ops.broadcast_to(ops.constant(samples, dtypes.int64), bin_size.shape)
    if not all(samples):
        grid = ops.where(grid > 0, grid, ops.cast(ops.relu(ops.ceil(bin_size)), dtypes.int64))
    counts = ops.reduce("mul", grid, [-1], keepdims=True)
    which = checked_batch_indices(ops.unsqueeze(batch_indices, 1, 2), images.shape[0])

    def add_sample(number: Value, carried: list[Value], captured: list[Value]) -> Any:
        (so_far,), (counts, *layout) = carried, captured
        terms = _bin_sample(number, bins, reach, *layout)
        if mode == "avg":
            updated = sum(terms, so_far)
        else:  # ONNX's own cases take the largest weighted neighbour, not the largest interpolated value
            largest = reduce(ops.maximum, terms)
            updated = ops.where(ops.equal(number, 0), largest, ops.maximum(so_far, largest))
        return None, [ops.where(number < counts, updated, so_far)], []

    zeros = ops.full((regions.shape[0], *bins, images.shape[-1]), 0, images.dtype)
    trips = samples[0] * samples[1] if all(samples) else ops.reduce("max", counts)
    (y,), _ = ops.loop(add_sample, [zeros], [counts, images, which, start, bin_size, grid], trips)
    return y / ops.cast(ops.maximum(counts, 1), y.dtype) if mode == "avg" else y


def _bin_sample(
    number: Value,
    bins: Sequence[int],
    reach: float,
    images: Value,
    which: Value,
    start: Value,
    bin_size: Value,
    grid: Value,
) -> list[Value]:
    """The weighted neighbours of the bins' sample with this row-major number."""
    grid = ops.maximum(grid, 1)
    columns = ops.take(grid, 1, -1)
    taps = []
    for axis, step in enumerate([number / columns, ops.rem(number, columns)]):
        origin, size, samples = (
            ops.cast(ops.take(z, axis, -1), start.dtype) for z in (start, bin_size, grid)
        )
        bin_number = ops.along(ops.cast(ops.iota(bins[axis]), start.dtype), 1 + axis, 3)
        positions = origin + bin_number * size + (ops.cast(step, start.dtype) + 0.5) * size / samples
        inside = ops.clip(positions, 0, images.shape[1 + axis] - 1)
        taps.append(resampling.LINEAR.taps(ops.where(ops.abs(positions - inside) <= reach, inside, -2)))
    return list(resampling.weighted_neighbours(images, which, taps))


def max_pool(
    images: Value, regions: Value, batch_indices: Value, bins: Sequence[int], empty: int = 0
) -> Value:
    """The largest of each bin's cells, or `empty`. Corners are rounded, and the far one is included."""
    result = TensorType(images.dtype, (regions.shape[0], *bins, images.shape[-1]))
    return ops.host(max_roi_pool, images, regions, batch_indices, types=[result], bins=bins, empty=empty)[0]
