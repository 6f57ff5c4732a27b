"""The template for matmul, and for convolution in three directions as an implicit GEMM.

The loops of a nest are sorted by their role into the axes of a batch of matrix products:

    result[batch, rows, columns] = sum over depth of left[batch, rows, depth] * right[batch, depth, columns]

A program computes one tile of `tile_m` rows and `tile_n` columns, and takes `tile_k` of the depth at a time.
"""

from functools import partial

from opkiln import ops
from opkiln.backends.common.contraction import Contraction
from opkiln.backends.common.nests import Nest, Role, distance, extents, summed_loops
from opkiln.backends.common.scheduling.stores import FormulaStore
from opkiln.backends.gpu.chip import Chip
from opkiln.backends.gpu.kernels.direct import launch_direct, load_left, load_right
from opkiln.backends.gpu.kernels.dots import MIN_DOT_SIDE, dot, factor_types, min_dot_depth
from opkiln.backends.gpu.kernels.reductions import Split, SplitOutput
from opkiln.backends.gpu.launch import Launch
from opkiln.backends.gpu.source import Block, KernelWriter
from opkiln.backends.gpu.tiles import Axis, Tile, block_axis, block_length, saturating_cast
from opkiln.graph import Dim, DType, dims
from opkiln.ops.linear import sum_type

_DEPTH_BYTES = 128
"""A step along the depth reads one line of the GPU's cache for each row."""
_FULL_GRID = 128
"""With fewer large tiles than this, smaller ones keep more of the GPU busy."""
_NAMES = {
    ops.MatMul: "matmul",
    ops.Conv: "conv",
    ops.ConvTranspose: "conv_transpose",
    ops.ConvFilterGradient: "conv_filter_gradient",
}


def launch_product(chip: Chip, store: FormulaStore, op: Contraction, nest: Nest) -> list[Launch]:
    stored = nest.left.dtype, nest.right.dtype
    left_rounding, right_rounding = op.round_to
    left_type = stored[0] if left_rounding is None else left_rounding
    right_type = stored[1] if right_rounding is None else right_rounding
    types = factor_types(chip, left_type, right_type)
    if op.direct or types is None:
        return launch_direct(chip, store, op, nest)
    batch, depth = nest.of(Role.BOTH), summed_loops(nest)
    rows = sorted(nest.of(Role.LEFT), key=lambda loop: -distance(loop.left))
    columns = sorted(nest.of(Role.RIGHT), key=lambda loop: -distance(loop.right))
    matrices, m, n, k = (dims.product(extents(loops)) for loops in (batch, rows, columns, depth))

    itemsize = max(dtype.itemsize for dtype in (*types, *stored))
    tile_m, tile_n = _tile_sides(chip, matrices, m, n, itemsize)
    tile_k = block_length(k, _DEPTH_BYTES // itemsize, min_dot_depth(types[0]))
    left_shape, right_shape, result_shape = (tile_m, tile_k), (tile_k, tile_n), (tile_m, tile_n)
    grid = matrices, dims.ceildiv(m, tile_m), dims.ceildiv(n, tile_n)
    split = Split.choose(extents(depth), tile_k, dims.product(grid))
    dtype = sum_type(stored[0])
    output = SplitOutput(store.viewed(partial(nest.along, batch + rows + columns)), split, "add", dtype)

    def emit(writer: KernelWriter) -> None:
        part, matrix_id, row_id, column_id = writer.program_ids([split.count, *grid])
        matrix = Axis(extents(batch), matrix_id)
        row_axis = block_axis(extents(rows), row_id * tile_m, result_shape, 0)
        column_axis = block_axis(extents(columns), column_id * tile_n, result_shape, 1)
        total = writer.variable(writer.constant(0, dtype, result_shape))
        for start in split.starts(part):
            left_tile = Tile(matrix, row_axis, block_axis(split.extents, start, left_shape, 1))
            right_tile = Tile(matrix, block_axis(split.extents, start, right_shape, 0), column_axis)
            left = load_left(left_tile, nest, batch + rows + depth)
            right = load_right(right_tile, nest, batch + depth + columns)
            left, right = left.broadcast_to(left_shape), right.broadcast_to(right_shape)
            total.value = dot(_rounded(left, left_rounding), _rounded(right, right_rounding), total.value)
        output.put(part, [matrix, row_axis, column_axis], total.value)

    programs = split.count * dims.product(grid)
    warps = 8 if tile_m * tile_n > 64 * 128 else 4
    return [Launch(_NAMES[type(op.product)], chip, programs, emit, store.faults, warps), *output.finish(chip)]


def _tile_sides(chip: Chip, matrices: Dim, height: Dim, width: Dim, itemsize: int) -> tuple[int, int]:
    fills_gpu = dims.example(matrices * dims.ceildiv(height, 128) * dims.ceildiv(width, 128)) >= _FULL_GRID
    fits_shared_memory = chip.stages * 2 * 128 * _DEPTH_BYTES <= chip.shared_bytes
    most = 128 if fills_gpu and fits_shared_memory and itemsize < 4 else 64
    return block_length(height, most, MIN_DOT_SIDE), block_length(width, most, MIN_DOT_SIDE)


def _rounded(x: Block, dtype: DType | None) -> Block:
    return x if dtype is None else saturating_cast(x, dtype)
