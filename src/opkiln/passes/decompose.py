"""Operations rewritten as others, for back ends that have no kernel for them."""

from collections.abc import Callable

from opkiln import ops
from opkiln.graph import Dim, Dims, Node, Shape, Value, current, dims, dtypes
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
    rank, taps = len(op.size), op.phase_taps
    ones, halo = (1,) * rank, tuple(count - 1 for count in taps)
    phases = conv(ops.Conv(taps, ones, ones, halo, halo, op.groups), image, _phase_filters(op, filters))
    return _cropped(op, _interleaved(op, phases, filters.shape[-1]), op.result_space(image.shape[1:-1]))


def _phase_filters(op: ops.ConvTranspose, filters: Value) -> Value:
    """`[*size, channels, outputs]` to `[*taps, channels, groups * phases * outputs of a group]`."""
    rank = len(op.size)
    channels, outputs = filters.shape[-2:]
    taps_and_phases: list[int] = []
    for axis, (dilation, stride, taps) in enumerate(
        zip(op.dilations, op.strides, op.phase_taps, strict=True)
    ):
        # Write the dilation out as zeros between the taps, and fill up to a whole number of strides.
        with_zeros = _resize_axis(ops.unsqueeze(filters, axis + 1), axis + 1, dilation)
        filters = _resize_axis(ops.flatten(with_zeros, axis, axis + 2), axis, taps * stride)
        taps_and_phases += [taps, stride]
    filters = ops.relabel(filters, (*taps_and_phases, channels, op.groups, outputs // op.groups))
    tap_axes, phase_axes = range(0, 2 * rank, 2), range(1, 2 * rank, 2)
    channel_axis, group_axis, output_axis = range(2 * rank, 2 * rank + 3)
    for axis in tap_axes:
        filters = ops.flip(filters, axis)
    filters = ops.transpose(filters, [*tap_axes, channel_axis, group_axis, *phase_axes, output_axis])
    return ops.flatten(filters, rank + 1)


def _interleaved(op: ops.ConvTranspose, phases: Value, outputs: Dim) -> Value:
    """Moves each phase out of the channels, to just after the spatial axis that it belongs to."""
    batch, *space, _ = phases.shape
    phases = ops.relabel(phases, (batch, *space, op.groups, *op.strides, outputs // op.groups))
    group_axis, output_axis = len(space) + 1, phases.rank - 1
    order = [0]
    for axis in range(1, group_axis):
        order += [axis, group_axis + axis]
    order += [group_axis, output_axis]
    whole = tuple(length * stride for length, stride in zip(space, op.strides, strict=True))
    return ops.relabel(ops.transpose(phases, order), (batch, *whole, outputs))


def _cropped(op: ops.ConvTranspose, result: Value, wanted: Shape) -> Value:
    """Cuts `op.before` from the start of each spatial axis, and adds zeros wherever `wanted` goes beyond."""
    batch, *whole, outputs = result.shape
    before = tuple(dims.maximum(-cut, 0) for cut in op.before)
    after = tuple(
        dims.maximum(cut + size - have, 0) for cut, size, have in zip(op.before, wanted, whole, strict=True)
    )
    if any(amount != 0 for amount in before + after):
        result = current().apply(
            ops.Pad((0, *before, 0), (0, *after, 0)), result, ops.constant(0, result.dtype)
        )
    starts = tuple(dims.maximum(cut, 0) for cut in op.before)
    return window(result, (0, *starts, 0), (batch, *wanted, outputs), (1,) * result.rank)


def _resize_axis(x: Value, axis: int, length: int) -> Value:
    """Cut, or filled up with zeros, at the end."""
    return ops.pad(x, [0] * x.rank, [length - dim if i == axis else 0 for i, dim in enumerate(x.shape)])
