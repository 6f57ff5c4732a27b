"""Activation functions. Narrow floats go through each formula as float32, and are rounded once."""

from collections.abc import Callable

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.onnx.registry import operator
from opkiln.graph import Value, current, dtypes
from opkiln.ops.checks import normalize_axis, require_float, require_same_type, require_shape


def in_wide_type(formula: Callable[[Value], Value], x: Value) -> Value:
    require_float(x, "this activation")
    return ops.cast(formula(ops.widen(x)), x.dtype)


@operator("Relu")
def relu(x: Value) -> Value:
    return ops.relu(x)


@operator("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return in_wide_type(lambda x: ops.where(x > 0, x, x * alpha), x)


@operator("PRelu")
def prelu_1(x: Value, slope: Value) -> Value:
    """Before opset 7, a vector has one slope for each channel."""
    return prelu(x, ops.along(slope, 1, x.rank) if slope.rank == 1 and x.rank > 1 else slope)


@operator("PRelu", since=7)
def prelu(x: Value, slope: Value) -> Value:
    return ops.where(x > 0, x, x * slope)


@operator("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(ops.widen(x) > alpha, x, 0)


@operator("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return in_wide_type(lambda x: ops.where(x > 0, x, alpha * ops.expm1(x)), x)


@operator("Selu")
def selu_1(x: Value, *, alpha: float = 1.6732, gamma: float = 1.0507) -> Value:
    return selu(x, alpha=alpha, gamma=gamma)


@operator("Selu", since=6)
def selu(x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return in_wide_type(lambda x: gamma * elu(x, alpha=alpha), x)


@operator("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return in_wide_type(lambda x: ops.where(x < 0, alpha * ops.expm1(x / alpha), x), x)


@operator("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return in_wide_type(lambda x: ops.clip(alpha * x + beta, 0, 1), x)


@operator("HardSwish")
def hard_swish(x: Value) -> Value:
    return in_wide_type(lambda x: x * hard_sigmoid(x, alpha=1 / 6), x)


@operator("Softplus")
def softplus(x: Value) -> Value:
    """`log(1 + exp(x))`, arranged so that nothing overflows. `relu` and `abs` would lose the slope at 0."""
    return in_wide_type(lambda x: ops.where(x > 0, x, 0) + ops.log1p(ops.exp(ops.where(x > 0, -x, x))), x)


@operator("Softsign")
def softsign(x: Value) -> Value:
    return in_wide_type(lambda x: x / (1 + ops.abs(x)), x)


@operator("Mish")
def mish(x: Value) -> Value:
    return in_wide_type(lambda x: x * ops.tanh(softplus(x)), x)


@operator("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return in_wide_type(lambda x: x * ops.sigmoid(x if alpha == 1 else alpha * x), x)


@operator("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    if approximate not in ("none", "tanh"):
        raise ModelError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return ops.gelu(x, approximate == "tanh")


def _gated(activation: Callable[[Value], Value], gate: Value, linear: Value) -> Value:
    require_same_type(gate, linear)
    require_shape(linear, gate.shape, "the linear input")
    return in_wide_type(lambda gate: activation(gate) * ops.widen(linear), gate)


@operator("GeGLU")
def geglu(gate: Value, linear: Value, *, approximate: str = "none") -> Value:
    return _gated(lambda x: gelu(x, approximate=approximate), gate, linear)


@operator("SwiGLU")
def swiglu(gate: Value, linear: Value, *, alpha: float = 1.0) -> Value:
    return _gated(lambda x: swish(x, alpha=alpha), gate, linear)


@operator("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    real = ops.widen(x) if dtypes.is_float(x.dtype) else ops.cast(x, dtypes.float64)
    stays_whole = dtypes.is_integer(x.dtype) and float(bias).is_integer()
    moved = ops.cast(x, dtypes.int64) if stays_whole else real
    return ops.cast(ops.where(real < -lambd, moved + bias, ops.where(real > lambd, moved - bias, 0)), x.dtype)


def _hardmax(x: Value, axis: int) -> Value:
    length = x.shape[normalize_axis(axis, x.rank)]
    if current().guards.equal(length, 0):
        return x
    winner = ops.arg_reduce("max", x, axis, keepdims=True)
    return ops.cast(ops.equal(ops.along(ops.iota(length), axis, x.rank), winner), x.dtype)


def _along_an_axis(name: str, function: Callable[[Value, int], Value]) -> None:
    def before_opset_13(x: Value, *, axis: int = 1) -> Value:
        """All axes from `axis` on count as one."""
        return ops.relabel(function(ops.flatten(x, normalize_axis(axis, x.rank)), -1), x.shape)

    operator(name)(before_opset_13)
    operator(name, since=13)(lambda x, *, axis=-1: function(x, axis))


_along_an_axis("Softmax", ops.softmax)
_along_an_axis("LogSoftmax", lambda x, axis: ops.softmax(x, axis, log=True))
_along_an_axis("Hardmax", _hardmax)
