"""Bounds on how far an operator's true results move when its inputs are rounded to another type."""

import numpy as np

from opkiln.conformance.variants.draft import Tensors
from opkiln.conformance.variants.sole_node import ORDERING, PRODUCTS, SELECTING, SoleNode, names

STEEPEST_SLOPES = {
    **dict.fromkeys(SELECTING, 1.0),
    **dict.fromkeys(names("Asinh Atan Cos Sin Softplus Softsign Tanh"), 1.0),
    **dict.fromkeys(names("AveragePool GlobalAveragePool Mean ReduceLogSumExp ReduceMean"), 1.0),
    **dict.fromkeys(names("Erf Gelu Mish"), 1.13),
    "HardSwish": 1.5,
    "LogSoftmax": 2.0,
    "Sigmoid": 0.25,
    "Softmax": 0.5,
}
"""If no input value moves by more than d, no result moves by more than d times this."""
SCALING = names("Div LeakyRelu Mul PRelu Reciprocal Sqrt")
"""Each result is a product or quotient of at most two values, so relative errors at most add up."""


def drift(sole: SoleNode, rounded: Tensors, result: np.ndarray) -> np.ndarray | float:
    """The bound for each element of a finite result. It is infinite where none is known."""
    with np.errstate(all="ignore"):
        moves = {name: _moves(rounded[name], value) for name, value in sole.inputs.items()}
        largest = {name: float(move.max(initial=0)) for name, move in moves.items()}
        moved = max(largest.values())
        kind = sole.node.op_type
        if moved == 0:
            return 0.0
        if kind in ORDERING:
            return moved if _keeps_order(sole, rounded) else np.inf
        if kind in SCALING or kind == "Log":
            ratios = [(move / np.abs(sole.inputs[name]))[move > 0] for name, move in moves.items()]
            share = float(np.concatenate(ratios).max())
            if share >= 1:
                return np.inf
            if kind == "Log":
                return -np.log1p(-share)
            return np.abs(result) * 2 * share / (1 - share)
        if kind == "Exp":
            return np.abs(result) * np.expm1(moved) if result.all() else np.inf
        if kind in ("Add", "Sub", "Sum"):
            return sum(largest[name] for name in sole.node.input)
        if kind in ("ReduceL1", "ReduceL2", "ReduceSum"):
            return moved * sole.inputs[sole.node.input[0]].size / max(result.size, 1)
        if kind in PRODUCTS:
            return _product_drift(sole, rounded, largest)
        return moved * STEEPEST_SLOPES.get(kind, np.inf)


def keeps_other_outputs(sole: SoleNode, rounded: Tensors) -> bool:
    """Whether results such as indices and truth values are sure to stay as they are."""
    if not sole.other_outputs:
        return True
    if sole.node.op_type in ORDERING | {"MaxPool"}:
        return _keeps_order(sole, rounded)
    return all(np.array_equal(rounded[name], value, equal_nan=True) for name, value in sole.inputs.items())


def _moves(rounded: np.ndarray, original: np.ndarray) -> np.ndarray:
    """How far rounding moved each element."""
    return np.where(np.isfinite(original), np.abs(rounded.astype(np.float64) - original), 0)


def _keeps_order(sole: SoleNode, rounded: Tensors) -> bool:
    """Whether every two values, of any inputs, compare as they did."""

    def ranks(tensors: Tensors) -> np.ndarray:
        values = np.concatenate([tensors[name].ravel() for name in rounded])
        return np.unique(values, return_inverse=True)[1]

    return np.array_equal(ranks(sole.inputs), ranks(rounded))


def _product_drift(sole: SoleNode, rounded: Tensors, largest: dict[str, float]) -> float:
    """Each term moves by dx * w + x * dw, taking the rounded x and the original w."""
    data, weights, *bias = filter(None, sole.node.input)
    sizes = np.abs(sole.inputs[weights].astype(np.float64))
    summed = _summed_axes(sole, sizes.ndim)
    by_data = largest[data] * sizes.sum(summed).max(initial=0)
    by_weights = _moves(rounded[weights], sole.inputs[weights]).sum(summed).max(initial=0)
    bound = by_data + by_weights * np.abs(rounded[data]).max(initial=0) + sum(largest[name] for name in bias)
    gain = max([1, *map(abs, sole.float_attributes)])  # Gemm's alpha and beta
    return float(gain * bound) if np.isfinite(bound) else np.inf


def _summed_axes(sole: SoleNode, rank: int) -> tuple[int, ...]:
    """The axes of the weights along which one result is summed."""
    match sole.node.op_type:
        case "Conv":
            return tuple(range(1, rank))
        case "ConvTranspose":
            return (0, *range(2, rank))
    transposed = any(attribute.name == "transB" and attribute.i for attribute in sole.node.attribute)
    return (1 if transposed else max(rank - 2, 0),)
