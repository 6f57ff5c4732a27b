"""Winograd's 3 x 3 convolution: when to use it, and its matrices.

A tile of `m` x `m` results is `A (G f G' * B x B') A'`, which takes (m + 2)^2 multiplications for each pair
of channels where the direct form takes 9 m^2: a quarter as many for m = 4. The price is filters that are
four times as large, and a rounding error of about 1e-6 relative to the tile's largest value.
`common/exactness.py` says where that would show. A tile that holds an extreme value is computed directly.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from opkiln import ops
from opkiln.backends.common.contraction import contract
from opkiln.backends.common.scheduling.dense import dense
from opkiln.backends.cpu.lowering.packed import filled
from opkiln.backends.cpu.microkernels.base import ProductSpec
from opkiln.backends.cpu.microkernels.choice import choose_register_tile
from opkiln.backends.cpu.microkernels.layout import in_chunks
from opkiln.backends.cpu.microkernels.register_tile import RegisterTile
from opkiln.backends.cpu.target import Target
from opkiln.graph import Dim, Op, TensorType, Value, current, dims
from opkiln.ops.views import window
from opkiln.system.memory import aligned_empty

_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
"""Where the polynomials are evaluated, besides infinity. These round about four times less than 1 and 2."""

_MIN_CHANNELS = 16
"""With fewer, transforming costs what the multiplications save."""
_MAX_FILTERS_FOR_LARGE_TILES = 128 * 256
"""Larger filters come from memory in every call, so growing them fourfold gains little."""
_MIN_PRODUCTS = 1 << 18
"""For each tap, in one image. Smaller layers have too little to gain for the loss of exactness."""
_MIN_TILES = 12
"""In one image. Fewer cannot pay for reading the filters."""


@dataclass(frozen=True)
class WinogradConv(ops.Window):
    tile: int
    microkernel: RegisterTile
    columns: Dim
    foldable = False

    def infer(self, image: Value, filters: Value, panels: Value, gains: Value, padding: Value) -> TensorType:
        return TensorType(image.dtype, (image.shape[0], *self.places(image.shape[1:-1]), self.columns))


@dataclass(frozen=True)
class TransformFilters(Op):
    """`G f G'`: from `[panels, 3, 3, channels, width]` to `[panels, points, channels, width]`."""

    tile: int
    folds_eagerly = False

    def infer(self, filters: Value) -> TensorType:
        return TensorType(filters.dtype, (filters.shape[0], (self.tile + 2) ** 2, *filters.shape[-2:]))

    def reference(self, filters: np.ndarray) -> np.ndarray:
        transform = _filter_transform(self.tile).astype(filters.dtype)
        transformed = aligned_empty((len(filters), len(transform), *filters.shape[-2:]), filters.dtype)
        for panel, result in zip(filters, transformed, strict=True):  # one at a time, to stay in cache
            np.matmul(transform, panel.reshape(9, -1), out=result.reshape(len(transform), -1))
        return transformed


class Transforms(NamedTuple):
    """A, G and B in the formula above."""

    results: np.ndarray
    filters: np.ndarray
    image: np.ndarray


@cache
def matrices(tile: int) -> Transforms:
    """By Toom and Cook's construction."""
    points = np.array(_POINTS[tile], float)
    others = [np.delete(points, i) for i in range(len(points))]
    scales = np.array([np.prod(point - rest) for point, rest in zip(points, others, strict=True)])
    results = np.vstack([np.vander(points, tile, increasing=True), np.eye(tile)[-1]]).T
    filters = np.vstack([np.vander(points, 3, increasing=True) / scales[:, None], np.eye(3)[-1]])
    image = np.array([*(np.append(np.poly(rest)[::-1], 0) for rest in others), np.poly(points)[::-1]])
    return Transforms(results, filters, image)


def _filter_transform(tile: int) -> np.ndarray:
    """`G f G'` as one matrix, for a flattened `f`."""
    return np.kron(matrices(tile).filters, matrices(tile).filters)


def paying_tile(channels: int, outputs: int, places: Sequence[int]) -> int | None:
    """The size of tile that saves most, or None if none does. Either size works for every image."""
    if min(channels, outputs) < _MIN_CHANNELS or channels * outputs * math.prod(places) < _MIN_PRODUCTS:
        return None
    for tile in (4, 2) if channels * outputs <= _MAX_FILTERS_FOR_LARGE_TILES else (2,):
        if math.prod(-(-n // tile) for n in places) >= _MIN_TILES:
            return tile
    return None


def winograd_conv(op: ops.Conv, image: Value, filters: Value, target: Target) -> Value:
    image, filters, (channels, outputs) = ops.widen(image), ops.widen(filters), filters.shape[-2:]
    places = [dims.typical(length) for length in op.places(image.shape[1:-1])]
    tile = paying_tile(dims.typical(channels), dims.typical(outputs), places) or 2
    micro = choose_register_tile(target, ProductSpec(filters.dtype, filters.dtype, outputs))
    by_panel = dense(ops.move_axis(in_chunks(filters, -1, micro.width), -2, 0))
    if filters.is_constant:
        panels = current().apply(TransformFilters(tile), by_panel)
    else:
        transform = ops.constant(_filter_transform(tile)[None], filters.dtype)
        transformed = contract(ops.MatMul(), transform, ops.flatten(ops.flatten(by_panel, 1, 3), 2))
        panels = ops.relabel(transformed, (*transformed.shape[:2], channels, micro.width))
    # How much each channel of the image counts. One panel of filters is sample enough.
    sample = window(by_panel, (0,) * 5, (dims.minimum(by_panel.shape[0], 1), *by_panel.shape[1:]), (1,) * 5)
    gains = ops.reduce("max", ops.abs(sample), [0, 1, 2, 4])
    winograd = WinogradConv(op.size, op.strides, op.dilations, op.before, op.after, tile, micro, outputs)
    return current().apply(winograd, image, by_panel, panels, dense(gains), filled(channels, 0, image))
