"""Operators that read and write elements by index."""

from collections.abc import Callable

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.onnx.operators.ranks import require_rank
from opkiln.frontends.onnx.registry import operator
from opkiln.graph import Value, current, dims, dtypes
from opkiln.ops.checks import misfit, normalize_axis, require_same_type, require_shape
from opkiln.ops.indexing import as_indices

Scatter = Callable[[Value, Value, str], Value]
"""A scatter with its indices filled in: (data, updates, how to combine them) -> the result."""


@operator("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.take(x, indices, axis)


@operator("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.take_along_axis(x, indices, axis)


@operator("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return ops.gather_nd(x, indices, batch_dims)


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    return _scatter(
        lambda x, new, how: ops.scatter_along_axis(x, indices, new, axis, how), x, updates, reduction
    )


@operator("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return _scatter(lambda x, new, how: ops.scatter_nd(x, indices, new, how), x, updates, reduction)


def _scatter(place: Scatter, x: Value, updates: Value, reduction: str) -> Value:
    require_same_type(x, updates)
    if reduction == "none":
        return place(x, updates, "replace")
    if reduction == "mean":
        return _scatter_mean(place, x, updates)
    return ops.cast(place(ops.widen(x), ops.widen(updates), reduction), x.dtype)


def _scatter_mean(place: Scatter, x: Value, updates: Value) -> Value:
    """The mean of each element and its updates. Integers round down."""
    if not dtypes.is_number(x.dtype):
        raise ModelError(f"cannot average {dtypes.name(x.dtype)} values")
    if dtypes.is_float(x.dtype):
        wide = dtypes.float64
    else:
        wide = dtypes.uint64 if x.dtype == dtypes.uint64 else dtypes.int64
    total = place(ops.cast(x, wide), ops.cast(updates, wide), "add")
    count = place(ops.full(x.shape, 1, wide), ops.full(updates.shape, 1, wide), "add")
    if dtypes.is_integer(wide):
        return ops.cast(total / count - ops.cast(ops.rem(total, count) < 0, wide), x.dtype)
    return ops.cast(total / count, x.dtype)


@operator("TensorScatter")
def tensor_scatter(
    cache: Value, update: Value, write_indices: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    axis = normalize_axis(axis, cache.rank)
    if axis == 0:
        raise ModelError("the sequence axis cannot be the batch axis")
    if mode not in ("linear", "circular"):
        raise ModelError(f"mode must be 'linear' or 'circular', not {mode!r}")
    require_rank(update, cache.rank, "the update")
    leading, capacity, length = cache.shape[:axis], cache.shape[axis], update.shape[axis]
    if not current().guards.at_most(length, capacity):
        message = f"an update of length {dims.example(length)} is longer than the cache"
        raise misfit(message, length, capacity)
    places = ops.iota(length)
    if write_indices is not None:
        require_shape(write_indices, leading[:1], "write_indices")
        places += ops.along(as_indices(write_indices), 0, axis + 1)
    if mode == "circular":
        places = ops.floor_mod(places, capacity)
    else:
        places = ops.require(places, (places >= 0) & (places < capacity), "position {} is outside the cache")
    rows = ops.relabel(ops.iota(dims.product(leading)), (*leading, 1)) * capacity + places
    return ops.relabel(ops.scatter(ops.flatten(cache, 0, axis + 1), rows, update), cache.shape)


@operator("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    if {batch_axis, time_axis} != {0, 1} or x.rank < 2:
        raise ModelError("the batch and time axes must be the input's first two")
    batch, steps = x.shape[batch_axis], x.shape[time_axis]
    require_shape(lengths, (batch,), "sequence_lens")
    lengths = ops.along(as_indices(lengths), batch_axis, 2)
    lengths = ops.require(lengths, (lengths >= 0) & (lengths <= steps), "sequence length {} is out of range")
    time = ops.along(ops.iota(steps), time_axis, 2)
    source = {
        time_axis: ops.where(time < lengths, lengths - 1 - time, time),
        batch_axis: ops.along(ops.iota(batch), batch_axis, 2),
    }
    return ops.take(ops.flatten(x, 0, 2), source[0] * x.shape[1] + source[1])
