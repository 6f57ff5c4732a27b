"""Resizing, normalising and rearranging images, and strided slices."""

from collections.abc import Callable, Sequence

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.mobile import spatial
from opkiln.frontends.mobile.tensors import Tensor
from opkiln.frontends.tflite.registry import operator
from opkiln.frontends.tflite.scope import OperationContext
from opkiln.graph import Dim, Value
from opkiln.ops.checks import require_equal, require_extents, require_shape


def _resize(name: str, resize: Callable[[Tensor, Sequence[Dim], bool, bool], Tensor]) -> None:
    @operator(name)
    def lower(
        x: Tensor, size: Value, *, align_corners: bool = False, half_pixel_centers: bool = False
    ) -> Tensor:
        require_equal(x.rank, 4, "the rank of the image")
        require_shape(size, (2,), "the size")
        sizes = tuple(ops.dims_of(size))
        require_extents(sizes, "the size")
        return resize(x, sizes, align_corners, half_pixel_centers)


def _by_blocks(name: str, rearrange: Callable[[Value, int], Value]) -> None:
    @operator(name)
    def lower(x: Value, *, block_size: int) -> Value:
        require_equal(x.rank, 4, "the rank of the image")
        _require_positive([block_size])
        return rearrange(x, block_size)


def _require_positive(blocks: Sequence[int]) -> None:
    if min(blocks, default=0) < 1:
        raise ModelError(f"block sizes must be positive, not {list(blocks)}")


_resize("RESIZE_BILINEAR", spatial.resize_bilinear)
_resize("RESIZE_NEAREST_NEIGHBOR", spatial.resize_nearest)
_by_blocks("DEPTH_TO_SPACE", spatial.depth_to_space)
_by_blocks("SPACE_TO_DEPTH", spatial.space_to_depth)


def _blocks_and_margins(rank: int, blocks: Value, margins: Value) -> tuple[list[int], list[Dim], list[Dim]]:
    sizes = ops.ints_of(blocks)
    _require_positive(sizes)
    if len(sizes) >= rank:
        raise ModelError(f"{len(sizes)} block sizes do not fit a tensor of rank {rank}")
    require_shape(margins, (len(sizes), 2), "the margins")
    amounts = ops.dims_of(margins)
    return sizes, amounts[::2], amounts[1::2]


@operator("SPACE_TO_BATCH_ND")
def space_to_batch(x: Tensor, blocks: Value, paddings: Value) -> Tensor:
    return spatial.space_to_batch(x, *_blocks_and_margins(x.rank, blocks, paddings))


@operator("BATCH_TO_SPACE_ND")
def batch_to_space(x: Value, blocks: Value, crops: Value) -> Value:
    return spatial.batch_to_space(x, *_blocks_and_margins(x.rank, blocks, crops))


@operator("STRIDED_SLICE")
def strided_slice(
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    shrink_axis_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    offset: bool = False,
) -> Value:
    """With `offset`, each end counts from its begin."""
    begins, ends = ops.dims_of(begin), ops.dims_of(begin + end if offset else end)
    masks = begin_mask, end_mask, shrink_axis_mask, ellipsis_mask, new_axis_mask
    return spatial.strided_slice(x, begins, ends, ops.ints_of(strides), *masks)


@operator("LOCAL_RESPONSE_NORMALIZATION")
def local_response_norm(x: Tensor, *, radius: int, bias: float, alpha: float, beta: float) -> Tensor:
    return spatial.local_response_norm(x, radius, bias, alpha, beta)


@operator("L2_NORMALIZATION")
def l2_normalize(x: Tensor, *, context: OperationContext) -> Tensor:
    return spatial.l2_normalize(x, context.result).recoded(context.result, context.bounds)
