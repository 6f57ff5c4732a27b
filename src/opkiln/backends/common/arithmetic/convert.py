"""Conversions between element types, with the meaning of `ops.scalar_math.convert`."""

import numpy as np

from opkiln.backends.common.arithmetic import float8
from opkiln.backends.common.arithmetic.lanes import Hardware, L
from opkiln.graph import DType, dtypes
from opkiln.graph.dtypes import bfloat16, float16, float32, float64, uint16, uint32

ROUNDER = 1.5 * 2**23
"""Adding it to a small float32 rounds that to an integer, and leaves the integer in the low bits."""


def computes(dtype: DType) -> bool:
    """Whether kernels can do arithmetic on this type. They can move any type of a fixed width."""
    return dtype.kind in "iub" or dtype in (*dtypes.FLOAT8, float16, bfloat16, float32, float64)


def moves(dtype: DType) -> bool:
    return dtypes.is_number(dtype) or dtype == dtypes.bool_


def converts(source: DType, result: DType) -> bool:
    # A 64-bit integer would round twice on its way to bfloat16.
    return (
        computes(source)
        and computes(result)
        and not (result == bfloat16 and source.kind in "iu" and source.itemsize == 8)
    )


def widen(x: L, target: Hardware) -> L:
    """To the type that arithmetic is done in."""
    if x.dtype in dtypes.FLOAT8:
        if not (target.converts_float16 and float8.fits_float16(x.dtype)):
            return float8.to_float32(x)
        half, factor = float8.as_float16(x)
        return widen(half, target) if factor == 1 else widen(half, target) * factor
    if x.dtype == bfloat16:
        return (x.bits_as(uint16).to(uint32) << 16).bits_as(float32)
    if x.dtype != float16:
        return x
    if target.converts_float16:
        return x.to(float32)
    bits = x.bits_as(uint16).to(uint32)
    moved = (bits & 0x7FFF) << 13
    # Scaling moves the exponent to float32's bias, and normalises subnormals on the way.
    magnitude = (moved >= 0x7C00 << 13).select(
        moved | 0x7F800000, (moved.bits_as(float32) * 2.0**112).bits_as(uint32)
    )
    return (magnitude | (bits & 0x8000) << 16).bits_as(float32)


def convert(x: L, dtype: DType, target: Hardware) -> L:
    if x.dtype == dtype:
        return x
    x = widen(x, target)
    if dtype in (*dtypes.FLOAT8, float16, bfloat16):
        single = x.to(float32) if x.dtype == float32 or x.dtype.itemsize < 4 else _round_to_odd(x.to(float64))
        if dtype in dtypes.FLOAT8:
            return float8.from_float32(single, dtype)
        return _to_bfloat16(single) if dtype == bfloat16 else _to_float16(single, target)
    return _truncate(x, dtype) if x.is_float and dtype.kind in "iu" else x.to(dtype)


def saturating_cast(x: L, dtype: DType, target: Hardware) -> L:
    """As `ops.SaturatingCast`."""
    x = widen(x, target)
    if dtype in dtypes.FLOAT8:
        low, high = dtypes.finite_range(dtype)
        x = x.max(low).min(high)
    return convert(x, dtype, target)


def as_factor(x: L, round_to: DType | None, target: Hardware) -> L:
    """Widened for a product, after rounding if there is a type for that."""
    return widen(x if round_to is None else saturating_cast(x, round_to, target), target)


def quantize(steps: L, zero_point: L, rounding: str) -> L:
    """float32 steps to an 8- or 16-bit type, as `ops.Quantize` does after its division."""
    zero = zero_point.to(dtypes.int32)
    low, high = (end - zero.to(float32) for end in dtypes.finite_range(zero_point.dtype))
    inside = (steps > low).select(steps, low).min(high)
    if rounding == "even":
        whole = (inside + ROUNDER).bits_as(dtypes.int32)
    else:
        whole = (inside + inside.like(np.nextafter(np.float32(0.5), 0)).math("copysign", inside)).to(
            dtypes.int32
        )
    return (whole + zero).to(zero_point.dtype)


def _truncate(x: L, dtype: DType) -> L:
    low, high = dtypes.finite_range(dtype)
    x = x.is_nan().select(0, x).max(low)
    if dtype.itemsize < 4:
        return x.min(high).to(dtypes.int32).to(dtype)
    # `high` may not be a float, so clamp to the one below the first that is too large.
    too_large = x.dtype.type(high + 1)
    return (x >= too_large).select(high, x.min(np.nextafter(too_large, x.dtype.type(0))).to(dtype))


def _round_to_odd(x: L) -> L:
    near = x.to(float32)
    back = near.to(float64)
    toward_zero = near.bits_as(uint32) - (back.abs() > x.abs()).to(uint32)
    return (toward_zero | (~back.equals(x)).to(uint32)).bits_as(float32)


def _to_bfloat16(x: L) -> L:
    bits = x.bits_as(uint32)
    rounded = bits + 0x7FFF + ((bits >> 16) & 1)
    return (x.is_nan().select(bits | 0x400000, rounded) >> 16).to(uint16).bits_as(bfloat16)


def _to_float16(x: L, target: Hardware) -> L:
    if target.converts_float16:
        return x.to(float16)
    size = x.abs()
    bits = size.bits_as(uint32)
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    subnormal = (size + 0.5).bits_as(uint32) & 0x7FF  # the sum's last place is worth 2 ** -24
    magnitude = x.is_nan().select(0x7E00, (size < 2.0**-14).select(subnormal, normal.min(0x7C00)))
    return (magnitude | (x.bits_as(uint32) >> 16) & 0x8000).to(uint16).bits_as(float16)
