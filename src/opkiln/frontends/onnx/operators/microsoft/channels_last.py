"""Image operators whose channels come last."""

from typing import Any

from opkiln import ops
from opkiln.errors import UnsupportedError
from opkiln.frontends.onnx.operators.microsoft.domain import microsoft, standard
from opkiln.frontends.onnx.operators.microsoft.fused import fused_conv
from opkiln.frontends.onnx.registry import operator
from opkiln.frontends.onnx.scope import NodeContext
from opkiln.graph import Value

NHWC_DOMAIN = "com.ms.internal.nhwc"
"""Its operators and opsets are the standard's, but for the layout of the first input and of the result."""

_STANDARD_TWINS = [
    "AveragePool",
    "BatchNormalization",
    "ConvTranspose",
    "DepthToSpace",
    "GlobalAveragePool",
    "GlobalLpPool",
    "GlobalMaxPool",
    "GridSample",
    "InstanceNormalization",
    "LRN",
    "LpPool",
    "MaxPool",
    "QLinearConv",
    "SpaceToDepth",
]


def channels_first(x: Value) -> Value:
    return ops.move_axis(x, -1, 1) if x.rank > 2 else x


def channels_last(x: Value) -> Value:
    return ops.move_axis(x, 1, -1) if x.rank > 2 else x


def _standard_twin(x: Value, *others: Value | None, node: NodeContext, **attributes: Any) -> Value:
    if node.wants_extra_outputs:
        raise UnsupportedError("only the first output is supported with channels last")
    inputs = [channels_first(x), *others]
    return channels_last(standard(node.syntax.op_type, node, inputs, attributes, node.opset))


for _name in _STANDARD_TWINS:
    operator(_name, domain=NHWC_DOMAIN)(_standard_twin)


@operator("Conv", domain=NHWC_DOMAIN, rest=[fused_conv])
@microsoft("NhwcFusedConv", rest=[fused_conv])
def nhwc_fused_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    node: NodeContext,
    **attributes: Any,
) -> Value:
    residual = None if residual is None else channels_first(residual)
    return channels_last(fused_conv(channels_first(x), w, bias, residual, node=node, **attributes))


@microsoft("NhwcConv", rest=[nhwc_fused_conv, fused_conv])
def nhwc_conv(x: Value, w: Value, bias: Value | None = None, *, node: NodeContext, **window: Any) -> Value:
    """Here the filters too have their channels last."""
    return nhwc_fused_conv(x, channels_first(w), bias, node=node, **window)


@microsoft("NhwcMaxPool")
def nhwc_max_pool(x: Value, *, node: NodeContext, **window: Any) -> Value:
    return channels_last(standard("MaxPool", node, [channels_first(x)], window))
