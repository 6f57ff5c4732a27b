"""The QLinear family: a standard operator between a dequantization and a quantization."""

from collections.abc import Sequence
from typing import Any

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.onnx.operators.microsoft import channels_last as layouts
from opkiln.frontends.onnx.operators.microsoft.domain import microsoft, standard
from opkiln.frontends.onnx.operators.quantization import dequantize_linear, quantize_linear
from opkiln.frontends.onnx.scope import NodeContext
from opkiln.graph import DType, Value


def _unquantized(
    node: NodeContext, inputs: list[Value | None], attributes: dict[str, Any], opset: int = 17
) -> Value:
    """The standard operator that `node` is named after."""
    return standard(node.syntax.op_type.removeprefix("QLinear"), node, inputs, attributes, opset)


def _quantized(y: Value, scale: Value, zero_point: Value | None, dtype: DType) -> Value:
    return quantize_linear(y, scale, ops.constant(0, dtype) if zero_point is None else zero_point)


def _real_operands(triples: Sequence[Value | None]) -> list[Value]:
    """From tensors that are each followed by their scale and zero point."""
    if not triples or len(triples) % 3:
        raise ModelError("each operand must be followed by its scale and its zero point")
    operands = []
    for start in range(0, len(triples), 3):
        codes, scale, zero_point = triples[start : start + 3]
        if codes is None or scale is None:
            raise ModelError(f"operand {start // 3} or its scale is missing")
        operands.append(dequantize_linear(codes, scale, zero_point))
    return operands


def _split_off_result(
    inputs: Sequence[Value | None], operands: int
) -> tuple[list[Value], Value, Value | None]:
    """The real operands, and the result's scale and zero point, which follow theirs."""
    rest = inputs[3 * operands :]
    scale = rest[0] if rest else None
    zero_point = rest[1] if len(rest) > 1 else None
    if scale is None or any(rest[2:]):
        raise ModelError(
            f"expected {operands} operands with scales and zero points, then those of the result"
        )
    return _real_operands(inputs[: 3 * operands]), scale, zero_point


@microsoft("QLinearSigmoid")
@microsoft("QLinearLeakyRelu")
@microsoft("QLinearSoftmax")
@microsoft("QLinearReduceMean")
@microsoft("QLinearAveragePool")
@microsoft("QLinearGlobalAveragePool")
def unary(
    x: Value,
    *quantization: Value | None,
    channels_last: int = 0,
    opset: int = 17,
    node: NodeContext,
    **attributes: Any,
) -> Value:
    """With `opset`, Softmax says which of its meanings it has."""
    (real,), y_scale, y_zero_point = _split_off_result([x, *quantization], 1)
    y = _unquantized(node, [layouts.channels_first(real) if channels_last else real], attributes, opset)
    y = layouts.channels_last(y) if channels_last else y
    return _quantized(y, y_scale, y_zero_point, x.dtype)


@microsoft("QLinearAdd")
@microsoft("QLinearMul")
def binary(a: Value, *others: Value | None, node: NodeContext) -> Value:
    operands, y_scale, y_zero_point = _split_off_result([a, *others], 2)
    return _quantized(_unquantized(node, [*operands], {}), y_scale, y_zero_point, a.dtype)


@microsoft("QLinearWhere")
def where(condition: Value, *inputs: Value | None) -> Value:
    (a, b), y_scale, y_zero_point = _split_off_result(inputs, 2)
    return quantize_linear(ops.where(condition, a, b), y_scale, y_zero_point)


@microsoft("QLinearConcat")
def concat(y_scale: Value, y_zero_point: Value, *parts: Value | None, axis: int) -> Value:
    return ops.concat([quantize_linear(part, y_scale, y_zero_point) for part in _real_operands(parts)], axis)
