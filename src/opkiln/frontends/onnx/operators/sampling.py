"""Operators that read an image at computed points."""

from collections.abc import Sequence

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.onnx.operators.ranks import require_rank_at_least
from opkiln.frontends.onnx.operators.windows import (
    biased_channels_first,
    check_kernel,
    geometry,
    window_cells,
    window_places,
)
from opkiln.frontends.onnx.registry import operator
from opkiln.graph import Dim, DType, Value, dims, dtypes
from opkiln.ops import resampling
from opkiln.ops.checks import require_equal, require_float, require_shape
from opkiln.ops.indexing import fold_inside
from opkiln.ops.resampling import LINEAR, Tap


def _grid_taps(positions: Value, mode: str) -> Sequence[Tap]:
    match mode:
        case "linear" | "bilinear":
            return LINEAR.taps(positions)
        case "cubic" | "bicubic":
            return resampling.cubic().taps(positions)
        case "nearest":
            return [Tap(resampling.whole_cells(ops.round(positions)), ops.constant(1, positions.dtype))]
    raise ModelError(f"unknown mode {mode!r}")


@operator("GridSample")
def grid_sample(
    x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    require_float(grid, "a grid")
    require_rank_at_least(x, 3, "the input")
    rank = x.rank - 2
    require_shape(grid, (x.shape[0], *grid.shape[1 : 1 + rank], rank), "the grid")
    folds = {"zeros": None, "border": "edge", "reflection": "reflect" if align_corners else "symmetric"}
    if padding_mode not in folds:
        raise ModelError(f"unknown padding_mode {padding_mode!r}")
    taps = []
    for axis, length in enumerate(x.shape[2:]):
        shifted = ops.widen(ops.take(grid, rank - 1 - axis, -1)) + 1  # a point lists the last axis first
        positions = shifted * 0.5 * (length - 1) if align_corners else (shifted * length - 1) * 0.5
        found = _grid_taps(positions, mode)
        if fold := folds[padding_mode]:
            found = [Tap(fold_inside(cell, length, fold), weight) for cell, weight in found]
        taps.append(found)
    blends = mode != "nearest" and not dtypes.is_float(x.dtype)
    images = ops.move_axis(ops.cast(x, dtypes.float64) if blends else ops.widen(x), 1, -1)
    y = resampling.sample(images, ops.along(ops.iota(x.shape[0]), 0, rank + 1), taps)
    return ops.move_axis(ops.cast(y, x.dtype), -1, 1)


def _normalized_centres(length: Dim, align_corners: int, dtype: DType) -> Value:
    """The cells of an axis that runs from -1 to 1."""
    doubled = ops.iota(length) * 2
    if align_corners:
        return ops.cast(doubled, dtype) / dims.maximum(length - 1, 1) - 1
    return ops.cast(doubled + 1, dtype) / length - 1


@operator("AffineGrid")
def affine_grid(theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    require_float(theta, "an affine grid")
    sizes = ops.dims_of(size)
    if len(sizes) < 3:
        raise ModelError(f"size must hold the batch, the channels and the space, not {len(sizes)} numbers")
    batch, _, *space = sizes
    rank = len(space)
    require_shape(theta, (batch, rank, rank + 1), "theta")
    matrices = ops.unsqueeze(ops.widen(theta), *range(1, rank + 1))
    grid = ops.take(matrices, rank, -1)
    for axis, length in enumerate(space):
        centres = ops.along(_normalized_centres(length, align_corners, matrices.dtype), 1 + axis, rank + 2)
        grid += ops.take(matrices, rank - 1 - axis, -1) * centres
    return ops.cast(grid, theta.dtype)


@operator("DeformConv")
def deform_conv(
    x: Value,
    w: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    offset_group: int = 1,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Value:
    """Each window is sampled into a row of channels, which a pointwise convolution then mixes."""
    check_kernel(x, w, kernel_shape)
    batch, channels, *space = x.shape
    size = w.shape[2:]
    if offset_group < 1:
        raise ModelError(f"there must be at least one offset group, not {offset_group}")
    require_equal(channels % offset_group, 0, f"channels left over from {offset_group} offset groups")
    window = geometry(x, size, pads=pads, strides=strides, dilations=dilations)
    places, tap_count = window_places(space, size, window), dims.product(size)

    def by_point(table: Value, depth: int, what: str) -> Value:
        """As `[batch, place, offset group, tap, depth]`."""
        require_shape(table, (batch, offset_group * tap_count * depth, *places), what)
        shape = (batch, offset_group, tap_count, depth, dims.product(places))
        return ops.move_axis(ops.relabel(ops.widen(table), shape), -1, 1)

    shifts = by_point(offset, len(space), "the offset")
    taps = [
        LINEAR.taps(ops.unsqueeze(ops.cast(cells, shifts.dtype), 1) + ops.take(shifts, axis, -1))
        for axis, cells in enumerate(window_cells(space, size, window))
    ]
    images = ops.relabel(ops.widen(x), (batch * offset_group, channels // offset_group, *space))
    which = ops.relabel(ops.iota(batch * offset_group), (batch, 1, offset_group, 1))
    seen = resampling.sample(ops.move_axis(images, 1, -1), which, taps)
    if mask is not None:
        seen *= by_point(mask, 1, "the mask")
    rows = ops.relabel(ops.move_axis(seen, -1, -2), (batch, *places, channels * tap_count))
    filters = ops.unsqueeze(ops.transpose(ops.flatten(ops.widen(w), 1), [1, 0]), *range(len(space)))
    y = biased_channels_first(ops.conv(rows, filters, group), None if bias is None else ops.widen(bias))
    return ops.cast(y, x.dtype)
