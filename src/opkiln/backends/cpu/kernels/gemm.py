"""Matmul and convolution: the loops around the microkernel.

    strip   the rows that one call of the microkernel sums, and that the epilogue then stores while they are hot
    block   the strips that meet one panel before the next panel is read; its rows stay in the L2 cache

The units of work are (matrix, block, panel, strip), in that order. A thread's range of them is therefore
its own rows where there are many, and its own panels where the rows fit one block, so that each weight
is fetched from memory by one core only.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from opkiln.backends.common.scheduling.buffers import Strided
from opkiln.backends.cpu.codegen.emitter import Emitter, Index, Routine, Variable, ceildiv
from opkiln.backends.cpu.codegen.kernel import Arguments, Kernel
from opkiln.backends.cpu.codegen.values import Pointer, Reg
from opkiln.backends.cpu.kernels.epilogue import BoundEpilogue, Epilogue, EpilogueEmitter, Store
from opkiln.backends.cpu.kernels.launch import Launch
from opkiln.backends.cpu.kernels.windows import is_within, lines, window_arguments
from opkiln.backends.cpu.lowering.packed import PackedConv, PackedMatMul
from opkiln.backends.cpu.microkernels.base import Microkernel
from opkiln.graph import Dim, dims, dtypes
from opkiln.system.memory import CACHE_LINE

STRIP = 24
"""A multiple of every tile height."""
_ROW_PREFERENCE = 5
"""Moving a written value to another core costs about this many reads of a shared weight (on Zen 4)."""
_BLOCK_BYTES = 192 << 10
_BLOCK_STRIPS = 9, 16
"""The least keeps reading a panel cheap beside using it. The most keeps the results in cache."""


class _Strip(NamedTuple):
    table: Pointer
    rows: Reg
    panel: Pointer
    sums: Pointer
    ahead: Variable


def _sum(k: Emitter, args: Arguments, micro: Microkernel, strip: _Strip, shift: Index = 0) -> None:
    table, rows, panel, sums, ahead = strip
    ahead.value = micro.call(
        k,
        table,
        rows,
        args.depth,
        panel,
        sums,
        taps=args.taps,
        shift=shift,
        ahead=(ahead.value, args.ahead_step),
    )


@dataclass(frozen=True)
class Gemm(Kernel):
    epilogue: Epilogue
    microkernel: Microkernel

    @property
    def name(self) -> str:
        return "matmul"

    def callees(self) -> tuple[Routine, ...]:
        micro = self.microkernel
        return (micro, replace(micro, saves_panel=True), micro.widened) if micro.widened else (micro,)

    def fill_table(
        self, k: Emitter, args: Arguments, epilogue: EpilogueEmitter, table: Pointer, first: Reg, last: Reg
    ) -> None:
        for index in k.range(first, last):
            table[index - first] = epilogue.sources(index)[0].address

    def panels_of(self, args: Arguments, epilogue: EpilogueEmitter, row: Reg) -> Reg:
        return epilogue.sources(row)[1].address

    def emit(self, k: Emitter, args: Arguments) -> None:
        epilogue, micro = EpilogueEmitter(self.epilogue, k, args), self.microkernel
        sums = k.local(micro.sum_type, (STRIP + 1) * micro.width)
        table = Pointer(args.scratch(), dtypes.int64)
        panel_bytes = args.taps * args.depth * micro.panel_step
        strips, panels = ceildiv(args.block_rows, STRIP), args.groups * args.group_panels
        first, last = args.share(args.matrices * args.blocks * panels * strips)
        tabled = k.variable(-1)
        for pair in k.range(first // strips, ceildiv(last, strips)):
            block, panel = pair // panels, pair % panels
            matrix_top = block // args.blocks * args.matrix_rows
            top = matrix_top + block % args.blocks * args.block_rows
            bottom = (top + args.block_rows).min(matrix_top + args.matrix_rows)
            with k.when(~tabled.value.equals(block)):
                self.fill_table(k, args, epilogue, table, top, bottom)
                tabled.value = block

            group = panel // args.group_panels
            left = group * args.group_columns + panel % args.group_panels * micro.width
            right = (left + micro.width).min((group + 1) * args.group_columns)
            weights = self.panels_of(args, epilogue, matrix_top) + panel * panel_bytes
            start = top + (first - pair * strips).max(0) * STRIP
            stop = bottom.min(top + (last - pair * strips) * STRIP)
            # The next panel is fetched bit by bit, so that it has arrived when this one is done.
            ahead = k.variable(
                weights
                + panel_bytes
                + (start - top) // micro.height * args.taps * args.depth * args.ahead_step
            )
            for strip in k.range(start, stop, STRIP):
                end = (strip + STRIP).min(stop)
                addresses = table + (strip - top) * args.taps
                strip_sums = _Strip(addresses, end - strip, Pointer(weights, micro.sum_type), sums, ahead)
                for widens_once in k.either(stop - start > STRIP) if micro.widened else [False]:
                    if widens_once:
                        self._sum_with_saved_panel(k, args, strip_sums, is_first=strip.equals(start))
                    else:
                        _sum(k, args, micro, strip_sums, shift=group * args.group_bytes)
                for index, span, row in epilogue.block(strip, end, left, right):
                    row.store(span, sums.load((index - strip) * micro.width + span.index - left, span.lanes))

    def _sum_with_saved_panel(self, k: Emitter, args: Arguments, strip: _Strip, is_first: Reg) -> None:
        micro, saved = self.microkernel, Pointer(args.scratch() + args.table_bytes, strip.sums.dtype)
        assert micro.widened
        with k.when(is_first):
            replace(micro, saves_panel=True).call(
                k,
                strip.table,
                strip.rows,
                args.depth,
                strip.panel,
                strip.sums,
                ahead=(saved.address, k.constant(0)),
            )
        done = is_first.select(k.constant(micro.height), 0)
        rest = _Strip(
            strip.table + done, strip.rows - done, saved, strip.sums + done * micro.width, strip.ahead
        )
        _sum(k, args, micro.widened, rest)


@dataclass(frozen=True)
class Convolution(Gemm):
    @property
    def name(self) -> str:
        return "conv"

    def fill_table(
        self, k: Emitter, args: Arguments, epilogue: EpilogueEmitter, table: Pointer, first: Reg, last: Reg
    ) -> None:
        for line, start, begin, end in lines(k, args, self.microkernel.dtype, first, last):
            entry = k.variable((start - first) * args.taps)
            for row, exists in line.image_rows():
                length = exists.select(args.space[-1], 0)
                for tap in k.range(args.size[-1]):
                    for place in k.range(begin, end):
                        at = place * args.strides[-1] + (tap * args.dilations[-1] - args.before[-1])
                        cell = row + at * args.image_strides[-1]
                        table[entry.value + place * args.taps] = is_within(at, length).select(
                            cell.address, args.padding
                        )
                    entry.value += 1

    def panels_of(self, args: Arguments, epilogue: EpilogueEmitter, row: Reg) -> Reg:
        return args.panels


def launch_matmul(store: Store, op: PackedMatMul, a: Strided, panels: Strided) -> Launch:
    """`panels` is `[..., panels, depth, width]`, with leading axes aligned to `a`'s or with none."""
    shape = store.result.shape
    each_row = replace(panels, shape=(*panels.shape[:-3], 1, 1), strides=(*panels.strides[:-3], 0, 0))
    bound = store.bind([a.stretched(shape), each_row.stretched(shape)], _lanes(op.microkernel))
    matrices = dims.product(shape[:-2]) if len(panels.shape) > 3 else 1
    matrix_rows = shape[-2] if len(panels.shape) > 3 else bound.rows
    return _launch(
        Gemm(bound.epilogue, op.microkernel),
        bound,
        matrices,
        matrix_rows,
        1,
        panels.shape[-2],
        groups=1,
        threads=store.threads,
        group_bytes=0,
    )


def launch_conv(store: Store, op: PackedConv, image: Strided, panels: Strided, padding: Strided) -> Launch:
    """`panels` is `[groups, panels, *taps, depth, width]`; `padding` is a cell outside the image."""
    bound = store.bind(lanes=_lanes(op.microkernel))
    if (bound.columns // op.groups) % bound.epilogue.lanes != 0:
        bound.epilogue = replace(bound.epilogue, whole=False)
    taps = panels.shape[2:-2]  # fewer than the window's, where a run of cells is read as one
    return _launch(
        Convolution(bound.epilogue, op.microkernel),
        bound,
        1,
        bound.rows,
        dims.product(taps),
        panels.shape[-2],
        op.groups,
        store.threads,
        group_bytes=image.shape[-1] // op.groups * image.dtype.itemsize,
        panels=panels,
        padding=padding,
        **window_arguments(op, image) | {"size": taps},
    )


def _lanes(micro: Microkernel) -> int | None:
    """The epilogue's own choice, unless a panel is a single column."""
    return 1 if micro.width == 1 else None


def _launch(
    kernel: Gemm,
    bound: BoundEpilogue,
    matrices: Dim,
    matrix_rows: Dim,
    taps: Dim,
    depth: Dim,
    groups: int,
    threads: int,
    **arguments: Any,
) -> Launch:
    micro = kernel.microkernel
    most = STRIP * dims.clamp(
        dims.floordiv(_BLOCK_BYTES // STRIP, depth * micro.sum_type.itemsize), *_BLOCK_STRIPS
    )
    blocks = dims.ceildiv(matrix_rows, most)
    # Threads keep to their own rows, as in the kernels around this one, unless the weights outweigh those.
    moved, weights = matrix_rows * (depth + bound.columns), taps * depth * bound.columns
    owners = dims.clamp(dims.floordiv(_ROW_PREFERENCE * moved, weights), 1, threads)
    blocks = dims.ceildiv(blocks, owners) * owners
    block_rows = dims.ceildiv(matrix_rows, blocks * micro.height) * micro.height
    blocks, block_strips = dims.ceildiv(matrix_rows, block_rows), dims.ceildiv(block_rows, STRIP)
    group_columns = bound.columns // groups
    group_panels = dims.ceildiv(group_columns, micro.width)
    units = matrices * blocks * groups * group_panels * block_strips
    # Two rows' worth is added for reading the panel, which is all that a single row costs.
    cycles = matrices * (matrix_rows + 2) * groups * group_panels * taps * depth * micro.vectors
    table_bytes = dims.ceildiv(block_rows * taps * 8, CACHE_LINE) * CACHE_LINE
    return bound.launch(
        kernel,
        units,
        cycles,
        scratch=table_bytes + (depth * micro.widened.panel_step if micro.widened else 0),
        table_bytes=table_bytes,
        matrices=matrices,
        matrix_rows=matrix_rows,
        blocks=blocks,
        block_rows=block_rows,
        taps=taps,
        depth=depth,
        groups=groups,
        group_columns=group_columns,
        group_panels=group_panels,
        ahead_step=micro.ahead_step(block_rows),
        **arguments,
    )
