"""Products in the form that kernels take: the right-hand operand packed into panels.

Packing is made of ordinary nodes, so it is folded for weights and runs as a copy for anything else.
"""

from dataclasses import dataclass

from opkiln import ops
from opkiln.backends.common.scheduling.dense import dense
from opkiln.backends.cpu.microkernels.base import Microkernel, choose_microkernel
from opkiln.backends.cpu.target import Target
from opkiln.graph import Dim, Op, TensorType, Value, current, dims


@dataclass(frozen=True)
class PackedMatMul(Op):
    microkernel: Microkernel
    columns: Dim
    foldable = False

    def infer(self, a: Value, panels: Value) -> TensorType:
        batch = a.shape[:-2]
        if panels.rank > 3:
            batch = tuple(
                theirs if mine == 1 else mine for mine, theirs in zip(batch, panels.shape, strict=False)
            )
        return TensorType(self.microkernel.sum_type, (*batch, a.shape[-2], self.columns))


@dataclass(frozen=True)
class PackedConv(ops.Window):
    groups: int
    microkernel: Microkernel
    columns: Dim
    foldable = False

    def infer(self, image: Value, panels: Value, padding: Value) -> TensorType:
        return TensorType(
            self.microkernel.sum_type, (image.shape[0], *self.places(image.shape[1:-1]), self.columns)
        )


def pad_axes(x: Value, before: dict[int, Dim], after: dict[int, Dim], fill: ops.Operand = 0) -> Value:
    """Padding by amounts that are known not to be negative, and so need no guard."""
    sides = [
        tuple(side.get(axis, side.get(axis - x.rank, 0)) for axis in range(x.rank))
        for side in (before, after)
    ]
    if all(amount == 0 for side in sides for amount in side):
        return x
    return current().apply(ops.Pad(*sides), x, ops.relabel(ops.as_value(fill, x.dtype), ()))


def in_chunks(x: Value, axis: int, size: int) -> Value:
    """`axis` split into (chunks, size), padded with zeros to fill the last chunk."""
    axis %= x.rank
    chunks = dims.ceildiv(x.shape[axis], size)
    padded = pad_axes(x, {}, {axis: chunks * size - x.shape[axis]})
    return ops.relabel(padded, (*x.shape[:axis], chunks, size, *x.shape[axis + 1 :]))


def whole_words(x: Value, axis: int, word: int) -> Value:
    axis %= x.rank
    return ops.flatten(in_chunks(x, axis, word), axis, axis + 2)


def pack(matrix: Value, micro: Microkernel, leading: int) -> Value:
    """`[*leading, ..., depth, columns]` as `[*leading, panels, ..., depth / word, width * word]`."""
    tiled = in_chunks(in_chunks(matrix, -1, micro.width), -3, micro.word)  # [..., depth, word, panels, width]
    ordered = ops.move_axis(ops.move_axis(tiled, -2, leading), -2, -1)
    return ops.flatten(dense(ordered), -2)


def packed_matmul(a: Value, b: Value, target: Target) -> Value:
    micro = choose_microkernel(target, a.dtype, b.shape[-1], b.shape[-2])
    op = PackedMatMul(micro, b.shape[-1])
    return current().apply(op, whole_words(a, -1, micro.word), pack(b, micro, b.rank - 2))


_SHORT_CELL = 63
"""With no more bytes than this in a cell, the cost of each tap's addresses shows."""


def packed_conv(op: ops.Conv, image: Value, filters: Value, target: Target, fill: ops.Operand = 0) -> Value:
    *taps, channels, columns = filters.shape
    before, after = op.before, op.after
    merges = (
        op.groups == 1
        and op.dilations[-1] == 1
        and dims.at_most(channels * image.dtype.itemsize, _SHORT_CELL)
    )
    run = channels * taps[-1] if merges else channels
    micro = choose_microkernel(target, image.dtype, columns // op.groups, run)
    depth = dims.ceildiv(run, micro.word) * micro.word
    if merges:
        # Once the image itself is padded along its last spatial axis, a row of the window is one run.
        # A run that ends inside a word reads on into the next cells, where its weights are zero.
        spare = dims.ceildiv(depth - run, channels)
        image = dense(pad_axes(image, {-2: before[-1]}, {-2: after[-1] + spare}, fill))
        before, after, taps[-1] = (*before[:-1], 0), (*after[:-1], -spare), 1
    else:
        by_group = ops.relabel(image, (*image.shape[:-1], op.groups, channels))
        image = ops.flatten(whole_words(by_group, -1, micro.word), -2)
    filters = whole_words(ops.relabel(filters, (*taps, run, columns)), -2, micro.word)
    grouped = ops.move_axis(ops.relabel(filters, (*taps, depth, op.groups, columns // op.groups)), -2, 0)
    padding = filled(depth * op.groups, fill, image)
    packed = PackedConv(op.size, op.strides, op.dilations, before, after, op.groups, micro, columns)
    return current().apply(packed, image, pack(grouped, micro, 1), padding)


def filled(length: Dim, fill: ops.Operand, like: Value) -> Value:
    return dense(ops.stretch(ops.relabel(ops.as_value(fill, like.dtype), ()), (length,)))
