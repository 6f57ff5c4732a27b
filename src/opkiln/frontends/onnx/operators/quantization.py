"""Conversions between real and quantized tensors."""

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.onnx.registry import operator
from opkiln.frontends.onnx.tensors import element_type
from opkiln.graph import Dim, Value, current, dims, dtypes
from opkiln.ops.checks import normalize_axis, require_float, require_shape


def _is_per_tensor(parameter: Value) -> bool:
    return current().guards.equal(parameter.size, 1)


def per_axis(parameter: Value, axis: int, rank: int) -> Value:
    """A scale or zero point, ready to broadcast: one number as a scalar, and a vector along `axis`."""
    if _is_per_tensor(parameter):
        return ops.reshape(parameter, ())
    return ops.along(parameter, axis, rank) if parameter.rank == 1 else parameter


def repeat_blocks(parameter: Value, axis: int, block_size: int, length: Dim) -> Value:
    """Each entry along `axis` `block_size` times, up to `length` in all."""
    return ops.take(parameter, ops.iota(length) / block_size, axis)


def _spread(parameter: Value, x: Value, axis: int, block_size: int, what: str) -> Value:
    if block_size < 0:
        raise ModelError(f"block_size cannot be negative: {block_size}")
    if _is_per_tensor(parameter):
        return ops.reshape(parameter, ())
    axis = normalize_axis(0 if x.rank == 1 else axis, x.rank)
    length = x.shape[axis]
    if not block_size:
        require_shape(parameter, (length,), what)
        return ops.along(parameter, axis, x.rank)
    require_shape(parameter, (*x.shape[:axis], dims.ceildiv(length, block_size), *x.shape[axis + 1 :]), what)
    return repeat_blocks(parameter, axis, block_size, length)


@operator("QuantizeLinear", since=10)
@operator("QuantizeLinear", domain="com.microsoft")
def quantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    if zero_point is None:
        zero_point = ops.constant(0, element_type(output_dtype) if output_dtype else dtypes.uint8)
    if output_dtype and element_type(output_dtype) != zero_point.dtype:
        raise ModelError(f"output_dtype is not the zero point's type, {dtypes.name(zero_point.dtype)}")
    division = element_type(precision) if precision else scale.dtype
    if not dtypes.is_float(division):
        division = dtypes.float64  # holds any int32
    elif division.itemsize == 1:
        division = dtypes.float32  # a float8e8m0 scale has no digits to divide in
    x = ops.rounding_cast(x, division)
    scale = _spread(ops.rounding_cast(scale, division), x, axis, block_size, "the scale")
    zero_point = _spread(zero_point, x, axis, block_size, "the zero point")
    if not saturate and zero_point.dtype.name.startswith("float8"):
        steps = ops.widen(ops.rounding_cast(x / scale, division))
        return ops.cast(steps + ops.cast(zero_point, steps.dtype), zero_point.dtype)
    return ops.quantize(x, scale, zero_point)


@operator("DequantizeLinear", since=10)
@operator("DequantizeLinear", domain="com.microsoft")
def dequantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    scale = ops.widen(scale) if scale.dtype.itemsize == 1 else scale
    result = element_type(output_dtype) if output_dtype else scale.dtype
    # A scale that the result's type cannot hold must not overflow or vanish on its own.
    scale = scale if scale.dtype == result else ops.widen(scale)
    scale = _spread(scale, x, axis, block_size, "the scale")
    zero = 0 if zero_point is None else _spread(zero_point, x, axis, block_size, "the zero point")
    return ops.cast(ops.dequantize(x, scale, zero), result)


@operator("DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(x: Value) -> tuple[Value, Value, Value]:
    require_float(x, "dynamic quantization")
    low, high = ops.minimum(ops.reduce("min", x), 0), ops.maximum(ops.reduce("max", x), 0)
    scale = ops.where(ops.equal(low, high), 1, (high - low) / 255)
    zero_point = ops.quantize(-low, scale, ops.constant(0, dtypes.uint8))
    return ops.quantize(x, scale, zero_point), scale, zero_point
