"""Padding and splitting operands. These are ordinary nodes: folded for weights, and copies for the rest."""

from opkiln import ops
from opkiln.graph import Dim, Value, current, dims


def pad_axis(x: Value, axis: int, before: Dim, after: Dim, fill: ops.Operand = 0) -> Value:
    """By amounts that are known not to be negative, and so need no guard."""
    if before == 0 and after == 0:
        return x

    def on_axis(amount: Dim) -> tuple[Dim, ...]:
        return tuple(amount if i == axis % x.rank else 0 for i in range(x.rank))

    scalar = ops.relabel(ops.as_value(fill, x.dtype), ())
    return current().apply(ops.Pad(on_axis(before), on_axis(after)), x, scalar)


def pad_to_multiple(x: Value, axis: int, multiple: int) -> Value:
    """With zeros at the end of `axis`."""
    length = x.shape[axis]
    return pad_axis(x, axis, 0, dims.ceildiv(length, multiple) * multiple - length)


def in_chunks(x: Value, axis: int, size: int) -> Value:
    """`axis` split into (chunks, size), padded with zeros to fill the last chunk."""
    axis %= x.rank
    chunks = dims.ceildiv(x.shape[axis], size)
    return ops.relabel(pad_to_multiple(x, axis, size), (*x.shape[:axis], chunks, size, *x.shape[axis + 1 :]))
