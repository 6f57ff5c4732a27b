"""The template for matmul, and for convolution in three directions as an implicit matrix product."""

from functools import partial

from opkiln import ops
from opkiln.backends.common.contraction import Contraction, Nest, Role, distance, extents, summed_loops
from opkiln.backends.common.scheduling.stores import FormulaStore
from opkiln.backends.gpu.chip import Chip
from opkiln.backends.gpu.kernels.dots import LEAST_SIDE, dot, factor_types, least_depth
from opkiln.backends.gpu.kernels.folds import Parts, Totals, launch_nest, read_operand
from opkiln.backends.gpu.launch import Launch
from opkiln.backends.gpu.source import Block, Source
from opkiln.backends.gpu.tiles import Axis, Tile, block_length, narrow, stretch_of
from opkiln.graph import Dim, DType, dims
from opkiln.ops.linear import sum_type

_DEPTH_BYTES = 128
"""Of a tile's row: one line of the GPU's cache."""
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
    types = factor_types(
        chip,
        *(dtype if rounded is None else rounded for dtype, rounded in zip(stored, op.round_to, strict=True)),
    )
    if op.direct or types is None:
        return launch_nest(chip, store, op, nest)
    batch, depth = nest.of(Role.BOTH), summed_loops(nest)
    rows = sorted(nest.of(Role.LEFT), key=lambda loop: -distance(loop.left))
    columns = sorted(nest.of(Role.RIGHT), key=lambda loop: -distance(loop.right))
    matrices, height, width, length = (dims.product(extents(x)) for x in (batch, rows, columns, depth))

    size = max(dtype.itemsize for dtype in (*types, *stored))
    tall, wide = _tile_sides(chip, matrices, height, width, size)
    deep = block_length(length, _DEPTH_BYTES // size, least_depth(types[0]))
    grid = matrices, dims.ceildiv(height, tall), dims.ceildiv(width, wide)
    parts, dtype = Parts.of(extents(depth), deep, dims.product(grid)), sum_type(stored[0])
    totals = Totals(store.viewed(partial(nest.along, batch + rows + columns)), parts, "add", dtype)

    def emit(s: Source) -> None:
        part, number, down, across = s.program([parts.count, *grid])
        matrix = Axis(extents(batch), number)
        my_rows = stretch_of(extents(rows), down * tall, (tall, wide), 0)
        my_columns = stretch_of(extents(columns), across * wide, (tall, wide), 1)
        total = s.variable(s.constant(0, dtype, (tall, wide)))
        for start in parts.starts(part):
            ahead = stretch_of(parts.extents, start, (tall, deep), 1)
            below = stretch_of(parts.extents, start, (deep, wide), 0)
            left = read_operand(Tile(matrix, my_rows, ahead), nest, batch + rows + depth, "left")
            right = read_operand(Tile(matrix, below, my_columns), nest, batch + depth + columns, "right")
            left, right = map(
                _rounded, (left.stretched((tall, deep)), right.stretched((deep, wide))), op.round_to
            )
            total.value = dot(left, right, total.value)
        totals.put(part, [matrix, my_rows, my_columns], total.value)

    programs, warps = parts.count * dims.product(grid), 8 if tall * wide > 64 * 128 else 4
    return [Launch(_NAMES[type(op.product)], chip, programs, emit, store.faults, warps), *totals.finish(chip)]


def _tile_sides(chip: Chip, matrices: Dim, height: Dim, width: Dim, itemsize: int) -> tuple[int, int]:
    large = dims.example(matrices * dims.ceildiv(height, 128) * dims.ceildiv(width, 128)) >= _FULL_GRID
    fits = chip.stages * 2 * 128 * _DEPTH_BYTES <= chip.shared_bytes
    most = 128 if large and fits and itemsize < 4 else 64
    return block_length(height, most, LEAST_SIDE), block_length(width, most, LEAST_SIDE)


def _rounded(x: Block, dtype: DType | None) -> Block:
    return x if dtype is None else narrow(x, dtype)
