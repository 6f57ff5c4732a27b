"""Elementwise operators of several inputs, which broadcast."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np

from opkiln.conformance.suite.forms import Form, label, sample, stored
from opkiln.conformance.suite.operands import BROADCASTS, LARGE, MOVED_TYPES, SHAPES, SPECIAL, elements, ints

NUMBERS = ("float32", "int64", "float64", "int32", "uint8")
BITS = ("int32", "int64", "uint8", "int16")
UNSIGNED = ("uint32", "uint64", "uint8")


def divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Integers round toward zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


@dataclass(frozen=True)
class BinaryFunction:
    operator: str
    formula: Callable[[np.ndarray, np.ndarray], np.ndarray]
    types: tuple[str, ...] = NUMBERS
    """The first is tried with every kind of broadcast, and the others with one."""
    attributes: dict[str, Any] = field(default_factory=dict)

    def form(self, name: str, a: np.ndarray, b: np.ndarray) -> Form:
        name = label(*self.attributes.items(), name)
        return Form(self.operator, name, [a, b], self.formula(a, b), self.attributes)

    def operands(self, shapes: tuple[list[int], list[int]], dtype: str) -> tuple[np.ndarray, np.ndarray]:
        a, b = sample(shapes[0], dtype), sample(shapes[1], dtype, seed=1)
        if self.operator in ("Div", "Mod"):
            b = np.where(np.abs(b) < 0.5, 3, b).astype(dtype)
        elif self.operator == "Pow":
            a, b = np.abs(a), np.abs(b)
        elif "Equal" in self.operator:
            a, b = np.floor(a).astype(dtype), np.floor(b).astype(dtype)
        return np.asarray(a), np.asarray(b)


FUNCTIONS = (
    BinaryFunction("Add", np.add),
    BinaryFunction("Sub", np.subtract),
    BinaryFunction("Mul", np.multiply),
    BinaryFunction("Div", divide),
    BinaryFunction("Pow", np.power, NUMBERS[:4]),
    BinaryFunction("Mod", np.mod, BITS),
    BinaryFunction("Mod", np.fmod, NUMBERS, {"fmod": 1}),
    BinaryFunction("Max", np.maximum),
    BinaryFunction("Min", np.minimum),
    BinaryFunction("Sum", np.add, ("float32", "float64")),
    BinaryFunction("Mean", lambda a, b: (a + b) / 2, ("float32",)),
    BinaryFunction("Equal", np.equal, (*NUMBERS, "bool")),
    BinaryFunction("Less", np.less),
    BinaryFunction("LessOrEqual", np.less_equal),
    BinaryFunction("Greater", np.greater),
    BinaryFunction("GreaterOrEqual", np.greater_equal),
    BinaryFunction("And", np.logical_and, ("bool",)),
    BinaryFunction("Or", np.logical_or, ("bool",)),
    BinaryFunction("Xor", np.logical_xor, ("bool",)),
    BinaryFunction("BitwiseAnd", np.bitwise_and, BITS),
    BinaryFunction("BitwiseOr", np.bitwise_or, BITS),
    BinaryFunction("BitwiseXor", np.bitwise_xor, BITS),
    BinaryFunction("BitShift", np.left_shift, UNSIGNED, {"direction": "LEFT"}),
    BinaryFunction("BitShift", np.right_shift, UNSIGNED, {"direction": "RIGHT"}),
)


def forms() -> Iterator[Form]:
    for function in FUNCTIONS:
        yield from _broadcasts(function)
        yield from _extremes(function)
        yield from _stored_scalars(function)
    yield from _powers()
    yield from _variadic()
    yield from _where()
    yield from _clip()


def _broadcasts(function: BinaryFunction) -> Iterator[Form]:
    usual, *others = function.types
    ways = [(name, usual) for name in BROADCASTS] + [("broadcast_both_ways", dtype) for dtype in others]
    for name, dtype in ways:
        yield function.form(label(name, dtype), *function.operands(BROADCASTS[name], dtype))
    a, b = function.operands(([2, 3], [2]), usual)
    name = label(*function.attributes.items(), "shapes_clash")
    like = function.formula(a, b[:1])
    yield Form(function.operator, name, [a, b], like, function.attributes, must_fail=True)


def _extremes(function: BinaryFunction) -> Iterator[Form]:
    if "float32" in function.types:
        yield function.form("not_finite", SPECIAL[:, None], SPECIAL)
    if "int64" in function.types and function.operator != "Pow":
        yield function.form("large_and_small_int64", LARGE[:, None], ints([3, -3, 1]))
        if function.operator != "Mul":
            yield function.form("large_int64", LARGE[:, None], LARGE)


def _stored_scalars(function: BinaryFunction) -> Iterator[Form]:
    """Tempts an optimizer: `x * 0` is not 0 for NaN, and a shift rounds a negative quotient the wrong way."""
    pairs: list[tuple[np.ndarray, int]] = []
    if function.operator in ("Add", "Sub", "Mul", "Div", "Max", "Min"):
        pairs += [(SPECIAL, scalar) for scalar in (0, 1, -1)]
    if function.operator in ("Div", "Mod"):
        pairs += product((np.arange(-9, 10, dtype=np.int32), LARGE), (1, -1, 4, -4, 7))
    for x, scalar in pairs:
        value = np.array(scalar, x.dtype)
        form = function.form(label("stored", scalar, "second", x.dtype), x, value)
        yield replace(form, inputs=[x, stored(value)])
        if x is SPECIAL:  # the integer arrays hold a 0, by which nothing can be divided
            form = function.form(label("stored", scalar, "first", x.dtype), value, x)
            yield replace(form, inputs=[stored(value), x])


def _powers() -> Iterator[Form]:
    x = sample([19])
    for exponent in (-2, -1, -0.5, 0, 0.5, 1, 2, 3):  # runtimes have a shortcut for each
        yield Form("Pow", label("stored", exponent), [x, stored(exponent, np.float32)], x**exponent)
    exponents = sample([19], np.int64)
    yield Form("Pow", "float32_to_int64", [x, exponents], (x**exponents).astype(np.float32))
    yield Form("Pow", "large_int64", [ints([3, -7, 2]), ints([39, 21, 62])], ints([3**39, -(7**21), 2**62]))


def _variadic() -> Iterator[Form]:
    parts = [sample(shape, seed=seed) for seed, shape in enumerate([[3, 1], [4], [2, 1, 1], [], [2, 3, 4]])]
    for operator, formula in (("Max", np.max), ("Min", np.min), ("Sum", np.sum), ("Mean", np.mean)):
        for count in (1, 3, 5):
            y = formula(np.stack(np.broadcast_arrays(*parts[:count])), axis=0)
            yield Form(operator, label("inputs", count), parts[:count], y)


def _where() -> Iterator[Form]:
    for name, (first, second) in BROADCASTS.items():
        for place, shapes in (("condition", (first, second, second)), ("values", (second, first, second))):
            inputs = [sample(shapes[0], bool), sample(shapes[1]), sample(shapes[2], seed=1)]
            yield Form("Where", label(name, place), inputs, np.where(*inputs))
    for dtype in MOVED_TYPES:
        inputs = [sample([4, 1, 2], bool), elements([3, 1], dtype), elements([2], dtype)]
        yield Form("Where", label(dtype), inputs, np.where(*inputs))
    inputs = [np.array([[True], [False]]), SPECIAL, SPECIAL[::-1]]
    yield Form("Where", "not_finite", inputs, np.where(*inputs))


def _clip() -> Iterator[Form]:
    for dtype in (np.float32, np.int8, np.int64):
        x = sample([3, 7], dtype)
        for low, high in ((-1, 2), (-1, None), (None, 2), (None, None), (2, -1), (1, 1)):
            y = np.minimum(np.maximum(x, -9 if low is None else low), 9 if high is None else high)
            bounds = [None if bound is None else dtype(bound) for bound in (low, high)]
            yield Form("Clip", label("from", low, "to", high, dtype), [x, *bounds], y)
    for name, x in {"not_finite": SPECIAL, **{name: sample(shape) for name, shape in SHAPES.items()}}.items():
        yield Form("Clip", name, [x, stored(0, np.float32), stored(3, np.float32)], np.clip(x, 0, 3))
        yield Form("Clip", label(name, "opset6"), [x], np.clip(x, 0, 3), {"min": 0.0, "max": 3.0}, opset=10)
    yield Form("Clip", "large_int64", [LARGE, LARGE[1], LARGE[0]], np.clip(LARGE, LARGE[1], LARGE[0]))
