"""Recognises what is under the root of a norm.

A root is infinitely steep at 0, where a sum of squares is flat, so the chain rule gives `inf * 0`. The norm
as a whole only has a kink there, as `abs` has, and PyTorch gives it the gradient 0. Norms, distances and
standard deviations all reach us as a root of such a sum.
"""

from opkiln import ops
from opkiln.graph import Value

_MAX_DEPTH = 10


def is_sum_of_powers(x: Value, depth: int = _MAX_DEPTH) -> bool:
    """Whether `x` adds up or averages terms such as `z * z` and `abs(z) ** p`."""
    if depth == 0:
        return False

    def holds_for(operand: Value) -> bool:
        return is_sum_of_powers(operand, depth - 1)

    match x.op:
        case ops.View() | ops.Cast() | ops.Reduce("add") | ops.Pool(function="add") | ops.Elementwise("abs"):
            return holds_for(x.inputs[0])
        case ops.Elementwise("add"):
            return all(map(holds_for, x.inputs))
        case ops.Elementwise("div"):
            return holds_for(x.inputs[0])
        case ops.Elementwise("mul"):
            a, b = x.inputs
            return a is b or (_is_factor(b) and holds_for(a)) or (_is_factor(a) and holds_for(b))
        case ops.Elementwise("pow"):
            base, exponent = x.inputs[0], ops.known_scalar(x.inputs[1])
            if exponent is None or exponent <= 0:
                return False
            return exponent % 2 == 0 or base.op == ops.Elementwise("abs")
    return False


def _is_factor(x: Value) -> bool:
    return x.is_constant or x.size == 1
