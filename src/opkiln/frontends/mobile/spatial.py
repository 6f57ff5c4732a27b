"""Padding, rearranging, resizing, slicing and normalising. Where a size is a pair, height comes first."""

from collections.abc import Sequence
from typing import Any

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.mobile.tensors import Encoding, Tensor
from opkiln.graph import Dim, Shape, Value, current, dims, dtypes
from opkiln.ops import resampling
from opkiln.ops.checks import misfit, normalize_axis, require_extents


def window(
    x: Tensor, size: Sequence[Dim], same: bool, strides: Sequence[int], dilations: Sequence[int] = (1, 1)
) -> dict[str, Any]:
    """The keywords of a convolution or pool with SAME padding, or else VALID, which is none."""
    geometry: dict[str, Any] = {"strides": strides, "dilations": dilations}
    if same:
        geometry["before"], geometry["after"] = ops.same_padding(x.shape[1:-1], size, strides, dilations)
    return geometry


def transposed_window(
    x: Tensor, size: Sequence[Dim], same: bool, strides: Sequence[int], result_space: Shape
) -> dict[str, Any]:
    """The keywords of the transpose of a convolution that reads images of `result_space`."""
    before = ops.same_padding(result_space, size, strides)[0] if same else (0,) * len(size)
    axes = zip(x.shape[1:-1], strides, size, before, result_space, strict=True)
    after = [(length - 1) * stride + taps - front - wanted for length, stride, taps, front, wanted in axes]
    return {"strides": strides, "before": before, "after": after}


def pad(x: Tensor, before: Sequence[Dim], after: Sequence[Dim], fill: Value | None = None) -> Tensor:
    """`fill` is a stored value, by default the one that means 0."""
    require_extents((*before, *after), "padding")
    return x.with_stored(ops.pad(x.stored, before, after, x.encoding.zero_point if fill is None else fill))


def depth_to_space(x: Value, block: int) -> Value:
    batch, height, width, channels = x.shape
    depth = _count_blocks(channels, block * block, "channels")
    blocks = ops.relabel(x, (batch, height, width, block, block, depth))
    rows = ops.transpose(blocks, (0, 1, 3, 2, 4, 5))
    return ops.relabel(rows, (batch, height * block, width * block, depth))


def space_to_depth(x: Value, block: int) -> Value:
    batch, height, width, channels = x.shape
    rows, columns = _count_blocks(height, block, "rows"), _count_blocks(width, block, "columns")
    blocks = ops.relabel(x, (batch, rows, block, columns, block, channels))
    cells = ops.transpose(blocks, (0, 1, 3, 2, 4, 5))
    return ops.relabel(cells, (batch, rows, columns, block * block * channels))


def space_to_batch(x: Tensor, blocks: Sequence[int], before: Sequence[Dim], after: Sequence[Dim]) -> Tensor:
    """Pads the axes after the batch, one for each block size, then moves the blocks' cells to the batch."""
    count = len(blocks)
    others = [0] * (x.rank - 1 - count)
    padded = pad(x, [0, *before, *others], [0, *after, *others]).stored
    batch, space, rest = padded.shape[0], padded.shape[1 : 1 + count], padded.shape[1 + count :]
    coarse = [
        _count_blocks(length, block, "padded cells") for length, block in zip(space, blocks, strict=True)
    ]
    split = ops.relabel(padded, (batch, *_interleaved(coarse, blocks), *rest))
    end = 1 + 2 * count
    moved = ops.transpose(split, (*range(2, end, 2), 0, *range(1, end, 2), *range(end, split.rank)))
    return x.with_stored(ops.relabel(moved, (batch * dims.product(blocks), *coarse, *rest)))


def batch_to_space(
    x: Value, blocks: Sequence[int], before: Sequence[Dim] = (), after: Sequence[Dim] = ()
) -> Value:
    """Undoes `space_to_batch`: `before` and `after` are cropped."""
    require_extents((*before, *after), "cropping")
    count = len(blocks)
    space, rest = x.shape[1 : 1 + count], x.shape[1 + count :]
    batch = _count_blocks(x.shape[0], dims.example(dims.product(blocks)), "images")
    split = ops.relabel(x, (*blocks, batch, *space, *rest))
    end = 1 + 2 * count
    order = (count, *_interleaved(range(count + 1, end), range(count)), *range(end, split.rank))
    fine = [length * block for length, block in zip(space, blocks, strict=True)]
    result = ops.relabel(ops.transpose(split, order), (batch, *fine, *rest))
    for axis, (front, back) in enumerate(zip(before, after, strict=True), 1):
        result = ops.narrow(result, axis, front, result.shape[axis] - front - back)
    return result


def resize_bilinear(x: Tensor, size: Sequence[Dim], align_corners: bool, half_pixel: bool) -> Tensor:
    if align_corners and half_pixel:
        raise ModelError("half_pixel_centers must be false when align_corners is true")
    positions = _source_positions(x, size, align_corners, half_pixel)
    if half_pixel:
        positions = {axis: along - 0.5 for axis, along in positions.items()}
    return _resample(x, positions, resampling.LINEAR)


def resize_nearest(x: Tensor, size: Sequence[Dim], align_corners: bool, half_pixel: bool) -> Tensor:
    method = resampling.Nearest("round_prefer_ceil" if align_corners else "floor")
    return _resample(x, _source_positions(x, size, align_corners, half_pixel), method)


def _source_positions(
    x: Tensor, size: Sequence[Dim], align_corners: bool, half_pixel: bool
) -> dict[int, Value]:
    """For each axis that changes, `(cell + offset) * scale` for every cell of the result.

    TFLite and NNAPI round both the scale and the product to float32. A position that should be whole
    can then fall just short, so exact arithmetic would pick another pixel than they do.
    """
    positions = {}
    for axis, new_length in enumerate(size, 1):
        length = x.shape[axis]
        is_shifted = align_corners and half_pixel  # together they move even an image that keeps its size
        if current().guards.simplify(new_length - length) == 0 and not is_shifted:
            continue
        # Aligned corners count the gaps between cells, unless the result has only one cell.
        ends = dims.minimum(new_length - 1, 1) if align_corners else 0
        scale = ops.as_value(length - ends, dtypes.float32) / ops.as_value(new_length - ends, dtypes.float32)
        cells = ops.cast(ops.iota(new_length), dtypes.float32)
        positions[axis] = (cells + 0.5 if half_pixel else cells) * scale
    return positions


def _resample(
    x: Tensor, positions: dict[int, Value], method: resampling.Nearest | resampling.Filter
) -> Tensor:
    widened = {axis: ops.cast(along, dtypes.float64) for axis, along in positions.items()}
    return x.with_stored(resampling.resample(x.stored, widened, method, scales={}))


def strided_slice(
    x: Value,
    begins: Sequence[Dim],
    ends: Sequence[Dim],
    strides: Sequence[int],
    begin_mask: int = 0,
    end_mask: int = 0,
    shrink_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
) -> Value:
    """TensorFlow's: entry `i` is one term of a Python subscript, and bit `i` of each mask applies to it."""
    if not len(begins) == len(ends) == len(strides):
        raise ModelError(f"{len(begins)} begins, {len(ends)} ends and {len(strides)} strides do not pair up")
    takes_no_axis = ellipsis_mask | new_axis_mask
    indexed = len([entry for entry in range(len(begins)) if not takes_no_axis & (1 << entry)])
    if indexed > x.rank or ellipsis_mask.bit_count() > 1:
        raise ModelError(f"a slice of {len(begins)} entries does not fit a tensor of rank {x.rank}")
    axis, skipped = 0, x.rank - indexed
    for entry, (begin, end, stride) in enumerate(zip(begins, ends, strides, strict=True)):
        bit = 1 << entry
        if ellipsis_mask & bit:
            axis += skipped
        elif new_axis_mask & bit:
            x = ops.unsqueeze(x, axis)
            axis += 1
        elif shrink_mask & bit:
            x = ops.take(x, ops.from_dims(0 if begin_mask & bit else begin), axis)
        else:
            start = None if begin_mask & bit else begin
            stop = None if end_mask & bit else end
            x = ops.slice(x, axis, start, stop, stride)
            axis += 1
    return x


def local_response_norm(
    x: Tensor, radius: int, bias: ops.Operand, alpha: ops.Operand, beta: ops.Operand, axis: int = -1
) -> Tensor:
    """`x / (bias + alpha * sum) ** beta`, where the sum is of the squares up to `radius` cells away."""
    rows = ops.move_axis(x.real, axis, -1)
    length = rows.shape[-1]
    if not current().guards.at_most(radius, length):
        radius = current().guards.fix(length)
    squares = ops.relabel(rows * rows, (dims.product(rows.shape[:-1]), length, 1))
    sums = ops.relabel(
        ops.pool("add", squares, [2 * radius + 1], before=[radius], after=[radius]), rows.shape
    )
    return x.encoding.encode(ops.move_axis(rows / ops.pow(sums * alpha + bias, beta), -1, axis))


def l2_normalize(x: Tensor, result: Encoding, axis: int = -1) -> Tensor:
    """The norm is at least 1e-6."""
    real = x.real
    squares = ops.reduce("add", real * real, [normalize_axis(axis, x.rank)], keepdims=True)
    return result.encode(real / ops.maximum(ops.sqrt(squares), 1e-6))


def _count_blocks(total: Dim, block: int, what: str) -> Dim:
    if block < 1:
        raise ModelError(f"a block size must be positive, not {block}")
    if not current().guards.equal(total % block, 0):
        raise misfit(f"{dims.example(total)} {what} do not divide into blocks of {block}", total)
    return total // block


def _interleaved(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    return [item for pair in zip(first, second, strict=True) for item in pair]
