"""Activations, alone or with a bias before them."""

from opkiln import ops
from opkiln.frontends.onnx.operators.microsoft.domain import microsoft
from opkiln.graph import Value
from opkiln.ops.checks import require_float


def _biased(x: Value, bias: Value | None) -> Value:
    wide = ops.widen(x)
    return wide if bias is None else wide + ops.widen(bias)


@microsoft("Gelu")
@microsoft("BiasGelu")
def gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.cast(ops.gelu(_biased(x, bias)), x.dtype)


@microsoft("FastGelu")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.cast(ops.gelu(_biased(x, bias), approximate=True), x.dtype)


@microsoft("QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    require_float(x, "QuickGelu")
    wide = ops.widen(x)
    return ops.cast(wide * ops.sigmoid(wide if alpha == 1 else wide * alpha), x.dtype)


@microsoft("BiasSplitGelu")
def bias_split_gelu(x: Value, bias: Value) -> Value:
    values, gates = ops.split(_biased(x, bias), -1, 2)
    return ops.cast(values * ops.gelu(gates), x.dtype)


@microsoft("BiasAdd")
def bias_add(x: Value, bias: Value, skip: Value) -> Value:
    return ops.cast(_biased(x, bias) + ops.widen(skip), x.dtype)
