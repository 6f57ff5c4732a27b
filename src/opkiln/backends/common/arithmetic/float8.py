"""Conversions between float32 and the four float8 types, in bit operations."""

import ml_dtypes
import numpy as np

from opkiln.backends.common.arithmetic.lanes import L
from opkiln.graph import DType, dtypes
from opkiln.graph.dtypes import float16, float32, int8, int16, int32, uint8

_SIGN = 0x80
_NAN_BITS, _INFINITY_BITS = 0x7FC00000, 0x7F800000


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
    kind, codes = ml_dtypes.finfo(x.dtype), x.bits_as(int8).to(int16)
    if x.dtype == dtypes.float8_e5m2:
        return (codes << 8).bits_as(float16), 1
    # Extending the sign has put a copy of it in the exponent's spare top bit.
    bits = _is_nan(codes, x.dtype).select(0x7E00, (codes << 7) & ~0x4000)
    return bits.bits_as(float16), 2.0 ** (kind.minexp - np.finfo(float16).minexp)


def to_float32(x: L) -> L:
    kind, codes = ml_dtypes.finfo(x.dtype), x.bits_as(int8).to(int32)
    size = codes & 0x7F
    normal = (size << 23 - kind.nmant) + (126 + kind.minexp << 23)
    subnormal = (size.to(float32) * float(kind.smallest_subnormal)).bits_as(int32)
    bits = (size < 1 << kind.nmant).select(subnormal, normal)
    if x.dtype == dtypes.float8_e5m2:
        bits = (size >= _code(np.inf, x.dtype)).select(bits | _INFINITY_BITS, bits)
    else:
        bits = _is_nan(codes, x.dtype).select(_NAN_BITS, bits)
    return (bits | codes & -(1 << 31)).bits_as(float32)


def from_float32(x: L, dtype: DType) -> L:
    """To nearest even. What is too large becomes infinity, or NaN in a type that has none."""
    kind = ml_dtypes.finfo(dtype)
    size, dropped = x.abs(), 23 - kind.nmant
    # Adding a power of two whose last place is the gap between float8 values does the rounding. The sum's
    # low bits then count gaps, and each binade below has as many codes as there are mantissas.
    binade = (size.bits_as(int32) & _INFINITY_BITS).max(127 + kind.minexp << 23).min(127 + 17 << 23)
    rounder = binade + (dropped << 23)
    gaps = (size + rounder.bits_as(float32)).bits_as(int32) - rounder
    code = gaps + ((binade >> dropped) - (127 + kind.minexp << kind.nmant))
    code = code.min(_code(float(kind.max), dtype) + 1)
    sign = (x.bits_as(int32) >> 24) & _SIGN
    if dtype == dtypes.float8_e5m2:
        code = x.is_nan().select(_code(np.nan, dtype), code)
    elif not _has_negative_zero(dtype):
        sign = code.equals(0).select(0, sign)
    return (code | sign).to(uint8).bits_as(dtype)
