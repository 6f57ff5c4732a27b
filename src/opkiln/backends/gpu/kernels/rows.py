"""Kernels that make a few passes along the last axis: softmax, normalisation, running sums, arg max."""

from collections.abc import Callable, Iterator

import numpy as np

from opkiln import ops
from opkiln.backends.common.arithmetic import convert, functions
from opkiln.backends.common.scheduling.buffers import Strided
from opkiln.backends.common.scheduling.stores import FormulaStore
from opkiln.backends.gpu.chip import Chip
from opkiln.backends.gpu.kernels.folds import fold, last_lane
from opkiln.backends.gpu.launch import Launch
from opkiln.backends.gpu.source import Block, Source
from opkiln.backends.gpu.tiles import Axis, Tile, block_length, starts, stretch_of
from opkiln.graph import dims, dtypes
from opkiln.ops.reduction import identity

RowOp = ops.Softmax | ops.Normalize | ops.Accumulate | ops.ArgReduce
_LONGEST, _IF_IT_VARIES, _LEAST_ELEMENTS = 4096, 256, 512


class _Rows:
    """A program's rows of the operand."""

    def __init__(self, s: Source, x: Strided, block: tuple[int, int], number: Block) -> None:
        self.source, self.x, self.block = s, x, block
        self.dtype = dtypes.arithmetic_type(x.dtype)
        self.axis = stretch_of(x.shape[:-1], number * block[0], block, 0)

    def __iter__(self) -> Iterator[tuple[Tile, Block]]:
        for start in starts(self.source, self.x.shape[-1], self.block[1]):
            tile = Tile(self.axis, stretch_of(self.x.shape[-1:], start, self.block, 1))
            yield tile, convert.widen(tile.load(self.x), self.source.chip).stretched(self.block)

    def first(self) -> Block:
        tile = Tile(self.axis, Axis(self.x.shape[-1:], self.source.dim(0)))
        return convert.widen(tile.load(self.x), self.source.chip)

    def fold(self, function: str, term: Callable[[Block], Block] = lambda x: x) -> Block:
        nothing = identity(function, self.dtype)
        running = self.source.variable(self.source.constant(nothing, self.dtype, self.block))
        for tile, x in self:
            running.value = functions.apply(function, running.value, tile.or_else(term(x), nothing))
        return fold(function, running.value, 1)

    def mean(self, term: Callable[[Block], Block]) -> Block:
        return self.fold("add", term) / self.source.dim(self.x.shape[-1]).to(self.dtype)

    def store(self, store: FormulaStore, result: Callable[[Block], Block]) -> None:
        for tile, x in self:
            tile.store(store, result(x))


def launch_rows(chip: Chip, store: FormulaStore, op: RowOp, x: Strided) -> Launch:
    rows, length = dims.product(x.shape[:-1]), x.shape[-1]
    width = block_length(length, _LONGEST if isinstance(length, int) else _IF_IT_VARIES)
    block = block_length(rows, max(_LEAST_ELEMENTS // width, 1)), width
    programs = dims.ceildiv(rows, block[0]) * dims.minimum(length, 1)

    def emit(s: Source) -> None:
        mine = _Rows(s, x, block, *s.program([programs]))
        match op:
            case ops.Softmax():
                (_log_softmax if op.log else _softmax)(mine, store)
            case ops.Normalize():
                _normalize(mine, store, op)
            case ops.Accumulate():
                _accumulate(mine, store, op.function)
            case ops.ArgReduce():
                _arg_reduce(mine, store, op.function)

    return Launch(op.name, chip, programs, emit, store.faults, warps=8 if width > 1024 else 4)


def _softmax(rows: _Rows, store: FormulaStore) -> None:
    top = rows.fold("max")
    factor = 1 / rows.fold("add", lambda x: functions.exp_of_nonpositive(x - top))
    rows.store(store, lambda x: functions.exp_of_nonpositive(x - top) * factor)


def _log_softmax(rows: _Rows, store: FormulaStore) -> None:
    """The largest term, 1, stays out of the sum, so that a dominant class keeps its small loss."""
    top = rows.fold("max")
    others = rows.fold("add", lambda x: (x - top).equals(0).select(0, functions.exp_of_nonpositive(x - top)))
    ties = rows.fold("add", lambda x: (x - top).equals(0).to(x.dtype))
    logarithm = functions.apply("log1p", others + (ties - 1))
    rows.store(store, lambda x: x - top - logarithm)


def _normalize(rows: _Rows, store: FormulaStore, op: ops.Normalize) -> None:
    """Summing differences from the first element keeps the mean exact when it dwarfs the spread."""
    first = rows.first() if op.center else None
    rest = None if first is None else rows.mean(lambda x: x - first)

    def deviation(x: Block) -> Block:
        return x if first is None or rest is None else x - first - rest

    scale = 1 / (rows.mean(lambda x: deviation(x) * deviation(x)) + op.epsilon).math("sqrt")
    rows.store(store, lambda x: deviation(x) * scale)


def _accumulate(rows: _Rows, store: FormulaStore, function: str) -> None:
    nothing = identity(function, rows.dtype)
    carried = rows.source.variable(rows.source.constant(nothing, rows.dtype, (rows.block[0], 1)))
    for tile, x in rows:
        within = tile.or_else(x, nothing).along("cumsum" if function == "add" else "cumprod", 1)
        running = functions.apply(function, carried.value, within)
        tile.store(store, running)
        carried.value = last_lane(running, 1)


def _arg_reduce(rows: _Rows, store: FormulaStore, function: str) -> None:
    s, best = rows.source, rows.fold(function)
    never = int(np.iinfo(s.index_type).max)
    first = s.variable(s.constant(never, s.index_type, rows.block))
    for tile, x in rows:
        wins = x.equals(best) | x.is_nan() if x.is_float else x.equals(best)
        first.value = first.value.min(tile.or_else(wins.select(tile.axes[1].index, never), never))
    Tile(rows.axis).store(store, fold("min", first.value, 1).to(dtypes.int64))
