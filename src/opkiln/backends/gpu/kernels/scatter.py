"""Combines rows of updates into the rows of a tensor that indices name."""

from opkiln import ops
from opkiln.backends.common.arithmetic import convert, functions
from opkiln.backends.common.scheduling.buffers import Strided
from opkiln.backends.gpu.chip import Chip
from opkiln.backends.gpu.launch import Launch
from opkiln.backends.gpu.source import Source
from opkiln.backends.gpu.tiles import Axis, Tile, all_of, block_length, stretch_of
from opkiln.graph import dims
from opkiln.graph.dtypes import float32, float64, int32, int64
from opkiln.ops.indexing import OUT_OF_RANGE

_BLOCK = 512
_ATOMIC = {"add": (float32, float64, int32, int64), "max": (int32, int64), "min": (int32, int64)}


def launch_scatter(
    chip: Chip, op: ops.Scatter, result: Strided, indices: Strided, updates: Strided, source: str | None
) -> Launch:
    """With atomics all rows go at once. Without, a program takes them in order for its own columns."""
    (count,), row = indices.shape, result.shape[1:]
    is_atomic = result.dtype in _ATOMIC.get(op.combine, ())
    width = block_length(dims.product(row), _BLOCK)
    block = block_length(count, _BLOCK // width) if is_atomic else 1, width
    # Even rows with no columns have their indices checked.
    grid = (
        dims.ceildiv(count, block[0]) if is_atomic else 1,
        dims.maximum(dims.ceildiv(dims.product(row), width), 1),
    )

    def emit(s: Source) -> None:
        down, across = s.program(grid)
        columns = stretch_of(row, across * width, block, 1)
        for start in [down * block[0]] if is_atomic else s.range(s.dim(0), s.dim(count)):
            rows = Tile(stretch_of((count,), start, block, 0))
            index, is_inside = rows.checked_index(rows.load(indices), result.shape[0], 0)
            new = Tile(*rows.axes, columns).load(updates)
            offset = Tile(Axis(result.shape[:1], index), columns).locate(result.strides)[0].stretched(block)
            mask = all_of([rows.mask, columns.mask, is_inside])
            if is_atomic:
                s.store(result, offset, mask, new, atomic=op.combine)
                continue
            old = convert.widen(s.load(result, offset, mask), chip)
            combined = functions.apply(op.combine, old, convert.widen(new, chip))
            s.store(result, offset, mask, convert.convert(combined, result.dtype, chip))
            s.line("tl.debug_barrier()")  # the next update may be to the same row

    return Launch("scatter", chip, dims.product(grid), emit, [(OUT_OF_RANGE, source)])
