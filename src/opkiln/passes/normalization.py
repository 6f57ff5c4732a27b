"""Recognises layer and RMS normalisation that an exporter wrote out step by step:

d = x - mean(x)                       (left out for RMS)
y = d / sqrt(mean(d * d) + epsilon)   (or d times the reciprocal)
"""

import itertools

from opkiln import ops
from opkiln.graph import Node, Value, dtypes
from opkiln.graph.rewrite import Uses
from opkiln.passes.matching import operands_of, with_number


def recognise_normalization(node: Node, uses: Uses) -> Value | None:
    # Narrow floats round after every step as written, which one kernel would not.
    if node.output.dtype not in (dtypes.float32, dtypes.float64):
        return None
    for deviation, root in _as_quotients(node.output):
        radicand = operands_of(root, "sqrt")
        if not radicand:
            continue
        variance, epsilon = with_number(radicand[0], "add")
        squares, axis = _as_mean(variance)
        if epsilon is None or operands_of(squares, "mul") != (deviation, deviation):
            continue
        if difference := operands_of(deviation, "sub"):
            x, mean = difference
            if _as_mean(mean) == (x, axis):
                return _normalize(x, axis, epsilon, center=True)
        return _normalize(deviation, axis, epsilon, center=False)
    return None


def _normalize(x: Value, axis: int, epsilon: float, center: bool) -> Value:
    return ops.move_axis(ops.normalize(ops.move_axis(x, axis, -1), epsilon, center), -1, axis)


def _as_quotients(value: Value) -> list[tuple[Value, Value]]:
    """Each way to read `value` as (dividend, divisor): `a / b`, or `a * (1 / b)` in either order."""
    if operands := operands_of(value, "div"):
        return [(operands[0], operands[1])]
    quotients = []
    for x, other in itertools.permutations(operands_of(value, "mul"), 2):
        reciprocal = operands_of(other, "div")
        if reciprocal and ops.known_scalar(reciprocal[0]) == 1:
            quotients.append((x, reciprocal[1]))
    return quotients


def _as_mean(value: Value | None) -> tuple[Value | None, int]:
    """What `value` is the mean of, and along which axis."""
    total, count = with_number(value, "div")
    if total is not None and isinstance(op := total.op, ops.Reduce) and op.function == "add":
        (x,) = total.inputs
        if len(op.axes) == 1 and x.shape[op.axes[0]] == count:
            return x, op.axes[0]
    return None, 0
