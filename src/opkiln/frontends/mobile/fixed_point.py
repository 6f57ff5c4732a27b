"""The fixed-point arithmetic of TFLite's integer recurrences, bit for bit.

A recurrence feeds its rounding errors back, so computing it in floats drifts by many steps. Values here
are int64, which holds every intermediate product. "Qn" has n integer bits beside the sign.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from opkiln import ops
from opkiln.errors import UnsupportedError
from opkiln.graph import DType, Value, dtypes

ONE = (1 << 15) - 1
"""The nearest that a 16-bit Q0 number comes to 1."""


def as_int64(x: Value) -> Value:
    return ops.cast(x, dtypes.int64)


def saturate(x: Value, dtype: DType = dtypes.int16) -> Value:
    return ops.clip(x, *dtypes.finite_range(dtype))


def shift_down(x: Value, bits: Value | int) -> Value:
    """`x / 2**bits`, with halves rounded away from zero."""
    count = ops.as_value(bits, dtypes.int64)
    half = _right(_left(1, count), 1)
    return _right(x + ops.where(x < 0, ops.maximum(half - 1, 0), half), count)


def multiply(a: Value, b: Value | int, bits: int = 32) -> Value:
    """The product of two fixed-point numbers of this width, with halves rounded up. Qm times Qn is Q(m+n)."""
    return _right(a * b + (1 << (bits - 2)), bits - 1)


def ratio(a: float, b: float, unit: float) -> float:
    """`a * b / unit` in float32, whose rounding decides a multiplier's last bits."""
    with np.errstate(all="ignore"):
        return float(np.float32(a) * np.float32(b) / np.float32(unit))


def rescale(x: Value, factors: Sequence[float]) -> Value:
    """Times a real factor, or one for each index of the last axis, held as a 31-bit mantissa and a shift."""
    if not all(0 <= factor < 1 << 30 for factor in factors):
        raise UnsupportedError(
            f"the scales call for a factor of {max(factors)}, which fixed point cannot hold"
        )
    mantissas, exponents = np.array([_split(factor) for factor in factors], np.int64).T
    if exponents.max() > 0:
        x = saturate(x * ops.constant(1 << np.maximum(exponents, 0)), dtypes.int32)
    return shift_down(multiply(x, ops.constant(mantissas)), ops.constant(np.maximum(-exponents, 0)))


def divide_by_root(x: Value, square: Value) -> Value:
    """`x / sqrt(square)`, for a square below 2**31, by five steps of Newton's method in 32-bit Q3."""
    large = square >= 1 << 29
    scaled = ops.where(large, _right(square, 2), square)
    exponent = as_int64(large) + 11
    for pairs in (8, 4, 2, 1):  # multiply by powers of 4 until it lies between 2**27 and 2**29
        fits = scaled < 1 << (29 - 2 * pairs)
        scaled = ops.where(fits, _left(scaled, 2 * pairs), scaled)
        exponent = exponent - as_int64(fits) * pairs
    half = shift_down(_right(scaled, 1), 1)
    root = ops.constant(1 << 28, dtypes.int64)
    for _ in range(5):
        cube = saturate(multiply(multiply(root, root), root) * 64, dtypes.int32)
        root = (multiply(root, 3 << 27) - multiply(half, cube)) * 8
    mantissa = _left(multiply(root, round(math.sqrt(0.5) * 2**31)), ops.maximum(-exponent, 0))
    return ops.where(square > 1, shift_down(multiply(x, mantissa), ops.maximum(exponent, 0)), x)


def sigmoid(x: Value) -> Value:
    """From 16-bit Q3 to Q0."""
    return _look_up(_sigmoid_table(), x)


def tanh(x: Value, integer_bits: int = 3) -> Value:
    """From 16 bits to Q0."""
    return _look_up(_tanh_table(integer_bits), x)


def _left(x: Value | int, bits: Value | int) -> Value:
    return ops.elementwise("shift_left", x, bits)


def _right(x: Value, bits: Value | int) -> Value:
    return ops.elementwise("shift_right", x, bits)


def _split(factor: float) -> tuple[int, int]:
    fraction, exponent = math.frexp(factor)
    mantissa = math.floor(fraction * 2**31 + 0.5)
    if mantissa == 1 << 31:
        mantissa, exponent = mantissa // 2, exponent + 1
    return (0, 0) if exponent < -31 else (mantissa, exponent)


# The two curves are tabulated for all 65,536 inputs, by gemmlowp's 16-bit method: its errors, of up to a
# dozen steps, are part of the expected result.

_INPUTS = np.arange(-(1 << 15), 1 << 15)


def _look_up(table: np.ndarray, x: Value) -> Value:
    return as_int64(ops.take(ops.constant(table), x + (1 << 15)))


@cache
def _sigmoid_table() -> np.ndarray:
    upper = np.minimum(2 * _twice_reciprocal(_decay(np.abs(_INPUTS), 3)), ONE)
    return np.select([_INPUTS > 0, _INPUTS < 0], [upper, ONE - upper], 1 << 14).astype(np.int16)


@cache
def _tanh_table(integer_bits: int) -> np.ndarray:
    quarter = _twice_reciprocal(_decay(np.abs(_INPUTS), integer_bits + 1)) - (1 << 13)
    return (np.sign(_INPUTS) * np.minimum(4 * quarter, ONE)).astype(np.int16)


def _times(a: np.ndarray, b: np.ndarray | int) -> np.ndarray:
    return (a * b + (1 << 14)) >> 15


def _decay(x: np.ndarray, integer_bits: int) -> np.ndarray:
    """`exp(-x)` in Q0 for positive x: a series up to a quarter, and a factor for each bit above."""
    quarter = 1 << (13 - integer_bits)
    quarters, rest = np.divmod(x - 1, quarter)
    t = (1 << 12) - ((rest + 1) << integer_bits)  # the distance from -1/8
    square = _times(t, t)
    higher = _times(((_times(square, square) + 2) >> 2) + _times(square, t), round(2**15 / 3)) + square
    middle = round(math.exp(-1 / 8) * 2**15)
    result = np.minimum(middle + _times(t + ((higher + 1) >> 1), middle), ONE)
    for bit in range(integer_bits + 2):
        factor = round(math.exp(-(2.0**bit) / 4) * 2**15)
        result = np.where((quarters >> bit) & 1, _times(result, factor), result)
    return result


def _twice_reciprocal(x: np.ndarray) -> np.ndarray:
    """`2 / (1 + x)` in Q2 for x in Q0, by three steps of Newton's method."""
    half = (x + ONE + 1) >> 1
    guess = round(48 / 17 * 2**13) + _times(half, round(-32 / 17 * 2**13))
    for _ in range(3):
        guess = guess + 4 * _times(guess, (1 << 13) - _times(half, guess))
    return guess
