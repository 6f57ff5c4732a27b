"""Keeps quantized activations in the signedness that the target's byte dot product takes.

Flipping the top bit turns int8 into uint8 and back, and moves every value by 128. A tensor and its zero
point that are both flipped mean the same. So each `quantize` to the other type is made to give the wanted
one, followed by a flip, and flips are pushed down until a `dequantize` or `center` absorbs them.
"""

from dataclasses import dataclass

import numpy as np

from opkiln import ops
from opkiln.graph import DType, Node, Value, current, dtypes
from opkiln.graph.rewrite import Rule, Uses

_OTHER = {dtypes.int8: dtypes.uint8, dtypes.uint8: dtypes.int8}


@dataclass(frozen=True)
class FlipSign(ops.Composite):
    folds_eagerly = True

    def result_type(self, *operands: Value) -> DType:
        return _OTHER[operands[0].dtype]

    def reference(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(x.view(np.uint8) ^ 0x80).view(_OTHER[x.dtype])

    def expand(self, *operands: Value) -> Value:
        (x,) = operands
        return ops.bitcast(ops.bitcast(x, dtypes.uint8) ^ 0x80, _OTHER[x.dtype])


def as_bytes(x: Value, dtype: DType) -> Value:
    """`x`, flipped if it is of the other 8-bit type."""
    if x.dtype != _OTHER[dtype]:
        return x
    return x.inputs[0] if isinstance(x.op, FlipSign) else current().apply(FlipSign(), x)


def prefer(wanted: DType) -> Rule:
    def rule(node: Node, uses: Uses) -> Value | None:
        op, dtype = node.op, node.output.dtype
        flipped = any(isinstance(x.op, FlipSign) and x.dtype != wanted for x in node.inputs)
        if node.is_constant or not (flipped or (isinstance(op, ops.Quantize) and dtype == _OTHER[wanted])):
            return None
        if isinstance(op, ops.Dequantize | ops.Center):
            return current().apply(op, *(as_bytes(x, wanted) for x in node.inputs))
        if isinstance(op, ops.Quantize) or (dtype == _OTHER[wanted] and _ignores_offsets(node)):
            return as_bytes(current().apply(op, *(as_bytes(x, wanted) for x in node.inputs)), dtype)
        return None

    return rule


def _ignores_offsets(node: Node) -> bool:
    match node.op:
        case ops.Elementwise(function) | ops.Reduce(function) | ops.Pool(function=function):
            return function in ("max", "min")
    return isinstance(node.op, ops.View | ops.Concat | ops.Pad | ops.Take | ops.Where)
