"""Tiles: the part of some tensors that one program holds, and how it is loaded and stored.

A `Tile` is a list of `Axis` objects. Each counts through several axes of a tensor with one flat index. For
example, a convolution's result `[batch, height, width, channels]` is cut into tiles of 64 x 32:

    rows = block_axis((batch, height, width), first_row, (64, 32), axis=0)
    columns = block_axis((channels,), first_column, (64, 32), axis=1)
    block = Tile(rows, columns).load(result)

The flat index is divided into coordinates only where a tensor's strides require it: never for a dense one.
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
from opkiln.backends.gpu.source import Block, BlockShape, KernelWriter
from opkiln.graph import Dim, DType, Shape, dims, dtypes

TRITON_FLOATS = {
    dtypes.bfloat16: "tl.bfloat16",
    dtypes.float8_e4m3fn: "tl.float8e4nv",
    dtypes.float8_e4m3fnuz: "tl.float8e4b8",
    dtypes.float8_e5m2: "tl.float8e5",
    dtypes.float8_e5m2fnuz: "tl.float8e5b16",
}
"""Triton's names for the types that kernels hold as unsigned integers: see `stored_type`."""


@dataclass(frozen=True)
class Axis:
    """Some neighbouring axes of a tensor, and each lane's flat index into them."""

    extents: Shape
    index: Block
    mask: Block | None = None
    """Which lanes are in range. None if all are."""

    def offset(self, strides: Shape) -> Block | None:
        """Each lane's offset in a tensor with these strides. None if all of them are 0."""
        writer = self.index.writer
        lengths, (steps,) = coalesce(self.extents, [strides])
        if all(step == 0 for step in steps):
            return None
        total = None
        for coordinate, step in zip(writer.unravel(self.index, lengths), steps, strict=True):
            if step != 0:
                term = coordinate if step == 1 else coordinate * writer.dim(step)
                total = term if total is None else total + term
        return total


def block_axis(extents: Shape, start: Block, shape: BlockShape, axis: int) -> Axis:
    """Consecutive indices along `axis` of a block of that shape. `start` is a multiple of their count."""
    writer, total = start.writer, dims.product(extents)
    writer.index_bounds.append(total)
    index = writer.lanes(shape, axis)
    if start.known != 0:
        index = start + index
    if total != 0 and total % shape[axis] == 0:
        return Axis(extents, index)
    return Axis(extents, index, mask=index < writer.dim(total))


def block_starts(writer: KernelWriter, total: Dim, step: int) -> Iterator[Block]:
    """A loop over `range(0, total, step)`. One block needs no loop, so later passes reuse its loads."""
    if isinstance(total, int) and 0 < total <= step:
        return iter([writer.dim(0)])
    return writer.range(writer.dim(0), writer.dim(total), step)


def block_length(dim: Dim, most: int, least: int = 1) -> int:
    """`dim` rounded up to a power of two, within limits. A dynamic dim gets the most, whatever its size."""
    if not isinstance(dim, int):
        return most
    power_of_two = 1 << max(dim - 1, 0).bit_length()
    return max(min(power_of_two, most), least)


def all_of(masks: Iterable[Block | None]) -> Block | None:
    present = [mask for mask in masks if mask is not None]
    return reduce(operator.and_, present) if present else None


class Tile:
    """It can address any tensor whose shape is the extents of its axes, one after the other."""

    def __init__(self, *axes: Axis) -> None:
        self.axes, self.writer = axes, axes[0].index.writer

    @property
    def mask(self) -> Block | None:
        return all_of(axis.mask for axis in self.axes)

    def padded(self, value: Block, fill: float) -> Block:
        """`value`, with `fill` in the lanes that are out of range."""
        mask = self.mask
        return value if mask is None else mask.select(value, fill)

    def locate(self, strides: Shape) -> tuple[Block, Block | None]:
        """Each lane's offset, and a mask for only those axes along which the tensor is not broadcast."""
        offsets, masks = [], []
        for axis in self.axes:
            own, strides = strides[: len(axis.extents)], strides[len(axis.extents) :]
            if (offset := axis.offset(own)) is not None:
                offsets.append(offset)
                masks.append(axis.mask)
        total = reduce(operator.add, offsets) if offsets else self.writer.dim(0)
        return total, all_of(masks)

    def load(self, x: Strided, where: Block | None = None) -> Block:
        """Lanes that are out of range, or that `where` leaves out, get all bits 0."""
        return self.writer.load(x, self.locate(x.strides)[0], all_of([self.mask, where]))

    def write(self, x: Strided, value: Block) -> None:
        """A plain store, with no epilogue."""
        offset, _ = self.locate(x.strides)
        shape = np.broadcast_shapes(offset.shape, value.shape)
        self.writer.store(x, offset.broadcast_to(shape), self.mask, value)

    def store(self, store: FormulaStore, given: Block | None = None) -> None:
        """Evaluates the epilogue's formula and writes its result. `given` is what the kernel has computed."""
        writer, gathers = self.writer, iter(store.gathers)
        values: list[Block] = []
        for position, term in enumerate(store.formula):
            match term:
                case Given():
                    assert given is not None
                    value = convert.convert(given, term.dtype, writer.chip)
                case Literal():
                    value = writer.constant(term.number, term.dtype)
                case Load():
                    x = store.operands[term.tensor]
                    value = writer.load(x, *self.locate(x.strides))
                case Gather():
                    x, index = store.operands[term.tensor], values[term.index]
                    length, stride = next(gathers)
                    value = self._gather(x, index, length, stride, fault=position)
                case Apply(op=ops.SaturatingCast(dtype)):
                    value = saturating_cast(values[term.operands[0]], dtype)
                case Apply():
                    operands = [values[i] for i in term.operands]
                    value = formula.apply(term, operands, writer.chip, partial(self._fail, position))
            values.append(value)
        self.write(store.result, values[-1])

    def checked_index(self, index: Block, length: Dim, fault: int) -> tuple[Block, Block]:
        """Wraps a negative index around, and reports one out of range. Also returns where it is valid."""
        limit = self.writer.dim(length).to(dtypes.int64)
        is_inside = (index >= -limit) & (index < limit)
        self._fail(fault, ~is_inside, index)
        return (index < 0).select(index + limit, index).to(self.writer.index_type), is_inside

    def _gather(self, x: Strided, index: Block, length: Dim, stride: Dim, fault: int) -> Block:
        index, is_inside = self.checked_index(index, length, fault)
        offset = self.locate(x.strides)[0] + index * self.writer.dim(stride)
        return self.writer.load(x, offset, all_of([self.mask, is_inside]))

    def _fail(self, fault: int, bad: Block, value: Block) -> None:
        self.writer.fail_if(bad if self.mask is None else bad & self.mask, fault, value)


def saturating_cast(x: Block, dtype: DType) -> Block:
    """As `ops.SaturatingCast`, in one instruction on a chip that has it."""
    writer = x.writer
    if dtype in writer.chip.saturating_types and x.dtype == dtypes.float32:
        return writer.let(f"{x}.to({TRITON_FLOATS[dtype]}).to(tl.uint8, bitcast=True)", dtype, x)
    return convert.saturating_cast(x, dtype, writer.chip)
