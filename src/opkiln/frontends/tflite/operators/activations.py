"""Functions of one tensor, and changes of type."""

from collections.abc import Callable
from functools import partial

import numpy as np

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.mobile.tensors import RELU, RELU1, RELU6, Bounds, Tensor
from opkiln.frontends.tflite.operators.spectral import complex_cast
from opkiln.frontends.tflite.registry import operator
from opkiln.frontends.tflite.scope import OperationContext
from opkiln.graph import Value, dtypes


def _on_real_values(name: str, function: Callable[[Value], Value]) -> None:
    @operator(name)
    def lower(x: Tensor, *, context: OperationContext) -> Tensor:
        return context.result.encode(function(x.real))


def _clamp(name: str, bounds: Bounds) -> None:
    @operator(name)
    def lower(x: Tensor, *, context: OperationContext) -> Tensor:
        return x.recoded(context.result, bounds)


_PRIMITIVES = ("abs", "ceil", "cos", "exp", "floor", "log", "neg", "round", "sin", "sqrt", "tanh")
_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    **{name.upper(): partial(ops.elementwise, name) for name in _PRIMITIVES},
    "LOGISTIC": ops.sigmoid,
    "LOGICAL_NOT": lambda x: ~x,
    "SIGN": lambda x: ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype),
    "SQUARE": lambda x: x * x,
    "RSQRT": lambda x: 1 / ops.sqrt(x),
    "ELU": lambda x: ops.where(x < 0, ops.expm1(x), x),
    "HARD_SWISH": lambda x: x * ops.clip(x + 3, 0, 6) * (1 / 6),
    "LOG_SOFTMAX": partial(ops.softmax, log=True),
}
for _name, _function in _FUNCTIONS.items():
    _on_real_values(_name, _function)

for _name, _bounds in {"RELU": RELU, "RELU6": RELU6, "RELU_N1_TO_1": RELU1, "RELU_0_TO_1": (0, 1)}.items():
    _clamp(_name, _bounds)


@operator("LEAKY_RELU")
def leaky_relu(x: Tensor, *, context: OperationContext, alpha: float = 0) -> Tensor:
    return context.result.encode(ops.where(x.real < 0, x.real * alpha, x.real))


@operator("GELU")
def gelu(x: Tensor, *, context: OperationContext, approximate: bool = False) -> Tensor:
    return context.result.encode(ops.gelu(x.real, approximate))


@operator("SOFTMAX")
def softmax(x: Tensor, *, context: OperationContext, beta: float) -> Tensor:
    return context.result.encode(ops.softmax(x.real if beta == 1 else x.real * beta))


@operator("QUANTIZE", "DEQUANTIZE")
def recode(x: Tensor, *, context: OperationContext) -> Tensor:
    return x.recoded(context.result)


@operator("DENSIFY")
def densify(x: Value) -> Value:
    """The reader has made every constant dense."""
    return x


@operator("CAST")
def cast(x: Value, *, context: OperationContext) -> Value:
    dtype = context.result.dtype
    return complex_cast(x, dtype) if "c" in (x.dtype.kind, dtype.kind) else ops.rounding_cast(x, dtype)


@operator("BITCAST")
def bitcast(x: Value, *, context: OperationContext) -> Value:
    """A wider element becomes a last axis of narrower ones, lowest first, and the other way round."""
    dtype = context.result.dtype
    if not (dtypes.is_number(x.dtype) and dtypes.is_number(dtype)) or dtype.itemsize == x.dtype.itemsize:
        return ops.bitcast(x, dtype)
    source, target = np.dtype(f"u{x.dtype.itemsize}"), np.dtype(f"u{dtype.itemsize}")
    narrow, wide = sorted((source, target), key=lambda each: each.itemsize)
    shifts = ops.constant(np.arange(0, 8 * wide.itemsize, 8 * narrow.itemsize), wide)
    bits = ops.cast(ops.bitcast(x, source), wide)
    if source == wide:
        pieces = ops.elementwise("shift_right", ops.unsqueeze(bits, -1), shifts)
        return ops.bitcast(ops.cast(pieces, target), dtype)
    bits = ops.reshape(bits, (*x.shape[:-1], *shifts.shape))
    return ops.bitcast(ops.reduce("add", ops.elementwise("shift_left", bits, shifts), [-1]), dtype)


@operator("FAKE_QUANT")
def fake_quant(x: Value, *, min: float, max: float, num_bits: int, narrow_range: bool = False) -> Value:
    """Rounds to `2 ** num_bits` levels, over a range that is moved until 0 is one of them.

    A narrow range has one level less.
    """
    least_bits = 2 if narrow_range else 1
    if not (least_bits <= num_bits <= 16 and -np.inf < min < max < np.inf):
        raise ModelError(f"cannot fit {num_bits} bits to the range {min} to {max}")
    steps = (1 << num_bits) - (2 if narrow_range else 1)
    scale = np.float32(max - min) / np.float32(steps)
    zero_point = np.clip(np.floor(np.float32(-min) / scale + np.float32(0.5)), 0, steps)
    low, high = -zero_point * scale, (steps - zero_point) * scale
    return ops.floor((ops.clip(x, low, high) - low) * (1 / scale) + 0.5) * scale + low


@operator("BUCKETIZE")
def bucketize(x: Value, *, boundaries: tuple[float, ...]) -> Value:
    passed = ops.unsqueeze(ops.cast(x, dtypes.float64), -1) >= ops.constant(boundaries, dtypes.float64)
    return ops.reduce("add", ops.cast(passed, dtypes.int32), [-1])
