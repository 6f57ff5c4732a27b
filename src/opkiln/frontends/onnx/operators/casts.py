"""Conversions between element types."""

import ml_dtypes
import numpy as np
from onnx import TensorProto

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.onnx.registry import operator
from opkiln.frontends.onnx.scope import NodeContext
from opkiln.frontends.onnx.tensors import element_type
from opkiln.graph import DType, TensorType, Value, dtypes
from opkiln.host import casts
from opkiln.host.registry import HostOperator

E8M0: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
_E8M0_BIAS, _E8M0_NAN = 127, 255
_FLOAT64_BIAS, _FLOAT64_FRACTION_BITS = 1023, 52
_CARRIES = {"down": 0, "nearest": 1 << (_FLOAT64_FRACTION_BITS - 1), "up": (1 << _FLOAT64_FRACTION_BITS) - 1}
"""What to add to a float64's bits so that its exponent steps up exactly when this rounding does."""


@operator("Cast")
def cast_1(x: Value, *, to: str, node: NodeContext) -> Value:
    if to not in TensorProto.DataType.keys():  # noqa: SIM118 (it is no dict)
        raise ModelError(f"unknown element type {to!r}")
    return cast(x, to=TensorProto.DataType.Value(to), node=node)


@operator("Cast", since=6)
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up", node: NodeContext) -> Value:
    return _convert(x, element_type(to), bool(saturate), round_mode, node.opset)


@operator("CastLike")
def cast_like(
    x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up", node: NodeContext
) -> Value:
    return _convert(x, like.dtype, bool(saturate), round_mode, node.opset)


@operator("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    dtype = element_type(to)
    if dtypes.string in (x.dtype, dtype) or _bit_width(x.dtype) != _bit_width(dtype):
        raise ModelError(f"cannot read {dtypes.name(x.dtype)} as {dtypes.name(dtype)}")
    if "c" in (x.dtype.kind, dtype.kind):
        return ops.host(casts.bitcast, x, types=[TensorType(dtype, x.shape)], dtype=dtype)[0]
    return ops.bitcast(x, dtype)


def _bit_width(dtype: DType) -> int:
    if dtypes.is_number(dtype):
        return int((ml_dtypes.finfo if dtypes.is_float(dtype) else ml_dtypes.iinfo)(dtype).bits)
    return 8 * dtype.itemsize


def _convert(x: Value, dtype: DType, saturate: bool, round_mode: str, opset: int) -> Value:
    if x.dtype == dtype:
        return ops.rounding_cast(x, dtype)
    if dtype == dtypes.string:
        to_text = casts.floats_to_text if dtypes.is_float(x.dtype) else casts.integers_to_text
        return _cast_on_host(to_text, ops.widen(x), dtype)
    if x.dtype == dtypes.string and dtypes.is_integer(dtype):
        x = _cast_on_host(casts.text_to_integers, x, dtypes.uint64)
    elif x.dtype == dtypes.string:
        x = _cast_on_host(casts.text_to_floats, x, dtypes.float64)
    if dtype == E8M0:
        return _to_power_of_two(x, saturate, round_mode)
    if saturate and dtype.name.startswith("float8"):
        x = _saturate(x, dtype, keep_infinity=opset < 24 and dtype.name.endswith("fnuz"))
    elif dtypes.is_float(x.dtype) and dtypes.is_integer(dtype) and _bit_width(dtype) < 8:
        # Out of range is undefined, and the standard's examples hold whatever `ml_dtypes` makes of it.
        types = [TensorType(dtype, x.shape)]
        return ops.host(casts.cast, ops.widen(x), types=types, dtype=dtype)[0]
    return ops.rounding_cast(x, dtype)


def _saturate(x: Value, dtype: DType, keep_infinity: bool) -> Value:
    """Before opset 24, an infinity is not saturated for the "fnuz" types, and so becomes NaN."""
    # An integer that float32 would round is far beyond any float8.
    wide = x if x.dtype == dtypes.float64 else ops.cast(x, dtypes.float32)
    clipped = ops.clip(wide, *dtypes.finite_range(dtype))
    return ops.where(ops.equal(ops.abs(wide), np.inf), wide, clipped) if keep_infinity else clipped


def _to_power_of_two(x: Value, saturate: bool, round_mode: str) -> Value:
    if round_mode not in _CARRIES:
        raise ModelError(f"round_mode must be 'up', 'down' or 'nearest', not {round_mode!r}")
    size = ops.abs(ops.cast(x, dtypes.float64))
    inside = ops.clip(size, *dtypes.finite_range(E8M0))
    bits = ops.bitcast(inside, dtypes.int64) + _CARRIES[round_mode]
    code = ops.elementwise("shift_right", bits, _FLOAT64_FRACTION_BITS) + (_E8M0_BIAS - _FLOAT64_BIAS)
    is_number = ops.equal(size, size if saturate else inside)
    return ops.bitcast(ops.cast(ops.where(is_number, code, _E8M0_NAN), dtypes.uint8), E8M0)


def _cast_on_host(conversion: HostOperator, x: Value, dtype: DType) -> Value:
    return ops.host(conversion, x, types=[TensorType(dtype, x.shape)], label="cast")[0]
