"""Matrix products and convolutions with their neighbours folded in."""

from collections.abc import Sequence
from typing import Any

from opkiln import ops
from opkiln.errors import ModelError, UnsupportedError
from opkiln.frontends.onnx.operators.microsoft.activations import fast_gelu
from opkiln.frontends.onnx.operators.microsoft.domain import microsoft, standard
from opkiln.frontends.onnx.scope import NodeContext
from opkiln.graph import Value

_ACTIVATION_PARAMETERS = {
    **dict.fromkeys(["Relu", "Sigmoid", "Tanh", "HardSwish"], ()),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
}
"""The attributes that a convolution's `activation_params` stand for."""


def _activate(x: Value, activation: str, parameters: Sequence[float], node: NodeContext) -> Value:
    if not activation:
        return x
    if activation == "Clip":
        if len(parameters) != 2:
            raise ModelError(f"Clip takes 2 activation_params, not {len(parameters)}")
        return ops.clip(x, *parameters)
    if activation not in _ACTIVATION_PARAMETERS:
        raise UnsupportedError(f"activation {activation!r} is not supported")
    return standard(
        activation, node, [x], dict(zip(_ACTIVATION_PARAMETERS[activation], parameters, strict=False))
    )


@microsoft("FusedConv")
def fused_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    node: NodeContext,
    **window: Any,
) -> Value:
    y = standard("Conv", node, [x, w, bias], window)
    return _activate(y if residual is None else y + residual, activation, activation_params, node)


@microsoft("FusedGemm")
def fused_gemm(*inputs: Value | None, activation: str = "", node: NodeContext, **attributes: Any) -> Value:
    prefix = "activation_"
    own = {name: value for name, value in attributes.items() if not name.startswith(prefix)}
    passed_on = {name.removeprefix(prefix): value for name, value in attributes.items() if name not in own}
    y = standard("Gemm", node, list(inputs), own)
    return standard(activation, node, [y], passed_on) if activation else y


def as_matrices(x: Value, transposed: int, rows_first: int = 0) -> Value:
    """With `rows_first`, the batch axes lie between the two of the matrix."""
    if x.rank < 2:
        return x
    x = ops.move_axis(x, 0, -2) if rows_first else x
    return ops.move_axis(x, -1, -2) if transposed else x


@microsoft("FusedMatMul")
@microsoft("TransposeMatMul")
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    left, right = as_matrices(a, transA, transBatchA), as_matrices(b, transB, transBatchB)
    if alpha == 1:
        return ops.matmul(left, right)
    # Scaling may be what brings a narrow product back into range.
    return ops.cast(ops.matmul(ops.widen(left), ops.widen(right)) * alpha, a.dtype)


@microsoft("GemmFastGelu")
def gemm_fast_gelu(x: Value, w: Value, bias: Value | None = None) -> Value:
    return fast_gelu(ops.matmul(x, w), bias)
