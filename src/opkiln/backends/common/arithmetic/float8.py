"""Conversions between float32 and the four float8 types, in bit operations.

A *code* is the eight bits of a value: a sign, an exponent and a mantissa. A *binade* is the values between
two powers of two. The types differ in their special codes:

    e5m2                 infinities and NaNs, as in float16
    e4m3fn               no infinity; 0x7F and 0xFF are NaN
    e4m3fnuz, e5m2fnuz   no infinity and no negative zero; 0x80 is NaN
"""

import ml_dtypes
import numpy as np

from opkiln.backends.common.arithmetic.lanes import L
from opkiln.graph import DType, dtypes
from opkiln.graph.dtypes import float16, float32, int8, int16, int32, uint8

_SIGN = 0x80
_FLOAT16_NAN = 0x7E00
_FLOAT32_NAN = 0x7FC00000
_FLOAT32_EXPONENT = 0x7F800000
"""The exponent's field, and so also the bits of infinity."""
_FLOAT32_SIGN = -(1 << 31)
_FLOAT32_BIAS = 127
_FLOAT32_MANTISSA_BITS = 23
_OVERFLOW_EXPONENT = 17
"""2 ** 17 is too large for every float8 type."""


def _code(number: float, dtype: DType) -> int:
    return int(np.array(number, np.float32).astype(dtype).view(np.uint8))


def _has_negative_zero(dtype: DType) -> bool:
    """The "fnuz" types spend that code on their one NaN."""
    return _code(np.nan, dtype) != _SIGN


def _is_nan(codes: L, dtype: DType) -> L:
    """Of sign-extended codes, and for a type without infinities."""
    return (codes & 0x7F).equals(0x7F) if _has_negative_zero(dtype) else codes.equals(-_SIGN)


def fits_float16(dtype: DType) -> bool:
    """Whether `as_float16` serves. The top exponent of e5m2fnuz is finite, and float16's is not."""
    return dtype != dtypes.float8_e5m2fnuz


def as_float16(x: L) -> tuple[L, float]:
    """The same fields in a float16, and the factor that makes up for its other bias."""
    info, codes = ml_dtypes.finfo(x.dtype), x.bits_as(int8).to(int16)
    if x.dtype == dtypes.float8_e5m2:
        return (codes << 8).bits_as(float16), 1
    # Extending the sign has put a copy of it in the exponent's spare top bit.
    bits = _is_nan(codes, x.dtype).select(_FLOAT16_NAN, (codes << 7) & ~0x4000)
    return bits.bits_as(float16), 2.0 ** (info.minexp - np.finfo(float16).minexp)


def to_float32(x: L) -> L:
    info = ml_dtypes.finfo(x.dtype)
    codes = x.bits_as(int8).to(int32)
    magnitude = codes & 0x7F
    bias_gap = _FLOAT32_BIAS - (1 - info.minexp)
    normal = (magnitude << (_FLOAT32_MANTISSA_BITS - info.nmant)) + (bias_gap << _FLOAT32_MANTISSA_BITS)
    subnormal = (magnitude.to(float32) * float(info.smallest_subnormal)).bits_as(int32)
    is_subnormal = magnitude < (1 << info.nmant)
    bits = is_subnormal.select(subnormal, normal)
    if x.dtype == dtypes.float8_e5m2:
        bits = (magnitude >= _code(np.inf, x.dtype)).select(bits | _FLOAT32_EXPONENT, bits)
    else:
        bits = _is_nan(codes, x.dtype).select(_FLOAT32_NAN, bits)
    return (bits | (codes & _FLOAT32_SIGN)).bits_as(float32)


def from_float32(x: L, dtype: DType) -> L:
    """To nearest even. What is too large becomes infinity, or NaN in a type that has none."""
    info = ml_dtypes.finfo(dtype)
    absolute = x.abs()
    dropped_bits = _FLOAT32_MANTISSA_BITS - info.nmant
    # The bits of the power of two below the value. Subnormals are spaced as the lowest normal binade is.
    lowest = (_FLOAT32_BIAS + info.minexp) << _FLOAT32_MANTISSA_BITS
    highest = (_FLOAT32_BIAS + _OVERFLOW_EXPONENT) << _FLOAT32_MANTISSA_BITS
    binade = (absolute.bits_as(int32) & _FLOAT32_EXPONENT).max(lowest).min(highest)
    # The last place of `rounder` is worth one step between float8 values in that binade. So adding it does
    # the rounding, and leaves the number of steps in the sum's low bits.
    rounder = binade + (dropped_bits << _FLOAT32_MANTISSA_BITS)
    steps = (absolute + rounder.bits_as(float32)).bits_as(int32) - rounder
    # Each binade above the lowest adds one code for each mantissa.
    code = steps + ((binade >> dropped_bits) - (lowest >> dropped_bits))
    overflow_code = _code(float(info.max), dtype) + 1
    code = code.min(overflow_code)
    sign = (x.bits_as(int32) >> 24) & _SIGN
    if dtype == dtypes.float8_e5m2:
        code = x.is_nan().select(_code(np.nan, dtype), code)
    elif not _has_negative_zero(dtype):
        sign = code.equals(0).select(0, sign)
    return (code | sign).to(uint8).bits_as(dtype)
