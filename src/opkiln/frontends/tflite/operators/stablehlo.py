"""The StableHLO operators that converters leave in a model where no builtin one fits."""

from collections.abc import Sequence
from typing import NamedTuple

from opkiln import ops
from opkiln.errors import ModelError, UnsupportedError
from opkiln.frontends.tflite.operators.indexing import dilate
from opkiln.frontends.tflite.registry import operator
from opkiln.frontends.tflite.scope import OperationContext
from opkiln.frontends.tflite.syntax import TfliteSubgraph
from opkiln.graph import Dim, Shape, Value, dtypes
from opkiln.ops.checks import normalize_axis, require_equal, require_extents
from opkiln.ops.indexing import as_indices

Ints = tuple[int, ...]
_COMBINERS = {"ADD": "add", "MULTIPLY": "mul", "MUL": "mul", "MAXIMUM": "max", "MINIMUM": "min"}


class _Place(NamedTuple):
    """Along one axis of the operand: where each window starts, and how far into it each element lies."""

    start: Value
    within: Value


def _places(
    x: Value, indices: Value, vector_axis: int, indexed: Ints, window_axes: Ints, dropped: Ints, window: Shape
) -> list[_Place]:
    """`window_axes` lie among the indices' axes, and stand for the axes of `x` that are not `dropped`."""
    if vector_axis == indices.rank:
        indices = ops.unsqueeze(indices, -1)
    indices = ops.move_axis(as_indices(indices), vector_axis, -1)
    require_equal(indices.shape[-1], len(indexed), "the length of an index")
    kept = [axis for axis in range(x.rank) if axis not in dropped]
    if not len(kept) == len(window_axes) == len(window) or not set(indexed) <= set(range(x.rank)):
        raise ModelError(f"the dimension numbers do not fit an operand of rank {x.rank}")
    rank, zero = indices.rank - 1 + len(window_axes), ops.constant(0, dtypes.int64)
    starts = {axis: ops.unsqueeze(ops.take(indices, i, -1), *window_axes) for i, axis in enumerate(indexed)}
    steps = zip(kept, window, window_axes, strict=True)
    within = {axis: ops.along(ops.iota(size), place, rank) for axis, size, place in steps}
    return [_Place(starts.get(axis, zero), within.get(axis, zero)) for axis in range(x.rank)]


def _flat_offsets(coordinates: Sequence[Value], shape: Sequence[Dim]) -> Value:
    offsets = ops.constant(0, dtypes.int64)
    for coordinate, length in zip(coordinates, shape, strict=True):
        offsets = offsets * length + coordinate
    return offsets


@operator("STABLEHLO_GATHER")
def gather(
    x: Value,
    indices: Value,
    *,
    offset_dims: Ints,
    collapsed_slice_dims: Ints,
    start_index_map: Ints,
    index_vector_dim: int,
    slice_sizes: Ints,
) -> Value:
    """A slice that would reach outside is moved until it fits."""
    require_equal(len(slice_sizes), x.rank, "the number of slice sizes")
    room = tuple(length - size for length, size in zip(x.shape, slice_sizes, strict=True))
    require_extents(room, "the room around a slice")
    window = tuple(size for axis, size in enumerate(slice_sizes) if axis not in collapsed_slice_dims)
    places = _places(x, indices, index_vector_dim, start_index_map, offset_dims, collapsed_slice_dims, window)
    cells = [ops.clip(start, 0, spare) + within for (start, within), spare in zip(places, room, strict=True)]
    return ops.take(ops.flatten(x), _flat_offsets(cells, x.shape))


@operator("STABLEHLO_SCATTER")
def scatter(
    x: Value,
    indices: Value,
    updates: Value,
    *,
    context: OperationContext,
    update_window_dims: Ints,
    inserted_window_dims: Ints,
    scatter_dims_to_operand_dims: Ints,
    index_vector_dim: int,
    update_computation_subgraph_index: int,
) -> Value:
    """Updates that fall outside are dropped: they go to a spare element at the end."""
    window = tuple(updates.shape[normalize_axis(axis, updates.rank)] for axis in update_window_dims)
    numbers = index_vector_dim, scatter_dims_to_operand_dims, update_window_dims, inserted_window_dims
    cells = [start + within for start, within in _places(x, indices, *numbers, window)]
    offsets = _flat_offsets(cells, x.shape)
    for cell, length in zip(cells, x.shape, strict=True):
        offsets = ops.where((cell >= 0) & (cell < length), offsets, x.size)
    combine = _combiner(context.scope.file.subgraphs[update_computation_subgraph_index])
    written = ops.scatter(ops.pad(ops.flatten(x), [0], [1]), offsets, updates, combine)
    return ops.reshape(ops.narrow(written, 0, 0, x.size), x.shape)


def _combiner(computation: TfliteSubgraph) -> str:
    names = [operation.name.removeprefix("STABLEHLO_") for operation in computation.operations]
    if not names:
        return "replace"
    if len(names) > 1 or names[0] not in _COMBINERS:
        raise UnsupportedError(f"updates cannot be combined by {', '.join(names)}")
    return _COMBINERS[names[0]]


@operator("STABLEHLO_PAD")
def pad(
    x: Value, fill: Value, *, edge_padding_low: Ints, edge_padding_high: Ints, interior_padding: Ints
) -> Value:
    spread = dilate(x, ops.constant(interior_padding, dtypes.int64) + 1, fill)
    return ops.pad(spread, edge_padding_low, edge_padding_high, fill)
