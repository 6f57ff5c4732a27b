"""Kernels that combine many *terms* into each result with one function: "add", "mul", "max" or "min".

A program's block has a row for each result and a column for each term. Where there are too few results to
fill the GPU, the terms are *split* between several programs, as in split-K. A second launch then combines
their partial results, in a fixed order.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from opkiln import ops
from opkiln.backends.common.arithmetic import convert, functions
from opkiln.backends.common.nests import distance
from opkiln.backends.common.scheduling.buffers import Buffer, Strided
from opkiln.backends.common.scheduling.stores import FormulaStore
from opkiln.backends.gpu.chip import Chip
from opkiln.backends.gpu.launch import Launch
from opkiln.backends.gpu.source import Block, KernelWriter
from opkiln.backends.gpu.tiles import Axis, Tile, block_axis, block_length, block_starts
from opkiln.graph import Dim, DType, Shape, TensorType, dims, dtypes
from opkiln.ops.reduction import identity

_BLOCK = 2048
_WANTED_PROGRAMS = 512
"""A few for each multiprocessor of a large GPU."""
_MIN_STEPS = 8
"""A shorter part would not pay for storing its partial result and reading that again."""
_MIN_PARTS = 4


@dataclass(frozen=True)
class Split:
    """Terms with these extents, cut into `count` parts. A program takes one part, `step` terms at a time."""

    extents: Shape
    step: int
    count: Dim = 1

    @classmethod
    def choose(cls, extents: Shape, step: int, programs: Dim) -> "Split":
        """`programs` is how many there would be with no split."""
        steps = dims.ceildiv(dims.product(extents), step)
        wanted = _WANTED_PROGRAMS // dims.maximum(programs, 1)
        count = dims.maximum(dims.minimum(steps // _MIN_STEPS, wanted), 1)
        # Any count is correct at every size, so the first call's sizes may decide without a guard.
        return cls(extents, step, count if dims.example(count) >= _MIN_PARTS else 1)

    def starts(self, part: Block) -> Iterator[Block]:
        """A loop over one part, which gives the first term of each step."""
        writer, total = part.writer, dims.product(self.extents)
        if self.count == 1:
            return block_starts(writer, total, self.step)
        length = writer.dim(dims.ceildiv(total, self.count * self.step)) * self.step
        writer.index_bounds.append(total + self.count * self.step)
        return writer.range(part * length, ((part + 1) * length).min(writer.dim(total)), self.step)


class SplitOutput:
    """Where a kernel's totals go: to the epilogue, or after a split to a buffer of partial results."""

    def __init__(self, store: FormulaStore, split: Split, function: str, dtype: DType) -> None:
        self._store, self._function = store, function
        self._partials: Strided | None = None
        if split.count != 1:
            self._partials = Buffer(TensorType(dtype, (split.count, *store.result.shape))).whole

    def put(self, part: Block, axes: Sequence[Axis], totals: Block) -> None:
        if self._partials is None:
            Tile(*axes).store(self._store, totals)
        else:
            Tile(Axis(self._partials.shape[:1], part), *axes).write(self._partials, totals)

    def finish(self, chip: Chip) -> list[Launch]:
        """The launch that combines the partial results and runs the epilogue, if there was a split."""
        if self._partials is None:
            return []
        parts_last = self._partials.transposed([*range(1, len(self._partials.shape)), 0])
        return _launch_last_axes(chip, self._store, self._function, parts_last, may_split=False)


def reduce_block(function: str, x: Block, axis: int) -> Block:
    """As `ops.Reduce`. Unlike Triton's own, a "max" or "min" is NaN if any lane is."""
    if x.shape[axis] == 1:
        return x
    if x.dtype == dtypes.bool_:
        return reduce_block(function, x.to(dtypes.int32), axis).to(dtypes.bool_)
    if function == "add":
        return x.reduce("sum", axis)
    if function == "mul":
        return last_lane(x.scan("cumprod", axis), axis)
    if not x.is_float:
        return x.reduce(function, axis)
    extreme = x.is_nan().select(identity(function, x.dtype), x).reduce(function, axis)
    return reduce_block("max", x.is_nan(), axis).select(np.nan, extreme)


def last_lane(x: Block, axis: int) -> Block:
    """Triton cannot index a block, so this zeroes the other lanes and sums the bits as integers."""
    is_last = x.writer.lanes(x.shape, axis).equals(x.shape[axis] - 1)
    bits = x.bits_as(np.dtype(f"i{x.dtype.itemsize}"))
    return is_last.select(bits, 0).reduce("sum", axis).bits_as(x.dtype)


def launch_reduction(
    name: str,
    chip: Chip,
    store: FormulaStore,
    function: str,
    dtype: DType,
    terms: Shape,
    term: Callable[[Tile], Block],
    terms_are_dense: bool,
    may_split: bool = True,
) -> list[Launch]:
    """`terms` is the extents of one result's terms, and `term` computes a tile of (results, terms).

    The block is longest along whichever of the two lies closer together in memory.
    """
    shape = store.result.shape
    results, count = dims.product(shape), dims.product(terms)
    if terms_are_dense:
        height = block_length(results, _BLOCK // _longer_side(count, _BLOCK // 4))
    else:
        height = _longer_side(results, _BLOCK // 16)
    width = block_length(count, _BLOCK // height)
    block = height, width
    row_blocks = dims.ceildiv(results, height)
    split = Split.choose(terms, width, row_blocks) if may_split else Split(terms, width)
    output = SplitOutput(store, split, function, dtype)
    neutral = identity(function, dtype)

    def emit(writer: KernelWriter) -> None:
        part, row_id = writer.program_ids([split.count, row_blocks])
        result_axis = block_axis(shape, row_id * height, block, 0)
        running = writer.variable(writer.constant(neutral, dtype, block))
        for start in split.starts(part):
            tile = Tile(result_axis, block_axis(terms, start, block, 1))
            running.value = functions.apply(function, running.value, tile.padded(term(tile), neutral))
        output.put(part, [result_axis], reduce_block(function, running.value, 1))

    return [Launch(name, chip, split.count * row_blocks, emit, store.faults), *output.finish(chip)]


def _longer_side(dim: Dim, most: int) -> int:
    """A dynamic dim that is short in the first call leaves more of the block to the other side."""
    if isinstance(dim, int):
        return block_length(dim, most)
    return block_length(dims.example(dim), most, least=most // 16)


def launch_reduce(chip: Chip, store: FormulaStore, op: ops.Reduce, x: Strided) -> list[Launch]:
    def in_memory_order(axes: Sequence[int]) -> list[int]:
        return sorted(axes, key=lambda axis: -distance(x.strides[axis]))

    kept = in_memory_order([axis for axis in range(len(x.shape)) if axis not in op.axes])
    reduced = in_memory_order(op.axes)
    store = store.viewed(lambda y: y.transposed(kept))
    return _launch_last_axes(chip, store, op.function, x.transposed(kept + reduced))


def _launch_last_axes(
    chip: Chip, store: FormulaStore, function: str, x: Strided, may_split: bool = True
) -> list[Launch]:
    """The first axes of `x` are the result's. The others are reduced."""
    rank = len(store.result.shape)
    innermost = min(range(len(x.shape)), key=lambda axis: (x.shape[axis] == 1, distance(x.strides[axis])))
    terms, terms_are_dense = x.shape[rank:], innermost >= rank

    def load(tile: Tile) -> Block:
        return convert.widen(tile.load(x), chip)

    dtype = dtypes.arithmetic_type(x.dtype)
    return launch_reduction("reduce", chip, store, function, dtype, terms, load, terms_are_dense, may_split)
