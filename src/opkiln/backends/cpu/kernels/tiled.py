"""A contraction as an implicit matrix product, on operands that stay as they are stored.

For each tile of the result, and each stretch of the depth, both operands' tiles are packed and widened
into the thread's scratch memory and handed to the microkernel. Its columns are whichever side of the
product the result is dense along: channels for a channels-last image, places for a channels-first one.
"""

from dataclasses import dataclass, replace
from typing import Any

from opkiln.backends.common.contraction import (
    Contraction,
    Nest,
    NestLoop,
    Role,
    distance,
    extents,
    summed_loops,
)
from opkiln.backends.common.scheduling.buffers import coalesce
from opkiln.backends.cpu.codegen.emitter import Emitter, Routine, ceildiv
from opkiln.backends.cpu.codegen.kernel import Arguments, Kernel
from opkiln.backends.cpu.codegen.values import Pointer, Reg, Span
from opkiln.backends.cpu.kernels.epilogue import Epilogue, EpilogueEmitter, Store
from opkiln.backends.cpu.kernels.launch import Launch
from opkiln.backends.cpu.kernels.packing import MAX_LENGTH, Operand, Packer, Stretch, describe
from opkiln.backends.cpu.microkernels.base import Microkernel, choose_microkernel
from opkiln.backends.cpu.target import Target
from opkiln.graph import Dim, dims, dtypes
from opkiln.system.memory import CACHE_LINE

_ROWS, _COLUMNS, _WORDS = 264, 256, 256
"""The most in a tile. Larger ones would leave the L2 cache, and smaller ones spend more on packing."""


@dataclass(frozen=True)
class Tiled(Kernel):
    epilogue: Epilogue
    microkernel: Microkernel
    rows: Operand
    columns: Operand

    @property
    def name(self) -> str:
        return "tiled product"

    def callees(self) -> tuple[Routine, ...]:
        return (self.microkernel,)

    def emit(self, k: Emitter, args: Arguments) -> None:
        epilogue, micro = EpilogueEmitter(self.epilogue, k, args), self.microkernel
        size = micro.sum_type.itemsize
        left = Pointer(args.scratch(), micro.sum_type)
        right, sums = left + args.right_place, left + args.sums_place
        table = k.local(dtypes.int64, MAX_LENGTH)
        for row in k.range(args.tile_rows):
            table[row] = (left + row * args.left_pitch).address
        packers = [Packer(operand, micro, k, args) for operand in (self.rows, self.columns)]
        chosen = [k.variable(-1), k.variable(-1)]
        row_tiles, column_tiles = args.tiles
        for unit in k.range(*args.share(args.matrices * row_tiles * column_tiles)):
            matrix = unit // (row_tiles * column_tiles)
            blocks = [unit // step % count for step, count in zip(args.tile_steps, args.tiles, strict=True)]
            sides = [
                _stretch(blocks[0] * args.tile_rows, args.tile_rows, args.all_rows, 1),
                _stretch(blocks[1] * args.tile_columns, args.tile_columns, args.all_columns, micro.width),
            ]
            stale = []
            for packer, side, block, count, last in zip(
                packers, sides, blocks, args.tiles, chosen, strict=True
            ):
                changed = ~last.value.equals(matrix * count + block)
                with k.when(changed):
                    packer.choose_side(matrix, side)
                    last.value = matrix * count + block
                stale.append(changed | (args.depth > args.tile_depth))

            for index in k.range(0, sides[0].count * args.right_pitch, micro.lanes):
                sums.store(index, k.constant(0, micro.sum_type, micro.lanes))
            for first in k.range(0, args.depth, args.tile_depth):
                depth = _stretch(first, args.tile_depth, args.depth, micro.word)
                with k.when(stale[0]):
                    packers[0].pack(sides[0], depth, left, args.left_pitch, depth_last=True)
                with k.when(stale[1]):
                    packers[1].pack(sides[1], depth, right, args.right_pitch, depth_last=False)
                words, step = depth.padded // micro.word, args.right_pitch * size
                for column in k.range(0, sides[1].count, micro.width):
                    micro.call(
                        k,
                        table,
                        sides[0].count,
                        words,
                        right + column,
                        sums + column,
                        panel_step=step,
                        sums_step=step,
                    )
            self._store(k, args, epilogue, matrix, sides[0], sides[1], sums)

    def _store(
        self,
        k: Emitter,
        args: Arguments,
        epilogue: EpilogueEmitter,
        matrix: Reg,
        rows: Stretch,
        columns: Stretch,
        sums: Pointer,
    ) -> None:
        """The epilogue's rows are (matrix, run, row), as a tile may cross several runs of the result."""
        length, stop = epilogue.columns, columns.first + columns.count
        for run in k.range(columns.first // length, ceildiv(stop, length)):
            start = run * length
            top = (matrix * (args.all_columns // length) + run) * args.all_rows + rows.first
            for index, row in epilogue.rows(top, top + rows.count):
                line = sums + ((index - top) * args.right_pitch + start - columns.first)
                for span in epilogue.spans((columns.first - start).max(0), (stop - start).min(length)):
                    row.store(span, line[Span(span.index, span.lanes)])


def _stretch(first: Reg, most: Reg, total: Reg, multiple: int) -> Stretch:
    count = (total - first).min(most)
    return Stretch(first, count, ceildiv(count, multiple) * multiple)


def launch_tiled(store: Store, op: Contraction, nest: Nest) -> Launch:
    def in_result(loop: NestLoop) -> float:
        return distance(nest.along([loop], store.result).strides[0])

    sides = {"left": nest.of(Role.LEFT), "right": nest.of(Role.RIGHT)}
    down, across = sorted(sides, key=lambda side: -min(map(in_result, sides[side]), default=float("inf")))
    batch, depth = nest.of(Role.BOTH), summed_loops(nest)
    rows = sorted(sides[down], key=lambda loop: -distance(getattr(loop, down)))
    columns = sorted(sides[across], key=lambda loop: -in_result(loop))
    matrices, all_rows, all_columns, all_depth = (
        dims.product(extents(x)) for x in (batch, rows, columns, depth)
    )

    micro = _microkernel(store.target, op, nest, all_columns)
    bound = _by_runs(store, nest, batch, rows, columns).bind()
    operands, arguments = [], dict[str, Any]()
    for name, side, loops in (("rows", down, rows), ("columns", across, columns)):
        operand, own = describe(
            name,
            getattr(nest, side),
            op.round_to[side == "right"],
            side,
            nest.edges if side == "left" else (),
            (batch, loops, depth),
            prefers_depth=side == down,
        )
        operands.append(operand)
        arguments |= own

    tall = dims.example(all_rows) > dims.example(all_columns)
    tile_rows = _even_share(all_rows, _ROWS, micro.height, store.threads if tall else 1)
    tile_columns = _even_share(all_columns, _COLUMNS, micro.width, 1 if tall else store.threads)
    tile_words = _even_share(dims.ceildiv(all_depth, micro.word), _WORDS, micro.lanes)
    tiles = dims.ceildiv(all_rows, tile_rows), dims.ceildiv(all_columns, tile_columns)
    left_pitch, right_pitch = (_odd_lines(words) for words in (tile_words, tile_columns))
    right_place = (tile_rows + micro.lanes) * left_pitch
    sums_place = right_place + tile_words * right_pitch
    vectors = matrices * all_rows * dims.ceildiv(all_columns, micro.lanes)
    return bound.launch(
        Tiled(replace(bound.epilogue, whole=False), micro, *operands),
        matrices * dims.product(tiles),
        cycles=vectors * all_depth,
        scratch=(sums_place + (tile_rows + 1) * right_pitch) * micro.sum_type.itemsize,
        matrices=matrices,
        all_rows=all_rows,
        all_columns=all_columns,
        depth=all_depth,
        tiles=tiles,
        # Neighbouring tiles share their part of the larger operand, so it comes from memory once.
        tile_steps=(tiles[1], 1) if tall else (1, tiles[0]),
        tile_rows=tile_rows,
        tile_columns=tile_columns,
        tile_depth=tile_words * micro.word,
        left_pitch=left_pitch,
        right_pitch=right_pitch,
        right_place=right_place,
        sums_place=sums_place,
        **arguments,
    )


def _microkernel(target: Target, op: Contraction, nest: Nest, columns: Dim) -> Microkernel:
    types = [
        x.dtype if rounded is None else rounded
        for x, rounded in zip((nest.left, nest.right), op.round_to, strict=True)
    ]
    if dtypes.is_integer(types[0]):
        factor = dtypes.int16
    elif target.bfloat16_dot and all(dtype in dtypes.FLOAT8 for dtype in types):
        factor = dtypes.bfloat16  # which holds every float8, and no product of two is subnormal
    else:
        factor = dtypes.arithmetic_type(types[0])
    return replace(choose_microkernel(target, factor, columns), accumulates=True)


def _by_runs(
    store: Store, nest: Nest, batch: list[NestLoop], rows: list[NestLoop], columns: list[NestLoop]
) -> Store:
    """The store with axes (*batch, *runs, *rows, run): a run is columns that all tensors walk as one."""
    tensors = [*store.operands, store.result]
    lengths, strides = coalesce(extents(columns), [nest.along(columns, x).strides for x in tensors])
    shaped = []
    for x, own in zip(tensors, strides, strict=True):
        outer, inner = nest.along(batch, x), nest.along(rows, x)
        shape = (*outer.shape, *lengths[:-1], *inner.shape, *(lengths[-1:] or (1,)))
        shaped.append(
            replace(
                outer, shape=shape, strides=(*outer.strides, *own[:-1], *inner.strides, *(own[-1:] or (0,)))
            )
        )
    return replace(store, operands=shaped[:-1], result=shaped[-1])


def _even_share(total: Dim, most: int, multiple: int, threads: int = 1) -> Dim:
    """The size of parts that are about equal, and as many as the threads can share evenly."""
    total = dims.maximum(total, 1)
    parts = dims.ceildiv(total, most // multiple * multiple * threads) * threads
    return dims.ceildiv(total, parts * multiple) * multiple


def _odd_lines(words: Dim) -> Dim:
    """A pitch that spreads the lines of a tile over all sets of the cache, with room for a last vector."""
    line = CACHE_LINE // 4
    return (dims.ceildiv(words, 2 * line) * 2 + 1) * line
