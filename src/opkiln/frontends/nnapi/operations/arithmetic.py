"""Elementwise arithmetic, comparisons, logic and conversions."""

from collections.abc import Callable
from functools import partial

from opkiln import ops
from opkiln.frontends.mobile import layers
from opkiln.frontends.mobile.tensors import UNBOUNDED, Bounds, Tensor
from opkiln.frontends.nnapi.operands import (
    BOOL,
    FLOAT,
    INT,
    NUMBERS,
    PER_CHANNEL,
    QUANT8,
    QUANT8_SYMM,
    REALS,
    SCALED,
)
from opkiln.frontends.nnapi.registry import DeclaredOperands, NnapiCall, operation
from opkiln.graph import Value, dtypes
from opkiln.ops.checks import require_shape

CASTABLE = FLOAT + INT + BOOL + SCALED
FUSED = "a:T[0-4] b:T[0-4] activation:int -> output:T"
BINARY = "a:T b:T -> output:T"
UNARY = "input:T -> output:T"


def _fused_bounds(call: NnapiCall) -> Bounds:
    bounds = call.bounds()
    if bounds != UNBOUNDED and call.operand("a").type in INT:
        raise call.error("activation", f"must be 0 (none) for a {INT[0]}")
    return bounds


def fused_arithmetic(function: str, call: NnapiCall) -> Tensor:
    return layers.arithmetic(function, call["a"], call["b"], call.result, _fused_bounds(call))


def arithmetic(function: str, call: NnapiCall) -> Tensor:
    return layers.arithmetic(function, call["a"], call["b"], call.result)


for name in ("ADD", "SUB", "MUL"):
    operation(name, FUSED, T=NUMBERS)(partial(fused_arithmetic, name.lower()))
operation("MAXIMUM", BINARY, T=NUMBERS)(partial(arithmetic, "max"))
operation("MINIMUM", BINARY, T=NUMBERS)(partial(arithmetic, "min"))
operation("POW", BINARY, T=FLOAT)(partial(arithmetic, "pow"))


@operation("DIV", FUSED, T=FLOAT + INT)
def divide(call: NnapiCall) -> Tensor | Value:
    """Integers round toward minus infinity, and dividing one by zero gives 0."""
    a, b, bounds = call["a"].real, call["b"].real, _fused_bounds(call)
    if dtypes.is_float(a.dtype):
        return call.result.encode(a / b, bounds)
    by_zero = ops.equal(b, 0)
    divisor = ops.where(by_zero, 1, b)
    rounded_up = ((a < 0) ^ (divisor < 0)) & ~ops.equal(ops.rem(a, divisor), 0)
    return ops.where(by_zero, 0, a / divisor - ops.cast(rounded_up, a.dtype))


def elementwise(function: str, call: NnapiCall) -> Value:
    return ops.elementwise(function, *(call[slot.position].stored for slot in call.inputs))


for name in ("EXP", "FLOOR", "LOG", "SIN", "SQRT"):
    operation(name, UNARY, T=FLOAT)(partial(elementwise, name.lower()))
for name in ("ABS", "NEG"):
    operation(name, UNARY, T=FLOAT + INT)(partial(elementwise, name.lower()))
operation("LOGICAL_AND", BINARY, T=BOOL)(partial(elementwise, "and"))
operation("LOGICAL_OR", BINARY, T=BOOL)(partial(elementwise, "or"))
operation("LOGICAL_NOT", UNARY, T=BOOL)(partial(elementwise, "not"))


@operation("RSQRT", UNARY, T=REALS)
def reciprocal_square_root(call: NnapiCall) -> Tensor:
    return call.result.encode(1 / ops.sqrt(call["input"].real))


def compare(test: Callable[[Value, Value], Value], call: NnapiCall) -> Value:
    a, b = call["a"].real, call["b"].real
    if a.dtype == dtypes.bool_:
        a, b = ops.cast(a, dtypes.uint8), ops.cast(b, dtypes.uint8)
    return test(a, b)


COMPARISONS: dict[str, Callable[[Value, Value], Value]] = {
    "EQUAL": ops.equal,
    "NOT_EQUAL": lambda a, b: ~ops.equal(a, b),
    "LESS": lambda a, b: a < b,
    "LESS_EQUAL": lambda a, b: a <= b,
    "GREATER": lambda a, b: a > b,
    "GREATER_EQUAL": lambda a, b: a >= b,
}
for name, test in COMPARISONS.items():
    operation(name, "a:T b:T -> output:bools", T=NUMBERS + BOOL)(partial(compare, test))


@operation("SELECT", "condition:bools a:T b:T -> output:T", T=NUMBERS)
def select(call: NnapiCall) -> Value:
    condition = call["condition"].stored
    for key in ("a", "b"):
        require_shape(call[key].stored, condition.shape, call.label(key))
    return ops.where(condition, call["a"].recoded(call.result).stored, call["b"].recoded(call.result).stored)


def _check_cast(operands: DeclaredOperands) -> None:
    source, target = operands.operand("input").type, operands.operand("output").type
    convertible = (*FLOAT, *INT, "TENSOR_QUANT8_ASYMM")
    if source != target and not (source in convertible and target in convertible):
        raise operands.error("output", f"is a {target}, to which a {source} cannot be cast")


@operation("CAST", "input:A -> output:B", check=_check_cast, A=CASTABLE, B=CASTABLE)
def cast(call: NnapiCall) -> Value:
    """Scale and zero point play no part. Values are truncated, and clamped to the target's range."""
    x, target = call["input"].stored, call.result.dtype
    if (x.dtype, target) == (dtypes.int32, dtypes.uint8):
        x = ops.clip(x, *dtypes.finite_range(target))
    return ops.rounding_cast(x, target)


@operation("QUANTIZE", "input:F -> output:Q", F=FLOAT, Q=QUANT8)
@operation("DEQUANTIZE", "input:Q[0-4] -> output:F", F=FLOAT, Q=QUANT8 + QUANT8_SYMM + PER_CHANNEL)
def recode(call: NnapiCall) -> Tensor:
    return call["input"].recoded(call.result)
