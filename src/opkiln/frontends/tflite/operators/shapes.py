"""Operators that ask about shapes, make tensors of a shape, or rearrange elements."""

from collections.abc import Sequence

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.mobile import spatial
from opkiln.frontends.mobile.tensors import Tensor
from opkiln.frontends.tflite.registry import operator
from opkiln.frontends.tflite.scope import OperationContext
from opkiln.graph import Dim, Shape, Value, current, dims, dtypes
from opkiln.ops.checks import misfit, normalize_axes, normalize_axis, require_extents, require_shape
from opkiln.ops.views import MAX_RANK


def shape_in(x: Value) -> Shape:
    """What a tensor of sizes holds."""
    if not current().guards.at_most(x.size, MAX_RANK):
        raise ModelError(f"a shape of {dims.example(x.size)} dims is over the limit of {MAX_RANK}")
    return tuple(ops.dims_of(x))


def _with_rest_marked(sizes: Sequence[Dim]) -> list[Dim]:
    """The sizes, with the one that stands for whatever is left as the number -1."""
    return [-1 if current().guards.equal(size, -1) else size for size in sizes]


@operator("SHAPE")
def shape_of(x: Value, *, context: OperationContext) -> Value:
    return ops.cast(ops.from_dims(x.shape), context.result.dtype)


@operator("RANK")
def rank_of(x: Value) -> Value:
    return ops.constant(x.rank, dtypes.int32)


@operator("BROADCAST_ARGS")
def broadcast_args(a: Value, b: Value) -> Value:
    return ops.from_dims(ops.broadcast_shapes(shape_in(a), shape_in(b)), a.dtype)


@operator("RESHAPE")
def reshape(x: Value, shape: Value | None, *, new_shape: tuple[int, ...] = ()) -> Value:
    if shape is not None and shape.rank == 1:
        return ops.reshape(x, _with_rest_marked(shape_in(shape)))
    # Old converters wrote a scalar's shape as [0].
    return ops.reshape(x, () if new_shape == (0,) else new_shape)


@operator("SQUEEZE")
def squeeze(x: Value, *, squeeze_dims: tuple[int, ...] = ()) -> Value:
    axes = squeeze_dims or [axis for axis, dim in enumerate(x.shape) if current().guards.equal(dim, 1)]
    return ops.squeeze(x, *axes)


@operator("EXPAND_DIMS")
def expand_dims(x: Value, axis: Value) -> Value:
    return ops.unsqueeze(x, ops.int_of(axis))


@operator("TRANSPOSE")
def transpose(x: Value, perm: Value) -> Value:
    return ops.transpose(x, [normalize_axis(axis, x.rank) for axis in ops.ints_of(perm)])


@operator("BROADCAST_TO")
def broadcast_to(x: Value, shape: Value) -> Value:
    return ops.broadcast_to(x, shape_in(shape))


@operator("TILE")
def tile(x: Value, repeats: Value) -> Value:
    return ops.tile(x, shape_in(repeats))


@operator("FILL")
def fill(shape: Value, value: Value) -> Value:
    return ops.broadcast_to(ops.reshape(value, ()), shape_in(shape))


@operator("ZEROS_LIKE")
def zeros_like(x: Value) -> Value:
    return ops.full(x.shape, 0, x.dtype)


@operator("RANGE")
def range_of(start: Value, limit: Value, delta: Value) -> Value:
    start, limit, delta = (ops.reshape(x, ()) for x in (start, limit, delta))
    if dtypes.is_float(start.dtype):
        length = ops.dim_of(ops.cast(ops.ceil((limit - start) / delta), dtypes.int64))
    else:
        step, span = ops.int_of(delta), ops.dim_of(limit) - ops.dim_of(start)
        if step == 0:
            raise ModelError("a range's step cannot be 0")
        length = dims.ceildiv(span if step > 0 else -span, abs(step))
    return start + ops.cast(ops.iota(length), start.dtype) * delta


@operator("CONCATENATION")
def concatenation(*parts: Tensor, context: OperationContext, axis: int = 0) -> Value:
    return ops.concat([part.recoded(context.result, context.bounds).stored for part in parts], axis)


@operator("PACK")
def pack(*parts: Value, axis: int = 0) -> Value:
    return ops.stack(parts, axis)


@operator("UNPACK")
def unpack(x: Value, *, context: OperationContext, axis: int = 0) -> list[Value]:
    return [ops.squeeze(part, axis) for part in ops.split(x, axis, [1] * len(context.results))]


@operator("SPLIT")
def split(axis: Value, x: Value, *, context: OperationContext) -> list[Value]:
    return ops.split(x, ops.int_of(axis), len(context.results))


@operator("SPLIT_V")
def split_v(x: Value, sizes: Value, axis: Value) -> list[Value]:
    along, given = normalize_axis(ops.int_of(axis), x.rank), _with_rest_marked(ops.dims_of(sizes))
    rest = x.shape[along] - dims.total(size for size in given if size != -1)
    return ops.split(x, along, [rest if size == -1 else size for size in given])


@operator("SLICE")
def slice_of(x: Value, begin: Value, size: Value) -> Value:
    require_shape(begin, (x.rank,), "the begin")
    require_shape(size, (x.rank,), "the size")
    if _starts_vary(begin, size):
        # Indices, unlike dims, may change from one iteration of a native loop to the next.
        starts = ops.cast(ops.require(begin, begin >= 0, "a slice cannot begin at {}"), dtypes.int64)
        for axis, count in enumerate(ops.ints_of(size)):
            x = ops.take(x, ops.iota(count) + ops.take(starts, axis), axis)
        return x
    begins, lengths = ops.dims_of(begin), _with_rest_marked(shape_in(size))
    for axis, (start, length) in enumerate(zip(begins, lengths, strict=True)):
        x = ops.narrow(x, axis, start, x.shape[axis] - start if length == -1 else length)
    return x


def _starts_vary(begin: Value, size: Value) -> bool:
    in_loop = current().parent is not None
    return in_loop and ops.known_dims(begin) is None and size.is_constant and -1 not in ops.ints_of(size)


@operator("REVERSE_V2")
def reverse(x: Value, axes: Value) -> Value:
    for axis in normalize_axes(ops.ints_of(axes), x.rank):
        x = ops.flip(x, axis)
    return x


def _margins(x: Value, paddings: Value) -> tuple[list[Dim], list[Dim]]:
    require_shape(paddings, (x.rank, 2), "the paddings")
    amounts = ops.dims_of(paddings)
    return amounts[::2], amounts[1::2]


@operator("PAD", "PADV2")
def pad(x: Tensor, paddings: Value, fill: Value | None) -> Tensor:
    return spatial.pad(x, *_margins(x.stored, paddings), fill)


@operator("MIRROR_PAD")
def mirror_pad(x: Value, paddings: Value, *, mode: int = 0) -> Value:
    before, after = _margins(x, paddings)
    require_extents((*before, *after), "padding")
    for length, front, back in zip(x.shape, before, after, strict=True):
        if not current().guards.at_most(dims.maximum(front, back), length):
            raise misfit(f"an axis of length {dims.example(length)} is too short to mirror that far", length)
    return ops.pad(x, before, after, mode="symmetric" if mode else "reflect")
