"""DequantizePacked: the block formats of GGUF files.

A decoder takes `[blocks, bytes]` and gives `[blocks, elements]` in float32. Codes are float32 as soon
as they are unpacked, so that the high bits of one are joined to its low bits by plain arithmetic.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from opkiln import ops
from opkiln.errors import ModelError, UnsupportedError
from opkiln.frontends.onnx.operators.packing import join_digits
from opkiln.frontends.onnx.registry import operator
from opkiln.frontends.onnx.tensors import element_type
from opkiln.graph import DType, Value, dtypes
from opkiln.ops.checks import require_shape

_NONLINEAR_LEVELS = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
_DOUBLED_FLOAT4 = [sign * level for sign in (1, -1) for level in (0, 1, 2, 3, 4, 6, 8, 12)]


class BlockReader:
    """Reads the fields of all blocks at once, in the order in which they are stored."""

    def __init__(self, blocks: Value) -> None:
        self._blocks = blocks
        self._offset = 0

    def raw(self, count: int) -> Value:
        self._offset += count
        return ops.narrow(self._blocks, 1, self._offset - count, count)

    def number(self, dtype: DType = dtypes.float16) -> Value:
        bits = join_digits(self.raw(dtype.itemsize), 256, dtype.itemsize, np.dtype(f"u{dtype.itemsize}"))
        return _real(ops.bitcast(bits, dtype))

    def signed(self, count: int) -> Value:
        return _real(ops.bitcast(self.raw(count), dtypes.int8))

    def codes(self, count: int, bits: int, run: int) -> Value:
        """A `run` of bytes holds as many codes in its lowest bits, the next ones above them, and so on."""
        runs = count * bits // 8 // run
        stored = ops.relabel(self.raw(runs * run), (self._blocks.shape[0], runs, 1, run))
        shifts = ops.constant(np.arange(0, 8, bits)[:, None], dtypes.uint8)
        mask = (1 << bits) - 1
        return _real(ops.flatten(ops.elementwise("shift_right", stored, shifts) & mask, 1))

    def trits(self, count: int, run: int) -> Value:
        """As `codes`, where a byte is a fraction whose ternary digits are the codes."""
        powers = ops.constant(3 ** np.arange(count // run)[:, None], dtypes.uint8)
        fractions = ops.unsqueeze(self.raw(run), 1) * powers  # wraps, which drops the earlier digits
        return ops.floor(_real(ops.flatten(fractions, 1)) * (3 / 256))


def _real(x: Value) -> Value:
    return ops.cast(x, dtypes.float32)


def _look_up(table: list[int] | np.ndarray, codes: Value) -> Value:
    return ops.take(ops.constant(table, dtypes.float32), ops.cast(codes, dtypes.int64))


def _scaled(codes: Value, scales: Value, offsets: Value | None = None) -> Value:
    """Each scale, and each offset taken away after it, serves an equal share of the block."""
    groups = ops.relabel(codes, (*scales.shape, codes.shape[1] // scales.shape[1]))
    values = groups * ops.unsqueeze(scales, -1)
    return ops.flatten(values if offsets is None else values - ops.unsqueeze(offsets, -1), 1)


class BlockFormat(NamedTuple):
    elements: int
    size: int
    decode: Callable[[BlockReader], Value]


def _five_bit_codes(read: BlockReader) -> Value:
    return 16 * read.codes(32, 1, 1) + read.codes(32, 4, 16)


def _q4_1(read: BlockReader) -> Value:
    scale, low = read.number(), read.number()
    return scale * read.codes(32, 4, 16) + low


def _q5_1(read: BlockReader) -> Value:
    scale, low = read.number(), read.number()
    return scale * _five_bit_codes(read) + low


def _q8_1(read: BlockReader) -> Value:
    scale, _total = read.number(), read.number()
    return scale * read.signed(32)


def _q2_k(read: BlockReader) -> Value:
    scales, offsets = ops.split(read.codes(32, 4, 16), 1, 2)
    codes = read.codes(256, 2, 32)
    return _scaled(codes, read.number() * scales, read.number() * offsets)


def _q3_k(read: BlockReader) -> Value:
    codes = 4 * read.codes(256, 1, 32) + read.codes(256, 2, 32) - 4
    scales = read.codes(16, 4, 8) + 16 * read.codes(16, 2, 4) - 32
    return _scaled(codes, read.number() * scales)


def _six_bit_scales(read: BlockReader) -> list[Value]:
    """Eight scales and eight offsets. The last four of each keep their top bits above the first four."""
    units = read.number(), read.number()
    firsts = read.raw(4), read.raw(4)
    nibbles = ops.split(read.codes(8, 4, 4), 1, 2)
    return [
        unit * ops.concat([_real(first & 63), last + 16 * _real(first / 64)], 1)
        for unit, first, last in zip(units, firsts, nibbles, strict=True)
    ]


def _q4_k(read: BlockReader) -> Value:
    scales, offsets = _six_bit_scales(read)
    return _scaled(read.codes(256, 4, 32), scales, offsets)


def _q5_k(read: BlockReader) -> Value:
    scales, offsets = _six_bit_scales(read)
    return _scaled(16 * read.codes(256, 1, 32) + read.codes(256, 4, 32), scales, offsets)


def _q6_k(read: BlockReader) -> Value:
    codes = read.codes(256, 4, 64) + 16 * read.codes(256, 2, 32) - 32
    return _scaled(codes, read.signed(16) * read.number())


def _iq4_xs(read: BlockReader) -> Value:
    scales = read.number() * (16 * read.codes(8, 2, 1) + read.codes(8, 4, 1) - 32)
    return _scaled(_look_up(_NONLINEAR_LEVELS, read.codes(256, 4, 16)), scales)


def _tq1_0(read: BlockReader) -> Value:
    return (ops.concat([read.trits(160, 32), read.trits(80, 16), read.trits(16, 4)], 1) - 1) * read.number()


def _mxfp4(read: BlockReader) -> Value:
    halved_scale = _look_up(np.ldexp(0.5, np.arange(256) - 127), read.raw(1))
    return halved_scale * _look_up(_DOUBLED_FLOAT4, read.codes(32, 4, 16))


def _nvfp4(read: BlockReader) -> Value:
    magnitudes = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    # A scale's sign bit is ignored. The two codes that would be NaN stand for 0 and 480.
    scale_table = np.concatenate([magnitudes, [0], magnitudes, [480]])
    halved_scales = _look_up(scale_table / 2, read.raw(4))
    return _scaled(_look_up(_DOUBLED_FLOAT4, read.codes(64, 4, 8)), halved_scales)


FORMATS = {
    "gguf:q1_0": BlockFormat(128, 18, lambda read: read.number() * (2 * read.codes(128, 1, 1) - 1)),
    "gguf:q2_0": BlockFormat(64, 18, lambda read: read.number() * (read.codes(64, 2, 1) - 1)),
    "gguf:q4_0": BlockFormat(32, 18, lambda read: read.number() * (read.codes(32, 4, 16) - 8)),
    "gguf:q4_1": BlockFormat(32, 20, _q4_1),
    "gguf:q5_0": BlockFormat(32, 22, lambda read: read.number() * (_five_bit_codes(read) - 16)),
    "gguf:q5_1": BlockFormat(32, 24, _q5_1),
    "gguf:q8_0": BlockFormat(32, 34, lambda read: read.number() * read.signed(32)),
    "gguf:q8_1": BlockFormat(32, 36, _q8_1),
    "gguf:q2_k": BlockFormat(256, 84, _q2_k),
    "gguf:q3_k": BlockFormat(256, 110, _q3_k),
    "gguf:q4_k": BlockFormat(256, 144, _q4_k),
    "gguf:q5_k": BlockFormat(256, 176, _q5_k),
    "gguf:q6_k": BlockFormat(256, 210, _q6_k),
    "gguf:q8_k": BlockFormat(256, 292, lambda read: read.number(dtypes.float32) * read.signed(256)),
    "gguf:iq4_nl": BlockFormat(
        32, 18, lambda read: read.number() * _look_up(_NONLINEAR_LEVELS, read.codes(32, 4, 16))
    ),
    "gguf:iq4_xs": BlockFormat(256, 136, _iq4_xs),
    "gguf:tq1_0": BlockFormat(256, 54, _tq1_0),
    "gguf:tq2_0": BlockFormat(256, 66, lambda read: (read.codes(256, 2, 32) - 1) * read.number()),
    "gguf:mxfp4": BlockFormat(32, 17, _mxfp4),
    "gguf:nvfp4": BlockFormat(64, 36, _nvfp4),
}
"""All but the iq1, iq2 and iq3 formats, which need large codebooks."""


@operator("DequantizePacked", since=29)
def dequantize_packed(x: Value, *, format: str, shape: list[int], output_dtype: int = 1) -> Value:
    if format not in FORMATS:
        raise UnsupportedError(f"format {format!r} is not supported")
    elements, size, decode = FORMATS[format]
    if not shape or min(shape) < 0 or shape[-1] % elements:
        raise ModelError(f"shape {shape} does not end in whole blocks of {elements} elements")
    if x.dtype != dtypes.uint8:
        raise ModelError(f"the packed data must be uint8, not {dtypes.name(x.dtype)}")
    count = math.prod(shape) // elements
    require_shape(x, (count * size,), "the packed data")
    values = decode(BlockReader(ops.relabel(x, (count, size))))
    return ops.cast(ops.relabel(values, tuple(shape)), element_type(output_dtype))
