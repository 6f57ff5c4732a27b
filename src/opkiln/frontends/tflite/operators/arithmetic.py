"""Functions of two or more tensors, element by element."""

from collections.abc import Callable

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.mobile import layers
from opkiln.frontends.mobile.tensors import Tensor
from opkiln.frontends.tflite.operators.spectral import complex_arithmetic
from opkiln.frontends.tflite.registry import operator
from opkiln.frontends.tflite.scope import OperationContext
from opkiln.graph import Value, dtypes

Binary = Callable[[Value, Value], Value]


def _fused(name: str, function: str) -> None:
    @operator(name)
    def lower(a: Tensor, b: Tensor, *, context: OperationContext) -> Tensor:
        if a.stored.dtype.kind == "c":
            return a.with_stored(complex_arithmetic(function, a.stored, b.stored))
        if function == "mul" and a.stored.dtype == dtypes.bool_:
            return a.with_stored(a.stored & b.stored)
        return layers.arithmetic(function, a, b, context.result, context.bounds)


def _on_real_values(name: str, function: Binary) -> None:
    @operator(name)
    def lower(a: Tensor, b: Tensor, *, context: OperationContext) -> Tensor:
        return context.result.encode(function(a.real, b.real))


def _on_stored_values(name: str, function: str) -> None:
    @operator(name)
    def lower(a: Value, b: Value) -> Value:
        return ops.elementwise(function, a, b)


def _floor_div(a: Value, b: Value) -> Value:
    if dtypes.is_float(a.dtype):
        return ops.floor(a / b)
    is_rounded_up = ~ops.equal(ops.rem(a, b), 0) & ((a < 0) ^ (b < 0))
    return a / b - ops.cast(is_rounded_up, a.dtype)


def _right_shift(a: Value, b: Value) -> Value:
    return ops.elementwise("shift_right", a, ops.clip(b, 0, 8 * a.dtype.itemsize - 1))


for _name in ("ADD", "SUB", "MUL", "DIV"):
    _fused(_name, _name.lower())

_STORED = {
    "MAXIMUM": "max",
    "MINIMUM": "min",
    "LOGICAL_AND": "and",
    "LOGICAL_OR": "or",
    "BITWISE_XOR": "xor",
    "STABLEHLO_ADD": "add",
    "STABLEHLO_MULTIPLY": "mul",
    "STABLEHLO_MAXIMUM": "max",
    "STABLEHLO_MINIMUM": "min",
    "STABLEHLO_AND": "and",
    "STABLEHLO_SHIFT_LEFT": "shift_left",
}
for _name, _function in _STORED.items():
    _on_stored_values(_name, _function)

_REAL: dict[str, Binary] = {
    "POW": ops.pow,
    "ATAN2": lambda y, x: ops.elementwise("atan2", y, x),
    "FLOOR_DIV": _floor_div,
    "FLOOR_MOD": ops.floor_mod,
    "RIGHT_SHIFT": _right_shift,
    "SQUARED_DIFFERENCE": lambda a, b: (a - b) * (a - b),
    "PRELU": lambda x, slope: ops.where(x < 0, x * slope, x),
    "EQUAL": ops.equal,
    "NOT_EQUAL": lambda a, b: ~ops.equal(a, b),
    "LESS": lambda a, b: a < b,
    "LESS_EQUAL": lambda a, b: a <= b,
    "GREATER": lambda a, b: a > b,
    "GREATER_EQUAL": lambda a, b: a >= b,
}
for _name, _binary in _REAL.items():
    _on_real_values(_name, _binary)


@operator("ADD_N")
def add_n(first: Tensor, *others: Tensor, context: OperationContext) -> Tensor:
    return context.result.encode(sum((x.real for x in others), first.real))


@operator("SELECT_V2")
def select_v2(condition: Value, a: Value, b: Value) -> Value:
    return ops.where(condition, a, b)


@operator("SELECT")
def select(condition: Value, a: Value, b: Value) -> Value:
    """A vector of conditions chooses whole rows."""
    if condition.rank not in (0, 1, a.rank):
        raise ModelError(f"a condition of rank {condition.rank} does not fit values of rank {a.rank}")
    if condition.rank == 1 and a.rank > 1:
        condition = ops.along(condition, 0, a.rank)
    return ops.where(condition, a, b)
