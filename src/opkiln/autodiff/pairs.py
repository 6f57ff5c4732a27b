"""Pairs of nodes that are differentiated as one.

ONNX has neither atan2 nor log-sigmoid, so exporters write `atan(a / b)` and `log(sigmoid(x))`. Node by node,
their gradients are `0 * inf` at points where the whole function is smooth.
"""

from opkiln import ops
from opkiln.graph import Node, Value


def through_pair(node: Node, grad: Value) -> list[tuple[Value, Value]] | None:
    """If `node` ends such a pair: the first node's inputs, each with its gradient."""
    match node.op, node.inputs[0].op:
        case ops.Elementwise("atan"), ops.Elementwise("div"):
            a, b = node.inputs[0].inputs
            of_a, of_b = angle_gradients(ops.widen(grad), ops.widen(a), ops.widen(b))
            return [(a, of_a), (b, of_b)]
        case ops.Elementwise("log"), ops.Elementwise("sigmoid"):
            (x,) = node.inputs[0].inputs
            return [(x, ops.widen(grad) * ops.sigmoid(-ops.widen(x)))]
    return None


def angle_gradients(grad: Value, a: Value, b: Value) -> tuple[Value, Value]:
    """Of `atan2(a, b)`. As in PyTorch, they are 0 at the origin."""
    square = a * a + b * b
    flat = ops.equal(square, 0) | ops.equal(square, float("inf"))
    return ops.where(flat, 0, grad * b / square), ops.where(flat, 0, -grad * a / square)
