"""Gradients of elementwise operations. Narrow floats are differentiated in float32.

In every rule `g` is the gradient of the result `y`, and `x`, or `a` and `b`, are the operands.
"""

import math
from collections.abc import Callable

from opkiln import ops
from opkiln.autodiff.norms import is_sum_of_powers
from opkiln.autodiff.pairs import angle_gradients
from opkiln.autodiff.reverse import Backward, rule
from opkiln.graph import Value

_ERF_SLOPE_AT_ZERO = 2 / math.sqrt(math.pi)


def _times_or_zero(g: Value, slope: Value) -> Value:
    """`g * slope`, for a slope that can overflow. A branch that was not taken must not give `0 * inf`."""
    return ops.where(ops.equal(g, 0), 0, g * slope)


def _sqrt(g: Value, x: Value, y: Value) -> Value:
    grad = g / (2 * y)
    return ops.where(ops.equal(y, 0), 0, grad) if is_sum_of_powers(x) else grad


UNARY: dict[str, Callable[[Value, Value, Value], Value | None]] = {
    "neg": lambda g, x, y: -g,
    "abs": lambda g, x, y: g * ops.sign(x),
    "sqrt": _sqrt,
    "exp": lambda g, x, y: _times_or_zero(g, y),
    "expm1": lambda g, x, y: _times_or_zero(g, ops.exp(x)),
    "log": lambda g, x, y: g / x,
    "log1p": lambda g, x, y: g / (1 + x),
    "sin": lambda g, x, y: g * ops.cos(x),
    "cos": lambda g, x, y: -g * ops.sin(x),
    "tan": lambda g, x, y: g * (1 + y * y),
    "asin": lambda g, x, y: g / ops.sqrt(1 - x * x),
    "acos": lambda g, x, y: -g / ops.sqrt(1 - x * x),
    "atan": lambda g, x, y: g / (1 + x * x),
    "sinh": lambda g, x, y: _times_or_zero(g, ops.elementwise("cosh", x)),
    "cosh": lambda g, x, y: _times_or_zero(g, ops.elementwise("sinh", x)),
    "tanh": lambda g, x, y: g * (1 - y * y),
    "asinh": lambda g, x, y: g / ops.sqrt(x * x + 1),
    "acosh": lambda g, x, y: g / ops.sqrt(x * x - 1),
    "atanh": lambda g, x, y: g / (1 - x * x),
    "sigmoid": lambda g, x, y: g * y * (1 - y),
    "erf": lambda g, x, y: g * (_ERF_SLOPE_AT_ZERO * ops.exp(-x * x)),
    "erfc": lambda g, x, y: g * (-_ERF_SLOPE_AT_ZERO * ops.exp(-x * x)),
    **dict.fromkeys(["floor", "ceil", "round", "sign"], lambda g, x, y: None),
}


def _power(g: Value, a: Value, b: Value, y: Value) -> tuple[Value, Value]:
    exponent = ops.known_scalar(b)
    one_power_less = a if exponent == 2 else ops.where(ops.equal(b, 0), 0, ops.pow(a, b - 1))
    of_base = g * b * one_power_less
    if exponent is not None and 0 < exponent < 1 and is_sum_of_powers(a):
        of_base = ops.where(ops.equal(a, 0), 0, of_base)
    of_exponent = ops.where(ops.equal(a, 0) & (b >= 0), 0, g * y * ops.log(a))
    return of_base, of_exponent


def _max_or_min(g: Value, a: Value, b: Value, y: Value) -> tuple[Value, Value]:
    """A tie with a constant, as in ReLU at 0, goes to the constant. Other ties are shared.

    If the result is NaN, neither operand is less or greater than it, so both get the gradient.
    """
    if a.is_constant or b.is_constant:
        passed = ops.where(ops.equal(y, a if a.is_constant else b), 0, g)
        return passed, passed
    shared = ops.where(ops.equal(a, b), g / 2, g)
    return ops.where((a < y) | (a > y), 0, shared), ops.where((b < y) | (b > y), 0, shared)


BINARY: dict[str, Callable[[Value, Value, Value, Value], tuple[Value, Value]]] = {
    "add": lambda g, a, b, y: (g, g),
    "sub": lambda g, a, b, y: (g, -g),
    "mul": lambda g, a, b, y: (g * b, g * a),
    "div": lambda g, a, b, y: (g / b, -g * y / b),
    "rem": lambda g, a, b, y: (g, g * ops.round((y - a) / b)),
    "atan2": lambda g, a, b, y: angle_gradients(g, a, b),
    "pow": _power,
    "max": _max_or_min,
    "min": _max_or_min,
}


@rule(ops.Elementwise)
def elementwise(op: ops.Elementwise, backward: Backward) -> list[Value | None]:
    if op.function == "add":
        return [backward.grad] * 2
    values = map(ops.widen, (backward.grad, *backward.inputs, backward.result))
    if op.function in UNARY:
        return [UNARY[op.function](*values)]
    return list(BINARY[op.function](*values))


@rule(ops.Where)
def where(op: ops.Where, backward: Backward) -> list[Value | None]:
    condition = backward.inputs[0]
    return [None, ops.where(condition, backward.grad, 0), ops.where(condition, 0, backward.grad)]


@rule(ops.Cast)
@rule(ops.Require)
def unchanged(op: ops.Pointwise, backward: Backward) -> list[Value]:
    return [backward.grad]


@rule(ops.Dequantize)
def dequantize(op: ops.Dequantize, backward: Backward) -> list[Value]:
    grad = backward.grad
    x, scale, zero_point = (ops.cast(operand, grad.dtype) for operand in backward.inputs)
    return [grad * scale, grad * (x - zero_point), -grad * scale]
