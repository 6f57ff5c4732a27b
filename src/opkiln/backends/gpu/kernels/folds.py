"""Kernels that combine many terms into each result: reductions, pools, and products too thin for a dot.

Where there are too few results to fill the GPU, the terms are cut into parts. A second launch then
combines the parts' totals, in a fixed order.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from opkiln import ops
from opkiln.backends.common.arithmetic import convert, functions
from opkiln.backends.common.contraction import (
    Contraction,
    Nest,
    NestLoop,
    Role,
    distance,
    extents,
    summed_loops,
)
from opkiln.backends.common.scheduling.buffers import Buffer, Strided
from opkiln.backends.common.scheduling.stores import FormulaStore
from opkiln.backends.gpu.chip import Chip
from opkiln.backends.gpu.launch import Launch
from opkiln.backends.gpu.source import Block, Source
from opkiln.backends.gpu.tiles import Axis, Tile, all_of, block_length, starts, stretch_of
from opkiln.graph import Dim, DType, Shape, TensorType, dims, dtypes
from opkiln.ops.linear import sum_type
from opkiln.ops.reduction import identity

_BLOCK = 2048
_WANTED_PROGRAMS = 512
"""A few for each multiprocessor of a large GPU."""
_LEAST_STEPS = 8
"""A part must be worth storing and reading again."""


@dataclass(frozen=True)
class Parts:
    """The terms of a sum, shared between `count` programs."""

    extents: Shape
    step: int
    count: Dim = 1

    @classmethod
    def of(cls, extents: Shape, step: int, programs: Dim) -> "Parts":
        """Any count is right for every size, so the example's may decide whether to cut at all."""
        steps = dims.ceildiv(dims.product(extents), step)
        count = dims.maximum(
            dims.minimum(steps // _LEAST_STEPS, _WANTED_PROGRAMS // dims.maximum(programs, 1)), 1
        )
        return cls(extents, step, count if dims.example(count) >= 4 else 1)

    def starts(self, part: Block) -> Iterator[Block]:
        """A loop over the steps of one part."""
        s, total = part.source, dims.product(self.extents)
        if self.count == 1:
            return starts(s, total, self.step)
        length = s.dim(dims.ceildiv(total, self.count * self.step)) * self.step
        s.reaches.append(total + self.count * self.step)
        return s.range(part * length, ((part + 1) * length).min(s.dim(total)), self.step)


class Totals:
    """Where a kernel's totals go: through the formula, or for parts, to memory and a second launch."""

    def __init__(self, store: FormulaStore, parts: Parts, function: str, dtype: DType) -> None:
        self._store, self._function = store, function
        self._kept = (
            None if parts.count == 1 else Buffer(TensorType(dtype, (parts.count, *store.result.shape))).whole
        )

    def put(self, part: Block, axes: Sequence[Axis], totals: Block) -> None:
        if self._kept is None:
            Tile(*axes).store(self._store, totals)
        else:
            Tile(Axis(self._kept.shape[:1], part), *axes).write(self._kept, totals)

    def finish(self, chip: Chip) -> list[Launch]:
        if self._kept is None:
            return []
        terms = self._kept.transposed([*range(1, len(self._kept.shape)), 0])
        return _launch_plain(chip, self._store, self._function, terms, may_cut=False)


def fold(function: str, x: Block, axis: int) -> Block:
    """As `ops.Reduce`: NaN wins a "max" or "min"."""
    if x.shape[axis] == 1:
        return x
    if x.dtype == dtypes.bool_:
        return fold(function, x.to(dtypes.int32), axis).to(dtypes.bool_)
    if function == "add":
        return x.along("sum", axis)
    if function == "mul":
        return last_lane(x.along("cumprod", axis), axis)
    if not x.is_float:
        return x.along(function, axis)
    extreme = x.is_nan().select(identity(function, x.dtype), x).along(function, axis)
    return fold("max", x.is_nan(), axis).select(np.nan, extreme)


def last_lane(x: Block, axis: int) -> Block:
    is_last = x.source.lanes(x.shape, axis).equals(x.shape[axis] - 1)
    return is_last.select(x.bits_as(np.dtype(f"i{x.dtype.itemsize}")), 0).along("sum", axis).bits_as(x.dtype)


def launch_fold(
    name: str,
    chip: Chip,
    store: FormulaStore,
    function: str,
    dtype: DType,
    terms: Shape,
    term: Callable[[Tile], Block],
    terms_are_dense: bool,
    may_cut: bool = True,
) -> list[Launch]:
    """`term` gives them for a tile of (results, terms). The denser of the two gets the longer side."""
    shape = store.result.shape
    results, count = dims.product(shape), dims.product(terms)
    if terms_are_dense:
        height = block_length(results, _BLOCK // _fitted(count, _BLOCK // 4))
    else:
        height = _fitted(results, _BLOCK // 16)
    block = height, block_length(count, _BLOCK // height)
    rows = dims.ceildiv(results, block[0])
    parts = Parts.of(terms, block[1], rows) if may_cut else Parts(terms, block[1])
    totals, nothing = Totals(store, parts, function, dtype), identity(function, dtype)

    def emit(s: Source) -> None:
        part, row = s.program([parts.count, rows])
        mine, running = (
            stretch_of(shape, row * block[0], block, 0),
            s.variable(s.constant(nothing, dtype, block)),
        )
        for start in parts.starts(part):
            tile = Tile(mine, stretch_of(terms, start, block, 1))
            running.value = functions.apply(function, running.value, tile.or_else(term(tile), nothing))
        totals.put(part, [mine], fold(function, running.value, 1))

    return [Launch(name, chip, parts.count * rows, emit, store.faults), *totals.finish(chip)]


def _fitted(dim: Dim, most: int) -> int:
    """A dim that varies but is short in the example leaves more of the block to the other side."""
    return (
        block_length(dim, most) if isinstance(dim, int) else block_length(dims.example(dim), most, most // 16)
    )


def launch_reduce(chip: Chip, store: FormulaStore, op: ops.Reduce, x: Strided) -> list[Launch]:
    kept = [axis for axis in range(len(x.shape)) if axis not in op.axes]
    kept, reduced = (sorted(axes, key=lambda axis: -distance(x.strides[axis])) for axes in (kept, op.axes))
    return _launch_plain(
        chip, store.viewed(lambda y: y.transposed(kept)), op.function, x.transposed(kept + reduced)
    )


def _launch_plain(
    chip: Chip, store: FormulaStore, function: str, x: Strided, may_cut: bool = True
) -> list[Launch]:
    """The axes of `x` are the result's, and then those to combine."""
    rank = len(store.result.shape)
    nearest = min(range(len(x.shape)), key=lambda axis: (x.shape[axis] == 1, distance(x.strides[axis])))

    def term(tile: Tile) -> Block:
        return convert.widen(tile.load(x), chip)

    dtype = dtypes.arithmetic_type(x.dtype)
    return launch_fold("reduce", chip, store, function, dtype, x.shape[rank:], term, nearest >= rank, may_cut)


def read_operand(tile: Tile, nest: Nest, loops: Sequence[NestLoop], side: str, outside: float = 0) -> Block:
    """The nest's "left" or "right" operand, in a tile whose axes count through these loops."""
    s, tests = tile.source, []
    for number, edge in enumerate(nest.edges if side == "left" else ()):
        steps = tuple(loop.slide.step if loop.slide and loop.slide.axis == number else 0 for loop in loops)
        at = tile.locate(steps)[0] + s.dim(edge.start)
        s.reaches += [step * loop.extent for step, loop in zip(steps, loops, strict=True)]
        tests.append((at >= 0) & (at < s.dim(edge.length)))
    x = replace(getattr(nest, side), strides=tuple(getattr(loop, side) for loop in loops))
    inside = all_of(tests)
    return (
        tile.load(x, inside)
        if inside is None or outside == 0
        else inside.select(tile.load(x, inside), outside)
    )


def launch_nest(chip: Chip, store: FormulaStore, op: Contraction | ops.Pool, nest: Nest) -> list[Launch]:
    kept = sorted(
        (loop for loop in nest.loops if loop.role is not Role.SUM), key=lambda loop: -distance(loop.left)
    )
    summed = summed_loops(nest)
    loops, store = kept + summed, store.viewed(partial(nest.along, kept))
    is_dense = bool(summed) and min(loops, key=lambda loop: distance(loop.left)).role is Role.SUM

    if isinstance(op, ops.Pool):
        nothing = identity(op.function, nest.left.dtype)
        cell = partial(read_operand, nest=nest, loops=loops, side="left", outside=nothing)
        return launch_fold("pool", chip, store, op.function, nest.left.dtype, extents(summed), cell, is_dense)

    dtype, round_to = sum_type(nest.left.dtype), op.round_to

    def product(tile: Tile) -> Block:
        left, right = (
            convert.as_factor(read_operand(tile, nest, loops, side), rounded, chip).to(dtype)
            for side, rounded in zip(("left", "right"), round_to, strict=True)
        )
        return left * right

    return launch_fold("direct", chip, store, "add", dtype, extents(summed), product, is_dense)
