"""Elementwise arithmetic, comparisons and logic."""

import functools
from collections.abc import Callable

import numpy as np

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.onnx.registry import operator
from opkiln.graph import Value, current, dtypes
from opkiln.ops.checks import normalize_axis, require_float, require_same_type
from opkiln.ops.creation import symbolic_operands

Binary = Callable[[Value, Value], Value]
FLOAT32_MAX = float(np.finfo(np.float32).max)


def _unary(name: str, function: str) -> None:
    operator(name)(lambda x: ops.elementwise(function, x))


def _binary(name: str, function: Binary) -> None:
    def before_opset_7(a: Value, b: Value, *, broadcast: int = 0, axis: int | None = None) -> Value:
        """`b` lines up with `a` from `axis` on, and not from the back."""
        if broadcast and axis is not None and b.size != 1:
            trailing = a.rank - normalize_axis(axis, a.rank) - b.rank
            if trailing < 0:
                raise ModelError(f"rank {b.rank} does not fit into rank {a.rank} from axis {axis} on")
            b = ops.relabel(b, b.shape + (1,) * trailing)
        return function(a, b)

    operator(name)(before_opset_7)
    operator(name, since=7)(lambda a, b: function(a, b))


def power(base: Value, exponent: Value) -> Value:
    """In the base's type, without first rounding the exponent to it."""
    if _holds_exactly(base, exponent):
        return ops.pow(base, ops.cast(exponent, base.dtype))
    in_floats = ops.pow(ops.cast(base, dtypes.float64), ops.cast(exponent, dtypes.float64))
    if dtypes.is_float(base.dtype):
        if dtypes.is_integer(exponent.dtype):  # a huge odd exponent is even in float64, which loses the sign
            is_odd = ops.equal(exponent & 1, 1)
            in_floats = ops.where(is_odd & (base < 0), -ops.abs(in_floats), in_floats)
        return ops.cast(in_floats, base.dtype)
    wide = dtypes.uint64 if exponent.dtype == dtypes.uint64 else dtypes.int64
    in_integers = ops.cast(ops.pow(ops.cast(base, wide), ops.cast(exponent, wide)), base.dtype)
    if dtypes.is_integer(exponent.dtype):
        return in_integers
    return ops.where(ops.equal(ops.floor(exponent), exponent), in_integers, ops.cast(in_floats, base.dtype))


def _holds_exactly(base: Value, exponent: Value) -> bool:
    if base.dtype == exponent.dtype:
        return True
    known = ops.known_scalar(exponent)
    return known is not None and ops.known_scalar(ops.cast(exponent, base.dtype)) == known


_UNARY = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Expm1 Floor Log Log1p Neg Not Round Sigmoid Sign "
    "Sin Sinh Sqrt Tan Tanh"
)
for _name in _UNARY.split():
    _unary(_name, _name.lower())
_unary("BitwiseNot", "not")

for _name in ("Add", "And", "Div", "Equal", "Less", "Mul", "Or", "Sub", "Xor"):
    _binary(_name, functools.partial(ops.elementwise, _name.lower()))
for _name in ("And", "Or", "Xor"):
    _binary(f"Bitwise{_name}", functools.partial(ops.elementwise, _name.lower()))
_binary("Greater", lambda a, b: a > b)
_binary("GreaterOrEqual", lambda a, b: a >= b)
_binary("LessOrEqual", lambda a, b: a <= b)
_binary("Pow", power)


@operator("Erf")
def erf(x: Value) -> Value:
    """Opset 9 also takes integers."""
    return ops.cast(ops.erf(ops.cast(x, dtypes.float64) if dtypes.is_integer(x.dtype) else x), x.dtype)


@operator("Reciprocal")
def reciprocal(x: Value) -> Value:
    return 1 / x


@operator("Mod")
def mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    if fmod not in (0, 1):
        raise ModelError(f"fmod must be 0 or 1, not {fmod}")
    if fmod or _are_sizes(a, b):
        return ops.rem(a, b)
    rest = ops.floor_mod(a, b)
    # Even a zero takes the divisor's sign.
    return ops.abs(rest) * ops.sign(b) if dtypes.is_float(a.dtype) else rest


def _are_sizes(*operands: Value) -> bool:
    """Whether these are dims, none of them negative: then a remainder need not guard its own value."""
    tables = symbolic_operands(*operands)
    if tables is None:
        return False
    return all(current().guards.at_most(0, dim) for table in tables for dim in table.flat)


@operator("BitShift")
def bit_shift(x: Value, amount: Value, *, direction: str) -> Value:
    if direction not in ("LEFT", "RIGHT"):
        raise ModelError(f"direction must be LEFT or RIGHT, not {direction!r}")
    return ops.elementwise(f"shift_{direction.lower()}", x, amount)


@operator("IsNaN")
def is_nan(x: Value) -> Value:
    return ops.is_nan(x)


@operator("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    require_float(x, "IsInf")
    wide = ops.widen(x)  # some float8 types have no infinity to compare with
    negative = ops.equal(wide, -np.inf) & bool(detect_negative)
    positive = ops.equal(wide, np.inf) & bool(detect_positive)
    return negative | positive


@operator("Where")
def where(condition: Value, a: Value, b: Value) -> Value:
    return ops.where(condition, a, b)


@operator("Max")
def maximum(first: Value, *others: Value) -> Value:
    return functools.reduce(ops.maximum, others, first)


@operator("Min")
def minimum(first: Value, *others: Value) -> Value:
    return functools.reduce(ops.minimum, others, first)


def _wide_sum(first: Value, *others: Value) -> Value:
    require_same_type(first, *others)
    return sum(map(ops.widen, others), ops.widen(first))


@operator("Sum")
def sum_(first: Value, *others: Value) -> Value:
    return ops.cast(_wide_sum(first, *others), first.dtype)


@operator("Mean")
def mean(first: Value, *others: Value) -> Value:
    return ops.cast(_wide_sum(first, *others) / (1 + len(others)), first.dtype)


@operator("Clip")
def clip_1(x: Value, *, min: float = -FLOAT32_MAX, max: float = FLOAT32_MAX) -> Value:
    if not dtypes.is_integer(x.dtype):
        return ops.clip(x, min, max)
    lowest, highest = dtypes.finite_range(x.dtype)
    return ops.clip(x, min if min > lowest else None, max if max < highest else None)


@operator("Clip", since=11)
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    low, high = (None if bound is None else ops.reshape(bound, ()) for bound in (low, high))
    return ops.clip(x, low, high)
