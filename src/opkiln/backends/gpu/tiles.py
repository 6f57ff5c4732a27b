"""Tiles: the part of some tensors that one program holds, and how it is loaded and stored.

An axis of a tile counts through several axes of a tensor as if they were one. Each tensor divides the
index only as far as its own strides require, so a dense one needs no division at all.
"""

import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from opkiln import ops
from opkiln.backends.common.arithmetic import convert, formula
from opkiln.backends.common.arithmetic.formula import Apply, Gather, Given, Literal, Load
from opkiln.backends.common.scheduling.buffers import Strided, coalesce
from opkiln.backends.common.scheduling.stores import FormulaStore
from opkiln.backends.gpu.source import Block, BlockShape, Source
from opkiln.graph import Dim, DType, Shape, dims, dtypes

TRITON_FLOATS = {
    dtypes.bfloat16: "tl.bfloat16",
    dtypes.float8_e4m3fn: "tl.float8e4nv",
    dtypes.float8_e4m3fnuz: "tl.float8e4b8",
    dtypes.float8_e5m2: "tl.float8e5",
    dtypes.float8_e5m2fnuz: "tl.float8e5b16",
}
"""Those that kernels otherwise carry as bits."""


@dataclass(frozen=True)
class Axis:
    extents: Shape
    index: Block
    mask: Block | None = None
    """Which lanes exist, where some may not."""

    def offset(self, strides: Shape) -> Block | None:
        """None if every lane's is 0."""
        s, (lengths, (steps,)) = self.index.source, coalesce(self.extents, [strides])
        if all(step == 0 for step in steps):
            return None
        moves = zip(s.unravel(self.index, lengths), steps, strict=True)
        return reduce(operator.add, (i if step == 1 else i * s.dim(step) for i, step in moves if step != 0))


def stretch_of(extents: Shape, start: Block, shape: BlockShape, axis: int) -> Axis:
    """The lanes along one axis of a block, from a multiple of its length."""
    s, total = start.source, dims.product(extents)
    s.reaches.append(total)
    index = s.lanes(shape, axis) if start.known == 0 else start + s.lanes(shape, axis)
    return Axis(extents, index, None if total % shape[axis] == 0 and total != 0 else index < s.dim(total))


def starts(s: Source, total: Dim, step: int) -> Iterator[Block]:
    """A loop over them. Where one is enough there is no loop, so that several passes share their loads."""
    if isinstance(total, int) and 0 < total <= step:
        return iter([s.dim(0)])
    return s.range(s.dim(0), s.dim(total), step)


def block_length(dim: Dim, most: int, least: int = 1) -> int:
    """A power of two. A dim that varies gets the most, so that one kernel serves every size."""
    return max(min(1 << max(dim - 1, 0).bit_length(), most), least) if isinstance(dim, int) else most


def all_of(masks: Iterable[Block | None]) -> Block | None:
    present = [mask for mask in masks if mask is not None]
    return reduce(operator.and_, present) if present else None


class Tile:
    """It serves tensors whose axes are those of its own, end to end."""

    def __init__(self, *axes: Axis) -> None:
        self.axes, self.source = axes, axes[0].index.source

    @property
    def mask(self) -> Block | None:
        return all_of(axis.mask for axis in self.axes)

    def or_else(self, value: Block, other: float) -> Block:
        """`value`, with `other` in the lanes that do not exist."""
        return value if (mask := self.mask) is None else mask.select(value, other)

    def locate(self, strides: Shape) -> tuple[Block, Block | None]:
        """The offsets, and the mask along just those axes that they vary on."""
        offsets, masks = [], []
        for axis in self.axes:
            own, strides = strides[: len(axis.extents)], strides[len(axis.extents) :]
            if (offset := axis.offset(own)) is not None:
                offsets.append(offset)
                masks.append(axis.mask)
        return reduce(operator.add, offsets) if offsets else self.source.dim(0), all_of(masks)

    def load(self, x: Strided, where: Block | None = None) -> Block:
        """Its bits are 0 in the lanes that do not exist, and those that `where` leaves out."""
        return self.source.load(x, self.locate(x.strides)[0], all_of([self.mask, where]))

    def write(self, x: Strided, value: Block) -> None:
        offset = self.locate(x.strides)[0]
        self.source.store(
            x, offset.stretched(np.broadcast_shapes(offset.shape, value.shape)), self.mask, value
        )

    def store(self, store: FormulaStore, given: Block | None = None) -> None:
        """Evaluates the formula around what the kernel has computed."""
        s, values, gathers = self.source, list[Block](), iter(store.gathers)
        for position, term in enumerate(store.formula):
            match term:
                case Given():
                    assert given is not None
                    value = convert.convert(given, term.dtype, s.chip)
                case Literal():
                    value = s.constant(term.number, term.dtype)
                case Load():
                    x = store.operands[term.tensor]
                    value = s.load(x, *self.locate(x.strides))
                case Gather():
                    value = self._gather(
                        store.operands[term.tensor], values[term.index], *next(gathers), position
                    )
                case Apply(op=ops.SaturatingCast(dtype)):
                    value = narrow(values[term.operands[0]], dtype)
                case Apply():
                    operands = [values[i] for i in term.operands]
                    value = formula.apply(term, operands, s.chip, partial(self._fail, position))
            values.append(value)
        self.write(store.result, values[-1])

    def checked_index(self, index: Block, length: Dim, fault: int) -> tuple[Block, Block]:
        """The index counted from the start, and where it is in range. Elsewhere it is a fault."""
        limit = self.source.dim(length).to(dtypes.int64)
        is_inside = (index >= -limit) & (index < limit)
        self._fail(fault, ~is_inside, index)
        return (index < 0).select(index + limit, index).to(self.source.index_type), is_inside

    def _gather(self, x: Strided, index: Block, length: Dim, stride: Dim, fault: int) -> Block:
        index, is_inside = self.checked_index(index, length, fault)
        offset = self.locate(x.strides)[0] + index * self.source.dim(stride)
        return self.source.load(x, offset, all_of([self.mask, is_inside]))

    def _fail(self, fault: int, bad: Block, value: Block) -> None:
        self.source.fail_if(bad if self.mask is None else bad & self.mask, fault, value)


def narrow(x: Block, dtype: DType) -> Block:
    """As `ops.SaturatingCast`."""
    s = x.source
    if dtype in s.chip.saturating_types and x.dtype == dtypes.float32:
        return s.let(f"{x}.to({TRITON_FLOATS[dtype]}).to(tl.uint8, bitcast=True)", dtype, x)
    return convert.saturating_cast(x, dtype, s.chip)
