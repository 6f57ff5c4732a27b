"""Combines rows of updates into the rows of a tensor that indices name."""

from opkiln import ops
from opkiln.backends.common.arithmetic import convert, functions
from opkiln.backends.common.scheduling.buffers import Strided
from opkiln.backends.gpu.chip import Chip
from opkiln.backends.gpu.launch import Launch
from opkiln.backends.gpu.source import KernelWriter
from opkiln.backends.gpu.tiles import Axis, Tile, all_of, block_axis, block_length
from opkiln.graph import dims
from opkiln.graph.dtypes import float32, float64, int32, int64
from opkiln.ops.indexing import OUT_OF_RANGE

_BLOCK = 512
_ATOMIC = {"add": (float32, float64, int32, int64), "max": (int32, int64), "min": (int32, int64)}


def launch_scatter(
    chip: Chip, op: ops.Scatter, result: Strided, indices: Strided, updates: Strided, source: str | None
) -> Launch:
    """Atomic updates run in parallel. Otherwise a program applies them all, in order, to its own columns."""
    (count,), row = indices.shape, result.shape[1:]
    is_atomic = result.dtype in _ATOMIC.get(op.combine, ())
    width = block_length(dims.product(row), _BLOCK)
    height = block_length(count, _BLOCK // width) if is_atomic else 1
    block = height, width
    row_blocks = dims.ceildiv(count, height) if is_atomic else 1
    # At least one, so that the indices are checked even if the rows are empty.
    column_blocks = dims.maximum(dims.ceildiv(dims.product(row), width), 1)
    grid = row_blocks, column_blocks

    def emit(writer: KernelWriter) -> None:
        row_id, column_id = writer.program_ids(grid)
        columns = block_axis(row, column_id * width, block, 1)
        starts = [row_id * height] if is_atomic else writer.range(writer.dim(0), writer.dim(count))
        for start in starts:
            rows = Tile(block_axis((count,), start, block, 0))
            index, is_inside = rows.checked_index(rows.load(indices), result.shape[0], 0)
            new = Tile(*rows.axes, columns).load(updates)
            offset, _ = Tile(Axis(result.shape[:1], index), columns).locate(result.strides)
            offset = offset.broadcast_to(block)
            mask = all_of([rows.mask, columns.mask, is_inside])
            if is_atomic:
                writer.store(result, offset, mask, new, atomic=op.combine)
                continue
            old = convert.widen(writer.load(result, offset, mask), chip)
            combined = functions.apply(op.combine, old, convert.widen(new, chip))
            writer.store(result, offset, mask, convert.convert(combined, result.dtype, chip))
            writer.line("tl.debug_barrier()")  # the next update may be to the same row

    return Launch("scatter", chip, dims.product(grid), emit, [(OUT_OF_RANGE, source)])
