"""Matrix products and convolutions of quantized tensors, summed exactly in int32."""

from typing import Any

from opkiln import ops
from opkiln.frontends.onnx.operators.quantization import per_axis
from opkiln.frontends.onnx.operators.windows import geometry
from opkiln.frontends.onnx.registry import operator
from opkiln.graph import Value, dtypes


def _centered(x: Value, zero_point: Value | None, axis: int) -> Value:
    zero = 0 if zero_point is None else per_axis(zero_point, axis, x.rank)
    if dtypes.is_float(x.dtype):
        return ops.dequantize(x, 1.0, zero)
    return ops.center(x, zero)


def combined_scale(rows: Value, columns: Value, rank: int) -> Value:
    """What one unit of an integer product of that rank is worth."""
    return per_axis(ops.widen(rows), -2, rank) * per_axis(ops.widen(columns), -1, rank)


def requantize(sums: Value, scale: Value, y_scale: Value, y_zero_point: Value) -> Value:
    """Sums whose unit is worth `scale`, in the result's quantization."""
    factor = scale / per_axis(ops.widen(y_scale), -2, sums.rank)
    return ops.quantize(ops.cast(sums, dtypes.float32) * factor, 1.0, per_axis(y_zero_point, -2, sums.rank))


@operator("MatMulInteger", since=10)
def matmul_integer(
    a: Value, b: Value, a_zero_point: Value | None = None, b_zero_point: Value | None = None
) -> Value:
    left, right = _centered(a, a_zero_point, -2), _centered(b, b_zero_point, -1)
    if left.dtype != right.dtype:  # float8 by an integer
        left, right = ops.cast(left, dtypes.float32), ops.cast(right, dtypes.float32)
    return ops.matmul(left, right)


@operator("QLinearMatMul", since=10)
def qlinear_matmul(
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
) -> Value:
    sums = matmul_integer(a, b, a_zero_point, b_zero_point)
    return requantize(sums, combined_scale(a_scale, b_scale, sums.rank), y_scale, y_zero_point)


def _conv_sums(
    x: Value,
    w: Value,
    x_zero_point: Value | None,
    w_zero_point: Value | None,
    *,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    **window: Any,
) -> Value:
    """Channels-first in, channels-last out."""
    image = _centered(ops.move_axis(x, 1, -1), x_zero_point, -1)
    filters = _centered(ops.transpose(w, [*range(2, w.rank), 1, 0]), w_zero_point, -1)
    return ops.conv(image, filters, group, **geometry(x, w.shape[2:], **window))


@operator("ConvInteger", since=10, rest=[_conv_sums, geometry])
def conv_integer(
    x: Value, w: Value, x_zero_point: Value | None = None, w_zero_point: Value | None = None, **window: Any
) -> Value:
    return ops.move_axis(_conv_sums(x, w, x_zero_point, w_zero_point, **window), -1, 1)


@operator("QLinearConv", since=10, rest=[_conv_sums, geometry])
@operator("QLinearConv", domain="com.microsoft", rest=[_conv_sums, geometry])
def qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    w: Value,
    w_scale: Value,
    w_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    bias: Value | None = None,
    *,
    channels_last: int = 0,
    **window: Any,
) -> Value:
    x = ops.move_axis(x, -1, 1) if channels_last else x
    sums = _conv_sums(x, w, x_zero_point, w_zero_point, **window)
    sums = sums if bias is None else sums + bias
    y = requantize(sums, combined_scale(x_scale, w_scale, sums.rank), y_scale, y_zero_point)
    return y if channels_last else ops.move_axis(y, -1, 1)
