"""Operations rewritten as others, for back ends that have no kernel for them."""

import itertools
from collections.abc import Callable

from opkiln import ops
from opkiln.graph import Dims, Node, Value, current, dims, dtypes
from opkiln.graph.rewrite import Uses
from opkiln.ops.views import window


def expand_composite(node: Node, uses: Uses) -> Value | None:
    if isinstance(node.op, ops.Composite) and not node.is_constant:
        return ops.stretch(node.op.expand(*node.inputs), node.output.shape)
    return None


def computed_dims_as_int64(node: Node) -> Value | None:
    """Plans write dims only as int64, so any other type is a cast of that."""
    if not isinstance(op := node.op, Dims) or op.dtype == dtypes.int64:
        return None
    return current().apply(ops.Cast(op.dtype), current().apply(Dims(op.elements, op.shape, dtypes.int64)))


def transposed_conv_as_conv(
    op: ops.ConvTranspose, image: Value, filters: Value, conv: Callable[[ops.Conv, Value, Value], Value]
) -> Value:
    """One stride-1 convolution with a set of filters for each *phase*, its results then interleaved.

    Along an axis with stride s, result cell `q * s + p` sums `image[q - j] * filters[j * s + p]` over j.
    No multiplication is spent on the zeros that a stride would otherwise insert.
    """
    rank, (channels, outputs) = len(op.size), filters.shape[-2:]
    taps = op.phase_taps
    for axis, (dilation, stride, count) in enumerate(zip(op.dilations, op.strides, taps, strict=True)):
        spread = ops.flatten(
            _resize_axis(ops.unsqueeze(filters, axis + 1), axis + 1, dilation), axis, axis + 2
        )
        filters = _resize_axis(spread, axis, count * stride)
    pairs = tuple(itertools.chain(*zip(taps, op.strides, strict=True)))
    filters = ops.relabel(filters, (*pairs, channels, op.groups, outputs // op.groups))
    tap_axes, phase_axes = range(0, 2 * rank, 2), range(1, 2 * rank, 2)
    for axis in tap_axes:
        filters = ops.flip(filters, axis)
    filters = ops.flatten(
        ops.transpose(filters, [*tap_axes, 2 * rank, 2 * rank + 1, *phase_axes, 2 * rank + 2]), rank + 1
    )

    ones, halo = (1,) * rank, tuple(count - 1 for count in taps)
    phases = conv(ops.Conv(taps, ones, ones, halo, halo, op.groups), image, filters)
    batch, *space, _ = phases.shape
    phases = ops.relabel(phases, (batch, *space, op.groups, *op.strides, outputs // op.groups))
    order = [0, *(axis for i in range(1, rank + 1) for axis in (i, rank + 1 + i)), rank + 1, 2 * rank + 2]
    whole = tuple(length * stride for length, stride in zip(space, op.strides, strict=True))
    result = ops.relabel(ops.transpose(phases, order), (batch, *whole, outputs))

    wanted = op.result_space(image.shape[1:-1])
    before = tuple(dims.maximum(-cut, 0) for cut in op.before)
    after = tuple(
        dims.maximum(cut + size - have, 0) for cut, size, have in zip(op.before, wanted, whole, strict=True)
    )
    if any(amount != 0 for amount in before + after):
        result = current().apply(
            ops.Pad((0, *before, 0), (0, *after, 0)), result, ops.constant(0, result.dtype)
        )
    starts = tuple(dims.maximum(cut, 0) for cut in op.before)
    return window(result, (0, *starts, 0), (batch, *wanted, outputs), (1,) * (rank + 2))


def _resize_axis(x: Value, axis: int, length: int) -> Value:
    """Cut, or filled up with zeros, at the end."""
    return ops.pad(x, [0] * x.rank, [length - dim if i == axis else 0 for i, dim in enumerate(x.shape)])
