"""Rounding to a narrow type the way low-precision arithmetic does: saturating, and perhaps at random."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import ml_dtypes
import numpy as np

from opkiln.graph import DType, Value, dtypes
from opkiln.graph.dtypes import float32, uint32
from opkiln.ops import arithmetic, scalar_math
from opkiln.ops.arithmetic import (
    Pointwise,
    bitcast,
    cast,
    elementwise,
    floor,
    maximum,
    pointwise,
    where,
    widen,
)

Bits = TypeVar("Bits", Value, np.ndarray)
_RANDOM_BITS = 24
"""As many as a float32 holds."""


@dataclass(frozen=True)
class SaturatingCast(Pointwise):
    """A cast between floats. float8 saturates, infinity included; wider types overflow as usual."""

    dtype: DType

    def result_type(self, *operands: Value) -> DType:
        return self.dtype

    def reference(self, x: np.ndarray) -> np.ndarray:
        if self.dtype in dtypes.FLOAT8:
            x = np.clip(x.astype(np.float64), *dtypes.finite_range(self.dtype))
        return scalar_math.convert(x, self.dtype)


def round_to_nearest(x: Value, dtype: DType) -> Value:
    """Of a float, with ties to even. float8 and integers saturate."""
    if dtypes.is_integer(dtype):
        return cast(arithmetic.round(widen(x)), dtype)
    return x if x.dtype == dtype else pointwise(SaturatingCast(dtype), x)


def round_at_random(x: Value, dtype: DType, keys: Sequence[Value]) -> Value:
    """Stochastic rounding: to one of the two neighbours in `dtype`, the nearer one more often.

    The random bits are a hash of the sum of `keys`, which are uint32 and broadcast against `x`.
    """
    magnitude, bits = arithmetic.abs(x), bitcast(cast(x, float32), uint32)
    gap = _gap(bits, dtype, x.dtype)
    # Starting from zeros in the shape of `x` lets the whole sum fuse, with no partial sum in memory.
    zeros = bits & 0
    noise = _shifted(scramble(sum(keys, zeros)), 32 - _RANDOM_BITS)
    uniform = cast(cast(noise, dtypes.int32), x.dtype) * 2.0**-_RANDOM_BITS  # from 0 up to 1
    steps = magnitude / gap
    below = floor(steps)
    rounded = where(uniform < steps - below, below + 1, below) * gap
    is_inexact = below < steps  # false for infinity and NaN too
    return round_to_nearest(where(is_inexact, where(x < 0, -rounded, rounded), x), dtype)


def scramble(bits: Bits) -> Bits:
    """A permutation of uint32 in which every bit of the result depends on every bit given."""
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):  # the constants are Chris Wellons' lowbias32
        bits = (bits ^ _shifted(bits, shift)) * factor
    return bits ^ _shifted(bits, 16)


def _shifted(bits: Bits, places: int) -> Bits:
    return elementwise("shift_right", bits, places) if isinstance(bits, Value) else bits >> places


def _gap(bits: Value, dtype: DType, result: DType) -> Value:
    """The distance between the values of `dtype` around the float32 with these bits."""
    if dtypes.is_integer(dtype):
        return arithmetic.as_value(1, result)
    info = ml_dtypes.finfo(dtype)
    power = bitcast(bits & 0x7F800000, float32)  # the exponent alone: the power of two below the value
    return cast(maximum(power, float(info.smallest_normal)) * float(info.eps), result)
