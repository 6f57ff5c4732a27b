"""Kernels that make a few passes along the last axis: softmax, normalisation, running sums, arg max."""

from collections.abc import Callable, Iterator

import numpy as np

from opkiln import ops
from opkiln.backends.common.arithmetic import convert, functions
from opkiln.backends.common.scheduling.buffers import Strided
from opkiln.backends.common.scheduling.stores import FormulaStore
from opkiln.backends.gpu.chip import Chip
from opkiln.backends.gpu.kernels.reductions import last_lane, reduce_block
from opkiln.backends.gpu.launch import Launch
from opkiln.backends.gpu.source import Block, KernelWriter
from opkiln.backends.gpu.tiles import Axis, Tile, block_axis, block_length, block_starts
from opkiln.graph import dims, dtypes
from opkiln.ops.reduction import identity

RowOp = ops.Softmax | ops.Normalize | ops.Accumulate | ops.ArgReduce
_MAX_WIDTH = 4096
_DYNAMIC_WIDTH = 256
"""For rows whose length changes from call to call."""
_MIN_BLOCK = 512
"""A program takes several short rows, to have this many elements."""


class _Rows:
    """One program's rows of the operand. Iterating over them writes a loop over their blocks: one pass."""

    def __init__(self, writer: KernelWriter, x: Strided, block: tuple[int, int], program_id: Block) -> None:
        self.writer, self.x, self.block = writer, x, block
        self.dtype = dtypes.arithmetic_type(x.dtype)
        self.axis = block_axis(x.shape[:-1], program_id * block[0], block, 0)

    def __iter__(self) -> Iterator[tuple[Tile, Block]]:
        for start in block_starts(self.writer, self.x.shape[-1], self.block[1]):
            tile = Tile(self.axis, block_axis(self.x.shape[-1:], start, self.block, 1))
            yield tile, convert.widen(tile.load(self.x), self.writer.chip).broadcast_to(self.block)

    def first(self) -> Block:
        tile = Tile(self.axis, Axis(self.x.shape[-1:], self.writer.dim(0)))
        return convert.widen(tile.load(self.x), self.writer.chip)

    def reduce(self, function: str, term: Callable[[Block], Block] = lambda x: x) -> Block:
        neutral = identity(function, self.dtype)
        running = self.writer.variable(self.writer.constant(neutral, self.dtype, self.block))
        for tile, x in self:
            running.value = functions.apply(function, running.value, tile.padded(term(x), neutral))
        return reduce_block(function, running.value, 1)

    def mean(self, term: Callable[[Block], Block]) -> Block:
        return self.reduce("add", term) / self.writer.dim(self.x.shape[-1]).to(self.dtype)

    def store(self, store: FormulaStore, result: Callable[[Block], Block]) -> None:
        for tile, x in self:
            tile.store(store, result(x))


def launch_rows(chip: Chip, store: FormulaStore, op: RowOp, x: Strided) -> Launch:
    rows, length = dims.product(x.shape[:-1]), x.shape[-1]
    width = block_length(length, _MAX_WIDTH if isinstance(length, int) else _DYNAMIC_WIDTH)
    block = block_length(rows, max(_MIN_BLOCK // width, 1)), width
    programs = dims.ceildiv(rows, block[0]) * dims.minimum(length, 1)

    def emit(writer: KernelWriter) -> None:
        (program_id,) = writer.program_ids([programs])
        own_rows = _Rows(writer, x, block, program_id)
        match op:
            case ops.Softmax(log=True):
                _log_softmax(own_rows, store)
            case ops.Softmax():
                _softmax(own_rows, store)
            case ops.Normalize():
                _normalize(own_rows, store, op)
            case ops.Accumulate():
                _accumulate(own_rows, store, op.function)
            case ops.ArgReduce():
                _arg_reduce(own_rows, store, op.function)

    return Launch(op.name, chip, programs, emit, store.faults, warps=8 if width > 1024 else 4)


def _softmax(rows: _Rows, store: FormulaStore) -> None:
    largest = rows.reduce("max")
    factor = 1 / rows.reduce("add", lambda x: functions.exp_of_nonpositive(x - largest))
    rows.store(store, lambda x: functions.exp_of_nonpositive(x - largest) * factor)


def _log_softmax(rows: _Rows, store: FormulaStore) -> None:
    """The largest term, 1, stays out of the sum, so that a dominant class keeps its small loss."""
    largest = rows.reduce("max")
    others = rows.reduce(
        "add", lambda x: (x - largest).equals(0).select(0, functions.exp_of_nonpositive(x - largest))
    )
    ties = rows.reduce("add", lambda x: (x - largest).equals(0).to(x.dtype))
    logarithm = functions.apply("log1p", others + (ties - 1))
    rows.store(store, lambda x: x - largest - logarithm)


def _normalize(rows: _Rows, store: FormulaStore, op: ops.Normalize) -> None:
    """Summing differences from the first element keeps the mean exact when it dwarfs the spread."""
    offsets = []
    if op.center:
        first = rows.first()
        offsets = [first, rows.mean(lambda x: x - first)]

    def deviation(x: Block) -> Block:
        for offset in offsets:
            x = x - offset
        return x

    scale = 1 / (rows.mean(lambda x: deviation(x) * deviation(x)) + op.epsilon).math("sqrt")
    rows.store(store, lambda x: deviation(x) * scale)


def _accumulate(rows: _Rows, store: FormulaStore, function: str) -> None:
    neutral = identity(function, rows.dtype)
    carried = rows.writer.variable(rows.writer.constant(neutral, rows.dtype, (rows.block[0], 1)))
    for tile, x in rows:
        within = tile.padded(x, neutral).scan("cumsum" if function == "add" else "cumprod", 1)
        running = functions.apply(function, carried.value, within)
        tile.store(store, running)
        carried.value = last_lane(running, 1)


def _arg_reduce(rows: _Rows, store: FormulaStore, function: str) -> None:
    """One pass finds the best value, and a second the first index that holds it. NaN is best."""
    writer, best = rows.writer, rows.reduce(function)
    not_found = int(np.iinfo(writer.index_type).max)
    first = writer.variable(writer.constant(not_found, writer.index_type, rows.block))
    for tile, x in rows:
        wins = x.equals(best)
        if x.is_float:
            wins |= x.is_nan()
        first.value = first.value.min(tile.padded(wins.select(tile.axes[1].index, not_found), not_found))
    Tile(rows.axis).store(store, reduce_block("min", first.value, 1).to(dtypes.int64))
