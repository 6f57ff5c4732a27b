"""Small unsigned codes stored end to end in words, the least significant bit first."""

import math

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.onnx.registry import operator
from opkiln.frontends.onnx.tensors import element_type
from opkiln.graph import Dim, DType, Value, dims, dtypes
from opkiln.ops.checks import require_equal


def _split_digits(x: Value, radix: int, count: int) -> Value:
    """Each element as `count` digits, the least significant first, end to end along the last axis."""
    x = ops.unsqueeze(x, -1)
    if count == 1:
        digits = x
    elif radix.bit_count() == 1:
        shifts = [i * (radix.bit_length() - 1) for i in range(count)]
        digits = ops.elementwise("shift_right", x, ops.constant(shifts, x.dtype)) & (radix - 1)
    else:
        digits = ops.rem(x / _powers(radix, count, x.dtype), radix)
    return ops.flatten(digits, -2)


def join_digits(digits: Value, radix: int, count: int, dtype: DType) -> Value:
    """The inverse of `_split_digits`. Missing digits at the end are 0."""
    *outer, length = digits.shape
    numbers = dims.ceildiv(length, count)
    padded = ops.pad(digits, [0] * digits.rank, [0] * len(outer) + [numbers * count - length])
    rows = ops.cast(ops.relabel(padded, (*outer, numbers, count)), dtype)
    return ops.reduce("add", rows * _powers(radix, count, dtype), [-1])


def _powers(radix: int, count: int, dtype: DType) -> Value:
    return ops.constant([radix**i for i in range(count)], dtype)


def unpack_bits(words: Value, width: int, count: Dim, dtype: DType = dtypes.uint8) -> Value:
    """The first `count` fields of `width` bits along the last axis."""
    word_width = 8 * words.dtype.itemsize
    piece = math.gcd(width, word_width)
    pieces = _split_digits(words, 1 << piece, word_width // piece)
    pieces = ops.narrow(pieces, -1, 0, count * (width // piece))
    if piece == width:
        return ops.cast(pieces, dtype)
    return join_digits(pieces, 1 << piece, width // piece, dtype)


def _grouping(bits: int | None, radix: int | None, group_size: int | None) -> tuple[int, int, int]:
    """The radix of a code, the codes in a group, and the bits that a group takes."""
    if bits is not None and radix is None and group_size is None:
        if not 1 <= bits <= 8:
            raise ModelError(f"bits must be from 1 to 8, not {bits}")
        return 1 << bits, 1, bits
    if bits is not None or radix is None or group_size is None:
        raise ModelError("expected either bits, or both radix and group_size")
    if not (2 <= radix <= 256 and 1 <= group_size < 63 and radix**group_size < 1 << 63):
        raise ModelError(f"groups of {group_size} codes of radix {radix} are out of range")
    return radix, group_size, (radix**group_size - 1).bit_length()


def _require_word_type(dtype: DType) -> None:
    if dtype not in (dtypes.uint8, dtypes.uint32):
        raise ModelError(f"words must be uint8 or uint32, not {dtypes.name(dtype)}")


@operator("Pack", since=29)
def pack(
    x: Value,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
    output_type: int = 2,
) -> Value:
    radix, group_size, width = _grouping(bits, radix, group_size)
    word = element_type(output_type)
    _require_word_type(word)
    groups = join_digits(ops.move_axis(x, axis, -1), radix, group_size, dtypes.int64)
    words = join_digits(_split_digits(groups, 2, width), 2, 8 * word.itemsize, word)
    return ops.move_axis(words, -1, axis)


@operator("Unpack", since=29)
def unpack(
    x: Value,
    count: Value,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> Value:
    radix, group_size, width = _grouping(bits, radix, group_size)
    _require_word_type(x.dtype)
    words, length = ops.move_axis(x, axis, -1), ops.dim_of(count)
    group_count = dims.ceildiv(length, group_size)
    needed = dims.ceildiv(group_count * width, 8 * x.dtype.itemsize)
    require_equal(words.shape[-1], needed, "the words given and those that the count needs")
    groups = unpack_bits(words, width, group_count, dtypes.uint8 if width <= 8 else dtypes.int64)
    codes = ops.narrow(_split_digits(groups, radix, group_size), -1, 0, length)
    return ops.move_axis(ops.cast(codes, dtypes.uint8), -1, axis)
