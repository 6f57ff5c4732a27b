"""Element types. They are NumPy's own dtypes; the narrow ones come from `ml_dtypes`."""

from functools import cache

import ml_dtypes
import numpy as np

from opkiln.host.kinds import OPAQUE

DType = np.dtype

bool_: DType = np.dtype(np.bool_)
int8: DType = np.dtype(np.int8)
int16: DType = np.dtype(np.int16)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
uint8: DType = np.dtype(np.uint8)
uint16: DType = np.dtype(np.uint16)
uint32: DType = np.dtype(np.uint32)
uint64: DType = np.dtype(np.uint64)
float16: DType = np.dtype(np.float16)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)
string: DType = np.dtype(object)

float8_e4m3fn: DType = np.dtype(ml_dtypes.float8_e4m3fn)
float8_e4m3fnuz: DType = np.dtype(ml_dtypes.float8_e4m3fnuz)
float8_e5m2: DType = np.dtype(ml_dtypes.float8_e5m2)
float8_e5m2fnuz: DType = np.dtype(ml_dtypes.float8_e5m2fnuz)
FLOAT8 = float8_e4m3fn, float8_e4m3fnuz, float8_e5m2, float8_e5m2fnuz
"""The one-byte floats that have a sign, a zero and a mantissa."""

opaque: DType = OPAQUE


@cache
def is_float(dtype: DType) -> bool:
    return dtype.name.startswith(("float", "bfloat"))


@cache
def is_integer(dtype: DType) -> bool:
    return dtype.name.startswith(("int", "uint"))


@cache
def is_signed(dtype: DType) -> bool:
    return dtype.name.startswith("int")


def is_number(dtype: DType) -> bool:
    return is_float(dtype) or is_integer(dtype)


def arithmetic_type(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is done before the result is rounded back."""
    if is_float(dtype) and dtype.itemsize < 4:
        return float32
    if is_integer(dtype) and dtype.kind not in "iu":
        return int8 if is_signed(dtype) else uint8
    return dtype


def finite_range(dtype: DType) -> tuple[float, float]:
    """The lowest and highest finite values; Python integers for an integer type."""
    if dtype == bool_:
        return 0, 1
    if is_float(dtype):
        floats = ml_dtypes.finfo(dtype)
        return float(floats.min), float(floats.max)
    integers = ml_dtypes.iinfo(dtype)
    return int(integers.min), int(integers.max)


def extremes(dtype: DType) -> tuple[float, float]:
    """The identities of `max` and of `min`: infinities for a float, the range's ends otherwise."""
    return (-np.inf, np.inf) if is_float(dtype) else finite_range(dtype)


def name(dtype: DType) -> str:
    return {string: "string", opaque: "opaque"}.get(dtype, dtype.name)
