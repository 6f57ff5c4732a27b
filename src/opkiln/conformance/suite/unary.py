"""Functions of one element: mathematics, activations and tests. Answers are float64, rounded once."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opkiln.conformance.suite.forms import OPSET, Form, label, sample, stored
from opkiln.conformance.suite.operands import LARGE, SHAPES, SPECIAL

erf = np.vectorize(math.erf, otypes=[np.float64])


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def swish(x: np.ndarray, alpha: float = 1) -> np.ndarray:
    return x * sigmoid(alpha * x)


def gelu(x: np.ndarray, approximate: str = "none") -> np.ndarray:
    if approximate == "tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + erf(x / math.sqrt(2)))


def elu(x: np.ndarray, alpha: float = 1) -> np.ndarray:
    return np.where(x < 0, alpha * np.expm1(x), x)


def shrink(x: np.ndarray, lambd: float = 0.5, bias: float = 0) -> np.ndarray:
    return np.select([x < -lambd, x > lambd], [x + bias, x - bias])


@dataclass(frozen=True)
class UnaryFunction:
    formula: Callable[..., np.ndarray]
    domain: tuple[float, float] = (-4, 4)
    attributes: dict[str, Any] = field(default_factory=dict)
    """Settings to try besides the defaults."""
    opset: int = OPSET
    has_limits: bool = True
    """False if an infinity makes it 0 * inf or inf / inf, where runtimes may give the limit or NaN."""


FUNCTIONS = {
    "Abs": UnaryFunction(np.abs),
    "Acos": UnaryFunction(np.arccos, (-1, 1)),
    "Acosh": UnaryFunction(np.arccosh, (1, 9)),
    "Asin": UnaryFunction(np.arcsin, (-1, 1)),
    "Asinh": UnaryFunction(np.arcsinh),
    "Atan": UnaryFunction(np.arctan),
    "Atanh": UnaryFunction(np.arctanh, (-0.9, 0.9)),
    "Ceil": UnaryFunction(np.ceil),
    "Cos": UnaryFunction(np.cos),
    "Cosh": UnaryFunction(np.cosh),
    "Erf": UnaryFunction(erf),
    "Exp": UnaryFunction(np.exp),
    "Expm1": UnaryFunction(np.expm1, opset=29),
    "Floor": UnaryFunction(np.floor),
    "Log": UnaryFunction(np.log, (0.1, 9)),
    "Log1p": UnaryFunction(np.log1p, (-0.9, 9), opset=29),
    "Neg": UnaryFunction(np.negative),
    "Reciprocal": UnaryFunction(np.reciprocal, (0.25, 4)),
    "Round": UnaryFunction(np.rint),
    "Sign": UnaryFunction(np.sign),
    "Sin": UnaryFunction(np.sin),
    "Sinh": UnaryFunction(np.sinh),
    "Sqrt": UnaryFunction(np.sqrt, (0.1, 9)),
    "Tan": UnaryFunction(np.tan, (-1.2, 1.2)),
    "Tanh": UnaryFunction(np.tanh),
    "Celu": UnaryFunction(lambda x, alpha=1: elu(x / alpha) * alpha, attributes={"alpha": 2.0}),
    "Elu": UnaryFunction(elu, attributes={"alpha": 0.5}),
    "Gelu": UnaryFunction(gelu, attributes={"approximate": "tanh"}, has_limits=False),
    "HardSigmoid": UnaryFunction(
        lambda x, alpha=0.2, beta=0.5: np.clip(alpha * x + beta, 0, 1),
        attributes={"alpha": 0.5, "beta": 0.25},
    ),
    "HardSwish": UnaryFunction(lambda x: x * np.clip(x / 6 + 0.5, 0, 1), has_limits=False),
    "LeakyRelu": UnaryFunction(
        lambda x, alpha=0.01: np.where(x < 0, alpha * x, x), attributes={"alpha": 1.5}
    ),
    "Mish": UnaryFunction(lambda x: x * np.tanh(np.logaddexp(0, x)), has_limits=False),
    "Relu": UnaryFunction(lambda x: np.maximum(x, 0)),
    "Selu": UnaryFunction(
        lambda x, alpha=1.67326319, gamma=1.05070102: gamma * elu(x, alpha),
        attributes={"alpha": 2.0, "gamma": 0.5},
    ),
    "Shrink": UnaryFunction(shrink, attributes={"lambd": 1.5, "bias": 0.5}),
    "Sigmoid": UnaryFunction(sigmoid),
    "Softplus": UnaryFunction(lambda x: np.logaddexp(0, x)),
    "Softsign": UnaryFunction(lambda x: x / (1 + np.abs(x)), has_limits=False),
    "Swish": UnaryFunction(swish, attributes={"alpha": 0.5}, opset=24, has_limits=False),
    "ThresholdedRelu": UnaryFunction(
        lambda x, alpha=1: np.where(x > alpha, x, 0), attributes={"alpha": -0.5}
    ),
}
SATURATING = ("Celu", "Elu", "Erf", "Exp", "Gelu", "Mish", "Selu", "Sigmoid", "Softplus", "Swish", "Tanh")
WITH_FLOAT64 = ("Abs", "Cos", "Exp", "Floor", "Log", "Neg", "Reciprocal", "Relu", "Sigmoid", "Sqrt", "Tanh")


def forms() -> Iterator[Form]:
    yield from _real_functions()
    yield from _integer_functions()
    yield from _tests()
    yield from _gates()


def _form(operator: str, name: str, x: np.ndarray, **attributes: Any) -> Form:
    function = FUNCTIONS[operator]
    y = np.asarray(function.formula(x.astype(np.float64), **attributes)).astype(x.dtype)
    return Form(operator, name, [x], y, attributes, function.opset)


def _real_functions() -> Iterator[Form]:
    for operator, function in FUNCTIONS.items():
        for name, shape in SHAPES.items():
            yield _form(operator, name, sample(shape, np.float32, *function.domain))
        yield _form(operator, "not_finite", SPECIAL if function.has_limits else SPECIAL[~np.isinf(SPECIAL)])
        if function.attributes:
            yield _form(operator, label(*function.attributes.items()), sample([3, 7]), **function.attributes)
    for operator in SATURATING:
        yield _form(operator, "far_from_zero", np.array([-1e4, -100, -20, 20, 80, 100, 1e4], np.float32))
    for operator in WITH_FLOAT64:
        yield _form(operator, "float64", sample([19], np.float64, *FUNCTIONS[operator].domain))
    for operator in ("Ceil", "Floor", "Round"):
        yield _form(operator, "halves", np.arange(-7, 8, dtype=np.float32) / 2)
        yield _form(operator, "beyond_int32", np.array([2**23 + 1, -3e9, 1e20, 0.49999997], np.float32))
    for operator in ("Cos", "Sin"):
        yield _form(operator, "many_turns", np.array([100, -1000, 12345.5, 1e6], np.float32))


def _integer_functions() -> Iterator[Form]:
    for operator in ("Abs", "Neg", "Sign", "Relu"):
        formula = FUNCTIONS[operator].formula
        yield Form(operator, "large_int64", [LARGE], formula(LARGE))
        for dtype in (np.int8, np.int32):
            x = sample([37], dtype, -127, 127)
            yield Form(operator, label(dtype), [x], formula(x))
    yield Form("BitwiseNot", "large_int64", [LARGE], -1 - LARGE)
    for name, shape in SHAPES.items():
        for operator, kind in (("Not", "bool"), ("BitwiseNot", "uint8"), ("BitwiseNot", "int32")):
            x = sample(shape, kind, -200, 200)
            yield Form(operator, label(name, kind), [x], ~x)


def _tests() -> Iterator[Form]:
    for dtype in (np.float16, np.float32, np.float64):
        x = np.append(SPECIAL, np.finfo(dtype).max).astype(dtype)
        yield Form("IsNaN", label(dtype), [x], np.isnan(x))
        for negative, positive in np.ndindex(2, 2):
            found = ((x == -np.inf) & bool(negative)) | ((x == np.inf) & bool(positive))
            attributes = {"detect_negative": negative, "detect_positive": positive}
            yield Form("IsInf", label(*attributes.items(), dtype), [x], found, attributes)
    for name, shape in SHAPES.items():
        x = np.resize(SPECIAL[::-1], shape)
        yield Form("IsNaN", name, [x], np.isnan(x))
        yield Form("IsInf", name, [x], np.isinf(x))


def _gates() -> Iterator[Form]:
    for name, shape in SHAPES.items():
        gate, linear = sample(shape), sample(shape, seed=1)
        for approximate in ("none", "tanh"):
            y = (gelu(gate, approximate) * linear).astype(np.float32)
            yield Form("GeGLU", label(name, approximate), [gate, linear], y, {"approximate": approximate}, 29)
        yield Form("SwiGLU", name, [gate, linear], swish(gate, 0.5) * linear, {"alpha": 0.5}, 28)
    x = sample([2, 3, 4])
    for shape in ([], [4], [3, 1], [2, 1, 4], [2, 3, 4]):
        slope = sample(shape, seed=1)
        yield Form("PRelu", label("slope", shape), [x, stored(slope)], np.where(x < 0, x * slope, x))
